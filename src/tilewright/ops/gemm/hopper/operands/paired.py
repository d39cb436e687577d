"""A `b` that is two matrices, as a gated MLP keeps its weights: side by side before a gate, or one below the other."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import descriptors
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Source, tiled
from tilewright.ops.gemm.kernels.product import Config
from tilewright.ops.gemm.kernels.schedulers import Scheduler, WorkTile
from tilewright.runtime.gluon_compat import as_blocks, tma_load


def source(first: Tensor, second: Tensor, box: tuple[int, int], boxes: int, config: Config) -> Source:
    alone = tiled.source(first, box, boxes, config)
    return alone._replace(state=(alone.state, descriptors.describe(second, box)), fetch=fetch)


@gluon.jit
def fetch(
    pair: gl.tuple,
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
    if CONFIG.width < CONFIG.columns:
        blocks = as_blocks(stages.buffers[SIDE], pair[0], 2 * CONFIG.stages)
        row, column = (across, k) if CONFIG.b_transposed else (k, across)
        for half in gl.static_range(2):
            tma_load(pair[half], (0, 0, row, column), stages.full.index(slot), blocks.index(2 * slot + half))
    elif k < work.k // 2:
        tiled.fetch(pair[0], ahead, tile, place, work, stages, slot, SIDE, CONFIG)
    else:
        tiled.fetch(pair[1], ahead, tile, (inner, across, k - work.k // 2), work, stages, slot, SIDE, CONFIG)
