"""dQ on Hopper, without atomics. A tile owns queries and walks over the keys, as in the forward pass.

Warps
    consumers   Two warpgroups (one for small tiles) with 64 queries each, whose dQ stays in registers.
                240 registers a thread.
    loader      One warp, the forward pass's.

Barriers
    rings       Q with dO for each consumer, K, V, a bias for each consumer, and the tiles' announcements.

A step is S = Q K^T and dP = dO V^T, then dQ += dS K. The exponentials run under dP, and the two consumers fill each
other's gaps on the tensor cores without taking turns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewright.ops.attention import score, softmax, walk
from tilewright.ops.attention.hopper import supply, transfers
from tilewright.ops.attention.hopper.forward_pass import load
from tilewright.ops.attention.hopper.transfers import Rings, Sink, Sources
from tilewright.ops.attention.job import Job, Tile
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.walk import Walk
from tilewright.sm90 import layouts, ring, roles
from tilewright.sm90.store import drain_stores


@gluon.jit
def queries_kernel(job: Job, counter: gl.tensor, sources: Sources, rows: Rows, dq: Sink, F: gl.constexpr) -> None:
    rings, staging = transfers.rings_by_queries(sources, F), transfers.staging_each(dq, F)
    roles.follow_previous_kernel()
    roles.specialize(consume, load, (job, counter, sources, rings, rows, dq, staging, F), F.consumers, 1, 24)


@gluon.jit
def consume(
    job: Job,
    counter: gl.tensor,
    sources: Sources,
    rings: Rings,
    rows: Rows,
    dq: Sink,
    staging: gl.tuple,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    turn, step, shifted = 0, 0, gl.load(rows.shifted) != 0
    tile, exists = supply.next_tile(job, rings, turn, F)
    while exists:
        path = walk.walk_of(job, tile, F)
        totals = sum_over_keys(
            job, rings, rows, tile, path, transfers.zeros_for(sources.first), shifted, turn, step, F, WHO
        )
        results = ()
        for i in gl.static_range(len(totals)):
            results += (gl.where(path.steps > 0, totals[i] * softmax.gradient_factor(job, rows, job.score.scale), 0.0),)
        drain_stores()
        transfers.write(dq, results, job, tile, staging[WHO], 0, F, WHO)
        turn, step = turn + 1, step + gl.maximum(path.steps, 1)
        tile, exists = supply.next_tile(job, rings, turn, F)
    drain_stores()


@gluon.jit
def sum_over_keys(
    job: Job,
    rings: Rings,
    rows: Rows,
    tile: Tile,
    path: Walk,
    totals: gl.tuple,
    shifted: gl.tensor,
    turn: gl.tensor,
    first: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> gl.tuple:
    queries = tile.block * F.queries + 64 * WHO + layouts.row_indices(64, F.keys)
    shift, log_sum, delta = softmax.recall(job, rows, tile.sequence, tile.head, queries, F)
    ring.wait(rings.own[WHO], turn)
    for i in range(gl.maximum(path.steps, 1)):
        head, key_block, masked = walk.visit(job, tile, path, i, F)
        block = score.block_of(job, tile.sequence, head, queries, layouts.columns_from(key_block * F.keys, F.keys))
        own, k = ring.peek(rings.own[WHO], turn, first + i), ring.acquire(rings.first, first + i)
        started = transfers.start_products(own, k)
        weight_grad = transfers.start_products((own[len(own) - 1],), ring.acquire(rings.second, first + i))
        products = warpgroup_mma_wait(1, deps=(started,))
        scores, slope = score.scores_of(
            job, block, products, transfers.take_bias(job, rings, first + i, block, products, F, WHO), F
        )
        if masked | shifted:
            scores = score.hide(job, block, scores) - shift
        weights = score.through_softcap(job, softmax.probabilities(job, scores, log_sum), slope)  # dS is linear in it
        ring.hold_order(rings.first, first + i)
        weight_grad = warpgroup_mma_wait(0, deps=(weight_grad,))
        ring.release(rings.second, first + i)
        ring.release(rings.own[WHO], turn, i >= path.steps - 1)
        score_grad = softmax.score_gradient(job, weights, score.after_dropout(job, block, weights), weight_grad, delta)
        summing, operands = transfers.start_sums(score_grad, k, totals)
        totals = warpgroup_mma_wait(0, deps=summing + operands)[: len(summing)]
        ring.release(rings.first, first + i)
    return totals
