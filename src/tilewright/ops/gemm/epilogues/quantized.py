"""A `chain` for an FP8 layer, which quantizes by row while the values are in registers.

It does so to the pre-activation that the backward pass keeps, and to a result that is the next product's operand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.epilogues import (
    Epilogue,
    EpilogueParams,
    Memory,
    Output,
    Outputs,
    Place,
    absolute,
    chunk_place,
    links,
    row_vector,
)
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.scales import BLOCK, Scales
from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.ops.gemm.problem import Scaled
from tilewright.runtime.arguments import as_4d
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import State


class Quantizing(NamedTuple):
    early: links.Links | None  # These lead to the pre-activation, or all the way if none is kept.
    later: links.Links | None
    scales: Scales | None  # The scales of `out`, if that is in FP8.
    preact: Outputs  # one for each half of a gate
    preact_scales: State


@dataclass(frozen=True)
class QuantizingChain(Epilogue):
    """A tile must be whole blocks wide."""

    chain: Chain
    preact: Sequence[Scaled]  # The chain's pre-activation, with one entry for each half of a gate.
    scales: Tensor | None  # With these, the product's `out` gets FP8 values.

    def params(self, plan: Plan, matrices: Matrices, config: Config, memory: Memory) -> EpilogueParams:
        state = Quantizing(
            *self.chain.linked(matrices, memory),
            None if self.scales is None else scales.scales_of(self.scales),
            tuple(memory.output(as_4d(half.values)) for half in self.preact) or None,
            tuple(scales.scales_of(as_4d(half.scales)) for half in self.preact) or None,
        )
        return EpilogueParams(memory.output(matrices.out), state, finish)


@triton.jit
def finish(
    epilogue: EpilogueParams, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> None:
    for block in tl.static_range(CONFIG.width // BLOCK):
        finish_block(epilogue.out, epilogue.state, chunks, absolute(within), context, block, CONFIG)


@triton.jit
def finish_block(
    out: Output,
    state: Quantizing,
    chunks: tl.tuple,
    corner: Place,
    context: tl.tuple,
    INDEX: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The stores are numbered in their order: the early links', the pre-activation's, the rest for each chunk."""
    COUNT: tl.constexpr = BLOCK // corner.columns.shape[1]
    KEPT: tl.constexpr = CONFIG.halves if given(state.preact) else 0
    EARLY: tl.constexpr = links.store_count(state.early)
    LATER: tl.constexpr = links.store_count(state.later) + (0 if given(state.scales) else 1)
    START: tl.constexpr = INDEX * (COUNT * (EARLY + LATER) + KEPT + (1 if given(state.scales) else 0))
    MIDDLE: tl.constexpr = START + COUNT * EARLY + KEPT
    first, block = chunk_place(corner, INDEX * COUNT), ()
    for i in tl.static_range(COUNT):
        values = (chunks[i], chunks[COUNT + i]) if CONFIG.halves == 2 else (chunks[INDEX * COUNT + i],)
        if given(state.early):
            values = links.follow(
                state.early, values, chunk_place(first, i), None, context, 0, START + i * EARLY, CONFIG
            )
        block += (values,)
    for half in tl.static_range(KEPT):
        halves = [x[half] for x in block]
        store(state.preact[half], state.preact_scales[half], first, halves, context, MIDDLE - KEPT + half, CONFIG)
    results = ()
    for i in tl.static_range(COUNT):
        values, place = block[i], chunk_place(first, i)
        if given(state.later):
            values = links.follow(state.later, values, place, None, context, 0, MIDDLE + i * LATER, CONFIG)
        results += values
        if not given(state.scales):
            out.store(out, place, results[i], context, MIDDLE + (i + 1) * LATER - 1, CONFIG)
    if given(state.scales):
        store(out, state.scales, first, results, context, MIDDLE + COUNT * LATER, CONFIG)


@triton.jit
def store(
    output: Output,
    factors: Scales,
    first: Place,
    chunks: tl.tuple,
    context: tl.tuple,
    NTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Quantizes and stores one block, which is filled up with zeros. A tile's second block may lie wholly outside."""
    parts = ()
    for i in tl.static_range(len(chunks)):
        parts += (tl.where(chunk_place(first, i).columns < first.column_end, chunks[i], 0.0),)
    amax, exists = tl.abs(parts[0]), first.column < first.column_end
    for i in tl.static_range(1, len(parts)):
        amax = tl.maximum(amax, tl.abs(parts[i]))
    scale, inverse = scales.scale_and_inverse(tl.max(amax, 1))
    rows = row_vector(first)
    tl.store(scales.addresses(factors, 0, first.column // BLOCK, rows)[0], scale, (rows < first.tile.row_end) & exists)
    block = side_by_side([part * inverse[:, None] for part in parts])
    output.store(output, block_place(first, first.column + BLOCK * exists), scales.rounded(block), context, NTH, CONFIG)


@triton.jit
def block_place(first: Place, column_end: tl.tensor) -> Place:
    """The place of the chunks `side_by_side`, with indices that lie in the registers as those do."""
    rows, columns = (), ()
    for i in tl.static_range(BLOCK // first.columns.shape[1]):
        row, column = tl.broadcast(first.rows, chunk_place(first, i).columns)
        rows, columns = rows + (row,), columns + (column,)
    return Place(first.tile, first.row, first.column, side_by_side(rows), side_by_side(columns), column_end)


@triton.jit
def side_by_side(chunks: tl.tuple) -> tl.tensor:
    if len(chunks) == 1:
        return chunks[0]
    else:
        left, right = side_by_side(chunks[: len(chunks) // 2]), side_by_side(chunks[len(chunks) // 2 :])
        return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
