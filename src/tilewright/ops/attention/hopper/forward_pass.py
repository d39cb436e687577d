"""The forward pass on Hopper. Persistent programs draw tiles of queries, longest first, and walk over the keys.

Warps
    consumers   Two warpgroups with 64 queries each and 240 registers a thread; three with 160 at head size 64;
                one for a few queries.
    loader      One warp that draws the tiles and drives the copy engine.

Barriers
    rings       Q for each consumer, K, V, and a bias for each consumer: `full` from the copy engine, `empty` from
                the readers.
    turns       A named barrier for each consumer says whose turn it is to issue products.

Timeline, with S = Q K^T and O += P V
    consumer 0    S(i+1), O(i) | softmax(i+1) | S(i+2), O(i+1) | softmax(i+2)
    consumer 1    softmax(i)   | S(i+1), O(i) | softmax(i+1)   | S(i+2), O(i+1)

Shared memory at head size 128: two stages each of Q, K and V at 32 KB, and 32 KB to stage the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import score, softmax, walk
from tilewright.ops.attention.hopper import transfers
from tilewright.ops.attention.hopper.transfers import Rings, Sink, Sources
from tilewright.ops.attention.job import Job, Tile
from tilewright.ops.attention.score import Block
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.walk import Walk
from tilewright.sm90 import layouts, queue, ring, roles
from tilewright.sm90.store import drain_stores


@gluon.jit
def forward_kernel(job: Job, counter: gl.tensor, sources: Sources, rows: Rows, out: Sink, F: gl.constexpr) -> None:
    rings, staging = transfers.rings_by_queries(sources, F), transfers.staging_each(out, F)
    roles.specialize(
        consume,
        load,
        (job, counter, sources, rings, rows, out, staging, F),
        F.consumers,
        1,
        32 if F.consumers == 3 else 24,
    )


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
    transfers.load_by_queries(job, counter, sources, rings, F)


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
    index, drawn, owned, step = gl.program_id(0), 0, 0, 0
    while index < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, index, F)
        path = walk.walk_of(job, tile, F)
        own_rows = 64 * WHO + gl.arange(0, 64, gl.SliceLayout(1, layouts.mma_layout(F.keys)))
        heads, queries = jobs.queries_of(job, tile, own_rows, F)
        row_max, row_sum = softmax.begin(job, tile.sequence, heads, gl.float32)
        total = layouts.zeros(64, F.value_size)
        if path.steps > 0:
            total, row_max, row_sum = attend(
                job, rings, tile, path, heads, queries, row_max, row_sum, owned, step, F, WHO
            )
            owned += 1
            step += path.steps
        factor = softmax.conclude(job, rows, tile.sequence, heads, queries, row_max, row_sum, F)
        drain_stores()
        transfers.write(out, (total * by_row(factor, F),), job, tile, staging[WHO], 0, F, WHO)
        index = queue.follow(counter, rings.tiles, drawn, index)
        drawn += 1
    drain_stores()


@gluon.jit
def attend(
    job: Job,
    rings: Rings,
    tile: Tile,
    path: Walk,
    heads: gl.tensor,
    queries: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    owned: gl.tensor,
    first: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One tile's walk, in which each block's softmax runs under the previous block's product with V."""
    q = ring.acquire(rings.own[WHO], owned)
    DTYPE: gl.constexpr = q[0].dtype
    products = transfers.start_products(q, ring.acquire(rings.first, first))
    block, masked = block_at(job, tile, path, 0, heads, queries, F)
    products = warpgroup_mma_wait(0, deps=(products,))
    ring.release(rings.first, first)
    weights, row_max, row_sum, _shrink = weigh(job, rings, first, block, masked, products, row_max, row_sum, F, WHO)
    operand = layouts.as_operand(weights, DTYPE, F.value_size)
    total = layouts.zeros(64, F.value_size)
    for i in range(1, path.steps):
        block, masked = block_at(job, tile, path, i, heads, queries, F)
        k = ring.acquire(rings.first, first + i)
        if not F.x & 4:
            roles.wait_for_turn(WHO, F.consumers)
        started = transfers.start_products(ring.peek(rings.own[WHO], owned, first + i) if F.value_size > 128 else q, k)
        summing = warpgroup_mma(operand, ring.acquire(rings.second, first + i - 1)[0], total, is_async=True)
        if not F.x & 4:
            roles.end_turn(WHO, F.consumers)
        products = warpgroup_mma_wait(1, deps=(started,))
        ring.release(rings.first, first + i)
        weights, row_max, row_sum, shrink = weigh(
            job, rings, first + i, block, masked, products, row_max, row_sum, F, WHO
        )
        if F.x & 1:
            ring.hold_order(rings.second, first + i - 1)
        total, operand = warpgroup_mma_wait(0, deps=(summing, operand))
        ring.release(rings.second, first + i - 1)
        operand = layouts.as_operand(weights, DTYPE, F.value_size)
        total *= by_row(shrink, F)
    ring.release(rings.own[WHO], owned)
    last = first + path.steps - 1
    summing = warpgroup_mma(operand, ring.acquire(rings.second, last)[0], total, is_async=True)
    total, operand = warpgroup_mma_wait(0, deps=(summing, operand))
    ring.release(rings.second, last)
    return total, row_max, row_sum


@gluon.jit
def block_at(
    job: Job, tile: Tile, path: Walk, i: gl.tensor, heads: gl.tensor, queries: gl.tensor, F: gl.constexpr
) -> tuple[Block, gl.tensor]:
    head, key_block, masked = walk.visit(job, tile, path, gl.to_tensor(i), F)
    keys = key_block * F.keys + layouts.column_indices(F.keys)
    return Block(tile.sequence, heads[:, None] if F.stacked_heads > 1 else head, queries[:, None], keys), masked


@gluon.jit
def weigh(
    job: Job,
    rings: Rings,
    step: gl.tensor,
    block: Block,
    masked: gl.tensor,
    products: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    bias = transfers.take_bias(job, rings, step, block, products, F, WHO)
    scores, _slope = score.scores_of(job, block, products, bias, masked, F)
    return softmax.advance(job, block, scores, row_max, row_sum, F.x & 2)


@gluon.jit
def by_row(values: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """One value for each query, shaped to multiply the output."""
    return gl.convert_layout(values, gl.SliceLayout(1, layouts.mma_layout(F.value_size)), True)[:, None]
