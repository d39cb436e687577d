"""A `b` of 192 columns. Tile sides are powers of two, so it comes in two pieces, each with its own accumulator."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Source, tiled
from tilewright.ops.gemm.kernels.product import Config
from tilewright.ops.gemm.kernels.schedulers import Scheduler, WorkTile
from tilewright.runtime.arguments import Constant

COLUMNS, WIDTHS = 192, (128, 64)


def source(stored: Tensor, config: Config) -> Source:
    boxes = [(n, config.block_k) if config.b_transposed else (config.block_k, n) for n in WIDTHS]
    tiles = tuple(tiled.source(stored, box, 1, config).state for box in boxes)
    return Source(tiles, tiled.look_ahead, fetch, Constant(COLUMNS * config.block_k * stored.element_size()))


@gluon.jit
def fetch(
    tiles: gl.tuple,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    work: Scheduler,
    stages: Pipeline,
    slot: gl.tensor,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    inner, across, k = place
    for i in gl.static_range(2):
        tiled.fetch(tiles[i], ahead, tile, (inner, across + i * CONFIG.pieces[0], k), work, stages, slot, 1 + i, CONFIG)
