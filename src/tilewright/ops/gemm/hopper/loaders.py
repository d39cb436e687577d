"""The loading side of the GEMM: each operand comes through the copy engine, or has its rows gathered by four warps."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tilewright.core.triton_compat import given
from tilewright.ops.gemm import tiles
from tilewright.ops.gemm.tiles import Space, Tile
from tilewright.sm90 import descriptors, ring
from tilewright.sm90.compat import as_blocks, async_load, tma_load
from tilewright.sm90.ring import Ring

GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


class Operand(NamedTuple):
    """Either a descriptor, or the four fields after it."""

    tiles: Any
    pointer: Any
    row_stride: Any
    columns: Any
    gather: Any


@gluon.jit
def load(a: Operand, b: Operand, pre: gl.tuple, stages: Ring, space: Space, F: gl.constexpr) -> None:
    GATHERS: gl.constexpr = a.tiles is None or b.tiles is None
    A_BYTES: gl.constexpr = 0 if a.tiles is None else 2 * F.rows * F.depth
    B_BYTES: gl.constexpr = 0 if b.tiles is None else 2 * F.columns * F.depth
    step = 0
    for item in range(gl.program_id(0), tiles.item_count(space, F), gl.num_programs(0)):
        tile = tiles.item_at(space, item, F)
        sources = gathered_rows(a, b, tile, tile.k, F)
        for i in range(tile.steps):
            k = tile.k + i * F.depth
            if F.source == "sparse_out":  # bound by DRAM, which is faster when two steps of a row are asked for at once
                ring.reserve(stages, step + 1 - i % 2)
            a_place, b_place = tiles.operand_at(space, tile, k, "a", F), tiles.operand_at(space, tile, k, "b", F)
            slot = ring.reserve(stages, step)
            mbarrier.expect(stages.full.index(slot), A_BYTES + B_BYTES)
            if a.tiles is not None:
                copy(a.tiles, tile, a_place, space, stages, slot, 0, F)
            if b.tiles is not None:
                copy(b.tiles, tile, b_place, space, stages, slot, 1, F)
            if a.tiles is None:
                gather(a, sources, tile.row if F.a_transposed else k, stages.buffers[0].index(slot))
            if b.tiles is None:
                gather(b, sources, tile.column, stages.buffers[1].index(slot))
            if GATHERS:  # each thread arrives when its own copies have landed
                async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)
            if F.source == "ragged_depth":  # a step ahead, to hide the indices' latency
                sources = gathered_rows(a, b, tile, k + F.depth, F)
            step += 1
        if given(pre):
            for i in range(F.columns // 64):
                copy_pre(pre, tile, tile.column + 64 * i, stages, ring.reserve(stages, step), GATHERS, F)
                step += 1


@gluon.jit
def copy(
    source: gl.base_value,
    tile: Tile,
    place: gl.tuple,
    space: Space,
    stages: Ring,
    slot: gl.tensor,
    SIDE: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """A step of A (side 0) or B. A gate's two halves of B land side by side."""
    HALVES: gl.constexpr = F.columns // F.width if SIDE == 1 else 1
    K_IS_ROWS: gl.constexpr = not F.b_transposed if SIDE == 1 else F.a_transposed
    inner, across, k = place
    blocks = as_blocks(stages.buffers[SIDE], source, F.stages * HALVES)
    for half in gl.static_range(HALVES):
        row, column = (k, across + half * space.n) if K_IS_ROWS else (across + half * space.n, k)
        if F.source == "ragged_depth":
            coordinates = descriptors.bounded((), row, tile.k_end, column)
        else:
            coordinates = descriptors.broadcasting(source, tile.outer, inner, row, column)
        tma_load(source, coordinates, stages.full.index(slot), blocks.index(slot * HALVES + half))


@gluon.jit
def pre_block(
    pre: gl.tuple, stages: Ring, slot: gl.tensor, consumer: gl.tensor, HALF: gl.constexpr, F: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The backward epilogue's pre-activation comes through the ring too, as one more step for every 64 columns.

    This is a consumer's 64 x 64 block of such a step: the first half takes A's place, and the second B's.
    """
    EACH: gl.constexpr = (F.rows if HALF == 0 else F.columns) // 64
    return as_blocks(stages.buffers[HALF], pre[HALF], F.stages * EACH).index(slot * EACH + consumer)


@gluon.jit
def copy_pre(
    pre: gl.tuple, tile: Tile, column: gl.tensor, stages: Ring, slot: gl.tensor, GATHERS: gl.constexpr, F: gl.constexpr
) -> None:
    full = stages.full.index(slot)
    mbarrier.expect(full, F.halves * F.rows * 128)
    for half in gl.static_range(F.halves):
        for consumer in gl.static_range(F.rows // 64):
            block = pre_block(pre, stages, slot, consumer, half, F)
            tma_load(pre[half], (tile.row + 64 * consumer, column), full, block)
    if GATHERS:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def gathered_rows(a: Operand, b: Operand, tile: Tile, k: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """The rows to gather for the step at `k`, or -1 for those outside the group."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, GATHER_LAYOUT)
    if a.gather is None and b.gather is None:
        return gl.to_tensor(0)
    elif F.source == "ragged_rows":
        rows = tile.row + gl.arange(0, F.rows, LAYOUT)
        return gl.load(a.gather + rows, rows < tile.row_end, other=-1)
    else:
        rows = k + gl.arange(0, F.depth, LAYOUT)
        return gl.load((b.gather if a.gather is None else a.gather) + rows, rows < tile.k_end, other=-1)


@gluon.jit
def gather(operand: Operand, rows: gl.tensor, column: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    """What lies outside arrives as zeros."""
    columns = gl.multiple_of(column, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, GATHER_LAYOUT))
    pointers = operand.pointer + rows[:, None] * operand.row_stride + columns[None, :]
    async_load(buffer, pointers, (rows >= 0)[:, None] & (columns < operand.columns)[None, :], ".cg")
