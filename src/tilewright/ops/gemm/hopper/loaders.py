"""The loading side of the GEMM: each operand comes through the copy engine, or has its rows gathered by four warps."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tilewright.ops.gemm import tiles
from tilewright.ops.gemm.tiles import Space, Tile
from tilewright.sm90 import descriptors, ring
from tilewright.sm90.compat import as_blocks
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
def load(a: Operand, b: Operand, stages: Ring, space: Space, F: gl.constexpr) -> None:
    HALVES: gl.constexpr = F.columns // F.width
    A_BYTES: gl.constexpr = 0 if a.tiles is None else 2 * F.rows * F.depth
    B_BYTES: gl.constexpr = 0 if b.tiles is None else 2 * F.columns * F.depth
    step = 0
    for item in range(gl.program_id(0), tiles.item_count(space, F), gl.num_programs(0)):
        tile = tiles.item_at(space, item, F)
        sources = gathered_rows(a, b, tile, tile.k, F)
        for i in range(tile.steps):
            k = tile.k + i * F.depth
            slot = ring.reserve(stages, step)
            full = stages.full.index(slot)
            mbarrier.expect(full, A_BYTES + B_BYTES)
            if a.tiles is not None:
                copy(a.tiles, tile, tile.row, k, stages.buffers[0], slot, full, 1, F.a_transposed, F)
            if b.tiles is not None:
                for half in gl.static_range(HALVES):
                    column = tile.column + half * space.n
                    copy(
                        b.tiles,
                        tile,
                        column,
                        k,
                        stages.buffers[1],
                        slot * HALVES + half,
                        full,
                        HALVES,
                        not F.b_transposed,
                        F,
                    )
            if a.tiles is None:
                gather(a, sources, tile.row if F.a_transposed else k, stages.buffers[0].index(slot), full)
            if b.tiles is None:
                gather(b, sources, tile.column, stages.buffers[1].index(slot), full)
            if F.source == "ragged_depth":  # a step ahead, to hide the indices' latency
                sources = gathered_rows(a, b, tile, k + F.depth, F)
            step += 1


@gluon.jit
def copy(
    source: gl.base_value,
    tile: Tile,
    across: gl.tensor,
    k: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    index: gl.tensor,
    full: gl.shared_memory_descriptor,
    PER_STAGE: gl.constexpr,
    K_IS_ROWS: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """One block, which starts at `across` on the operand's other axis. A gate's two halves land side by side."""
    if F.source == "ragged_depth":
        coordinates = descriptors.bounded((), k, tile.k_end, across)
    elif K_IS_ROWS:
        coordinates = descriptors.broadcasting(source, tile.outer, tile.inner, k, across)
    else:
        coordinates = descriptors.broadcasting(source, tile.outer, tile.inner, across, k)
    blocks = as_blocks(buffer, source, F.stages * PER_STAGE)
    tma.async_copy_global_to_shared(source, coordinates, full, blocks.index(index))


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
def gather(
    operand: Operand,
    rows: gl.tensor,
    column: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
) -> None:
    """What lies outside arrives as zeros. Each thread arrives on `full` when its own copies have landed."""
    columns = gl.multiple_of(column, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, GATHER_LAYOUT))
    pointers = operand.pointer + rows[:, None] * operand.row_stride + columns[None, :]
    async_copy.async_copy_global_to_shared(
        buffer, pointers, (rows >= 0)[:, None] & (columns < operand.columns)[None, :], ".cg"
    )
    async_copy.mbarrier_arrive(full, increment_count=False)
