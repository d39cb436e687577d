"""What happens to a finished accumulator, on both backends.

An accumulator arrives as a tuple of column chunks, so that a heavy epilogue works on a few registers at a time. The
backend brings two functions, and a `context` of its own for them: `store(sink, place, values, context, TURN, F)`, where
`TURN` counts the tile's stores, and `recall(pre, place, context, CHUNK, F)`, which reads the kept pre-activation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Descriptor, strided
from tilewright.core.triton_compat import given
from tilewright.ops.gemm import activations
from tilewright.ops.gemm.problem import GATES, Product
from tilewright.ops.gemm.tiles import Space, Tile


class Sink(NamedTuple):
    """A 4-D tensor that the epilogue reads or writes."""

    pointer: Any
    strides: Any
    tiles: Any  # a descriptor, where the copy engine can store it


class Outputs(NamedTuple):
    """`Product`'s tensors. Those that a gate divides are tuples with a sink for each half."""

    out: Any
    bias: Any
    pre: Any
    row_weights: Any
    weighted: Any
    row_dots: Any  # [column tiles, rows] each tile's share of the gradient of `row_weights`


class Place(NamedTuple):
    """Where a chunk lies. `rows` and `columns` are its indices, shaped to broadcast against it."""

    tile: Any
    row: Any
    column: Any
    rows: Any
    columns: Any
    column_end: Any


Describe = Callable[[Tensor], Descriptor | None]


def sink(tensor: Tensor, describe: Describe | None = None) -> Sink:
    return Sink(*strided(tensor), describe(tensor) if describe else None)


def outputs_of(product: Product, row_dots: Tensor | None = None, describe: Describe | None = None) -> Outputs:
    def halves(tensor: Tensor | None, stored: bool) -> tuple[Sink, ...] | None:
        if tensor is None:
            return None
        return tuple(
            sink(half, describe if stored else None) for half in tensor.chunk(1 + (product.activation in GATES), 3)
        )

    if describe and describe(product.out) is None:  # the staging buffers are shaped after `out`
        describe = None
    backward = product.row_weights is not None
    return Outputs(
        out=halves(product.out, True) if backward else (sink(product.out, describe),),
        bias=halves(product.bias, False),
        pre=halves(product.pre, not backward),
        row_weights=product.row_weights,
        weighted=None if product.weighted is None else sink(product.weighted, describe),
        row_dots=row_dots,
    )


@triton.jit
def batch_start(sink: Sink, tile: Tile) -> tl.tensor:
    return sink.pointer + tile.outer * sink.strides[0] + tile.inner * sink.strides[1]


@triton.jit
def addresses(sink: Sink, place: Place) -> tuple[tl.tensor, tl.tensor]:
    pointers = batch_start(sink, place.tile) + place.rows * sink.strides[2] + place.columns * sink.strides[3]
    return pointers, (place.rows < place.tile.row_end) & (place.columns < place.column_end)


@triton.jit
def load(sink: Sink, place: Place) -> tl.tensor:
    pointers, inside = addresses(sink, place)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_directly(
    sink: Sink, place: Place, values: tl.tensor, context: tl.tuple, TURN: tl.constexpr, F: tl.constexpr
) -> None:
    pointers, inside = addresses(sink, place)
    tl.store(pointers, values.to(sink.pointer.dtype.element_ty), inside)


@triton.jit
def chunk_place(first: Place, CHUNK: tl.constexpr) -> Place:
    SHIFT: tl.constexpr = CHUNK * first.columns.shape[1]
    return Place(first.tile, first.row, first.column + SHIFT, first.rows, first.columns + SHIFT, first.column_end)


@triton.jit
def finish(
    chunks: tl.tuple, first: Place, outputs: Outputs, store: tl.constexpr, context: tl.tuple, F: tl.constexpr
) -> None:
    """`first` is the place of the first chunk."""
    COUNT: tl.constexpr = len(chunks) // F.halves
    for i in tl.static_range(COUNT):
        pre = (chunks[i], chunks[COUNT + i]) if F.halves == 2 else (chunks[i],)
        finish_chunk(pre, chunk_place(first, i), outputs, store, context, i, F)


@triton.jit
def finish_chunk(
    pre: tl.tuple,
    place: Place,
    outputs: Outputs,
    store: tl.constexpr,
    context: tl.tuple,
    CHUNK: tl.constexpr,
    F: tl.constexpr,
) -> None:
    if given(outputs.bias):
        biased = ()
        for half in tl.static_range(F.halves):
            pointers = batch_start(outputs.bias[half], place.tile) + place.columns * outputs.bias[half].strides[3]
            bias = tl.load(pointers, place.columns < place.column_end, other=0.0)
            biased += (pre[half] + bias.to(pre[half].dtype),)
        pre = biased
    KEPT: tl.constexpr = F.halves if given(outputs.pre) else 0
    for half in tl.static_range(KEPT):
        store(outputs.pre[half], place, pre[half], context, CHUNK * (KEPT + 1) + half, F)
    values = activations.activate(pre, F)
    if F.accumulate:
        values += load(outputs.out[0], place).to(values.dtype)
    if F.source == "ragged_rows" and (given(outputs.bias) or F.function == "sigmoid"):
        values = tl.where(place.tile.live, values, 0.0)
    store(outputs.out[0], place, values, context, CHUNK * (KEPT + 1) + KEPT, F)


@triton.jit
def recall_directly(pre: tl.tuple, place: Place, context: tl.tuple, CHUNK: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    return [load(half, place) for half in pre]


@triton.jit
def finish_backward(
    chunks: tl.tuple,
    first: Place,
    outputs: Outputs,
    space: Space,
    store: tl.constexpr,
    recall: tl.constexpr,
    context: tl.tuple,
    F: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = chunks[0].dtype
    inside = first.rows < first.tile.row_end
    weights = tl.load(outputs.row_weights + first.rows, inside, other=0.0).to(DTYPE)
    dots = first.rows.to(DTYPE) * 0
    for i in tl.static_range(len(chunks)):
        place = chunk_place(first, i)
        kept = recall(outputs.pre, place, context, i, F)
        pre = (kept[0].to(DTYPE), kept[F.halves - 1].to(DTYPE))
        value, grads = activations.differentiate(pre, chunks[i] * weights, F)
        dots += tl.sum(chunks[i] * value, 1)[:, None]
        for half in tl.static_range(F.halves):
            store(outputs.out[half], place, grads[half], context, i * (F.halves + 1) + half, F)
        store(outputs.weighted, place, value * weights, context, i * (F.halves + 1) + F.halves, F)
    tl.store(outputs.row_dots + (first.column // F.width).to(tl.int64) * space.m + first.rows, dots, inside)


@triton.jit
def store_part(
    chunks: tl.tuple,
    item: tl.tensor,
    within: Place,
    parts: Sink,
    store: tl.constexpr,
    context: tl.tuple,
    F: tl.constexpr,
) -> None:
    """With a split K: keep the accumulator as it is, in [1, items, rows, columns]. `within` is relative to the tile."""
    zero, rows, columns = 0, F.rows, F.columns
    tile = Tile(zero, item, zero, rows, zero, zero, zero, zero, zero, within.tile.live)
    first = Place(tile, within.row, within.column, within.rows, within.columns, columns)
    for i in tl.static_range(len(chunks)):
        store(parts, chunk_place(first, i), chunks[i], context, i, F)


@triton.jit
def conclude(
    chunks: tl.tuple,
    item: tl.tensor,
    within: Place,
    outputs: Outputs,
    space: Space,
    store: tl.constexpr,
    recall: tl.constexpr,
    context: tl.tuple,
    F: tl.constexpr,
) -> None:
    """The end of a work item. `within` is the first chunk's place relative to the tile."""
    if space.split is not None:
        store_part(chunks, item, within, outputs.out[0], store, context, F)
    elif outputs.row_weights is not None:
        finish_backward(chunks, absolute(within), outputs, space, store, recall, context, F)
    else:
        finish(chunks, absolute(within), outputs, store, context, F)


@triton.jit
def absolute(within: Place) -> Place:
    tile = within.tile
    row, column = tile.row + within.row, tile.column + within.column
    return Place(tile, row, column, tile.row + within.rows, tile.column + within.columns, within.column_end)
