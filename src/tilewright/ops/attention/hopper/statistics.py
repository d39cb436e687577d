"""The numbers that come with each query to a tile of keys. They share the slots and barriers of Q's pipeline."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.gluon.sm90 import layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.attention.kernels import scheduler, score
from tilewright.ops.attention.kernels.block import Block
from tilewright.ops.attention.kernels.scheduler import Sequence, Work
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.runtime.gluon_compat import async_load, barrier

# These number the planes. The last two exist only if `CONFIG.planes` is 5.
ROW_MAX, LOG_SUM, DELTA, START, END = map(gl.constexpr, range(5))
IN_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def allocate(CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [CONFIG.q_stages * CONFIG.planes, CONFIG.queries]
    return gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def store_limits(
    planes: gl.shared_memory_descriptor,
    queries: Pipeline,
    step: gl.tensor,
    work: Work,
    sequence: Sequence,
    query: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Call before Q is fetched. A consumer's thread has 16 queries, and not the registers to work out their limits."""
    limits = score.limits_of(work, sequence, query + gl.arange(0, CONFIG.queries, IN_ONE_WARP))
    slot = pipeline.reserve(queries, step)
    for i in gl.static_range(2):
        planes.index(slot * CONFIG.planes + START + i).store(limits[i].to(gl.float32, bitcast=True))
    barrier()


@gluon.jit
def copy(
    planes: gl.shared_memory_descriptor,
    queries: Pipeline,
    step: gl.tensor,
    work: Work,
    rows: Rows,
    sequence: Sequence,
    head: gl.tensor,
    query: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Call after Q is fetched. The statistics are not aligned as TMA would need."""
    slot, within = pipeline.slot_of(queries, step), gl.arange(0, CONFIG.queries, IN_ONE_WARP)
    first, inside = scheduler.row_numbers(work, sequence, head, query, CONFIG), within < sequence.q_len - query
    sources = rows.stats + first, rows.stats + (first + rows.count), rows.delta + first
    for i in gl.static_range(3):
        async_load(planes.index(slot * CONFIG.planes + i), sources[i] + within, inside)
    async_copy.mbarrier_arrive(queries.full.index(slot), increment_count=False)


@gluon.jit
def read(
    planes: gl.shared_memory_descriptor, queries: Pipeline, step: gl.tensor, PLANE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Reads one of the queries' statistics as a row, to go with scores of keys by queries."""
    plane = planes.index(pipeline.slot_of(queries, step) * CONFIG.planes + PLANE)
    values = plane.load(gl.SliceLayout(0, layouts.mma_layout(CONFIG.queries)))[None, :]
    return values if PLANE < START else values.to(gl.int32, bitcast=True)


@gluon.jit
def hidden_less_max(
    planes: gl.shared_memory_descriptor,
    queries: Pipeline,
    step: gl.tensor,
    work: Work,
    block: Block,
    scores: gl.tensor,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    if CONFIG.planes > START:
        start, end = read(planes, queries, step, START, CONFIG), read(planes, queries, step, END, CONFIG)
        scores = score.hide_outside(work, block, scores, start, end)
    else:
        scores = score.hide(work, block, scores)
    return scores - read(planes, queries, step, ROW_MAX, CONFIG)
