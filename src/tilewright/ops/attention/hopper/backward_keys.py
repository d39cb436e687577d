"""dK and dV on Hopper. A tile owns keys, and walks over the queries of every head that shares them.

Scores are held transposed, keys by queries, so that P and dS feed the tensor cores from registers. With `query_sum`,
the same pass adds up dQ; without, `backward_queries` does. The largest heads take one launch for dK and one for dV.

Warps
    consumers   Two warpgroups with 64 keys each, whose dK and dV stay in registers. 240 registers a thread.
    loader      One warp that draws the tiles, drives the copy engine and copies the rows' `statistics`.
    assistants  With `query_turns`, one warp for each consumer.

Barriers
    rings       K with V; Q with its statistics, whose `full` also counts the loader's 32 threads; dO; a bias for
                each consumer.
    dS          With `query_sum`: `full` counts both consumers. Three stages make an `empty` unnecessary.
    turns       With `query_turns`: two named barriers between each consumer and its assistant.

A step is S = K Q^T and dP = V dO^T, then dV += P dO, dK += dS Q, and the previous step's dQ = dS^T K. Being one step
late, dQ keeps neither consumer waiting for the other, and they drift apart to fill each other's gaps. It is added
to the sum another step later, under S, because a warp's barrier waits and loads queue behind its atomics.

Shared memory at head size 128, with dQ: K and V 64 KB, three stages of Q and dO at 33 KB, and 48 KB of dS.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewright.core.triton_compat import given
from tilewright.ops.attention import score, softmax, walk
from tilewright.ops.attention.hopper import query_sum, query_turns, statistics, supply, transfers
from tilewright.ops.attention.hopper.query_sum import Debt, QuerySum
from tilewright.ops.attention.hopper.transfers import Rings, Sink, Sources
from tilewright.ops.attention.job import Job, Tile
from tilewright.ops.attention.score import Block
from tilewright.ops.attention.softmax import Rows
from tilewright.sm90 import layouts, queue, ring, roles
from tilewright.sm90.store import as_staging, drain_stores
from tilewright.sm90.warp import uniform


class Work(NamedTuple):
    job: Any
    rings: Any
    planes: Any  # of `statistics`
    rows: Any
    dk: Any  # a Sink, or None
    dv: Any
    dq: Any  # a QuerySum, or None
    scratch: Any  # with `dq` the ring of dS, otherwise each consumer's staging buffers


class Visit(NamedTuple):
    """A consumer's time with one tile."""

    tile: Any
    path: Any
    owned: Any  # the step of K's and V's ring
    first: Any  # the first step of the other rings
    shifted: Any  # whether any row's maximum is kept apart from its sum
    keys: Any


@gluon.jit
def keys_kernel(
    job: Job, counter: gl.tensor, sources: Sources, rows: Rows, dk: Sink, dv: Sink, dq: QuerySum, F: gl.constexpr
) -> None:
    rings = Rings(
        ring.ring_for(sources.own, F.own_stages, F.consumers),
        ring.ring_for(sources.first, F.first_stages, F.consumers, 1 + 32),
        ring.ring_for(sources.second, F.second_stages, F.consumers),
        transfers.bias_rings(sources, F),
        queue.announcements(3, F.consumers * (2 if F.in_order else 1)),
    )
    planes = statistics.allocate(F)
    if given(dq):
        scratch = query_sum.score_ring(sources.own[0].dtype, F)
    elif given(dk) and (dk.tiles is not None or not given(dv)):
        scratch = transfers.staging_each(dk, F)
    else:
        scratch = transfers.staging_each(dv, F)
    roles.follow_previous_kernel()
    roles.specialize(
        consume,
        load,
        (Work(job, rings, planes, rows, dk, dv, dq, scratch), counter, sources, F),
        F.consumers,
        1,
        24,
        assist if F.in_order else None,
    )


@gluon.jit
def load(work: Work, counter: gl.tensor, sources: Sources, F: gl.constexpr) -> None:
    supply.load_by_keys(work.job, counter, sources, work.rings, work.planes, work.rows, F)


@gluon.jit
def assist(work: Work, counter: gl.tensor, sources: Sources, F: gl.constexpr, WHO: gl.constexpr) -> None:
    turn = 0
    tile, exists = supply.next_tile(work.job, work.rings, turn, F)
    while exists:
        path = walk.walk_of(work.job, tile, F)
        for i in range(path.steps):
            head, block, _masked = walk.visit(work.job, tile, path, i, F)
            flag = work.dq.turns + query_sum.share_number(work.dq, work.job, tile, Debt(head, block), F, WHO)
            query_turns.usher(flag, work.job, tile, block, F, WHO)
        turn += 1
        tile, exists = supply.next_tile(work.job, work.rings, turn, F)


@gluon.jit
def consume(work: Work, counter: gl.tensor, sources: Sources, F: gl.constexpr, WHO: gl.constexpr) -> None:
    turn, owned, step, shifted = 0, 0, 0, uniform(gl.load(work.rows.shifted)) != 0
    tile, exists = supply.next_tile(work.job, work.rings, turn, F)
    while exists:
        path = walk.walk_of(work.job, tile, F)
        totals = ()  # the pieces of dK, then dV
        if given(work.dk):
            totals += transfers.zeros_for(sources.first)
        if given(work.dv):
            totals += transfers.zeros_for(sources.second)
        if path.steps > 0:
            keys = tile.block * F.keys + 64 * WHO + layouts.row_indices(64, F.queries)
            totals = sum_over_queries(work, Visit(tile, path, owned, step, shifted, keys), totals, F, WHO)
            owned += 1
            step += path.steps
        write_results(work, tile, totals, F, WHO)
        turn += 1
        tile, exists = supply.next_tile(work.job, work.rings, turn, F)
    drain_stores()


@gluon.jit
def sum_over_queries(work: Work, visit: Visit, totals: gl.tuple, F: gl.constexpr, WHO: gl.constexpr) -> gl.tuple:
    ring.wait(work.rings.own, visit.owned)
    if given(work.dq):
        totals, late, share = one_step(work, visit, gl.to_tensor(0), totals, None, None, None, F, WHO)
        later = Debt(gl.to_tensor(0), gl.to_tensor(0))
        for i in range(1, visit.path.steps):
            totals, latest, share = one_step(work, visit, i, totals, late, later, share, F, WHO)
            later, late = late, latest
        last = visit.first + visit.path.steps - 1
        ring.wait(work.scratch, last)
        k = ring.peek(work.rings.own, visit.owned, last)[0]
        started = query_sum.start(work.scratch, last, k, WHO)
        if visit.path.steps > 1:
            query_sum.add(work.dq, work.job, visit.tile, later, share, F, WHO)
        share = warpgroup_mma_wait(0, deps=(started,))
        ring.release(work.rings.own, visit.owned)
        query_sum.add(work.dq, work.job, visit.tile, late, share, F, WHO)
        roles.meet(0)  # neither consumer reads dS any more, so it can stage the results
    else:
        for i in range(visit.path.steps):
            totals, _late, _share = one_step(work, visit, i, totals, None, None, None, F, WHO)
        ring.release(work.rings.own, visit.owned)
    return totals


@gluon.jit
def one_step(
    work: Work,
    visit: Visit,
    i: gl.tensor,
    totals: gl.tuple,
    late: Debt,
    later: Debt,
    share: gl.tensor,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> tuple[gl.tuple, Debt, gl.tensor]:
    """With `query_sum`, step `i - 1` owes `late`, and step `i - 2` owes `later`, for which it has made `share`.

    Returns the totals, this step's debt and the share for `late`. The order of the lines is tuned: ptxas serializes the
    products at the slightest lack of registers, which the compile tests catch.
    """
    step, sequence = visit.first + i, visit.tile.sequence
    own, mine = ring.peek(work.rings.own, visit.owned, step), ()
    for piece in gl.static_range(len(own)):
        mine += (own[piece].slice(64 * WHO, 64),)
    q, incoming = ring.acquire(work.rings.first, step), ring.acquire(work.rings.second, step)
    head, query_block, masked = walk.visit(work.job, visit.tile, visit.path, i, F)
    log_sum = statistics.read(work.planes, work.rings.first, step, statistics.LOG_SUM, F)
    started = transfers.start_products(mine, q)
    if late is not None and i > 1:
        query_sum.add(work.dq, work.job, visit.tile, later, share, F, WHO)
    if given(work.dk):
        weight_grad = transfers.start_products((mine[len(mine) - 1],), incoming)
    queries = layouts.columns_from(query_block * F.queries, F.queries)
    block = score.block_of(work.job, sequence, head, queries, visit.keys)
    products = warpgroup_mma_wait(1 if given(work.dk) else 0, deps=(started,))

    bias = transfers.take_bias(work.job, work.rings, step, block, products, F, WHO)
    scores, slope = score.scores_of(work.job, block, products, bias, F)
    if masked | visit.shifted:
        scores = hidden_and_shifted(work, step, block, scores, F)
    weights = softmax.probabilities(work.job, scores, log_sum)
    kept = score.after_dropout(work.job, block, weights)
    summing, operands = (), ()
    if given(work.dk):
        delta = statistics.read(work.planes, work.rings.first, step, statistics.DELTA, F)
        if late is not None:
            ring.wait(work.scratch, step - 1)
        else:
            ring.hold_order(work.rings.first, step)
        weight_grad = warpgroup_mma_wait(0, deps=(weight_grad,))
        if not given(work.dv):
            ring.release(work.rings.second, step)
        score_grad = softmax.score_gradient(work.job, weights, kept, weight_grad, delta)
        score_grad = score.through_softcap(work.job, score_grad, slope).to(q[0].dtype)

    kept = kept.to(q[0].dtype)
    if given(work.dq):
        query_sum.put(work.scratch, step, score_grad, late is None, WHO)
    if given(work.dk):
        summing, operands = transfers.start_sums(score_grad, q, totals[: len(q)])
    if given(work.dv):
        value_sum, value_operand = transfers.start_sums(kept, incoming, (totals[len(totals) - 1],))
        summing, operands = summing + value_sum, operands + value_operand
    if late is not None:  # last, so that Q and dO go back to the loader sooner
        query_grad = query_sum.start(work.scratch, step - 1, own[0], WHO)
    if given(work.dq):
        query_sum.publish(work.scratch, step)
    totals = warpgroup_mma_wait(0 if late is None else F.consumers, deps=summing + operands)[: len(summing)]
    ring.release(work.rings.first, step)
    if given(work.dv):
        ring.release(work.rings.second, step)
    fresh = layouts.zeros(64, 64) if late is None else warpgroup_mma_wait(0, deps=(query_grad,))
    return totals, Debt(head, query_block), fresh


@gluon.jit
def hidden_and_shifted(work: Work, step: gl.tensor, block: Block, scores: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if F.planes > statistics.START:
        start = statistics.read(work.planes, work.rings.first, step, statistics.START, F)
        end = statistics.read(work.planes, work.rings.first, step, statistics.END, F)
        scores = score.hide_outside(work.job, block, scores, start, end)
    else:
        scores = score.hide(work.job, block, scores)
    return scores - statistics.read(work.planes, work.rings.first, step, statistics.SHIFT, F)


@gluon.jit
def write_results(work: Work, tile: Tile, totals: gl.tuple, F: gl.constexpr, WHO: gl.constexpr) -> None:
    KEY_PIECES: gl.constexpr = len(totals) - 1 if given(work.dv) else len(totals)
    drain_stores()
    if given(work.dk):
        results = ()
        for i in gl.static_range(KEY_PIECES):
            results += (totals[i] * softmax.gradient_factor(work.job, work.rows, work.job.score.scale),)
        transfers.write(work.dk, results, work.job, tile, staging_for(work, work.dk, WHO), 0, F, WHO)
    if given(work.dv):
        TURNS: gl.constexpr = transfers.store_count(work.dk.tiles, totals[:KEY_PIECES]) if given(work.dk) else 0
        result = totals[KEY_PIECES] * softmax.gradient_factor(work.job, work.rows, 1.0)
        transfers.write(work.dv, (result,), work.job, tile, staging_for(work, work.dv, WHO), TURNS, F, WHO)


@gluon.jit
def staging_for(work: Work, sink: Sink, WHO: gl.constexpr) -> gl.shared_memory_descriptor:
    if sink.tiles is None:
        return gl.to_tensor(0)
    else:
        return as_staging(work.scratch.buffers[WHO] if given(work.dq) else work.scratch[WHO], sink.tiles)
