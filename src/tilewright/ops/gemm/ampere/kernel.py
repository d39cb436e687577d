"""The GEMM main loop on Ampere: one program for each work tile.

Warps
    All copy and all multiply. Each has a nearly square piece of the tile, which reads the least shared memory.

Barriers, which the compiler places after each wait for the copies
    One a step. It shows that the step has arrived, and that the last one's stage may be filled again.

Shared memory at 128 x 128: two stages of 32 KB, so that two programs fit an A100 and fill each other's gaps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from tilewright.gluon.sm80 import copies, mma
from tilewright.ops.gemm.ampere import operands
from tilewright.ops.gemm.epilogues import EpilogueParams, Output, Place, finish_now, store_directly
from tilewright.ops.gemm.schedulers import Scheduler, WorkTile
from tilewright.runtime.triton_compat import count_of


@gluon.jit
def gemm_kernel(segments: gl.tuple, epilogue: EpilogueParams, work: Scheduler, CONFIG: gl.constexpr) -> None:
    item = gl.program_id(0)
    if item < work.item_count(work, CONFIG):
        tile, chunks, zero = work.tile_at(work, item, CONFIG), (), gl.to_tensor(0)
        accs = accumulate(segments, work, tile, CONFIG)
        for half in gl.static_range(len(accs)):
            chunks += mma.column_chunks(accs[half], 64)
        rows, columns = mma.rows_of(chunks[0])[:, None], mma.columns_of(chunks[0])[None, :]
        finish_now(epilogue, chunks, item, Place(tile, zero, zero, rows, columns, work.n), None, CONFIG)


@gluon.jit
def accumulate(segments: gl.tuple, work: Scheduler, tile: WorkTile, CONFIG: gl.constexpr) -> gl.tuple:
    """The tile's sums, one for each half of a gate."""
    DTYPE: gl.constexpr = segments[0].a.pointer.dtype.element_ty
    K: gl.constexpr = CONFIG.block_k
    A_SHAPE: gl.constexpr = [K, CONFIG.rows] if CONFIG.a_transposed else [CONFIG.rows, K]
    B_SHAPE: gl.constexpr = [CONFIG.width, K] if CONFIG.b_transposed else [K, CONFIG.width]
    stages, accs = (), (mma.zeros(CONFIG.rows, CONFIG.width),) * CONFIG.halves
    for _ in gl.static_range(CONFIG.stages):  # Each stage is allocated apart, or barriers would come between them.
        buffers = (copies.allocate(DTYPE, A_SHAPE),)
        for _half in gl.static_range(CONFIG.halves):
            buffers += (copies.allocate(DTYPE, B_SHAPE),)
        stages += (buffers,)
    for early in gl.static_range(CONFIG.stages - 1):
        fetch_step(stages[early], segments, work, tile, gl.to_tensor(early), CONFIG)
    for first in range(0, tile.steps, CONFIG.stages):
        for slot in gl.static_range(CONFIG.stages):
            async_copy.wait_group(CONFIG.stages - 2)
            if slot == 0 or first + slot < tile.steps:
                for at in gl.static_range(0, K, mma.STEP):
                    accs = multiply(stages[slot], accs, at, CONFIG)
                    if at == 0:
                        spent = stages[(slot + CONFIG.stages - 1) % CONFIG.stages]
                        fetch_step(spent, segments, work, tile, first + slot + CONFIG.stages - 1, CONFIG)
    async_copy.wait_group(0)
    return accs


@gluon.jit
def multiply(buffers: gl.tuple, accs: gl.tuple, AT: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    OF: gl.constexpr = accs[0].type.layout
    left, sums = mma.operand(buffers[0], 0, CONFIG.a_transposed, AT, OF), ()
    for half in gl.static_range(len(accs)):
        sums += (mma_v2(left, mma.operand(buffers[1 + half], 1, CONFIG.b_transposed, AT, OF), accs[half]),)
    return sums


@gluon.jit
def fetch_step(
    buffers: gl.tuple, segments: gl.tuple, work: Scheduler, tile: WorkTile, step: gl.tensor, CONFIG: gl.constexpr
) -> None:
    fetch_at(buffers, segments, 0, work, tile, tile.k + step * CONFIG.block_k, step < tile.steps, CONFIG)
    async_copy.commit_group()


@gluon.jit
def fetch_at(
    buffers: gl.tuple,
    segments: gl.tuple,
    INDEX: gl.constexpr,
    work: Scheduler,
    tile: WorkTile,
    k: gl.tensor,
    valid: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Starts to copy the step at `k`, which lies in the segment at `INDEX` or in a later one."""
    within = k - segments[INDEX].span.start
    if INDEX + 1 == count_of(segments) or k < segments[INDEX + 1].span.start:
        place = work.a_at(work, tile, within, CONFIG)
        operands.fetch(buffers[0], segments[INDEX].a, tile, place, valid, CONFIG.a_transposed)
        place = work.b_at(work, tile, within, CONFIG)
        for half in gl.static_range(CONFIG.halves):
            operands.fetch(buffers[1 + half], segments[INDEX].b[half], tile, place, valid, not CONFIG.b_transposed)
    else:
        fetch_at(buffers, segments, INDEX + 1, work, tile, k, valid, CONFIG)


@gluon.jit
def store(
    output: Output, place: Place, values: gl.tensor, context: None, NTH: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Stores a chunk through shared memory, so that each thread stores 16 adjacent bytes."""
    values = values.to(output.pointer.dtype.element_ty)
    rows, columns = copies.indices(values)
    spread = Place(place.tile, place.row, place.column, place.row + rows, place.column + columns, place.column_end)
    store_directly(output, spread, gl.convert_layout(values, rows.type.layout), context, NTH, CONFIG)
