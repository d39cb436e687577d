"""The output layer and its loss on either GEMM main loop, a chunk of tokens at a time.

The first product's epilogue reduces the logits to their statistics. If the loss is a sum, its gradient is known at
once, so that epilogue keeps the exponentials, and two more products follow while they are at hand, as in QuACK
(https://github.com/Dao-AILab/quack). Otherwise the backward pass computes the logits again, and there are four.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.epilogues.steps import scale
from tilewright.ops.gemm.formats import Forms
from tilewright.ops.gemm.formats.plain import Plain
from tilewright.ops.gemm.planning.main_loop import MainLoop, Multiplier
from tilewright.ops.gemm.weight import Weight
from tilewright.ops.loss.kernels import divergence, given_logits, rows
from tilewright.ops.loss.kernels.gradient import Differentiate, Incoming
from tilewright.ops.loss.kernels.logits import Head, head_of
from tilewright.ops.loss.kernels.statistics import Reduce, merge
from tilewright.ops.loss.problem import (
    Backward,
    Distilled,
    Distilling,
    Divergences,
    Gradients,
    Options,
    Scale,
    Scaled,
    Statistics,
    Tensors,
    both_models,
    vocabulary,
)
from tilewright.runtime.arguments import anywhere
from tilewright.runtime.integers import cdiv, round_up
from tilewright.runtime.plan import Plan

# A chunk has at most this many tokens. Fewer would save memory, and add to the weight's gradient more often.
CHUNK_TOKENS = 4096
FROZEN_CHUNK_TOKENS = 2048  # A frozen weight has no gradient to add to.
WIDE_CHUNK_TOKENS = 1024  # Distillation holds two models' logits in float32, and their gradient.

Found = Gradients[Tensor | None]


@dataclass(frozen=True)
class Layer:
    loop: MainLoop

    def why_not(self, t: Tensors | Distilled | Scaled, options: object) -> str | None:
        if isinstance(t, Scaled):
            return None
        of_teacher = self.loop.why_not(t.teacher_x.dtype) if isinstance(t, Distilled) else None
        return "the vocabulary is empty" if not vocabulary(t) else self.loop.why_not(t.x.dtype) or of_teacher

    def statistics(self, plan: Plan, t: Tensors, options: Options) -> Statistics:
        products = _Products(self.loop, plan, t, options)
        found = _allocate(plan, t, options)
        for chunk in products.chunks():
            nowhere = plan.empty([1], t.x.dtype).as_strided((chunk.count, vocabulary(t)), (0, 0))
            epilogue = products.logits(chunk, nowhere, Reduce(chunk.head, options, keeps_exponentials=False))
            merge(plan, epilogue.state, Statistics(*map(chunk.of, found)))  # type: ignore[arg-type]
        return found

    def backward(self, plan: Plan, b: Backward, options: Options) -> Found:
        t = b.inputs
        products = _Products(self.loop, plan, t, options)
        grads = products.allocate_gradients(t.x.dtype)
        by_token = (
            b.normalizer[0],
            anywhere(b.normalizer[1]),
            b.entropy,
            b.log_prob_grad,
            b.lse_grad,
            b.mean_grad,
            b.entropy_grad,
        )
        for chunk in products.chunks():
            epilogue = Differentiate(chunk.head, Incoming(*map(chunk.of, by_token)))
            if t.weight is None and grads.x is not None:
                products.logits(chunk, grads.x.as_strided((chunk.count, vocabulary(t)), (vocabulary(t), 1)), epilogue)
            else:
                products.logits(chunk, values := products.allocate_logits(chunk), epilogue)
                products.add_gradients(chunk, values, None, grads)
        return grads

    def summed(self, plan: Plan, t: Tensors, options: Options) -> tuple[Statistics, Found]:
        products = _Products(self.loop, plan, t, options)
        found = _allocate(plan, t, options)
        grads = products.allocate_gradients(sum_type(t.x.dtype))
        for chunk in products.chunks():
            values = products.allocate_logits(chunk)
            epilogue = products.logits(chunk, values, Reduce(chunk.head, options, keeps_exponentials=True))
            merged = merge(plan, epilogue.state, Statistics(*map(chunk.of, found)), with_uneven=True)  # type: ignore[arg-type]
            factors = rows.settle(plan, values, epilogue.state, merged, options)
            if t.token_weights is not None:
                plan.call(Tensor.mul_, factors, chunk.of(t.token_weights))
            products.add_gradients(chunk, values, factors, grads)
        return found, grads

    def distilled(self, plan: Plan, t: Distilled, options: Distilling) -> Divergences:
        student, teacher = (_Products(self.loop, plan, *model) for model in both_models(t, options))
        found = [plan.empty(t.target.shape, sum_type(t.x.dtype)) for _ in range(2)]
        grads, keeps_grad = student.allocate_gradients(sum_type(t.x.dtype)), any(options.needs_grad)
        for chunk, theirs in zip(student.chunks(WIDE_CHUNK_TOKENS), teacher.chunks(WIDE_CHUNK_TOKENS), strict=True):
            values = student.allocate_logits(chunk if keeps_grad else replace(chunk, count=1))
            sums, out = (student.sums(chunk), teacher.sums(chunk)), (chunk.rows(found[0]), chunk.rows(found[1]))
            divergence.run(plan, (chunk.head, theirs.head), sums, options.beta, out, values, keeps_grad)
            if keeps_grad:
                student.add_gradients(chunk, values, chunk.of(t.token_weights), grads)
        return found[0], found[1], grads

    def scaled(self, plan: Plan, t: Scaled, options: Scale) -> Tensor:
        return rows.scaled(plan, t, options)


def _allocate(plan: Plan, t: Tensors, options: Options) -> Statistics:
    tokens = t.target.shape[0]
    dtype = sum_type(t.x.dtype)
    mean = plan.empty([tokens], dtype) if options.label_smoothing else None
    entropy, top1 = (plan.empty([tokens], x) if options.with_entropy else None for x in (dtype, torch.int64))
    log_prob, lse = plan.empty([tokens], dtype), plan.empty([tokens], dtype)
    return Statistics(log_prob, lse, mean, entropy, top1, plan.empty([2, tokens], dtype))


@dataclass(frozen=True)
class _Chunk:
    start: int
    count: int
    head: Head

    def of(self, by_token: Tensor | None) -> Tensor | None:
        return None if by_token is None else by_token.narrow(-1, self.start, self.count)

    def rows(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(0, self.start, self.count)


class _Products:
    def __init__(self, loop: MainLoop, plan: Plan, t: Tensors, options: Options) -> None:
        self.plan, self.t, self.options = plan, t, options
        self.format = Plain(plan, t.x.dtype, t.target.shape[0])
        multiply = Multiplier(loop, plan, options.tf32)
        self.weight = None if t.weight is None else Weight(multiply, self.format, [t.weight])

    def chunks(self, most: int | None = None) -> Iterator[_Chunk]:
        """Cuts the tokens into chunks of nearly equal sizes. Logits that were given are one chunk."""
        tokens = self.t.target.shape[0]
        most = most or (CHUNK_TOKENS if self.options.needs_grad.weight else FROZEN_CHUNK_TOKENS)
        count = int(cdiv(tokens, most)) if self.weight is not None else int(tokens > 0)
        size = round_up(cdiv(tokens, count or 1), 128)
        for i in range(count):
            start = i * size
            length = size if i < count - 1 else tokens - i * size
            yield _Chunk(start, length, head_of(self.t, self.options, start, length))

    def allocate_logits(self, chunk: _Chunk) -> Tensor:
        return self.plan.empty([chunk.count, round_up(vocabulary(self.t), 64)], self.t.x.dtype)

    def allocate_gradients(self, x_dtype: torch.dtype) -> Found:
        t, needs = self.t, self.options.needs_grad
        allocate = self.plan.empty if t.target.shape[0] else self.plan.zeros
        return Gradients(
            self.plan.empty(t.x.shape, x_dtype) if needs.x else None,
            allocate([vocabulary(t), t.x.shape[-1]], sum_type(t.x.dtype)) if needs.weight else None,
            allocate([vocabulary(t)], sum_type(t.x.dtype)) if needs.bias else None,
        )

    def logits(self, chunk: _Chunk, out: Tensor, epilogue: Epilogue) -> EpilogueParams:
        if self.weight is None:
            return given_logits.run(self.plan, self.t.x, out, epilogue)
        params = self.weight.forward_into(self.format.tokens(chunk.rows(self.t.x), Forms(rowwise=True)), out, epilogue)
        assert params is not None
        return params

    def sums(self, chunk: _Chunk) -> Tensor:
        """The logits before their scale and cap, and not rounded."""
        assert self.weight is not None
        out = self.plan.empty([chunk.count, round_up(vocabulary(self.t), 64)], sum_type(self.t.x.dtype))
        x = self.format.tokens(chunk.rows(self.t.x), Forms(rowwise=True))
        return replace(self.weight, bias=self.t.bias).forward(x, out.narrow(1, 0, vocabulary(self.t)))

    def add_gradients(self, chunk: _Chunk, values: Tensor, factors: Tensor | None, grads: Found) -> None:
        """The logits' gradient is each row of `values` times its factor. A bias is a weight whose input is 1."""
        assert self.weight is not None
        grad = self.format.tokens(values.narrow(1, 0, vocabulary(self.t)), Forms(True, True))
        with self.weight.multiply.together():
            if grads.x is not None:
                self.weight.dgrad([grad], chunk.rows(grads.x), Chain([] if factors is None else [scale.step(factors)]))
            if grads.weight is None and grads.bias is None:
                return
            weighted = rows.weighted(self.plan, chunk.rows(self.t.x), chunk.head, factors)
            for out, x in zip((grads.weight, grads.bias and grads.bias[:, None]), weighted, strict=True):
                if out is not None:
                    tokens = self.format.tokens(x, Forms(columnwise=True))
                    self.weight.wgrad_into(grad, tokens, out, Chain(accumulates=bool(chunk.start)))
