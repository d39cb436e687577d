"""How the two consumers add to `query_sum`, at head sizes 64 and 128.

Each makes its *share* of a block of dQ, half of the channels, from both consumers' dS. It adds that straight from its
registers, with atomics that each cover 16 bytes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from tilewright.gluon.sm90 import layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores
from tilewright.ops.attention.hopper import ordered_reduction
from tilewright.ops.attention.kernels import query_sum
from tilewright.ops.attention.kernels.query_sum import QuerySum
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.types import Int


class Pending(NamedTuple):
    """A block of dQ that a consumer has yet to add to."""

    head: Int
    block: Int


@triton.jit
def as_matrix(block: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return block.reshape([2, 4, WIDTH // 16, 8, 4, 2, 2]).permute(1, 5, 3, 0, 2, 4, 6).reshape([QUERIES, WIDTH])


@gluon.jit
def score_pipeline(DTYPE: gl.constexpr, CONFIG: gl.constexpr) -> Pipeline:
    """Three blocks of each consumer's dS: the one being written, and the two that the other may still be reading."""
    SHAPE: gl.constexpr = [3, 64, CONFIG.queries]
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    full = pipeline.barriers(3, 2)
    return Pipeline(
        (gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED), gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED)),
        full,
        full,
    )


@gluon.jit
def put(scores: Pipeline, step: gl.tensor, score_grad: gl.tensor, FIRST: gl.constexpr, WHO: gl.constexpr) -> None:
    if FIRST:  # the last tile's results were staged here
        drain_stores()
        barrier()
    pipeline.peek(scores, step)[WHO].store(score_grad)


@gluon.jit
def publish(scores: Pipeline, step: gl.tensor) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(scores.full.index(pipeline.slot_of(scores, step)))


@gluon.jit
def start(scores: Pipeline, step: gl.tensor, k: gl.shared_memory_descriptor, WHO: gl.constexpr) -> gl.base_value:
    """The consumer's half of the channels of dS^T K."""
    HALF: gl.constexpr = k.shape[1] // 2
    halves, total = pipeline.peek(scores, step), layouts.zeros(64, HALF)
    for i in gl.static_range(2):
        keys = k.slice(64 * i, 64).slice(HALF * WHO, HALF, dim=1)
        total = warpgroup_mma(halves[i].permute((1, 0)), keys, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def share_number(
    total: QuerySum, work: Work, tile: WorkTile, pending: Pending, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> gl.tensor:
    return query_sum.block_number(total, work, tile, pending.head, pending.block, CONFIG) * 2 + WHO


@gluon.jit
def add(
    total: QuerySum,
    work: Work,
    tile: WorkTile,
    pending: Pending,
    share: gl.tensor,
    CONFIG: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    SHARE: gl.constexpr = 32 * total.width
    share = (
        share.reshape([4, 2, 8, total.width // 16, 4, 2]).permute(0, 3, 2, 4, 1, 5).reshape([SHARE])
    )  # no value leaves its thread
    at = (
        total.pointer
        + share_number(total, work, tile, pending, CONFIG, WHO) * SHARE
        + gl.arange(0, SHARE, share.type.layout)
    )
    if CONFIG.in_order:
        ordered_reduction.add(at, share, query_sum.is_first(work, tile, pending.block, CONFIG), WHO)
    else:
        gl.atomic_add(at, share, sem="relaxed")
