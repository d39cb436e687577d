"""An FP8 operand. TMA copies its values, and the producer's threads its scales: a group may start at any row."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import Source, tiled
from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.scales import BLOCK
from tilewright.ops.gemm.kernels.schedulers import Scheduler, WorkTile
from tilewright.runtime.gluon_compat import async_load

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


def source(values: Source, factors: Tensor) -> Source:
    return values._replace(state=(values.state, scales.scales_of(factors)), fetch=fetch, by_threads=True)


def stage_bytes(rows: int, columns: int, scale_rows: int) -> int:
    return 4 * (rows + columns // scale_rows) if scale_rows else 0


@gluon.jit
def buffers(CONFIG: gl.constexpr) -> gl.tuple:
    """A's scales for each consumer, and B's for each block of columns."""
    A_SHAPE: gl.constexpr = [CONFIG.stages * CONFIG.consumers, CONFIG.rows // CONFIG.consumers]
    B_SHAPE: gl.constexpr = [CONFIG.stages * CONFIG.columns // BLOCK, BLOCK // CONFIG.scale_rows]
    return gl.allocate_shared_memory(gl.float32, A_SHAPE, FLAT), gl.allocate_shared_memory(gl.float32, B_SHAPE, FLAT)


@gluon.jit
def fetch(
    state: gl.tuple,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    work: Scheduler,
    stages: Pipeline,
    slot: gl.tensor,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    tiled.fetch(state[0], ahead, tile, place, work, stages, slot, SIDE, CONFIG)
    inner, across, k = place
    buffer = stages.buffers[2 + SIDE]
    PARTS: gl.constexpr = buffer.shape[0] // CONFIG.stages
    apart = buffer.shape[1] if SIDE == 0 else work.n if CONFIG.width < CONFIG.columns else BLOCK
    for i in gl.static_range(PARTS):
        rows = across + i * apart + gl.arange(0, buffer.shape[1], BY_LANE)
        pointers, inside = scales.addresses(state[1], inner, k // BLOCK, rows)
        async_load(buffer.index(slot * PARTS + i), pointers, inside)
