"""dK and dV on Hopper. A tile owns keys, and walks over the queries of every head that shares them.

Scores are held transposed, keys by queries, so that P and dS feed the tensor cores from registers. With `query_sum`,
the same pass adds up dQ; without, `backward_queries` does. The largest heads go to `backward_pair`.

Warps
    consumers   Two warpgroups with 64 keys each, whose dK and dV stay in registers. 232 or 240 registers a thread.
    producer    One warp that drives TMA and copies the rows' `statistics`.
    dispatcher  One warp that fetches the tiles.
    assistants  With `query_sum`, one warp for each consumer: see `query_shares`.

Barriers
    pipelines   K with V; Q with its statistics, whose `full` also counts the producer's 32 threads; dO; a bias for
                each consumer.
    dS          With `query_sum`: `full` counts both consumers.
    shares      With `query_sum`: two named barriers between each consumer and its assistant.

A step is S = K Q^T and dP = V dO^T, then dV += P dO, dK += dS Q, and the previous step's dQ = dS^T K. Being one step
late, dQ keeps neither consumer waiting for the other, and they drift apart to fill each other's gaps. It is handed
over another step later, under S. At head size 64 a step has 128 queries, which reads shared memory less for each.

Shared memory at head size 128, with dQ: K and V 64 KB, 82 KB of stages for Q and dO, 48 KB of dS and 32 KB of shares.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline, roles
from tilewright.gluon.sm90.store import as_staging, drain_stores
from tilewright.gluon.warp import uniform
from tilewright.ops.attention.hopper import dispatcher, producer, query_shares, statistics, transfers
from tilewright.ops.attention.hopper.transfers import KeyTilePipelines, KeyTileSources, Output
from tilewright.ops.attention.kernels import score, softmax, walk
from tilewright.ops.attention.kernels.query_sum import QuerySum
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.walk import Walk
from tilewright.runtime.gluon_compat import FENCES_PRODUCTS
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Bool, Int, PerConsumer, SharedTile


class Context(NamedTuple):
    work: Work
    pipelines: KeyTilePipelines
    planes: SharedTile  # The queries' statistics, as `statistics` lays them out.
    rows: Rows
    dk: Output | None
    dv: Output | None
    dq: QuerySum | None
    scratch: PerConsumer  # With `dq` this holds the `Shares`, and otherwise each consumer's staging buffers.


class Visit(NamedTuple):
    """A consumer's time with one tile."""

    tile: WorkTile
    path: Walk
    owned: Int  # the step of K's and V's pipeline
    first: Int  # the first step of the other pipelines
    max_apart: Bool  # whether any row's maximum is kept apart from its sum
    keys: Int


@gluon.jit
def keys_kernel(
    work: Work,
    counter: gl.tensor,
    sources: KeyTileSources,
    rows: Rows,
    dk: Output,
    dv: Output,
    dq: QuerySum,
    CONFIG: gl.constexpr,
) -> None:
    pipelines = transfers.pipelines_by_keys(sources, CONFIG.consumers * (2 if given(dq) else 1), CONFIG)
    planes = statistics.allocate(CONFIG)
    if given(dq):
        scratch = query_shares.allocate(dq, sources.kv[0].dtype, CONFIG)
    elif given(dk) and (dk.tiles is not None or not given(dv)):
        scratch = transfers.staging_each(dk, CONFIG)
    else:
        scratch = transfers.staging_each(dv, CONFIG)
    roles.follow_previous_kernel()
    roles.specialize(
        (consume, (Context(work, pipelines, planes, rows, dk, dv, dq, scratch), CONFIG)),
        CONFIG.consumers,
        (
            (producer.produce_by_keys, (work, sources, pipelines, planes, rows, CONFIG)),
            (dispatcher.dispatch, (work, counter, sources, pipelines, CONFIG)),
            (assist, (work, pipelines, dq, scratch, CONFIG, 0)),
            (assist, (work, pipelines, dq, scratch, CONFIG, 1)),
        )[: 4 if given(dq) else 2],
        CONFIG.producer_registers,
    )


@gluon.jit
def assist(
    work: Work,
    pipelines: KeyTilePipelines,
    dq: QuerySum,
    shares: query_shares.Shares,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    nth = 0
    query_shares.open_buffer(WARPGROUP)
    tile, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)
    while exists:
        path = walk.walk_of(work, tile, CONFIG)
        query_shares.add_all(dq, shares, work, tile, path, CONFIG, WARPGROUP)
        nth += 1
        tile, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)


@gluon.jit
def consume(context: Context, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr) -> None:
    nth, owned, step, max_apart = 0, 0, 0, uniform(softmax.any_max_apart(context.rows).to(gl.int32)) != 0
    tile, exists = dispatcher.next_tile(context.work, context.pipelines, nth, CONFIG)
    while exists:
        path = walk.walk_of(context.work, tile, CONFIG)
        accs = ()  # the pieces of dK, then those of dV
        if given(context.dk):
            accs += transfers.zeros_for(CONFIG.head_used)
        if given(context.dv):
            accs += transfers.zeros_for(CONFIG.value_used)
        if path.steps > 0:
            keys = tile.block * CONFIG.keys + 64 * WARPGROUP + layouts.row_indices(64, CONFIG.queries)
            accs = sum_over_queries(context, Visit(tile, path, owned, step, max_apart, keys), accs, CONFIG, WARPGROUP)
            owned += 1
            step += path.steps
        write_results(context, tile, accs, CONFIG, WARPGROUP)
        nth += 1
        tile, exists = dispatcher.next_tile(context.work, context.pipelines, nth, CONFIG)
    drain_stores()


@gluon.jit
def sum_over_queries(
    context: Context, visit: Visit, accs: gl.tuple, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr
) -> gl.tuple:
    pipeline.wait(context.pipelines.kv, visit.owned)
    if given(context.dq):
        # The compiler cannot see that this is 0. Otherwise it works out the first step's masks ahead of all tiles, and
        # spills them.
        zero = visit.first >> 31
        accs, share = one_step(context, visit, zero, accs, None, CONFIG, WARPGROUP)
        for i in range(1, visit.path.steps):
            accs, share = one_step(context, visit, i, accs, share, CONFIG, WARPGROUP)
        last = visit.first + visit.path.steps - 1
        pipeline.wait(context.scratch.scores, last)
        k = pipeline.peek(context.pipelines.kv, visit.owned, last)[0]
        started = query_shares.start(context.scratch, last, k, WARPGROUP)
        if visit.path.steps > 1:
            query_shares.hand_over(context.scratch, share, WARPGROUP)
        share = warpgroup_mma_wait(0, deps=(started,))
        pipeline.release(context.pipelines.kv, visit.owned)
        query_shares.hand_over(context.scratch, share, WARPGROUP)
        roles.sync(0)  # neither consumer reads dS any more, so it can stage the results
    else:
        for i in range(visit.path.steps):
            accs, _share = one_step(context, visit, i, accs, None, CONFIG, WARPGROUP)
        pipeline.release(context.pipelines.kv, visit.owned)
    return accs


@gluon.jit
def one_step(
    context: Context,
    visit: Visit,
    i: gl.tensor,
    accs: gl.tuple,
    share: gl.tensor,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """One step of the main loop, which takes one block of queries.

    With `query_sum`, all steps but the first take the `share` of step `i - 2`, and return that of step `i - 1`.

    The order of the lines is tuned: ptxas serializes the products at the slightest lack of registers, which the compile
    tests catch.
    """
    VALUE_PIECES: gl.constexpr = transfers.piece_count(CONFIG.value_used)
    KEY_PIECES: gl.constexpr = transfers.piece_count(CONFIG.head_used) if given(context.dk) else 0
    step, sequence = visit.first + i, visit.tile.sequence
    own, mine = pipeline.peek(context.pipelines.kv, visit.owned, step), ()
    for piece in gl.static_range(len(own)):
        mine += (own[piece].slice(64 * WARPGROUP, 64),)
    q, incoming = pipeline.acquire(context.pipelines.q, step), pipeline.acquire(context.pipelines.do, step)
    if CONFIG.reads_ahead:
        log_sum = statistic(context, step, statistics.LOG_SUM, CONFIG)
    started = transfers.start_products(mine, q, CONFIG.head_used)
    head, query_block, masked = walk.visit(context.work, visit.tile, visit.path, i, CONFIG)
    if share is not None and i > 1:
        query_shares.hand_over(context.scratch, share, WARPGROUP)
    if given(context.dk):
        weight_grad = transfers.start_products((mine[len(mine) - 1],), incoming, CONFIG.value_used)
    queries = layouts.columns_from(query_block * CONFIG.queries, CONFIG.queries)
    block = score.block_of(context.work, sequence, head, queries, visit.keys)
    products = warpgroup_mma_wait(VALUE_PIECES if given(context.dk) else 0, deps=(started,))

    bias = transfers.take_bias(context.work, context.pipelines, step, block, products, CONFIG, WARPGROUP)
    scores, derivatives = score.scores_of(context.work, block, products, bias, CONFIG)
    if masked | visit.max_apart:
        scores = statistics.hidden_less_max(
            context.planes, context.pipelines.q, step, context.work, block, scores, CONFIG
        )
    if not CONFIG.reads_ahead:
        log_sum = statistic(context, step, statistics.LOG_SUM, CONFIG)
    weights = softmax.probabilities(context.work, scores, log_sum)
    kept = score.after_dropout(context.work, block, weights)
    summing, operands = (), ()
    if given(context.dk):
        if CONFIG.reads_ahead:
            delta = statistic(context, step, statistics.DELTA, CONFIG)
        if share is not None:
            pipeline.wait(context.scratch.scores, step - 1)
        else:
            pipeline.hold_order(context.pipelines.q, step)
        weight_grad = warpgroup_mma_wait(0, deps=(weight_grad,))
        if not given(context.dv):
            pipeline.release(context.pipelines.do, step)
        if not CONFIG.reads_ahead:
            delta = statistic(context, step, statistics.DELTA, CONFIG)
        score_grad = softmax.score_gradient(context.work, weights, kept, weight_grad, delta)
        score_grad = score.through_terms(score_grad, derivatives).to(q[0].dtype)

    kept = kept.to(q[0].dtype)
    if given(context.dq):
        query_shares.put(context.scratch, step, score_grad, share is None, WARPGROUP)
    if given(context.dk):
        summing, operands = transfers.start_sums(score_grad, q, accs[:KEY_PIECES], CONFIG.head_used)
    if given(context.dv):
        value_sum, value_operand = transfers.start_sums(kept, incoming, accs[KEY_PIECES:], CONFIG.value_used)
        summing, operands = summing + value_sum, operands + value_operand
    # Waiting here leaves the compiler's fence for dQ nothing to wait for.
    if CONFIG.score_stages == 3 and FENCES_PRODUCTS:
        query_shares.publish(context.scratch, step)
    if share is not None:  # dQ's share comes last, so that Q and dO go back to the producer sooner.
        query_grad = query_shares.start(context.scratch, step - 1, own[0], WARPGROUP)
    if CONFIG.score_stages == 3 and not FENCES_PRODUCTS:
        query_shares.publish(context.scratch, step)
    accs = warpgroup_mma_wait(0 if share is None else CONFIG.consumers, deps=summing + operands)[: len(summing)]
    pipeline.release(context.pipelines.q, step)
    if given(context.dv):
        pipeline.release(context.pipelines.do, step)
    WIDTH: gl.constexpr = own[0].shape[1] * CONFIG.queries // 128
    fresh = layouts.zeros(64, WIDTH) if share is None else warpgroup_mma_wait(0, deps=(query_grad,))
    if CONFIG.score_stages == 2:
        query_shares.publish(context.scratch, step)
    return accs, fresh


@gluon.jit
def statistic(context: Context, step: gl.tensor, PLANE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return statistics.read(context.planes, context.pipelines.q, step, PLANE, CONFIG)


@gluon.jit
def write_results(
    context: Context, tile: WorkTile, accs: gl.tuple, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr
) -> None:
    KEY_PIECES: gl.constexpr = transfers.piece_count(CONFIG.head_used) if given(context.dk) else 0
    drain_stores()
    if given(context.dk):
        factor = softmax.gradient_factor(context.work, context.rows, context.work.score.scale)
        results = [acc * factor for acc in accs[:KEY_PIECES]]
        transfers.write(
            context.dk, results, context.work, tile, staging_for(context, context.dk, WARPGROUP), 0, CONFIG, WARPGROUP
        )
    if given(context.dv):
        EARLIER: gl.constexpr = transfers.store_count(context.dk.tiles, accs[:KEY_PIECES]) if given(context.dk) else 0
        factor = softmax.gradient_factor(context.work, context.rows, 1.0)
        results = [acc * factor for acc in accs[KEY_PIECES:]]
        transfers.write(
            context.dv,
            results,
            context.work,
            tile,
            staging_for(context, context.dv, WARPGROUP),
            EARLIER,
            CONFIG,
            WARPGROUP,
        )


@gluon.jit
def staging_for(context: Context, output: Output, WARPGROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    if output.tiles is None:
        return gl.to_tensor(0)
    else:
        return as_staging(
            context.scratch.scores.buffers[WARPGROUP] if given(context.dq) else context.scratch[WARPGROUP], output.tiles
        )
