"""What attention and the MLP have in common: leaving the residual stream through a norm, and joining it again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.ops.block.kernels.parts import Parts
from tilewright.ops.block.problem import Branch
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.epilogues.steps import residual
from tilewright.ops.gemm.formats import Forms, Tokens
from tilewright.ops.gemm.formats.fp8 import Fp8
from tilewright.ops.gemm.matrices import Operand
from tilewright.ops.rowwise.kernels.launch import Join
from tilewright.ops.rowwise.problem import Tensors as RowTensors


@dataclass(frozen=True)
class Residual:
    p: Parts
    branch: Branch
    first: Sequence[str]  # The linear layers that read the branch's input.
    x: Tensor

    def entered(self, will_join: bool = True) -> Tokens:
        """The first layers' input. Of a norm's result, it keeps what wgrad will read.

        The norm also copies the stream, and the last layer's stores then add to that copy. On Hopper TMA does those,
        which costs the GEMM nothing, where loading the residual would keep it from its largest tiles.
        """
        p = self.p
        norm = self.branch.before
        forms = Forms(True, self.p.trains(*self.first))
        if norm is None:
            return p.tokens(self.x, Forms(rowwise=True))
        copy = p.keep(self._name("copy"), self._like_the_stream()) if _is_bare_sum(self.branch) and will_join else None
        if isinstance(p.format, Fp8):
            tokens = self._quantized(p.format, forms, copy)
            if tokens.columnwise is not None and tokens.columnwise.scales is not None:
                p.keep(self._name("input"), tokens.columnwise.matrix)
                p.keep(self._name("scales"), tokens.columnwise.scales)
            return tokens
        is_recomputing = any(p.options.needs_grad) and not p.options.keeps
        normed = self._normed(copy)
        return p.tokens(p.keep(self._name("input"), normed) if forms.columnwise or is_recomputing else normed, forms)

    def _normed(self, copy: Tensor | None = None) -> Tensor:
        norm = self.branch.before
        return self.x if norm is None else self.p.rowwise(self.x, self.p.empty(self.x.shape[2]), norm, total=copy)

    def _quantized(self, fp8: Fp8, forms: Forms, copy: Tensor | None) -> Tokens:
        """The quantizer applies an RMS norm itself, so that a wider result is written only for adapters to read."""
        p, norm = self.p, self.branch.before
        assert norm is not None
        if norm.centred or (weight := p.given.get(f"{norm.name}.weight")) is None or f"{norm.name}.bias" in p.given:
            return fp8.tokens(self._normed(copy), forms)
        by_column = weight
        if norm.offset:
            p.plan.call(_offset, weight, norm.offset, by_column := p.plan.empty(weight.shape, torch.float32))
        x = p.plan.as_rows(self.x)
        normed = p.plan.empty(x.shape, p.options.dtype) if p.has_adapters(*self.first) else None
        by_row = p.rows.factors(RowTensors(x, weight), p.row_options(norm), normed, copy and p.plan.as_rows(copy))
        return fp8.scaled_tokens(x, forms, by_row, by_column)._replace(unquantized=normed)

    def entered_backward(
        self, grads: Sequence[Tokens], residual_grad: Tensor | None, *more: tuple[str, Tokens, Tokens]
    ) -> Tensor:
        """The gradient of `x`, from those of the first layers' results. Their products share a launch with `more`
        wgrads."""
        p = self.p
        norm = self.branch.before
        x = self._recalled_input()
        p.project_backward(self.first, grads)
        out = self._like_the_stream() if norm is None else p.empty(self.x.shape[2])
        adding = [residual.step(p.plan.as_rows(residual_grad))] if norm is None and residual_grad is not None else []
        with p.multiply.together():
            for product in more:
                p.wgrad(*product)
            p.weight(*self.first, activation=self._activation).dgrad(grads, out, Chain(adding))
            for layer, grad in zip(self.first, grads, strict=True):
                p.wgrad(layer, grad, x)
        p.bias_grads(self.first, grads)
        p.adapter_grads(self.first, x)
        if norm is None:
            return out
        goes_on = self._is_mlp and _is_bare_sum(p.options.design.attention)
        return p.rowwise_backward(out, self.x, self._like_the_stream(), norm, (None, None), residual_grad, goes_on)

    def _recalled_input(self) -> Tokens:
        """The first layers' input, for the backward pass.

        Beside frozen weights a norm's result is not kept, and is worked out again if adapters need it.
        """
        p = self.p
        trains = self.p.trains(*self.first)
        trains_adapters = self.p.trains_adapters(*self.first)
        if p.has_kept(self._name("scales")):
            kept = Operand(p.recalled(self._name("input")), scales=p.recalled(self._name("scales")))
            return Tokens(None, kept, self._normed() if trains_adapters else None)
        if not trains and not trains_adapters:
            return Tokens()
        x = p.recalled(self._name("input")) if p.has_kept(self._name("input")) else self._normed()
        return p.tokens(x, Forms(columnwise=trains))

    def joined(self, tokens: Tokens, is_needed: bool = True) -> Tensor | None:
        """Runs the last layer, and gives the stream after the branch. A recomputation may not need that."""
        p = self.p
        b = self.branch
        weight = self.p.weight(self.branch.last)
        p.project([b.last], tokens)
        if not (is_needed or b.after or b.of_sum):
            return None
        if _is_bare_sum(self.branch) and p.has_kept(self._name("copy")):
            copy = p.recalled(self._name("copy"))
            p.kept.pop(self._name("copy"), None)
            return weight.forward(tokens, copy, adds=True)
        if _is_bare_sum(self.branch):
            return weight.forward(tokens, self._like_the_stream(), steps=[residual.step(p.plan.as_rows(self.x))])
        result = weight.forward(tokens, p.empty(weight.width))
        if not b.joins:
            return p.rowwise(result, p.empty(weight.width), join=self._join) if b.dropout else result
        if b.after:
            p.keep(self._name("branch"), result)
            if not is_needed:
                return None
        total = p.keep(self._name("sum"), self._like_the_stream()) if b.of_sum else None
        return p.rowwise(result, self._like_the_stream(), b.after or b.of_sum, (None, None), self.x, total, self._join)

    def joined_backward(self, grad: Tensor) -> tuple[Tokens, Tensor | None]:
        """The gradient of the last layer's result, and the residual's."""
        p, b, width = self.p, self.branch, grad.shape[2]
        if b.of_sum:
            grad = p.rowwise_backward(grad, p.recalled(self._name("sum")), self._like_the_stream(), b.of_sum)
        result_grad = p.rowwise(grad, p.empty(width), join=self._join) if b.dropout or b.multiplier != 1 else grad
        if b.after:
            result_grad = p.rowwise_backward(result_grad, p.recalled(self._name("branch")), p.empty(width), b.after)
        tokens = p.tokens(result_grad, p.forms_of_gradient(b.last))
        p.bias_grads([b.last], [tokens])
        p.project_backward([b.last], [tokens])
        return tokens, grad if b.joins else None

    @property
    def _is_mlp(self) -> bool:
        return self.branch is self.p.options.design.mlp

    @property
    def _activation(self) -> str:
        return self.p.options.design.activation if self._is_mlp else ""

    @property
    def _join(self) -> Join:
        b = self.branch
        return Join(b.multiplier, b.dropout, self.p.t.seed, int(self._is_mlp), last=b.after is not None)

    def _name(self, what: str) -> str:
        return f"the {'MLP' if self._is_mlp else 'attention'}'s {what}"

    def _like_the_stream(self) -> Tensor:
        return self.p.empty(self.x.shape[2], dtype=self.x.dtype)


def _is_bare_sum(b: Branch) -> bool:
    return b.joins and not (b.after or b.of_sum or b.dropout) and b.multiplier == 1


def _offset(weight: Tensor, offset: float, out: Tensor) -> None:
    out.copy_(weight).add_(offset)
