"""How the two consumers add to `query_sum`, at head sizes 64 and 128.

Each makes its *share* of a block of dQ from both consumers' dS: half of the channels of 64 queries, or half of 128
queries. It leaves that in shared memory for its *assistant*, a warp that has TMA add it, and in an ordered reduction
also sees to the share's semaphore. Atomics from the consumer's own registers would hold up its next product.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from tilewright.gluon import semaphore
from tilewright.gluon.sm90 import layouts, pipeline, roles
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import complete_stores, drain_stores, fence_async_global
from tilewright.ops.attention.kernels import query_sum, walk
from tilewright.ops.attention.kernels.query_sum import QuerySum
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.ops.attention.kernels.walk import Walk
from tilewright.runtime.gluon_compat import barrier, tma_add, tma_store
from tilewright.runtime.types import PerConsumer

LINE = gl.constexpr(32)  # TMA sees the sum as rows of this many elements
EMPTY, FULL = gl.constexpr(1), gl.constexpr(3)  # named barriers, one of each for each consumer's buffer
WARPS = gl.constexpr(5)  # A consumer's four warps and its assistant meet at each barrier.


class Shares(NamedTuple):
    scores: Pipeline  # Each stage has a buffer of dS for each consumer.
    buffers: PerConsumer


@triton.jit
def as_matrix(block: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    shares = block.reshape([2, 4, QUERIES * WIDTH // 1024, 8, 4, 2, 2])
    if QUERIES == 128:
        return shares.permute(0, 1, 5, 3, 2, 4, 6).reshape([QUERIES, WIDTH])
    else:
        return shares.permute(1, 5, 3, 0, 2, 4, 6).reshape([QUERIES, WIDTH])


@gluon.jit
def allocate(dq_sum: QuerySum, DTYPE: gl.constexpr, CONFIG: gl.constexpr) -> Shares:
    """dS needs no `empty` barrier. A consumer writes a block only once the other has published the one before, and
    so is done with the one three back; or two back, if it publishes only at the end of its step."""
    SHAPE: gl.constexpr = [CONFIG.score_stages, 64, CONFIG.queries]
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    full = pipeline.barriers(CONFIG.score_stages, 2)
    scores = gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED), gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED)
    buffers = pipeline.buffer_for(dq_sum.lines, 1), pipeline.buffer_for(dq_sum.lines, 1)
    return Shares(Pipeline(scores, full, full), buffers)


@gluon.jit
def put(shares: Shares, step: gl.tensor, score_grad: gl.tensor, FIRST: gl.constexpr, WARPGROUP: gl.constexpr) -> None:
    if FIRST:  # the last tile's results were staged here
        drain_stores()
        barrier()
    pipeline.peek(shares.scores, step)[WARPGROUP].store(score_grad)


@gluon.jit
def publish(shares: Shares, step: gl.tensor) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(shares.scores.full.index(pipeline.slot_of(shares.scores, step)))


@gluon.jit
def start(shares: Shares, step: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> gl.base_value:
    """The consumer's share of dS^T K."""
    halves = pipeline.peek(shares.scores, step)
    QUERIES: gl.constexpr = halves[0].shape[1]
    WIDTH: gl.constexpr = QUERIES * k.shape[1] // 128
    acc = layouts.zeros(64, WIDTH)
    for i in gl.static_range(2):
        scores = halves[i].slice((QUERIES - 64) * WARPGROUP, 64, dim=1).permute((1, 0))
        keys = k.slice(64 * i, 64).slice((k.shape[1] - WIDTH) * WARPGROUP, WIDTH, dim=1)
        acc = warpgroup_mma(scores, keys, acc, use_acc=i > 0, is_async=True)
    return acc


@gluon.jit
def hand_over(shares: Shares, share: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Stores a share of dQ for the assistant, in the order of the threads, each of which writes 16 bytes at a time."""
    share = share.reshape([4, 2, 8, share.shape[1] // 8, 4, 2]).permute(0, 3, 2, 4, 1, 5)
    roles.sync(EMPTY + WARPGROUP, WARPS)
    shares.buffers[WARPGROUP].index(0).store(share.reshape([share.numel // LINE, LINE]))
    roles.arrive(FULL + WARPGROUP, WARPS)


@gluon.jit
def open_buffer(WARPGROUP: gl.constexpr) -> None:
    roles.arrive(EMPTY + WARPGROUP, WARPS)


@gluon.jit
def add_all(
    dq_sum: QuerySum,
    shares: Shares,
    work: Work,
    tile: WorkTile,
    path: Walk,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    """The assistant adds a tile's shares of dQ to their sums.

    It looks at the next one's semaphore while this one is on its way.
    """
    buffer, seen = shares.buffers[WARPGROUP].index(0), 0
    number, turn = share_at(dq_sum, work, tile, path, 0, CONFIG, WARPGROUP)
    for i in range(path.steps):
        if CONFIG.in_order and seen < turn:
            semaphore.acquire(dq_sum.semaphores + number, turn)
        if CONFIG.in_order:
            fence_async_global()
        roles.sync(FULL + WARPGROUP, WARPS)
        fence_async_shared()
        if CONFIG.in_order and turn == 0:
            tma_store(dq_sum.lines, (number * buffer.shape[0], 0), buffer)
        else:
            tma_add(dq_sum.lines, (number * buffer.shape[0], 0), buffer)
        following, turn = share_at(dq_sum, work, tile, path, gl.minimum(i + 1, path.steps - 1), CONFIG, WARPGROUP)
        drain_stores()
        open_buffer(WARPGROUP)
        if CONFIG.in_order:
            seen = semaphore.try_acquire(dq_sum.semaphores + following)
            complete_stores()
            semaphore.release(dq_sum.semaphores + number, tile.block + 1)
        number = following


@gluon.jit
def share_at(
    dq_sum: QuerySum,
    work: Work,
    tile: WorkTile,
    path: Walk,
    i: gl.tensor,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The number of a step's share, and what its semaphore must have reached."""
    head, block, _masked = walk.visit(work, tile, path, gl.to_tensor(i), CONFIG)
    number = query_sum.block_number(dq_sum, work, tile, head, block, CONFIG).to(gl.int32) * 2 + WARPGROUP
    return number, gl.where(query_sum.is_first(work, tile, block, CONFIG), 0, tile.block)
