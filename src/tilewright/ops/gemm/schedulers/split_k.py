"""Dense tiles with K cut into parts, each a work tile. `epilogues.partial_sums` keeps their sums and adds them up."""

import triton
import triton.language as tl

from tilewright.ops.gemm.schedulers import Scheduler, WorkTile, dense, over
from tilewright.ops.gemm.schedulers.decompositions import SplitK


def divided(work: Scheduler, split: SplitK) -> Scheduler:
    return work._replace(items=split.items(work.tiles), decomposition=split, tile_at=tile_at)


@triton.jit
def tile_at(work: Scheduler, index: tl.tensor, CONFIG: tl.constexpr) -> WorkTile:
    """The work tile with this index.

    They come in three runs: the whole last parts, the full-length parts, and the pieces of the other last parts.
    """
    split = work.decomposition
    last = (split.parts - 1) * split.steps
    full = index - split.whole
    piece = full - (split.parts - 1) * work.tiles
    if full < 0:
        tile, first, steps = index, last, split.steps
    elif piece < 0:
        tile, first, steps = full % work.tiles, full // work.tiles * split.steps, split.steps
    else:
        cut = work.tiles - split.whole
        tile = split.whole + piece % cut
        first, steps = last + piece // cut * split.piece_steps, split.piece_steps
    whole = dense.tile_at(work, tile, CONFIG)
    return over(whole, first * CONFIG.block_k, tl.minimum((first + steps) * CONFIG.block_k, work.k), CONFIG)


@triton.jit
def parts_of(work: Scheduler, tile: tl.tensor) -> tl.tensor:
    return work.decomposition.parts - 1 + tl.where(tile < work.decomposition.whole, 1, work.decomposition.pieces)


@triton.jit
def item_of_part(work: Scheduler, tile: tl.tensor, part: tl.tensor) -> tl.tensor:
    """The reverse of `tile_at`, with a tile's parts numbered along K."""
    full, whole = work.decomposition.parts - 1, work.decomposition.whole
    piece = full * work.tiles + (part - full) * (work.tiles - whole) + tile
    return tl.where(part < full, whole + part * work.tiles + tile, tl.where(tile < whole, tile, piece))
