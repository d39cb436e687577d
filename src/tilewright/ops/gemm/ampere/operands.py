"""How `cp.async` brings a step of A or B into shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm80 import copies
from tilewright.ops.gemm.matrices import Operand, Span
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.arguments import strided
from tilewright.runtime.gluon_compat import async_load
from tilewright.runtime.types import Function, Int, Pointer


class Source(NamedTuple):
    """The operand or its transpose, whichever is row-major."""

    pointer: Pointer
    strides: tuple[Int, ...]
    height: Int
    width: Int
    gather: Pointer  # the rows to read, if not all in order
    last_row: Function  # takes the source and a work tile, and gives the row at which that tile's data ends


class Sources(NamedTuple):
    """The operands of one segment of K."""

    a: Source
    b: tuple[Source, ...]
    span: Span


def source(operand: Operand, transposed: bool, ragged_k: bool) -> Source:
    stored = operand.matrix.mT if transposed else operand.matrix
    aligned = stored.as_strided((*stored.shape[:3], 8), stored.stride())  # Its strides are so, whatever its width.
    last_row = end_of_k if ragged_k else end_of_matrix if operand.gather is None else end_of_rows
    return Source(stored, strided(aligned).strides[:3], stored.shape[2], stored.shape[3], operand.gather, last_row)


@gluon.jit
def end_of_matrix(source: Source, tile: WorkTile) -> gl.tensor:
    return source.height


@gluon.jit
def end_of_rows(source: Source, tile: WorkTile) -> gl.tensor:
    return tile.row_end


@gluon.jit
def end_of_k(source: Source, tile: WorkTile) -> gl.tensor:
    return tile.k_end


@gluon.jit
def fetch(
    buffer: gl.shared_memory_descriptor,
    source: Source,
    tile: WorkTile,
    place: gl.tuple,
    valid: gl.tensor,
    K_IS_ROWS: gl.constexpr,
) -> None:
    """`place` is from the scheduler. What lies outside the matrix or its group arrives as zeros."""
    inner, across, k = place
    row, column = (k, across) if K_IS_ROWS else (across, k)
    column = (column >> 3) * 8
    first = source.pointer + tile.outer * source.strides[0] + inner * source.strides[1] + column
    height, width = gl.where(valid, source.last_row(source, tile) - row, 0), source.width - column
    if source.gather is None:
        copies.fetch(buffer, first + row * source.strides[2], source.strides[2], height, width)
    else:
        rows, columns = copies.indices(buffer)
        found = gl.load(source.gather + row + rows, rows < height, other=0)
        inside = (rows < height) & (columns < copies.whole_units(width))
        async_load(buffer, first + found * source.strides[2] + columns, inside, ".cg")
