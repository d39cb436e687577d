"""The forward pass on Hopper. Persistent programs draw tiles of queries, longest first, and walk over the keys.

Warps
    consumers   Two warpgroups with 64 queries each and 232 registers a thread, or one for small tiles.
    loader      One warp that draws the tiles and drives the copy engine.

Barriers
    rings       Q for each consumer, K, V, a bias for each consumer, and the tiles' announcements: `full` from the
                loader's side, `empty` from the readers.
    turns       A named barrier for each consumer says whose turn it is to issue products.

Timeline, with S = Q K^T and O += P V
    consumer 0    S(i+1), O(i) | softmax(i+1) | S(i+2), O(i+1) | softmax(i+2)
    consumer 1    softmax(i)   | S(i+1), O(i) | softmax(i+1)   | S(i+2), O(i+1)

A tile's last O shares its turn with the next tile's first S, and its result is stored under that.

Shared memory at head size 128: two stages each of Q, K and V at 32 KB, and 32 KB to stage the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import score, softmax, walk
from tilewright.ops.attention.hopper import lazy_softmax, supply, transfers
from tilewright.ops.attention.hopper.lazy_softmax import Running, by_row
from tilewright.ops.attention.hopper.transfers import Rings, Sink, Sources
from tilewright.ops.attention.job import Job, Tile
from tilewright.ops.attention.score import Block
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.walk import Walk
from tilewright.sm90 import layouts, ring, roles
from tilewright.sm90.store import drain_stores
from tilewright.sm90.warp import pinned


@gluon.jit
def forward_kernel(job: Job, counter: gl.tensor, sources: Sources, rows: Rows, out: Sink, F: gl.constexpr) -> None:
    rings, staging = transfers.rings_by_queries(sources, F), transfers.staging_each(out, F)
    roles.follow_previous_kernel()
    roles.specialize(consume, load, (job, counter, sources, rings, rows, out, staging, F), F.consumers, 1, 24)


@gluon.jit
def load(
    job: Job,
    counter: gl.tensor,
    sources: Sources,
    rings: Rings,
    rows: Rows,
    out: Sink,
    staging: gl.tuple,
    F: gl.constexpr,
) -> None:
    supply.load_by_queries(job, counter, sources, rings, F)


@gluon.jit
def consume(
    job: Job,
    counter: gl.tensor,
    sources: Sources,
    rings: Rings,
    rows: Rows,
    out: Sink,
    staging: gl.tuple,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    if WHO == F.consumers - 1:
        roles.end_turn(WHO, F.consumers)
    turn, step = 0, 0
    tile, exists = supply.next_tile(job, rings, turn, F)
    ring.wait(rings.own[WHO], turn, exists)
    ring.wait(rings.first, step, exists)
    products = warpgroup_mma_wait(
        0, deps=(transfers.start_products(ring.peek(rings.own[WHO], turn), ring.peek(rings.first, step)),)
    )
    while exists:
        path = walk.walk_of(job, tile, F)
        heads, queries = jobs.queries_of(
            job, tile, 64 * WHO + gl.arange(0, 64, gl.SliceLayout(1, products.type.layout)), F
        )
        running, total, operand = attend(job, rings, tile, path, heads, queries, products, turn, step, F, WHO)
        turn, step = turn + 1, step + gl.maximum(path.steps, 1)

        upcoming, exists = supply.next_tile(job, rings, turn, F)
        v = ring.acquire(rings.second, step - 1)[0]
        roles.wait_for_turn(WHO, F.consumers)
        summing = warpgroup_mma(operand, v, total, is_async=True)
        ring.wait(rings.own[WHO], turn, exists)  # after the last tile, this product is of leftovers and is dropped
        ring.wait(rings.first, step, exists)
        started = transfers.start_products(ring.peek(rings.own[WHO], turn, step), ring.peek(rings.first, step))
        roles.end_turn(WHO, F.consumers)
        factor = softmax.conclude(
            job, rows, tile.sequence, heads, queries, running.shift, lazy_softmax.row_sums(running), F
        )
        drain_stores()
        total, operand = warpgroup_mma_wait(len(sources.first), deps=(summing, operand))
        ring.release(rings.second, step - 1)
        transfers.write(out, (total * by_row(factor, total),), job, tile, staging[WHO], 0, F, WHO)
        tile, products = upcoming, warpgroup_mma_wait(0, deps=(started,))
    drain_stores()


@gluon.jit
def attend(
    job: Job,
    rings: Rings,
    tile: Tile,
    path: Walk,
    heads: gl.tensor,
    queries: gl.tensor,
    products: gl.tensor,
    turn: gl.tensor,
    first: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> tuple[Running, gl.tensor, gl.tensor]:
    """A tile's walk, from its first `products` up to its last weights, which are left to be multiplied by V."""
    DTYPE: gl.constexpr = rings.second.buffers[0].dtype
    block, masked = block_at(job, tile, path, 0, heads, queries, F)
    scores = scores_at(job, rings, turn, first, path.steps <= 1, block, masked, products, F, WHO)
    running, weights = lazy_softmax.begin(job, tile.sequence, heads, scores)
    operand = layouts.as_operand(score.after_dropout(job, block, weights), DTYPE, F.value_size)
    total = layouts.zeros(64, F.value_size)
    for i in range(1, path.steps):
        step = first + i
        block, masked = block_at(job, tile, path, i, heads, queries, F)
        k, v = ring.acquire(rings.first, step), ring.peek(rings.second, step - 1)[0]
        roles.wait_for_turn(WHO, F.consumers)
        started = transfers.start_products(ring.peek(rings.own[WHO], turn, step), k)
        ring.wait(rings.second, step - 1)
        summing = warpgroup_mma(operand, v, total, is_async=True)
        roles.end_turn(WHO, F.consumers)
        products = warpgroup_mma_wait(1, deps=(started,))
        scores = scores_at(job, rings, turn, step, i == path.steps - 1, block, masked, products, F, WHO)
        weights, sums = lazy_softmax.attempt(job, running, scores)
        fresh = pinned(layouts.as_operand(score.after_dropout(job, block, weights), DTYPE, F.value_size))
        ring.hold_order(rings.second, step - 1)
        total, operand = warpgroup_mma_wait(0, deps=(summing, operand))
        ring.release(rings.second, step - 1)
        operand = fresh
        if lazy_softmax.has_failed(sums):
            running, weights, shrink = lazy_softmax.retry(job, running, scores, sums)
            operand = layouts.as_operand(score.after_dropout(job, block, weights), DTYPE, F.value_size)
            total *= by_row(shrink, total)
        else:
            running = lazy_softmax.accept(running, sums)
    return running, total, operand


@gluon.jit
def block_at(
    job: Job, tile: Tile, path: Walk, i: gl.tensor, heads: gl.tensor, queries: gl.tensor, F: gl.constexpr
) -> tuple[Block, gl.tensor]:
    head, key_block, masked = walk.visit(job, tile, path, gl.to_tensor(i), F)
    keys = layouts.columns_from(key_block * F.keys, F.keys)
    return score.block_of(
        job, tile.sequence, heads[:, None] if F.stacked_heads > 1 else head, queries[:, None], keys
    ), masked


@gluon.jit
def scores_at(
    job: Job,
    rings: Rings,
    turn: gl.tensor,
    step: gl.tensor,
    last: gl.tensor,
    block: Block,
    masked: gl.tensor,
    products: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> gl.tensor:
    """Gives back the operands of `products`, and makes scores of them."""
    ring.release(rings.first, step)
    if last:
        ring.release(rings.own[WHO], turn)
    scores, _slope = score.scores_of(
        job, block, products, transfers.take_bias(job, rings, step, block, products, F, WHO), F
    )
    if masked:
        scores = score.hide(job, block, scores)
    return scores
