"""The GEMM main loop on Hopper. It is persistent: program `p` of `P` takes the work items `p`, `p + P`, and so on.

Warps
    consumers   Two warpgroups (one for a 64-row tile), each with half of the tile's rows in its registers.
                232 registers a thread, or 224 beside a gathering loader.
    loader      One warp that drives the copy engine, or four that also gather rows.

Barriers, one pair for each stage
    full        The loader's byte count, and each gathering thread's arrival. Consumers wait on it.
    empty       An arrival from each consumer, one step late: a step's product is issued before the last one is awaited.

Shared memory
    16 KB for each consumer to stage its results, and as many stages of A and B as fit: four at 128 x 256.

The loader runs on into the next item while the consumers are in their epilogue.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from tilewright.core.triton_compat import given
from tilewright.ops.gemm import epilogue, tiles
from tilewright.ops.gemm.epilogue import Outputs, Place, Sink
from tilewright.ops.gemm.hopper import loaders
from tilewright.ops.gemm.hopper.loaders import Operand
from tilewright.ops.gemm.tiles import Space
from tilewright.sm90 import descriptors, layouts, ring, roles
from tilewright.sm90.compat import barrier
from tilewright.sm90.ring import Ring
from tilewright.sm90.store import drain_stores, store_staged


class Operands(NamedTuple):
    a: Any
    b: Any
    pre: Any  # descriptors for the halves of the pre-activation, if the epilogue gets it through the ring


class Context(NamedTuple):
    """What a consumer's epilogue needs."""

    staging: Any
    pre: Any
    stages: Any
    step: Any  # the first after the tile's products
    consumer: Any


@gluon.jit
def gemm_kernel(
    a: Operand,
    b: Operand,
    pre: gl.tuple,
    outputs: Outputs,
    space: Space,
    F: gl.constexpr,
    CHUNK: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    """The epilogue works on `CHUNK` columns at a time, and rotates through `BUFFERS` staging buffers."""
    CONSUMERS: gl.constexpr = 1 if F.rows == 64 else 2
    GATHERS: gl.constexpr = a.tiles is None or b.tiles is None
    DTYPE: gl.constexpr = b.tiles.dtype if a.tiles is None else a.tiles.dtype
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    A_SHAPE: gl.constexpr = [F.stages, F.depth, F.rows] if F.a_transposed else [F.stages, F.rows, F.depth]
    B_SHAPE: gl.constexpr = [F.stages, F.columns, F.depth] if F.b_transposed else [F.stages, F.depth, F.columns]
    buffers = gl.allocate_shared_memory(DTYPE, A_SHAPE, SWIZZLED), gl.allocate_shared_memory(DTYPE, B_SHAPE, SWIZZLED)
    stages = Ring(buffers, ring.barriers(F.stages, 129 if GATHERS else 1), ring.barriers(F.stages, CONSUMERS))
    staging = ()
    for _ in gl.static_range(CONSUMERS):
        staging += (staging_for(outputs, BUFFERS),)
    roles.follow_previous_kernel()
    roles.specialize(
        consume,
        load,
        (Operands(a, b, pre), stages, staging, outputs, space, F, CHUNK),
        CONSUMERS,
        4 if GATHERS else 1,
        56 if GATHERS else 40,
    )


@gluon.jit
def load(
    operands: Operands,
    stages: Ring,
    staging: gl.tuple,
    outputs: Outputs,
    space: Space,
    F: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    loaders.load(operands.a, operands.b, operands.pre, stages, space, F)


@gluon.jit
def staging_for(outputs: Outputs, BUFFERS: gl.constexpr) -> gl.shared_memory_descriptor:
    if outputs.out[0].tiles is None:
        return gl.to_tensor(0)
    else:
        return ring.buffer_for(outputs.out[0].tiles, BUFFERS)


@gluon.jit
def consume(
    operands: Operands,
    stages: Ring,
    staging: gl.tuple,
    outputs: Outputs,
    space: Space,
    F: gl.constexpr,
    CHUNK: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = F.rows // len(staging)
    EPILOGUE_STEPS: gl.constexpr = F.columns // 64 if given(operands.pre) else 0
    step, consumer, row, column = 0, WHO, WHO * ROWS, 0
    for item in range(gl.program_id(0), tiles.item_count(space, F), gl.num_programs(0)):
        tile = tiles.item_at(space, item, F)
        if WHO == 0 or space.split is not None or tile.row + row < tile.row_end:
            chunks = layouts.column_chunks(accumulate(stages, step, tile.steps, WHO * ROWS, ROWS, F), CHUNK)
            rows, columns = row + layouts.row_indices(ROWS, CHUNK), layouts.column_indices(CHUNK)
            context = Context(staging[WHO], operands.pre, stages, step + tile.steps, consumer)
            drain_stores()
            epilogue.conclude(
                chunks,
                item,
                Place(tile, row, column, rows, columns, space.n),
                outputs,
                space,
                store,
                recall,
                context,
                F,
            )
        else:  # no rows here, so the other consumer has the tensor cores to itself
            for i in range(tile.steps + EPILOGUE_STEPS):
                ring.wait(stages, step + i)
                barrier()
                ring.release(stages, step + i)
        step += tile.steps + EPILOGUE_STEPS
    drain_stores()


@gluon.jit
def accumulate(
    stages: Ring, first: gl.tensor, steps: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    total = warpgroup_mma_init(layouts.zeros(ROWS, F.columns))
    for step in range(first, first + steps):
        a, b = ring.acquire(stages, step)
        left = a.slice(ROW, ROWS, dim=1).permute((1, 0)) if F.a_transposed else a.slice(ROW, ROWS)
        right = b.permute((1, 0)) if F.b_transposed else b
        total = warpgroup_mma(left, right, total, is_async=True)
        total = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(total,)))
        ring.release(stages, step - 1, step > first)
    result = warpgroup_mma_wait(0, deps=(total,))
    ring.release(stages, first + steps - 1, steps > 0)
    return result


@gluon.jit
def store(sink: Sink, place: Place, values: gl.tensor, context: Context, TURN: gl.constexpr, F: gl.constexpr) -> None:
    if sink.tiles is None:
        epilogue.store_directly(sink, place, values, context, TURN, F)
    else:
        if F.source == "ragged_rows":
            coordinates = descriptors.bounded((), place.row, place.tile.row_end, place.column)
        else:
            coordinates = place.tile.outer, place.tile.inner, place.row, place.column
        store_staged(sink.tiles, coordinates, values, context.staging, TURN)


@gluon.jit
def recall(pre: gl.tuple, place: Place, context: Context, CHUNK: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    if given(context.pre):
        WIDTH: gl.constexpr = place.columns.shape[1]
        step, halves = context.step + CHUNK * WIDTH // 64, ()
        ring.wait(context.stages, step)
        for half in gl.static_range(F.halves):
            block = loaders.pre_block(
                context.pre, context.stages, ring.slot_of(context.stages, step), context.consumer, half, F
            )
            halves += (block.slice(CHUNK * WIDTH % 64, WIDTH, dim=1).load(layouts.mma_layout(WIDTH)),)
        if (CHUNK + 1) * WIDTH % 64 == 0:
            ring.release_after_loads(context.stages, step)
        return halves
    else:
        return epilogue.recall_directly(pre, place, context, CHUNK, F)
