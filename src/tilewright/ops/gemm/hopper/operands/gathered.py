"""An operand whose rows four warps gather with `cp.async`: SonicMoE's fused gather."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Source
from tilewright.ops.gemm.kernels.schedulers import Scheduler, WorkTile
from tilewright.runtime.arguments import Constant, Size, strided
from tilewright.runtime.gluon_compat import async_load
from tilewright.runtime.types import Int, Pointer

LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


class Rows(NamedTuple):
    pointer: Pointer
    stride: Int
    columns: Int
    gather: Pointer


def source(stored: Tensor, gather: Tensor) -> Source:
    rows = Rows(stored, strided(stored).strides[2], Size(stored.shape[3]), gather)
    return Source(rows, look_ahead, fetch, Constant(0), by_threads=True)


@gluon.jit
def look_ahead(rows: Rows, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The rows to gather, or -1 for those outside the group."""
    if CONFIG.ragged == "m":
        indices = tile.row + gl.arange(0, CONFIG.rows, gl.SliceLayout(1, LAYOUT))
        return gl.load(rows.gather + indices, indices < tile.row_end, other=-1)
    else:
        indices = k + gl.arange(0, CONFIG.block_k, gl.SliceLayout(1, LAYOUT))
        return gl.load(rows.gather + indices, indices < tile.k_end, other=-1)


@gluon.jit
def fetch(
    rows: Rows,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    work: Scheduler,
    stages: Pipeline,
    slot: gl.tensor,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """What lies outside arrives as zeros."""
    buffer, first = stages.buffers[SIDE].index(slot), place[2] if CONFIG.ragged == "m" else place[1]
    columns = gl.multiple_of(first, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = rows.pointer + ahead[:, None] * rows.stride + columns[None, :]
    async_load(buffer, pointers, (ahead >= 0)[:, None] & (columns < rows.columns)[None, :], ".cg")
