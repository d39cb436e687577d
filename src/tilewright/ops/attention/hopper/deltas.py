"""A tile of queries works out its own deltas, which saves a kernel that would read dO again.

Its rows of O and their statistics come straight into registers, while the tile before it is stored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import layouts
from tilewright.ops.attention.kernels import delta, scheduler, softmax
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Registers


class Loaded(NamedTuple):
    shift: Registers
    log_sum: Registers
    source: Registers  # the rows of O; or the deltas, where there are no `inputs` because a kernel has made them


@gluon.constexpr_function
def wide_layout(columns: int) -> Any:
    """A thread has the rows that it has of an accumulator, but eight neighbouring columns at a time."""
    along = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    lanes = [*along[3:5], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*along[:3], *along[5:], [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def queries_of(tile: WorkTile, LAYOUT: gl.constexpr, CONFIG: gl.constexpr, WHO: gl.constexpr) -> gl.tensor:
    return tile.block * CONFIG.queries + 64 * WHO + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def load(
    work: Work, rows: Rows, inputs: delta.Inputs, tile: WorkTile, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> Loaded:
    queries = queries_of(tile, layouts.mma_layout(CONFIG.keys), CONFIG, WHO)
    shift, log_sum, source = softmax.recall(work, rows, tile.sequence, tile.head, queries, CONFIG)
    if given(inputs):
        WIDE: gl.constexpr = wide_layout(CONFIG.value_size)
        columns = gl.arange(0, CONFIG.value_size, gl.SliceLayout(0, WIDE))[None, :]
        source = scheduler.load(
            inputs.out, tile.sequence, tile.head, queries_of(tile, WIDE, CONFIG, WHO)[:, None], columns, False
        )
    return Loaded(shift, log_sum, source)


@gluon.jit
def finish(
    work: Work,
    rows: Rows,
    inputs: delta.Inputs,
    tile: WorkTile,
    loaded: Loaded,
    incoming: gl.shared_memory_descriptor,
    CONFIG: gl.constexpr,
    WHO: gl.constexpr,
) -> gl.tensor:
    """The deltas, given the consumer's rows of dO. They are stored too, for the tiles of keys."""
    if given(inputs):
        products = incoming.load(loaded.source.type.layout).to(gl.float32) * loaded.source.to(gl.float32)
        total = gl.convert_layout(gl.sum(products, 1), loaded.shift.type.layout, True)
        queries = queries_of(tile, layouts.mma_layout(CONFIG.keys), CONFIG, WHO)
        numbers = scheduler.row_numbers(work, tile.sequence, tile.head, queries, CONFIG)
        return delta.conclude(inputs, rows, tile.sequence, tile.head, queries, numbers, total, loaded.shift)
    else:
        return loaded.source
