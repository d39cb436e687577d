"""The deferred epilogue: a finished tile stays in registers, rounded, and is stored under the next tile's products.

Stored at once, it would keep the tensor cores waiting for the staging buffers, and every SM would write at the same
time. Here its chunks are spread evenly over the next tile's steps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import layouts
from tilewright.ops.gemm.hopper.memory import Context
from tilewright.ops.gemm.kernels.epilogues import Epilogue, Place, store_late
from tilewright.ops.gemm.kernels.schedulers import WorkTile
from tilewright.runtime.triton_compat import count_of
from tilewright.runtime.types import Int, Registers


class Held(NamedTuple):
    chunks: tuple[Registers, ...]  # at most 64 registers a thread
    outer: Int
    inner: Int
    row: Int
    row_end: Int  # 0 while nothing is held
    column: Int


def is_possible(epilogue: Epilogue) -> bool:
    late = epilogue.late or ()
    return bool(late) and all(x.tiles is not None and x.pointer.element_size() == 2 for x in late)


@gluon.jit
def nothing(epilogue: Epilogue, CONFIG: gl.constexpr) -> Held:
    zero, chunks = gl.to_tensor(0), ()
    for _ in gl.static_range(CONFIG.width // CONFIG.chunk * count_of(epilogue.late)):
        chunks += (layouts.packed(layouts.zeros(CONFIG.rows // CONFIG.consumers, CONFIG.chunk), gl.bfloat16),)
    return Held(chunks, zero, zero, zero, zero, zero)


@gluon.jit
def hold(epilogue: Epilogue, late: gl.tuple, within: Place) -> Held:
    tile, chunks = within.tile, ()
    for i in gl.static_range(len(late)):
        chunks += (layouts.packed(late[i], epilogue.late[0].tiles.dtype),)
    return Held(chunks, tile.outer, tile.inner, tile.row + within.row, tile.row_end, tile.column)


@gluon.jit
def store_due(
    epilogue: Epilogue, held: Held, step: gl.tensor, steps: gl.tensor, context: Context, CONFIG: gl.constexpr
) -> None:
    """Stores the chunks that are due at this one of a tile's steps. At step 0 of 1, all are."""
    zero, columns = gl.to_tensor(0), layouts.column_indices(CONFIG.chunk)
    tile = WorkTile(held.outer, held.inner, held.row, held.row_end, held.column, zero, zero, zero, zero, zero)
    first = Place(tile, held.row, held.column, zero, columns, zero)
    for i in gl.static_range(len(held.chunks)):
        if (step == (i + 1) * steps // (len(held.chunks) + 1)) & (held.row_end > 0):
            values = layouts.unpacked(held.chunks[i], epilogue.late[0].tiles.dtype)
            store_late(epilogue.late, values, first, context, i, CONFIG)
