"""Brings the tiles that an epilogue will read into L2 while the main loop still runs.

They come through the pipeline only after the last step of K. All SMs would then ask DRAM at once, and wait for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.gemm.hopper.operands import LookAhead, tiled
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.arguments import strided
from tilewright.runtime.types import Int, Pointer

LEAD = gl.constexpr(6)  # It ends this many steps before the last.
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
LINE = gl.constexpr(64)  # A line of the cache holds this many elements.
TO_L2 = gl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")


class Matrix(NamedTuple):
    pointer: Pointer
    stride: Int
    columns: Int


def look_ahead(matrices: Sequence[Tensor]) -> LookAhead:
    """They have the result's shape, and contiguous rows."""
    return LookAhead(tuple(Matrix(x, strided(x).strides[0], x.shape[1]) for x in matrices), tiled.nothing, warm)


@gluon.jit
def warm(matrices: gl.tuple, ahead: gl.tensor, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """In each of a few steps, every lane takes one row."""
    turn = (tile.k_end - k) // CONFIG.block_k - LEAD
    if (turn >= 0) & (turn < CONFIG.rows // 32):
        rows = gl.minimum(tile.row + 32 * turn + gl.arange(0, 32, LANES), tile.row_end - 1)
        for i in gl.static_range(len(matrices)):
            for column in range(tile.column, gl.minimum(tile.column + CONFIG.columns, matrices[i].columns), LINE):
                places = matrices[i].pointer + rows * matrices[i].stride + column
                gl.inline_asm_elementwise(TO_L2, "=r,l", [places], gl.int32, is_pure=False, pack=1)
    return ahead
