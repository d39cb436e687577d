"""The GEMM main loop in plain Triton: one program for each work tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.gemm.epilogues import EpilogueParams, Place, finish_now
from tilewright.ops.gemm.matrices import Span
from tilewright.ops.gemm.schedulers import Scheduler, WorkTile, over
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Function, Int, Pointer, State


class Source(NamedTuple):
    pointer: Pointer
    strides: tuple[Int, ...]
    gather: Pointer
    gathers_k: bool
    state: State  # What the operand's number format needs beside the values, such as scales.


class Sources(NamedTuple):
    """The operands of one segment of K."""

    a: Source
    b: tuple[Source, ...]
    span: Span
    add_step: Function  # The number format's step, from `formats`.


@triton.jit
def gemm_kernel(segments: tl.tuple, epilogue: EpilogueParams, work: Scheduler, CONFIG: tl.constexpr) -> None:
    SUM: tl.constexpr = tl.float64 if segments[0].a.pointer.dtype.element_ty == tl.float64 else tl.float32
    item, zero = tl.program_id(0), 0
    if item < work.item_count(work, CONFIG):
        tile, sums = work.tile_at(work, item, CONFIG), ()
        for _ in tl.static_range(CONFIG.halves):
            sums += (tl.zeros([CONFIG.rows, CONFIG.width], SUM),)
        for i in tl.static_range(count_of(segments)):
            sums = accumulate(sums, segments[i], work, part_in(segments[i].span, tile, CONFIG), CONFIG)
        rows, columns = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.width)[None, :]
        finish_now(epilogue, sums, item, Place(tile, zero, zero, rows, columns, work.n), None, CONFIG)


@triton.jit
def part_in(span: Span, tile: WorkTile, CONFIG: tl.constexpr) -> WorkTile:
    """The work tile's stretch of K within a segment, counted from that segment's start."""
    if given(span.length):
        return over(tile, tl.maximum(tile.k - span.start, 0), tl.minimum(tile.k_end - span.start, span.length), CONFIG)
    else:
        return tile


@triton.jit
def accumulate(sums: tl.tuple, segment: Sources, work: Scheduler, tile: WorkTile, CONFIG: tl.constexpr) -> tl.tuple:
    rows, columns = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.width)[None, :]
    for step in range(tl.maximum(tile.steps, 1)):  # A loop that may be skipped makes ptxas serialize wgmma.
        ks = tile.k + step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)
        a_inside = (tile.row + rows < tile.row_end) & (ks[None, :] < tile.k_end)
        b_inside = (ks[:, None] < tile.k_end) & (tile.column + columns < work.n)
        left = addresses(segment.a, tile, work.a_at(work, tile, ks[None, :], CONFIG), rows, 0)
        left, added = tl.load(left, a_inside, other=0.0), ()
        for half in tl.static_range(CONFIG.halves):
            right = addresses(segment.b[half], tile, work.b_at(work, tile, ks[:, None], CONFIG), columns, 1)
            tiles = left, tl.load(right, b_inside, other=0.0)
            added += (segment.add_step(sums[half], tiles, segment.a.state, segment.b[half].state, tile, step, CONFIG),)
        sums = added
    return sums


@triton.jit
def addresses(source: Source, tile: WorkTile, place: tl.tuple, within: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """`within` counts the tile's rows of A (side 0) or columns of B, and is shaped to broadcast against the ks."""
    inner, across, along = place
    across += within
    if source.gathers_k:
        along = tl.load(source.gather + along, along < tile.k_end, other=0)
    elif source.gather is not None:
        across = tl.load(source.gather + across, across < tile.row_end, other=0)
    rows, columns = (across, along) if SIDE == 0 else (along, across)
    start = source.pointer + tile.outer * source.strides[0] + inner * source.strides[1]
    return start + rows * source.strides[2] + columns * source.strides[3]
