"""The GEMM main loop on Hopper. It is persistent: the producer draws work tiles from the queue.

Warps
    consumers   Two warpgroups (one for a 64-row tile), each with half of the tile's rows in its registers.
                232 registers a thread, or 224 beside a producer of four warps.
    producer    One warp that drives TMA, or four if an operand is gathered.

Barriers, one pair for each stage
    full        The producer's byte count, and each copying thread's arrival. Consumers wait on it.
    empty       An arrival from each consumer, one step late: a step's product is issued before the last one is awaited.

Shared memory
    16 KB for each consumer to stage its results, and as many stages of A and B as fit: four at 128 x 256.
    In FP8 a stage also holds their scales, for which the staging may have to be halved.

The producer runs on into the next work tile while the consumers are in their epilogue, and the consumers leave most of
their stores until they are in it too: see `deferred`. Under stream-K a work tile may be part of a tile: see `handover`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from tilewright.gluon.sm90 import layouts, pipeline, queue, roles
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores
from tilewright.ops.gemm.hopper import deferred, handover, memory, scaled_sums
from tilewright.ops.gemm.hopper.memory import Context
from tilewright.ops.gemm.hopper.operands import Source, scaled
from tilewright.ops.gemm.kernels.epilogues import Epilogue, Place, finish_now
from tilewright.ops.gemm.kernels.schedulers import Scheduler, stream_k
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Pointer, SharedTile


class Buffers(NamedTuple):
    stages: Pipeline
    staging: tuple[SharedTile, ...]  # for each consumer
    items: Pipeline  # the queue's announcements
    counter: Pointer


@gluon.jit
def gemm_kernel(
    a: Source,
    b: Source,
    epilogue: Epilogue,
    work: Scheduler,
    counter: gl.tensor,
    overlaps: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    tiles = (operand_buffer(CONFIG.rows, not CONFIG.a_transposed, CONFIG),)
    for i in gl.static_range(CONFIG.piece_count):
        tiles += (operand_buffer(CONFIG.pieces[i], CONFIG.b_transposed, CONFIG),)
    stages = Pipeline(
        tiles + scaled.buffers(CONFIG) if CONFIG.scale_rows else tiles,
        pipeline.barriers(CONFIG.stages, 1 + 32 * CONFIG.producer_warps if CONFIG.by_threads else 1),
        pipeline.barriers(CONFIG.stages, CONFIG.consumers),
    )
    staging = ()
    for _ in gl.static_range(CONFIG.consumers):
        staging += (
            gl.to_tensor(0) if epilogue.out.tiles is None else pipeline.buffer_for(epilogue.out.tiles, CONFIG.staging),
        )
    buffers = Buffers(stages, staging, queue.announcements(1, CONFIG.consumers), counter)
    roles.follow_previous_kernel(overlaps)
    roles.specialize(
        consume,
        produce,
        (a, b, epilogue, work, buffers, CONFIG),
        CONFIG.consumers,
        CONFIG.producer_warps,
        56 if CONFIG.producer_warps > 1 else 40,
    )


@gluon.jit
def operand_buffer(SIDE: gl.constexpr, ALONG_K: gl.constexpr, CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [CONFIG.stages, SIDE, CONFIG.block_k] if ALONG_K else [CONFIG.stages, CONFIG.block_k, SIDE]
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(min(2 * SHAPE[2], 128), CONFIG.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(CONFIG.dtype, SHAPE, SWIZZLED)


@gluon.jit
def produce(a: Source, b: Source, epilogue: Epilogue, work: Scheduler, buffers: Buffers, CONFIG: gl.constexpr) -> None:
    stages, step, nth, count = buffers.stages, 0, 0, work.item_count(work, CONFIG)
    item = announced(buffers, nth, draw(work, buffers, nth, count), count)
    while item < count:
        tile = work.tile_at(work, item, CONFIG)
        a_ahead, b_ahead = a.look_ahead(a.state, tile, tile.k, CONFIG), b.look_ahead(b.state, tile, tile.k, CONFIG)
        for i in range(tile.steps):
            k = tile.k + i * CONFIG.block_k
            if CONFIG.paired_steps:
                pipeline.reserve(stages, step + 1 - i % 2)
            a_place, b_place = work.a_at(work, tile, k, CONFIG), work.b_at(work, tile, k, CONFIG)
            slot = pipeline.reserve(stages, step)
            mbarrier.expect(stages.full.index(slot), a.tma_bytes + b.tma_bytes)
            if not a.by_threads:  # TMA goes first
                a.fetch(a.state, a_ahead, tile, a_place, work, stages, slot, 0, CONFIG)
            b.fetch(b.state, b_ahead, tile, b_place, work, stages, slot, 1, CONFIG)
            if a.by_threads:
                a.fetch(a.state, a_ahead, tile, a_place, work, stages, slot, 0, CONFIG)
            if CONFIG.by_threads:  # each thread arrives when its own copies have landed
                async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)
            if CONFIG.ragged == "k":  # then it changes from step to step
                a_ahead = a.look_ahead(a.state, tile, k + CONFIG.block_k, CONFIG)
                b_ahead = b.look_ahead(b.state, tile, k + CONFIG.block_k, CONFIG)
            step += 1
        if CONFIG.epilogue_steps > 0:
            for i in range(CONFIG.epilogue_steps):
                slot = pipeline.reserve(stages, step)
                memory.prefetch(epilogue.prefetched.tiles, tile, tile.column + 64 * i, stages, slot, CONFIG)
                step += 1
        nth += 1
        if given(work.stream) and stream_k.share_goes_on(work, item, CONFIG):
            item += 1
        else:
            item = draw(work, buffers, nth, count)
        item = announced(buffers, nth, item, count)
    roles.outlast_previous_kernel()


@gluon.jit
def draw(work: Scheduler, buffers: Buffers, nth: gl.tensor, count: gl.tensor) -> gl.tensor:
    EACH: gl.constexpr = stream_k.ITEMS if given(work.stream) else 1
    return EACH * queue.draw(buffers.counter, nth, count // EACH)


@gluon.jit
def announced(buffers: Buffers, nth: gl.tensor, item: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The consumers hear of -1 when there are no more."""
    queue.announce(buffers.items, nth, (gl.where(item < count, item, -1),))
    return item


@gluon.jit
def consume(
    a: Source, b: Source, epilogue: Epilogue, work: Scheduler, buffers: Buffers, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> None:
    ROWS: gl.constexpr = CONFIG.rows // CONFIG.consumers
    stages, step, consumer, row, column = buffers.stages, 0, WHO, WHO * ROWS, 0
    held = deferred.nothing(epilogue, CONFIG) if CONFIG.held > 0 else 0
    nth, item = 0, queue.listen(buffers.items, 0)[0]
    while item >= 0:
        tile = work.tile_at(work, item, CONFIG)
        context = Context(buffers.staging[WHO], stages, step + tile.steps, consumer)
        if WHO == 0 or epilogue.whole_tiles or tile.row + row < tile.row_end:
            entry = item // stream_k.ITEMS * CONFIG.consumers + WHO
            if CONFIG.scale_rows:
                chunks = scaled_sums.accumulate(step, tile.steps, stages, WHO, CONFIG)
            else:
                totals, chunks = (), ()
                for piece in gl.static_range(CONFIG.piece_count):
                    totals += (layouts.zeros(ROWS, CONFIG.pieces[piece]),)
                if given(work.stream):
                    totals = (handover.take(work.state, entry - CONFIG.consumers, totals[0], tile.k > 0),)
                totals = accumulate(totals, step, tile.steps, epilogue, held, context, WHO * ROWS, CONFIG)
                for piece in gl.static_range(CONFIG.piece_count):
                    chunks += layouts.column_chunks(totals[piece], CONFIG.chunk)
            if given(work.stream) and tile.k_end < work.k:
                handover.leave(work.state, entry, totals[0])
                held = deferred.nothing(epilogue, CONFIG) if CONFIG.held > 0 else 0
            else:
                rows, columns = row + layouts.row_indices(ROWS, CONFIG.chunk), layouts.column_indices(CONFIG.chunk)
                within = Place(tile, row, column, rows, columns, work.n)
                drain_stores()
                if CONFIG.held > 0:
                    late = epilogue.finish(epilogue, chunks, item, within, context, CONFIG)
                    held = deferred.hold(epilogue, late, within, context, CONFIG)
                else:
                    finish_now(epilogue, chunks, item, within, context, CONFIG)
        else:  # no rows here, so the other consumer has the tensor cores to itself
            for i in range(tile.steps + CONFIG.epilogue_steps):
                pipeline.wait(stages, step + i)
                barrier()
                pipeline.release(stages, step + i)
        step, nth = step + tile.steps + CONFIG.epilogue_steps, nth + 1
        item = queue.listen(buffers.items, nth)[0]
    if CONFIG.held > 0:
        deferred.store_due(epilogue, held, 0, 1, Context(buffers.staging[WHO], stages, step, consumer), CONFIG)
    drain_stores()


@gluon.jit
def accumulate(
    starts: gl.tuple,
    first: gl.tensor,
    steps: gl.tensor,
    epilogue: Epilogue,
    held: deferred.Held,
    context: Context,
    ROW: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one work tile's products to the `starts`. The last one's late chunks are stored meanwhile."""
    ROWS: gl.constexpr = CONFIG.rows // CONFIG.consumers
    if CONFIG.held > 0 and steps == 0:
        deferred.store_due(epilogue, held, 0, 1, context, CONFIG)
    stages, totals = context.stages, [warpgroup_mma_init(start) for start in starts]
    for step in range(first, first + steps):
        tiles, started = pipeline.acquire(stages, step), ()
        left = tiles[0].slice(ROW, ROWS, dim=1).permute((1, 0)) if CONFIG.a_transposed else tiles[0].slice(ROW, ROWS)
        for i in gl.static_range(len(totals)):
            right = tiles[1 + i].permute((1, 0)) if CONFIG.b_transposed else tiles[1 + i]
            started += (warpgroup_mma(left, right, totals[i], is_async=True),)
        totals = [warpgroup_mma_init(total) for total in finished(len(started), started)]
        pipeline.release(stages, step - 1, step > first)
        if CONFIG.held > 0:
            deferred.store_due(epilogue, held, step - first, steps, context, CONFIG)
    results = finished(0, totals)
    pipeline.release(stages, first + steps - 1, steps > 0)
    return results


@gluon.jit
def finished(PENDING: gl.constexpr, products: gl.tuple) -> gl.tuple:
    """`warpgroup_mma_wait`, which returns no tuple for one product."""
    results = warpgroup_mma_wait(PENDING, deps=products)
    return results if len(products) > 1 else (results,)
