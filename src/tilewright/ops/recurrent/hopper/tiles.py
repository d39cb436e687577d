"""What the three kernels share: a chunk's coordinates for TMA, its vectors, and asynchronous products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewright.gluon.sm90 import descriptors, layouts
from tilewright.gluon.sm90.pipeline import matrix
from tilewright.ops.common.sequences import Sequences
from tilewright.ops.recurrent.kernels.chunks import FACTORS, Chunk
from tilewright.runtime.gluon_compat import barrier, tma_store

SIDE = gl.constexpr(64)  # A chunk's tokens, and a block of the values' channels.
BY_COLUMN, BY_ROW = (gl.constexpr(gl.SliceLayout(axis, layouts.mma_layout(SIDE))) for axis in (0, 1))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def stored_at(sequences: Sequences, chunk: Chunk, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A chunk's coordinates in `[heads, tokens, channels]`, in which the batch's rows follow one another."""
    start = chunk.sequence.row * sequences.length + chunk.sequence.start
    return descriptors.bounded((head,), start + chunk.first, start + chunk.sequence.length, column)


@gluon.jit
def loaded_at(sequences: Sequences, chunk: Chunk, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    """Like `stored_at`, but the tokens past the last offset load as zeros."""
    start = chunk.sequence.row * sequences.length + chunk.sequence.start
    end = start + gl.where(chunk.sequence.is_real, chunk.sequence.length, 0)
    return descriptors.bounded((head,), start + chunk.first, end, column)


@gluon.jit
def entry_at(chunk: Chunk, index: gl.tensor, COUNT: gl.constexpr, column: gl.tensor = 0) -> gl.tuple:
    """A matrix's coordinates in a workspace that has `COUNT` matrices for each entry."""
    return chunk.entry.to(gl.int32) * COUNT + index, gl.to_tensor(0), gl.to_tensor(column)


@gluon.jit
def factors_at(chunk: Chunk, KIND: gl.constexpr) -> gl.tuple:
    return ((chunk.entry.to(gl.int32) * FACTORS + KIND) * SIDE,)


@gluon.jit
def tokens() -> gl.tensor:
    """A chunk's places. Like every vector in registers, it lies along an accumulator's rows."""
    return gl.arange(0, SIDE, BY_ROW)


@gluon.jit
def by_row(vector: gl.shared_memory_descriptor, COLUMNS: gl.constexpr = SIDE) -> gl.tensor:
    """Loads a vector so that it broadcasts against an accumulator of this width."""
    return vector.load(gl.SliceLayout(1, layouts.mma_layout(COLUMNS)))[:, None]


@gluon.jit
def by_column(vector: gl.shared_memory_descriptor) -> gl.tensor:
    return vector.load(BY_COLUMN)[None, :]


@gluon.jit
def as_accumulator(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return tile.load(layouts.mma_layout(tile.shape[1])).to(gl.float32)


@gluon.jit
def places() -> gl.tuple:
    return layouts.row_indices(SIDE, SIDE), layouts.column_indices(SIDE)


@gluon.jit
def row_sums(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(x, 1), BY_ROW, True)


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute((1, 0))


@gluon.jit
def start(left: gl.base_value, right: gl.shared_memory_descriptor, total: gl.tensor = None) -> gl.base_value:
    """Starts on `total + left @ right`. An accumulator on the left is rounded first."""
    if isinstance(left, gl.tensor):
        left = layouts.as_operand(left, right.dtype, right.shape[1])
    if total is None:
        return warpgroup_mma(left, right, layouts.zeros(SIDE, right.shape[1]), use_acc=False, is_async=True)
    else:
        return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def finish(started: gl.base_value, LATER: gl.constexpr = 0) -> gl.tensor:
    """Waits for a product. As many as `LATER` of those that were started after it may go on running."""
    return warpgroup_mma_wait(LATER, deps=(started,))


@gluon.jit
def publish(tile: gl.shared_memory_descriptor, values: gl.tensor) -> None:
    """Writes a tile that the tensor cores or TMA will read."""
    tile.store(values.to(tile.dtype))
    fence_async_shared()
    barrier()


@gluon.jit
def send(tiles: gl.base_value, coordinates: gl.tuple, values: gl.tensor, staging: gl.base_value) -> None:
    publish(matrix(staging), values)
    tma_store(tiles, coordinates, staging)


@gluon.jit
def send_transposed(tiles: gl.base_value, coordinates: gl.tuple, values: gl.tensor, staging: gl.base_value) -> None:
    publish(transposed(matrix(staging)), values)
    tma_store(tiles, coordinates, staging)
