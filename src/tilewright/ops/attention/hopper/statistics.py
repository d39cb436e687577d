"""The numbers that come with each query to a tile of keys. They share the slots and barriers of Q's ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import score
from tilewright.ops.attention.job import Job, Sequence
from tilewright.ops.attention.softmax import Rows
from tilewright.sm90 import layouts, ring
from tilewright.sm90.compat import async_load, barrier
from tilewright.sm90.ring import Ring

SHIFT, LOG_SUM, DELTA, START, END = map(gl.constexpr, range(5))  # the planes; the last two only if `F.planes` is 5
IN_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def allocate(F: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [F.first_stages * F.planes, F.queries]
    return gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def store_limits(
    planes: gl.shared_memory_descriptor,
    queries: Ring,
    step: gl.tensor,
    job: Job,
    sequence: Sequence,
    query: gl.tensor,
    F: gl.constexpr,
) -> None:
    """Call before Q is fetched. A consumer's thread has 16 queries, and not the registers to work out their limits."""
    limits = score.limits_of(job, sequence, query + gl.arange(0, F.queries, IN_ONE_WARP))
    slot = ring.reserve(queries, step)
    for i in gl.static_range(2):
        planes.index(slot * F.planes + START + i).store(limits[i].to(gl.float32, bitcast=True))
    barrier()


@gluon.jit
def copy(
    planes: gl.shared_memory_descriptor,
    queries: Ring,
    step: gl.tensor,
    job: Job,
    rows: Rows,
    sequence: Sequence,
    head: gl.tensor,
    query: gl.tensor,
    F: gl.constexpr,
) -> None:
    """Call after Q is fetched. The statistics are not aligned as the copy engine would need."""
    slot, within = ring.slot_of(queries, step), gl.arange(0, F.queries, IN_ONE_WARP)
    first, inside = jobs.row_numbers(job, sequence, head, query, F), within < sequence.q_len - query
    sources = rows.stats + first, rows.stats + rows.count + first, rows.delta + first
    for i in gl.static_range(3):
        async_load(planes.index(slot * F.planes + i), sources[i] + within, inside)
    async_copy.mbarrier_arrive(queries.full.index(slot), increment_count=False)


@gluon.jit
def read(
    planes: gl.shared_memory_descriptor, queries: Ring, step: gl.tensor, PLANE: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    """One row, to go with scores of keys by queries."""
    plane = planes.index(ring.slot_of(queries, step) * F.planes + PLANE)
    values = plane.load(gl.SliceLayout(0, layouts.mma_layout(F.queries)))[None, :]
    return values if PLANE < START else values.to(gl.int32, bitcast=True)
