"""Tile schedulers: which part of which product a work tile is. Producers and consumers both ask theirs.

Each file has a host half, a subclass of `dense.Dense` that counts the tiles, and a device half, the functions that it
puts into a `Scheduler`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.runtime.arguments import Constant
from tilewright.runtime.types import Bool, Function, Int, State


class Carry(NamedTuple):
    """The functions of a schedule in which a tile's sums pass from one work tile to another, inside the kernel."""

    keeps_next: Function  # takes an index, and tells whether the program goes on with the next instead of fetching
    take: Function  # takes `(item, tile, zeros, WARPGROUP)`, and gives the sums that the work tile starts from
    leave: Function  # takes `(item, sums, WARPGROUP)`, in place of the epilogue of a work tile that ends before K does


class Scheduler(NamedTuple):
    """Says which work tiles a launch has, and where their operands lie.

    Its functions take the scheduler itself first, and `CONFIG` last.
    """

    m: Int
    n: Int
    k: Int
    inner_batches: Int
    raster_group: Int
    tiles: Int  # The result's tiles, not counting those that are cut into halves.
    # The work tiles. They outnumber `tiles` when some are cut, and for ragged rows this is the most that there can be.
    items: Int
    state: State
    item_count: Function
    tile_at: Function  # takes an index, and gives a `WorkTile`
    a_at: Function  # takes a work tile and `k`, a scalar or a tensor of them. Gives where the operand holds that:
    b_at: Function  # its inner batch index, the tile's start on its other axis, and the index along K
    decomposition: State = None  # `split_k` and `stream_k` lay one over a scheduler whose tiles are the dense ones.
    per_fetch: Int = Constant(1)  # A fetch from a persistent kernel's queue takes this many indices.
    carry: Carry | None = None


class WorkTile(NamedTuple):
    outer: Int
    inner: Int  # the batch's second index, or the group
    row: Int
    row_end: Int
    column: Int
    k: Int
    k_end: Int
    steps: Int
    head: Int  # The dense operands' second batch index.
    live: Bool  # false for the rows past the last offset


@triton.jit
def over(tile: WorkTile, k: tl.tensor, k_end: tl.tensor, CONFIG: tl.constexpr) -> WorkTile:
    steps = tl.cdiv(k_end - k, CONFIG.block_k)
    return WorkTile(tile.outer, tile.inner, tile.row, tile.row_end, tile.column, k, k_end, steps, tile.head, tile.live)
