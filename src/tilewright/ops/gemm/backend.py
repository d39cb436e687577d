"""The family's functions on any main loop: each turns one operation into products."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tilewright.core import extras
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.adapters import GivenAdapters
from tilewright.ops.gemm.epilogues import steps
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.formats import Forms, Tokens
from tilewright.ops.gemm.formats.plain import cast
from tilewright.ops.gemm.kernels import rowwise
from tilewright.ops.gemm.kernels.quantize import Quantizer
from tilewright.ops.gemm.matrices import Segment
from tilewright.ops.gemm.planning.main_loop import MainLoop, Multiplier
from tilewright.ops.gemm.problem import (
    Activated,
    Factors,
    Gradients,
    Grouped,
    Linear,
    LinearBackward,
    LinearGradients,
    LinearOptions,
    Options,
    QuantizerOptions,
    Tensors,
    Unquantized,
    gradients,
    halves_of,
    product_shape,
    quantized_input,
    right_factor,
    width_after,
)
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.ops.gemm.schedulers.ragged_k import RaggedK
from tilewright.ops.gemm.weight import Weight, format_for
from tilewright.runtime.arguments import as_4d, without_broadcast
from tilewright.runtime.plan import Plan
from tilewright.runtime.stand_in import can_flatten


@dataclass(frozen=True)
class Gemm:
    loop: MainLoop

    def why_not(self, tensors: object, options: Options | LinearOptions | QuantizerOptions) -> str | None:
        return self.loop.why_not(options.dtype)

    def linear(self, plan: Plan, t: Linear, options: LinearOptions) -> tuple[Tensor, Tensor | None]:
        adapted, (t, options) = lora.apart(t, options)
        weight, _ = self._weight(plan, *adapted)
        out = plan.empty((*t.x.shape[:-1], width_after(options.activation, weight.width)), options.out_dtype)
        preact = weight.empty_preact() if options.keep_preact else None
        extra = t.extras and t._replace(extras=tuple(plan.as_rows(x.expand(out.shape)) for x in t.extras))
        x = weight.project(weight.format.layer_input(t.x, quantized_input(t)))
        return weight.forward(x, out, preact, steps.named(extras.named(extra or t, options))), preact

    def linear_backward(self, plan: Plan, b: LinearBackward, options: LinearOptions) -> LinearGradients[Tensor | None]:
        t, needs = b.inputs, options.needs_grad
        weight, adapters = self._weight(plan, t, options)
        forms = Forms(needs.x, needs.weight, needs.bias or weight.adapters is not None)
        if b.preact is None:
            grad = weight.format.tokens(b.grad, forms)
        else:
            (grad,) = weight.format.preact_grad(b.grad, weight.kept(b.preact), forms)
        reads_x = needs.weight or weight.adapters_read_input
        x = weight.format.layer_input(t.x, quantized_input(t)) if reads_x else Tokens()
        weight.project_backward([grad])
        with weight.multiply.together():
            found = LinearGradients(
                weight.dgrad([grad], plan.empty(t.x.shape, t.x.dtype)) if needs.x else None,
                weight.wgrad(grad, x) if needs.weight else None,
                weight.bias_grad(grad) if needs.bias else None,
            )
        weight.adapter_grads(x)
        return found._replace(extras=adapters.gradients())

    def _weight(self, plan: Plan, t: Linear, options: LinearOptions) -> tuple[Weight, GivenAdapters]:
        number_format = format_for(options.fp8)(plan, t.x.dtype, math.prod(t.x.shape[:-1]), t.offsets)
        multiply = Multiplier(self.loop, plan, options.tf32)
        adapters = GivenAdapters(number_format, t, options)
        (own,) = adapters.beside(["weight"])
        return Weight(multiply, number_format, [t.weight], t.bias, options.activation, own), adapters

    def quantize(self, plan: Plan, t: Unquantized, options: QuantizerOptions) -> tuple[Tensor | None, ...]:
        factors = None if t.row_factors is None or t.column_factors is None else (t.row_factors, t.column_factors)
        forms = Quantizer(plan, t.x.shape[0], t.offsets)([t.x], True, options.columnwise, factors=factors)
        return *(forms.rowwise or ()), *(forms.columnwise or (None, None))

    def matmul(self, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
        with (multiply := Multiplier(self.loop, plan, options.tf32)).together():
            return _add_matmul(multiply, t, options)

    def matmul_backward(self, plan: Plan, t: Factors, options: Options) -> Gradients[Tensor | None]:
        with (multiply := Multiplier(self.loop, plan, options.tf32)).together():
            return gradients(functools.partial(_add_matmul, multiply), t, options)

    def activation_backward(self, plan: Plan, t: Activated, options: Options) -> Tensor:
        out = plan.empty(t.preact.shape, options.dtype)
        halves = halves_of(options.activation)
        rowwise.activate(plan, t.preact.chunk(halves, 1), out.chunk(halves, 1), options.activation, t.grad)
        return out

    def grouped_weight_grad(self, plan: Plan, t: Grouped, options: Options) -> Tensor:
        grad, x = (cast(plan, x, options.dtype) for x in (t.grad_output, t.x))
        shape = t.offsets.shape[0] - 1, grad.shape[1], x.shape[1]
        out = plan.empty(shape, options.out_dtype) if t.out is None else t.out
        multiply = Multiplier(self.loop, plan, options.tf32)
        multiply([Segment.of(grad.mT, x)], out, RaggedK(t.offsets), Chain(accumulates=options.accumulate))
        return out


def _add_matmul(multiply: Multiplier, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    plan = multiply.plan
    shape = product_shape(t.a, right_factor(t, options))
    out = t.out or plan.empty((*shape[:-1], width_after(options.activation, shape[-1])), options.out_dtype)
    preact = plan.empty(shape, options.out_dtype) if options.keep_preact else None
    if not out.numel():
        return out, preact
    a, b = (cast(plan, x, options.dtype) for x in (t.a, right_factor(t, options)))
    matrices = {"a": a.expand((*shape[:-2], *a.shape[-2:])), "out": out}
    matrices |= {} if preact is None else {"preact": preact}
    matrices |= {
        name: x.expand(out.shape) for name, x in zip(options.extra_names.split(), t.extras or (), strict=False)
    }
    if b.ndim == 2 and all(can_flatten(x, 0, x.ndim - 2) for x in matrices.values()):  # It is one tall product.
        matrices = {name: x.flatten(0, x.ndim - 2) for name, x in matrices.items()}
    matrices["b"] = b.expand((*matrices["out"].shape[:-2], *b.shape[-2:]))
    for part in _with_two_batch_axes(matrices):
        left, right = (without_broadcast(part.pop(name), 2) for name in ("a", "b"))
        result, kept = part.pop("out"), part.pop("preact", None)
        after = steps.named(extras.named(t, options) | part)
        chain = Chain.of_layer(t.bias, options.activation, out.dtype, after, kept, accumulates=options.accumulate)
        segment = Segment.of(left, *right.chunk(halves_of(options.activation), 3))
        multiply([segment], result, Dense(split_k=options.split_k), chain)
    return out, preact


def _with_two_batch_axes(matrices: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Merges neighbouring batch axes where every tensor's strides allow it, and loops over any that remain."""
    for axis in reversed(range(matrices["out"].ndim - 3)):
        if all(can_flatten(x, axis, axis + 1) for x in matrices.values()):
            matrices = {name: x.flatten(axis, axis + 1) for name, x in matrices.items()}
    for index in itertools.product(*map(range, matrices["out"].shape[:-4])):
        yield {name: as_4d(x[index]) for name, x in matrices.items()}
