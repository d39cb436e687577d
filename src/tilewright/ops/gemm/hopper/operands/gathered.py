"""An operand whose rows four warps gather with `cp.async`: SonicMoE's fused gather."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Destination, LookAhead, Source, tiled
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.arguments import Size, strided
from tilewright.runtime.gluon_compat import async_load
from tilewright.runtime.types import Int, Pointer

LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # Each thread copies 16 bytes.


class Rows(NamedTuple):
    pointer: Pointer
    stride: Int
    columns: Int


def source(stored: Tensor, to: Destination) -> Source:
    return Source(Rows(stored, strided(stored).strides[2], Size(stored.shape[3])), to, fetch, by_threads=True)


def look_ahead(gather: Tensor, k_is_rows: bool) -> LookAhead:
    """The look-ahead that gives the rows to gather, or -1 for those outside the group.

    Along K they change from step to step.
    """
    return LookAhead(gather, of_step, of_next_step) if k_is_rows else LookAhead(gather, of_tile, tiled.unchanged)


@gluon.jit
def of_tile(gather: gl.tensor, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    indices = tile.row + gl.arange(0, CONFIG.rows, gl.SliceLayout(1, LAYOUT))
    return gl.load(gather + indices, indices < tile.row_end, other=-1)


@gluon.jit
def of_step(gather: gl.tensor, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    indices = k + gl.arange(0, CONFIG.block_k, gl.SliceLayout(1, LAYOUT))
    return gl.load(gather + indices, indices < tile.k_end, other=-1)


@gluon.jit
def of_next_step(gather: gl.tensor, ahead: gl.tensor, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return of_step(gather, tile, k, CONFIG)


@gluon.jit
def fetch(
    rows: Rows,
    TO: gl.constexpr,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    stages: Pipeline,
    slot: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """What lies outside arrives as zeros."""
    buffer, first = stages.buffers[TO.buffer].index(slot), place[1] if TO.k_is_rows else place[2]
    columns = gl.multiple_of(first, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = rows.pointer + ahead[:, None] * rows.stride + columns[None, :]
    async_load(buffer, pointers, (ahead >= 0)[:, None] & (columns < rows.columns)[None, :], ".cg")
