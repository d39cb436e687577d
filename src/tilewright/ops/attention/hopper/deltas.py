"""A tile of queries works out its own deltas, which saves a kernel that would read dO again.

Its rows of O and their statistics come straight into registers, while the tile before it is stored.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import layouts, remainder
from tilewright.ops.attention.kernels import delta, scheduler, softmax
from tilewright.ops.attention.kernels.scheduler import View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Registers


class Loaded(NamedTuple):
    row_max: Registers
    log_sum: Registers
    source: Registers  # The rows of O, or the deltas themselves where another kernel has made them.
    remainder: Registers  # What rounding dropped from those rows of O, if it was kept.


@gluon.jit
def queries_of(tile: WorkTile, LAYOUT: gl.constexpr, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr) -> gl.tensor:
    return tile.block * CONFIG.queries + 64 * WARPGROUP + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def load(
    work: Work, rows: Rows, inputs: delta.Inputs, tile: WorkTile, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr
) -> Loaded:
    queries = queries_of(tile, layouts.mma_layout(CONFIG.keys), CONFIG, WARPGROUP)
    row_max, log_sum, source = softmax.load_statistics(work, rows, tile.sequence, tile.head, queries, CONFIG)
    dropped = gl.to_tensor(0)
    if given(inputs):
        if given(inputs.remainder):
            source, dropped = (
                rows_of(inputs.out, tile, 2, CONFIG, WARPGROUP),
                rows_of(inputs.remainder, tile, 4, CONFIG, WARPGROUP),
            )
        else:
            source = rows_of(inputs.out, tile, 1, CONFIG, WARPGROUP)
    return Loaded(row_max, log_sum, source, dropped)


@gluon.jit
def rows_of(
    view: View, tile: WorkTile, PACKED: gl.constexpr, CONFIG: gl.constexpr, WARPGROUP: gl.constexpr
) -> gl.tensor:
    """Loads this consumer's rows, with `PACKED` elements in each word.

    Narrower values would be unpacked and packed again around the loop.
    """
    WIDTH: gl.constexpr = CONFIG.value_size // PACKED
    LOW: gl.constexpr = layouts.halvings(8, PACKED)
    WIDE: gl.constexpr = layouts.wide_layout(WIDTH, LOW, LOW + 1)
    queries, columns = (
        queries_of(tile, WIDE, CONFIG, WARPGROUP)[:, None],
        gl.arange(0, WIDTH, gl.SliceLayout(0, WIDE))[None, :],
    )
    if PACKED == 1:
        return scheduler.load(view, tile.sequence, tile.head, queries, columns, False)
    else:
        first, exists = scheduler.addresses(view, tile.sequence, tile.head, queries, 0, False)
        return gl.load(
            first.to(gl.pointer_type(gl.int32)) + columns, exists & (columns < view.width // PACKED), other=0
        )


@gluon.jit
def finish(
    work: Work,
    rows: Rows,
    inputs: delta.Inputs,
    tile: WorkTile,
    loaded: Loaded,
    incoming: gl.shared_memory_descriptor,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> gl.tensor:
    """The deltas, given the consumer's rows of dO. They are stored too, for the tiles of keys."""
    if given(inputs):
        if given(inputs.remainder):
            restored = remainder.restore(loaded.source, loaded.remainder, incoming.dtype)
            out = gl.convert_layout(restored, layouts.wide_layout(CONFIG.value_size), True)
        else:
            out = loaded.source
        products = incoming.load(out.type.layout).to(gl.float32) * out.to(gl.float32)
        total = gl.convert_layout(gl.sum(products, 1), loaded.row_max.type.layout, True)
        queries = queries_of(tile, layouts.mma_layout(CONFIG.keys), CONFIG, WARPGROUP)
        numbers = scheduler.row_numbers(work, tile.sequence, tile.head, queries, CONFIG)
        return delta.conclude(inputs, rows, tile.sequence, tile.head, queries, numbers, total, loaded.row_max)
    else:
        return loaded.source
