"""An operand that TMA copies a tile at a time."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import descriptors
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Source
from tilewright.ops.gemm.kernels.product import Config
from tilewright.ops.gemm.kernels.schedulers import Scheduler, WorkTile
from tilewright.runtime.arguments import Constant
from tilewright.runtime.gluon_compat import as_blocks, tma_load


def source(stored: Tensor, box: tuple[int, int], boxes: int, config: Config) -> Source:
    """`stored` is the operand or its transpose, whichever is row-major. A step takes `boxes` copies."""
    tiles = (
        descriptors.describe_bounded(stored[0, 0], box) if config.ragged == "k" else descriptors.describe(stored, box)
    )
    return Source(tiles, look_ahead, fetch, Constant(boxes * box[0] * box[1] * stored.element_size()))


@gluon.jit
def look_ahead(tiles: gl.base_value, tile: WorkTile, k: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return gl.to_tensor(0)


@gluon.jit
def fetch(
    tiles: gl.base_value,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    work: Scheduler,
    stages: Pipeline,
    slot: gl.tensor,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A gate's two halves of B land side by side."""
    HALVES: gl.constexpr = CONFIG.columns // CONFIG.width if SIDE == 1 else 1
    K_IS_ROWS: gl.constexpr = not CONFIG.b_transposed if SIDE > 0 else CONFIG.a_transposed
    inner, across, k = place
    EACH: gl.constexpr = stages.buffers[SIDE].numel // CONFIG.stages // tiles.block_type.numel
    blocks = as_blocks(stages.buffers[SIDE], tiles, CONFIG.stages * EACH)
    for half in gl.static_range(HALVES):
        row, column = (k, across + half * work.n) if K_IS_ROWS else (across + half * work.n, k)
        if CONFIG.ragged == "k":
            coordinates = descriptors.bounded((), row, tile.k_end, column)
        else:
            coordinates = descriptors.broadcasting(tiles, tile.outer, inner, row, column)
        tma_load(tiles, coordinates, stages.full.index(slot), blocks.index(slot * EACH + half))
