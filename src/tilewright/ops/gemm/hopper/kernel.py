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

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from tilewright.ops.gemm import epilogue, tiles
from tilewright.ops.gemm.epilogue import Outputs, Place, Sink
from tilewright.ops.gemm.hopper import loaders
from tilewright.ops.gemm.hopper.loaders import Operand
from tilewright.ops.gemm.tiles import Space
from tilewright.sm90 import descriptors, layouts, ring, roles
from tilewright.sm90.ring import Ring
from tilewright.sm90.store import drain_stores, store_staged


@gluon.jit
def gemm_kernel(
    a: Operand, b: Operand, outputs: Outputs, space: Space, F: gl.constexpr, CHUNK: gl.constexpr, BUFFERS: gl.constexpr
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
    roles.specialize(
        consume,
        load,
        (a, b, stages, staging, outputs, space, F, CHUNK),
        CONSUMERS,
        4 if GATHERS else 1,
        56 if GATHERS else 40,
    )


@gluon.jit
def load(
    a: Operand,
    b: Operand,
    stages: Ring,
    staging: gl.tuple,
    outputs: Outputs,
    space: Space,
    F: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    loaders.load(a, b, stages, space, F)


@gluon.jit
def staging_for(outputs: Outputs, BUFFERS: gl.constexpr) -> gl.shared_memory_descriptor:
    if outputs.out[0].tiles is None:
        return gl.to_tensor(0)
    else:
        return ring.buffer_for(outputs.out[0].tiles, BUFFERS)


@gluon.jit
def consume(
    a: Operand,
    b: Operand,
    stages: Ring,
    staging: gl.tuple,
    outputs: Outputs,
    space: Space,
    F: gl.constexpr,
    CHUNK: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = F.rows // len(staging)
    step = 0
    for item in range(gl.program_id(0), tiles.item_count(space, F), gl.num_programs(0)):
        tile = tiles.item_at(space, item, F)
        if WHO == 0 or space.split is not None or tile.row + WHO * ROWS < tile.row_end:
            result = accumulate(stages, step, tile.steps, WHO * ROWS, ROWS, F)
            row, column = WHO * ROWS, 0
            within = Place(
                tile, row, column, row + layouts.row_indices(ROWS, CHUNK), layouts.column_indices(CHUNK), space.n
            )
            drain_stores()
            epilogue.conclude(
                layouts.column_chunks(result, CHUNK), item, within, outputs, space, store, staging[WHO], F
            )
        else:  # no rows here, so the other consumer has the tensor cores to itself
            for i in range(tile.steps):
                ring.wait(stages, step + i)
                ring.release(stages, step + i)
        step += tile.steps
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
def store(
    sink: Sink,
    place: Place,
    values: gl.tensor,
    staging: gl.shared_memory_descriptor,
    TURN: gl.constexpr,
    F: gl.constexpr,
) -> None:
    if sink.tiles is None:
        epilogue.store_directly(sink, place, values, staging, TURN, F)
    elif F.source == "ragged_rows":
        store_staged(
            sink.tiles, descriptors.bounded((), place.row, place.tile.row_end, place.column), values, staging, TURN
        )
    else:
        store_staged(sink.tiles, (place.tile.outer, place.tile.inner, place.row, place.column), values, staging, TURN)
