"""The backward pass on Ampere. A program owns keys, and walks over the queries of every head that shares them.

Warps
    Each has a nearly square piece of every product, which reads the least shared memory. So P and dS pass through it.
    dK and dV stay in registers.

Barriers, which the compiler places
    Three a step: before S = Q K^T and dP = dO V^T; before dV += P^T dO and dK += dS^T Q; and before the next Q and dO
    are asked for. Those arrive under dQ = dS K, which is added to `query_sum`. With an ordered reduction, the next
    step's first barrier shows that all have added, and the semaphore may move on.

Shared memory at head size 128: 16 KB each for Q, K, V and dO, and 16 KB for P and dS, so that two programs fit an A100.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewright.gluon import semaphore
from tilewright.gluon.sm80 import copies, mma
from tilewright.gluon.warp import uniform
from tilewright.ops.attention.ampere import tiling, transfers
from tilewright.ops.attention.ampere.transfers import Sources
from tilewright.ops.attention.kernels import delta, planning, query_sum, scheduler, score, softmax, walk
from tilewright.ops.attention.kernels.passes import Destinations
from tilewright.ops.attention.kernels.query_sum import QuerySum
from tilewright.ops.attention.kernels.scheduler import View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.walk import Walk
from tilewright.ops.attention.portable import backward_pass as portable
from tilewright.ops.attention.problem import Backward, Options
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import SharedTile


class Tiles(NamedTuple):
    q: SharedTile
    k: SharedTile
    v: SharedTile
    grad: SharedTile
    bias: SharedTile
    weights: SharedTile
    score_grad: SharedTile


def differentiate(plan: Plan, b: Backward, options: Options, grads: Destinations, rows: Rows) -> None:
    t = b.inputs
    config = tiling.backward_config(plan.target, t, options, grads.five_products)
    dq_sum = None
    if grads.five_products:
        dq_sum = query_sum.allocate(plan, t, config.queries, config.head_size, config.in_order, as_matrix)
    delta.compute(plan, b, options, rows, None if dq_sum is None else dq_sum.to_clear)
    if dq_sum is None:
        portable.launch_kernels(plan, b, options, grads._replace(k=None, v=None), rows, half_precision=True)
    if dq_sum is not None or grads.k is not None or grads.v is not None:
        work, config = planning.work_of(plan, t, options, config, grads.share)
        dk, dv = (None if x is None else planning.view(x) for x in (grads.k, grads.v))
        counter = plan.counter() if config.in_order else None
        arguments = work, counter, transfers.sources_of(plan, t, b.grad), rows, dk, dv, dq_sum, config
        plan.launch(keys_kernel, work.tiles, *arguments, num_warps=config.warps, **planning.COMPILE)
    if dq_sum is not None and grads.q is not None:
        query_sum.convert(plan, t, options, dq_sum, rows, grads.q)


@gluon.jit
def keys_kernel(
    work: Work, counter: gl.tensor, sources: Sources, rows: Rows, dk: View, dv: View, dq: QuerySum, CONFIG: gl.constexpr
) -> None:
    index = gl.program_id(0)
    if CONFIG.in_order:
        index = uniform(gl.atomic_add(counter, 1, sem="relaxed"))
        gl.store(counter, 0, index == gl.num_programs(0) - 1)
    if index < scheduler.tile_count(work, CONFIG):
        tile = scheduler.tile_at(work, index, CONFIG)
        key_total, value_total = walk_over_queries(work, sources, rows, dq, tile, CONFIG)
        write(dk, key_total * softmax.gradient_factor(work, rows, work.score.scale), work, tile, CONFIG)
        write(dv, value_total * softmax.gradient_factor(work, rows, 1.0), work, tile, CONFIG)


@gluon.jit
def walk_over_queries(
    work: Work, sources: Sources, rows: Rows, dq: QuerySum, tile: WorkTile, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    tiles, path = allocate(sources, CONFIG), walk.walk_of(work, tile, CONFIG)
    key, key_head = tile.block * CONFIG.keys, tile.head // work.group
    transfers.fetch(tiles.k, sources.k, tile.sequence, key_head, key, True, True)
    transfers.fetch(tiles.v, sources.v, tile.sequence, key_head, key, True, True)
    upcoming = fetch_step(tiles, sources, work, tile, path, gl.to_tensor(0), CONFIG)
    key_total, value_total = mma.zeros(CONFIG.keys, CONFIG.head_size), mma.zeros(CONFIG.keys, CONFIG.value_size)
    max_apart, number = softmax.any_max_apart(rows), gl.to_tensor(0).to(gl.int64)
    for step in range(path.steps):
        head, block, masked = upcoming
        through_softmax(tiles, sources, work, rows, tile, head, block, masked | max_apart, CONFIG)
        if CONFIG.in_order and step > 0:
            semaphore.release_from_one_thread(dq.semaphores + number * query_sum.SEMAPHORES, tile.block + 1)
        value_total = mma.add_product(value_total, tiles.weights, tiles.grad, "tn", CONFIG.queries)
        key_total = mma.add_product(key_total, tiles.score_grad, tiles.q, "tn", CONFIG.queries)
        upcoming = fetch_step(tiles, sources, work, tile, path, step + 1, CONFIG)
        if given(dq):
            number = query_sum.block_number(dq, work, tile, head, block, CONFIG)
            add_to_queries(dq, tiles, number, query_sum.is_first(work, tile, block, CONFIG), tile.block, CONFIG)
    async_copy.wait_group(0)
    if CONFIG.in_order and path.steps > 0:
        barrier()
        semaphore.release_from_one_thread(dq.semaphores + number * query_sum.SEMAPHORES, tile.block + 1)
    return key_total, value_total


@gluon.jit
def allocate(sources: Sources, CONFIG: gl.constexpr) -> Tiles:
    DTYPE: gl.constexpr = sources.q.pointer.dtype.element_ty
    return Tiles(
        copies.allocate(DTYPE, [CONFIG.queries, CONFIG.head_size]),
        copies.allocate(DTYPE, [CONFIG.keys, CONFIG.head_size]),
        copies.allocate(DTYPE, [CONFIG.keys, CONFIG.value_size]),
        copies.allocate(DTYPE, [CONFIG.queries, CONFIG.value_size]),
        transfers.allocate_bias(sources, CONFIG),
        copies.allocate(DTYPE, [CONFIG.queries, CONFIG.keys]),
        copies.allocate(DTYPE, [CONFIG.queries, CONFIG.keys]),
    )


@gluon.jit
def fetch_step(
    tiles: Tiles, sources: Sources, work: Work, tile: WorkTile, path: Walk, step: gl.tensor, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns what `walk.visit` does."""
    head, block, masked = walk.visit(work, tile, path, step, CONFIG)
    query, valid = block * CONFIG.queries, step < path.steps
    transfers.fetch(tiles.grad, sources.grad, tile.sequence, head, query, valid, False)
    transfers.fetch(tiles.q, sources.q, tile.sequence, head, query, valid, False)
    transfers.fetch_bias(tiles.bias, sources.bias, tile.sequence, head, query, tile.block * CONFIG.keys, valid)
    async_copy.commit_group()
    return head, block, masked


@gluon.jit
def through_softmax(
    tiles: Tiles,
    sources: Sources,
    work: Work,
    rows: Rows,
    tile: WorkTile,
    head: gl.tensor,
    query_block: gl.tensor,
    masked: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Leaves a block's P and dS in shared memory."""
    nothing = mma.zeros(CONFIG.queries, CONFIG.keys)
    queries = query_block * CONFIG.queries + mma.rows_of(nothing)
    row_max, log_sum, row_delta = softmax.load_statistics(work, rows, tile.sequence, head, queries, CONFIG)
    async_copy.wait_group(0)
    products = mma.add_product(nothing, tiles.q, tiles.k, "nt", CONFIG.head_used)
    keys = mma.columns_of(nothing, tile.block * CONFIG.keys)
    block = score.block_of(work, tile.sequence, head, queries[:, None], keys[None, :])
    bias = transfers.take_bias(tiles.bias, sources.bias, work, block, products)
    scores, derivatives = score.scores_of(work, block, products, bias, CONFIG)
    if masked:
        scores = score.hide(work, block, scores, mma.known_bits(scores.type)) - row_max[:, None]
    weights = softmax.probabilities(work, scores, log_sum[:, None])
    kept = score.after_dropout(work, block, weights)
    tiles.weights.store(kept.to(tiles.q.dtype))
    weight_grad = mma.add_product(nothing, tiles.grad, tiles.v, "nt", CONFIG.value_used)
    score_grad = softmax.score_gradient(work, weights, kept, weight_grad, row_delta[:, None])
    tiles.score_grad.store(score.through_terms(score_grad, derivatives).to(tiles.q.dtype))


@gluon.jit
def add_to_queries(
    dq: QuerySum, tiles: Tiles, number: gl.tensor, first: gl.tensor, turn: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """Adds a share of dQ to its sum, in pieces of at most 32 registers.

    Each of a warp's atomics covers 128 adjacent bytes.
    """
    WIDTH: gl.constexpr = min(CONFIG.head_size, 1024 * CONFIG.warps // CONFIG.queries)
    start = dq.pointer + number * (CONFIG.queries * CONFIG.head_size)
    if CONFIG.in_order:
        flag, least = dq.semaphores + number * query_sum.SEMAPHORES, gl.where(first, 0, turn)
        seen = semaphore.peek(flag)
    for at in gl.static_range(0, CONFIG.head_size, WIDTH):
        k = tiles.k.slice(at, WIDTH, dim=1)
        piece = mma.add_product(mma.zeros(CONFIG.queries, WIDTH), tiles.score_grad, k, "nn", CONFIG.keys)
        row, column = mma.rows_of(piece), mma.columns_of(piece)
        pointers = (start + (row // 8 * 8 * CONFIG.head_size + row % 8 * 4))[:, None]
        pointers += (8 * at + column // 8 * 64 + column % 2 * 32 + column % 8 // 2)[None, :]
        if CONFIG.in_order and at == 0 and seen < least:
            semaphore.acquire(flag, least)
        if CONFIG.in_order and first:
            gl.store(pointers, piece)
        else:
            gl.atomic_add(pointers, piece, sem="relaxed")


@triton.jit
def as_matrix(block: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return block.reshape([QUERIES // 8, WIDTH // 8, 2, 8, 4]).permute(0, 3, 1, 4, 2).reshape([QUERIES, WIDTH])


@gluon.jit
def write(out: View, acc: gl.tensor, work: Work, tile: WorkTile, CONFIG: gl.constexpr) -> None:
    if given(out):
        values, keys, columns = transfers.for_storing(out, acc)
        keys += tile.block * CONFIG.keys
        scheduler.store(out, tile.sequence, tile.head // work.share, keys, columns, values, True)
