"""dQ at head size 128 as a float32 sum in global memory, which every tile of keys adds to with atomics.

The order of those additions varies from run to run, unless `ordered_reduction` fixes it. Each consumer makes a 64 x 64
share of a block of dQ from both consumers' dS, and adds it straight from its registers. The sum is laid out in the
order of the threads, so that each atomic covers 16 bytes; a last kernel undoes that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from tilewright.gluon.sm90 import layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores
from tilewright.ops.attention.hopper import ordered_reduction
from tilewright.ops.attention.kernels import planning, scheduler, softmax
from tilewright.ops.attention.kernels.scheduler import Config, Sequence, View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.types import Int, Pointer

SHARE = tl.constexpr(64 * 64)


class QuerySum(NamedTuple):
    pointer: Pointer  # [H, blocks, 2 shares, 4096]
    blocks: Int
    semaphores: Pointer  # [H, blocks, 2 shares] the flags of `ordered_reduction`, or None


class Pending(NamedTuple):
    """A block of dQ that a consumer has yet to add to."""

    head: Int
    block: Int


def allocate(plan: Plan, work: Work, config: Config) -> QuerySum:
    blocks = (
        work.q_len // config.queries + work.sequences + 1
        if config.packed
        else work.sequences * cdiv(work.q_len, config.queries)
    )
    shape = work.heads, blocks, 2, SHARE.value
    if config.in_order:
        return QuerySum(plan.empty(shape, torch.float32), blocks, plan.zeros(shape[:3], torch.int32))
    return QuerySum(plan.zeros(shape, torch.float32), blocks, None)


def convert(plan: Plan, t: Tensors, options: Options, config: Config, total: QuerySum, rows: Rows, out: Tensor) -> None:
    unmasked = (
        Tensors(t.q, t.k, t.v, cu_q=t.cu_q, cu_k=t.cu_k, seed=t.seed),
        options._replace(left=None, right=None, softcap=None, extra_names="", extra_numbers=()),
    )
    work, config = planning.work_of(plan, *unmasked, Config(config.queries, config.keys))
    plan.launch(convert_kernel, work.tiles, work._replace(together=1), total, rows, planning.view(out), config)


@triton.jit
def block_number(
    total: QuerySum, work: Work, sequence: Sequence, head: tl.tensor, block: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.packed:  # one spare block for each sequence leaves room for its ragged end
        first = sequence.q_start // CONFIG.queries + sequence.index
    else:
        first = sequence.index * tl.cdiv(work.q_len, CONFIG.queries)
    return head * total.blocks + first + block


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
    halves, total = pipeline.peek(scores, step), layouts.zeros(64, 64)
    for i in gl.static_range(2):
        keys = k.slice(64 * i, 64).slice(64 * WHO, 64, dim=1)
        total = warpgroup_mma(halves[i].permute((1, 0)), keys, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def share_number(
    total: QuerySum, work: Work, tile: WorkTile, pending: Pending, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> gl.tensor:
    return block_number(total, work, tile.sequence, pending.head, pending.block, CONFIG).to(gl.int64) * 2 + WHO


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
    share = share.reshape([4, 2, 8, 8, 4, 2]).permute(0, 3, 2, 4, 1, 5).reshape([SHARE])  # no value leaves its thread
    at = (
        total.pointer
        + share_number(total, work, tile, pending, CONFIG, WHO) * SHARE
        + gl.arange(0, SHARE, share.type.layout)
    )
    if CONFIG.in_order:
        ordered_reduction.add(at, share, ordered_reduction.is_first(work, tile, pending.block, CONFIG), WHO)
    else:
        gl.atomic_add(at, share, sem="relaxed")


@triton.jit
def convert_kernel(work: Work, total: QuerySum, rows: Rows, out: View, CONFIG: tl.constexpr) -> None:
    if tl.program_id(0) < scheduler.tile_count(work, CONFIG):
        tile = scheduler.tile_at(work, tl.program_id(0), CONFIG)
        block = block_number(total, work, tile.sequence, tile.head, tile.block, CONFIG).to(tl.int64)
        shares = tl.load(total.pointer + block * 2 * SHARE + tl.arange(0, 2 * SHARE)).reshape([2, 4, 8, 8, 4, 2, 2])
        values = shares.permute(1, 5, 3, 0, 2, 4, 6).reshape([64, 128])
        if total.semaphores is not None:  # a block that no tile visited was never written
            values = tl.where(tl.load(total.semaphores + block * 2) == 0, 0.0, values)
        queries, columns = (
            tile.block * CONFIG.queries + tl.arange(0, CONFIG.queries)[:, None],
            tl.arange(0, 128)[None, :],
        )
        values *= softmax.gradient_factor(work, rows, work.score.scale)
        scheduler.store(out, tile.sequence, tile.head, queries, columns, values, False)
