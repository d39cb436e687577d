"""dQ at head size 128 as a float32 sum in global memory, which every tile of keys adds to with atomics.

The order of those additions varies from run to run, unless `query_turns` fixes it. Each consumer makes a 64 x 64 share
of a block of dQ from both consumers' dS, and adds it straight from its registers. The sum is laid out in the order of
the threads, so that each atomic covers 16 bytes; a last kernel undoes that.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import planning, softmax
from tilewright.ops.attention.hopper import query_turns
from tilewright.ops.attention.job import Form, Job, Sequence, Tile, View
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.softmax import Rows
from tilewright.sm90 import layouts, ring
from tilewright.sm90.compat import barrier
from tilewright.sm90.ring import Ring
from tilewright.sm90.store import drain_stores

SHARE = tl.constexpr(64 * 64)


class QuerySum(NamedTuple):
    pointer: Any  # [H, blocks, 2 shares, 4096]
    blocks: Any
    turns: Any  # [H, blocks, 2 shares] the flags of `query_turns`, or None


class Debt(NamedTuple):
    """A block of dQ that a consumer has yet to add to."""

    head: Any
    block: Any


def allocate(plan: Plan, job: Job, form: Form) -> QuerySum:
    blocks = (
        job.q_len // form.queries + job.sequences + 1 if form.packed else job.sequences * cdiv(job.q_len, form.queries)
    )
    shape = job.heads, blocks, 2, SHARE.value
    if form.in_order:
        return QuerySum(plan.empty(shape, torch.float32), blocks, plan.zeros(shape[:3], torch.int32))
    return QuerySum(plan.zeros(shape, torch.float32), blocks, None)


def convert(plan: Plan, t: Tensors, options: Options, form: Form, total: QuerySum, rows: Rows, out: Tensor) -> None:
    unmasked = Tensors(t.q, t.k, t.v, cu_q=t.cu_q, cu_k=t.cu_k, seed=t.seed), options._replace(left=None, right=None)
    job, form = planning.job_of(plan, *unmasked, Form(form.queries, form.keys))
    plan.launch(convert_kernel, job.tiles, job._replace(together=1), total, rows, planning.view(out), form)


@triton.jit
def block_number(
    total: QuerySum, job: Job, sequence: Sequence, head: tl.tensor, block: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    if F.packed:  # one spare block for each sequence leaves room for its ragged end
        first = sequence.q_start // F.queries + sequence.index
    else:
        first = sequence.index * tl.cdiv(job.q_len, F.queries)
    return head * total.blocks + first + block


@gluon.jit
def score_ring(DTYPE: gl.constexpr, F: gl.constexpr) -> Ring:
    """Three blocks of each consumer's dS: the one being written, and the two that the other may still be reading."""
    SHAPE: gl.constexpr = [3, 64, F.queries]
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    full = ring.barriers(3, 2)
    return Ring(
        (gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED), gl.allocate_shared_memory(DTYPE, SHAPE, SWIZZLED)),
        full,
        full,
    )


@gluon.jit
def put(scores: Ring, step: gl.tensor, score_grad: gl.tensor, FIRST: gl.constexpr, WHO: gl.constexpr) -> None:
    if FIRST:  # the last tile's results were staged here
        drain_stores()
        barrier()
    ring.peek(scores, step)[WHO].store(score_grad)


@gluon.jit
def publish(scores: Ring, step: gl.tensor) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(scores.full.index(ring.slot_of(scores, step)))


@gluon.jit
def start(scores: Ring, step: gl.tensor, k: gl.shared_memory_descriptor, WHO: gl.constexpr) -> gl.base_value:
    """The consumer's half of the channels of dS^T K."""
    halves, total = ring.peek(scores, step), layouts.zeros(64, 64)
    for i in gl.static_range(2):
        keys = k.slice(64 * i, 64).slice(64 * WHO, 64, dim=1)
        total = warpgroup_mma(halves[i].permute((1, 0)), keys, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def share_number(total: QuerySum, job: Job, tile: Tile, debt: Debt, F: gl.constexpr, WHO: gl.constexpr) -> gl.tensor:
    return block_number(total, job, tile.sequence, debt.head, debt.block, F).to(gl.int64) * 2 + WHO


@gluon.jit
def add(
    total: QuerySum, job: Job, tile: Tile, debt: Debt, share: gl.tensor, F: gl.constexpr, WHO: gl.constexpr
) -> None:
    share = share.reshape([4, 2, 8, 8, 4, 2]).permute(0, 3, 2, 4, 1, 5).reshape([SHARE])  # no value leaves its thread
    at = total.pointer + share_number(total, job, tile, debt, F, WHO) * SHARE + gl.arange(0, SHARE, share.type.layout)
    if F.in_order:
        query_turns.add(at, share, query_turns.is_first(job, tile, debt.block, F), WHO)
    else:
        gl.atomic_add(at, share, sem="relaxed")


@triton.jit
def convert_kernel(job: Job, total: QuerySum, rows: Rows, out: View, F: tl.constexpr) -> None:
    if tl.program_id(0) < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, tl.program_id(0), F)
        block = block_number(total, job, tile.sequence, tile.head, tile.block, F).to(tl.int64)
        shares = tl.load(total.pointer + block * 2 * SHARE + tl.arange(0, 2 * SHARE)).reshape([2, 4, 8, 8, 4, 2, 2])
        values = shares.permute(1, 5, 3, 0, 2, 4, 6).reshape([64, 128])
        if total.turns is not None:  # a block that no tile visited was never written
            values = tl.where(tl.load(total.turns + block * 2) == 0, 0.0, values)
        queries, columns = tile.block * F.queries + tl.arange(0, F.queries)[:, None], tl.arange(0, 128)[None, :]
        values *= softmax.gradient_factor(job, rows, job.score.scale)
        jobs.store(out, tile.sequence, tile.head, queries, columns, values, False)
