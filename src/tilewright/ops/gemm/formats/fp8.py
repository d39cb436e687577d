"""E4M3 with DeepSeek-V3's blocks and scales (https://arxiv.org/abs/2412.19437).

Each product needs both operands contiguous along its summed axis. So tokens are quantized in two forms, and the weight
once for each pass, which keeps no copy of it that could go stale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.ops.gemm.epilogues import Epilogue
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.epilogues.quantized import QuantizingChain
from tilewright.ops.gemm.formats import Backwards, Dgrad, Format, Forms, Preact, Tokens
from tilewright.ops.gemm.formats.plain import cast
from tilewright.ops.gemm.kernels import quantize
from tilewright.ops.gemm.kernels.quantize import Quantizer
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.ops.gemm.problem import BLOCK, Quantized, Scaled, blocks_of, preact_bytes, preact_halves
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.ops.gemm.schedulers.ragged_k import PaddedK
from tilewright.runtime.arguments import as_4d


class Fp8(Format):
    def forward_operands(self, weight: Tensor, halves: int) -> Sequence[Operand]:
        return [self._weight([half], Forms(columnwise=True)) for half in weight.chunk(halves, -2)]

    def dgrad_operand(self, weight: Tensor, halves: int) -> Operand:
        return self._weight(weight.chunk(halves, -2), Forms(rowwise=True))

    def tokens(self, x: Tensor, forms: Forms, gather: Tensor | None = None) -> Tokens:
        x = self.plan.as_rows(x)
        return _tokens(self._quantizer([x], forms.rowwise, forms.columnwise, gather), x)._replace(gather=gather)

    def scaled_tokens(self, x: Tensor, forms: Forms, by_row: Tensor, by_column: Tensor) -> Tokens:
        """Quantizes a matrix times a factor for each row and one for each column, which is how a norm applies."""
        return _tokens(self._quantizer([x], forms.rowwise, forms.columnwise, factors=(by_row, by_column)))

    def layer_input(self, x: Tensor, quantized: Quantized) -> Tokens:
        return _tokens(quantized, x)

    def for_adapters(self, x: Tokens) -> Operand:
        """An activation's result exists only in FP8."""
        if x.unquantized is not None:
            return Operand(as_4d(cast(self.plan, self.plan.as_rows(x.unquantized), self.dtype)), x.gather)
        assert x.rowwise is not None
        return x.rowwise

    def low_rank_segment(self, thin: Thin, a: Tensor, b: Sequence[Tensor]) -> Segment:
        with thin.together():
            halves = tuple(operand_of(thin.split(half, is_b=True), BLOCK).mT for half in b)
            return Segment(operand_of(thin.split(a, is_b=False)), halves)

    def empty_result(self, width: int) -> Operand:
        out = quantize.empty(self.plan, (), self.rows, blocks_of(width))
        for unwritten in out if width == 0 else ():
            self.plan.call(Tensor.zero_, unwritten)
        return operand_of(out)

    def empty_preact(self, width: int, activation: str) -> Tensor:
        return self.plan.empty([preact_bytes(self.rows, width, activation)], torch.uint8)

    def epilogue(self, chain: Chain, width: int, activation: str, out: Operand) -> Epilogue:
        halves = () if chain.preact is None else preact_halves(chain.preact, self.rows, width, activation)
        return QuantizingChain(chain, halves, out.scales) if halves or out.scales is not None else chain

    def wgrad_schedule(self) -> Dense:
        groups = self._quantizer.groups
        return Dense(split_k=0) if groups is None else PaddedK(groups)

    def preact_grad(self, grad: Tensor, preact: Preact, forms: Forms) -> Sequence[Tokens]:
        return self._backwards(self.plan.as_rows(grad), preact, forms, Forms(), None).preact_grad

    def through_activation(
        self, dgrad: Dgrad, preact: Preact, forms: Forms, result_forms: Forms, row_weights: Tensor | None
    ) -> Backwards:
        """An epilogue has too few of a column's rows to quantize it, so the quantizer runs the activation backwards."""
        dgrad.launch(grad := self.plan.empty([self.rows, preact.width], self.dtype), Chain())
        return self._backwards(grad, preact, forms, result_forms, row_weights)

    @property
    def _quantizer(self) -> Quantizer:
        return Quantizer(self.plan, self.rows, self.offsets)

    def _weight(self, halves: Sequence[Tensor], form: Forms) -> Operand:
        quantizer = Quantizer(self.plan, halves[0].shape[-1])
        (found,) = filter(None, quantizer([half.mT for half in halves], form.rowwise, form.columnwise, weight=True))
        return operand_of(found, BLOCK).mT

    def _backwards(
        self, grad: Tensor, preact: Preact, forms: Forms, result_forms: Forms, row_weights: Tensor | None
    ) -> Backwards:
        parts, result, row_dots = self._quantizer.through_activation(
            grad, preact.values, preact.activation, preact.parts, forms, result_forms[:2], row_weights
        )
        return Backwards([_tokens(*part) for part in parts], _tokens(result), row_dots)


def operand_of(x: Scaled, scale_rows: int = 1) -> Operand:
    return Operand(as_4d(x.values), scales=as_4d(x.scales), scale_rows=scale_rows)


def _tokens(x: Quantized, unquantized: Tensor | None = None) -> Tokens:
    return Tokens(x.rowwise and operand_of(x.rowwise), x.columnwise and operand_of(x.columnwise).mT, unquantized)
