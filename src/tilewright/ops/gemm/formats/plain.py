"""The tokens' own float type. A weight of another is cast in each pass, and no copy of it is kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.ops.gemm.epilogues import Epilogue
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.epilogues.steps import activation_backward, empty_row_sums
from tilewright.ops.gemm.formats import Backwards, Dgrad, Format, Forms, Preact, Tokens
from tilewright.ops.gemm.kernels import rowwise
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.ops.gemm.problem import Quantized, column_major, halves_of
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.ops.gemm.schedulers.ragged_k import RaggedK
from tilewright.runtime.arguments import as_4d, without_broadcast
from tilewright.runtime.integers import round_up
from tilewright.runtime.plan import Plan

LINE = 64  # This many elements fill at least a cache line of 128 bytes.


class Plain(Format):
    def forward_operands(self, weight: Tensor, halves: int) -> Sequence[Operand]:
        return [Operand(half) for half in self.dgrad_operand(weight, halves).matrix.mT.chunk(halves, 3)]

    def dgrad_operand(self, weight: Tensor, halves: int) -> Operand:
        return Operand(as_4d(self.plan.once(cast, weight, self.dtype).expand(weight.shape)))

    def tokens(self, x: Tensor, forms: Forms, gather: Tensor | None = None) -> Tokens:
        x = self.plan.as_rows(x)
        operand = Operand(as_4d(cast(self.plan, x, self.dtype)), gather)
        return Tokens(operand, operand, x, gather)

    def layer_input(self, x: Tensor, quantized: Quantized) -> Tokens:
        return self.tokens(x, Forms(True, True))

    def for_adapters(self, x: Tokens) -> Operand:
        assert x.rowwise is not None
        return x.rowwise

    def low_rank_segment(self, thin: Thin, a: Tensor, b: Sequence[Tensor]) -> Segment:
        return Segment.of(a, *(half.mT for half in b))

    def empty_result(self, width: int) -> Operand:
        return Operand(as_4d(self.plan.empty([self.rows, width], self.dtype)))

    def empty_preact(self, width: int, activation: str) -> Tensor:
        return self.plan.empty([self.rows, width], self.dtype)

    def epilogue(self, chain: Chain, width: int, activation: str, out: Operand) -> Epilogue:
        return chain

    def wgrad_schedule(self) -> Dense:
        return Dense(split_k=0) if self.offsets is None else RaggedK(self.offsets)

    def preact_grad(self, grad: Tensor, preact: Preact, forms: Forms) -> Sequence[Tokens]:
        parts, halves = self._empty_preact_grad(preact)
        kept = preact.values.chunk(len(halves), 1)
        rowwise.activate(self.plan, kept, halves, preact.activation, self.plan.as_rows(grad))
        return parts

    def through_activation(
        self, dgrad: Dgrad, preact: Preact, forms: Forms, result_forms: Forms, row_weights: Tensor | None
    ) -> Backwards:
        parts, halves = self._empty_preact_grad(preact)
        result = self.plan.empty([self.rows, preact.width], self.dtype)
        row_dots = None if row_weights is None else empty_row_sums(self.plan, result)
        activation = Activation.named(preact.activation, self.dtype)
        kept = preact.values.chunk(len(halves), 1)
        if dgrad.has_own_term and row_weights is None:  # An epilogue that loaded a third tile would be slower.
            dgrad.launch(result, Chain())
            rowwise.activate(self.plan, kept, [*halves, result], preact.activation, result)
        else:
            dgrad.launch(result, Chain([activation_backward.step(activation, kept, halves, row_weights, row_dots)]))
        return Backwards(parts, self.tokens(result, result_forms), row_dots)

    def _empty_preact_grad(self, preact: Preact) -> tuple[list[Tokens], list[Tensor]]:
        """The same memory as the parts of the weight divide it, and as the halves of a gate do."""
        each = halves_of(preact.activation) // preact.parts
        width = each * preact.width
        padded = round_up(width, LINE if preact.parts > 1 else 1)
        is_in_place = preact.is_spare and padded == width
        whole = preact.values if is_in_place else self.plan.empty([self.rows, preact.parts * padded], self.dtype)
        parts = [part.narrow(1, 0, width) for part in whole.chunk(preact.parts, 1)]
        return [self.tokens(part, Forms()) for part in parts], [half for part in parts for half in part.chunk(each, 1)]


def cast(plan: Plan, operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps a transposed operand transposed, which makes the copy a plain stream."""
    if operand.dtype == dtype:
        return operand
    operand = without_broadcast(operand, operand.ndim - 2)
    return plan.copy(operand.mT, dtype).mT if column_major(operand) else plan.copy(operand, dtype)
