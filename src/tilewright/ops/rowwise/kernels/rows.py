"""Whole rows in registers, as a tuple of *segments*: the pairs' first channels, their second ones, and the rest.

A row that is not rotated has only the last, and one that is rotated whole only the first two.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tilewright.ops.common.elements import widened
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given


@dataclass(frozen=True)
class Config:
    rows: int  # A program holds this many rows at once.
    width: int
    rest_block: int  # This and `pairs_block` are each a power of two, or 0.
    pairs: int = 0
    pairs_block: int = 0
    interleaved: bool = False
    table_for_each: bool = False  # Whether `cos` and `sin` have a column for each channel of a pair.
    rows_of_a_token: int = 1  # Runs of this many rows read one row of those tables between them.
    normalise: bool = False
    centred: bool = False  # Whether the norm removes the mean first.
    joins_last: bool = False  # Whether the residual is added after the norm.
    in_place: bool = False  # Whether the result overwrites the input.
    gate_activation: str = ""
    stages: int = 1  # The backward pass's loop is pipelined over this many stages.


@triton.jit
def locate(
    block: tl.tensor, shape: tl.tuple, CONFIG: tl.constexpr, STEP: tl.constexpr = 1
) -> tuple[tl.tuple, tl.tensor]:
    """A block's rows as indices on the three leading axes, and which of them exist."""
    rows = block * CONFIG.rows + STEP * tl.arange(0, CONFIG.rows // STEP)[:, None]
    outer = rows // shape[2]
    return (outer // shape[1], outer % shape[1], rows % shape[2]), rows < shape[0] * shape[1] * shape[2]


@triton.jit
def span(
    x: Strided, index: tl.tuple, inside: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some columns, and their mask."""
    columns = tl.arange(0, BLOCK)[None, :]
    starts = x.pointer + index[0] * x.strides[0] + index[1] * x.strides[1] + index[2] * x.strides[2]
    return starts + (START + columns) * x.strides[3], inside & (columns < COUNT)


@triton.jit
def read(
    x: Strided, index: tl.tuple, inside: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    pointers, mask = span(x, index, inside, START, COUNT, BLOCK)
    return widened(tl.load(pointers, mask, other=0.0))


@triton.jit
def write(
    x: Strided, index: tl.tuple, inside: tl.tensor, values: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr
) -> None:
    pointers, mask = span(x, index, inside, START, COUNT, values.shape[1])
    tl.store(pointers, values.to(x.pointer.dtype.element_ty), mask)


@triton.jit
def load_pairs(x: Strided, index: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    PAIRS: tl.constexpr = CONFIG.pairs
    BLOCK: tl.constexpr = CONFIG.pairs_block
    if CONFIG.interleaved:
        both = read(x, index, inside, 0, 2 * PAIRS, 2 * BLOCK)
        first, second = both.reshape(both.shape[0], BLOCK, 2).split()
    else:
        first, second = read(x, index, inside, 0, PAIRS, BLOCK), read(x, index, inside, PAIRS, PAIRS, BLOCK)
    return first, second


@triton.jit
def load(x: Strided, index: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    row = ()
    if CONFIG.pairs_block > 0:
        row += load_pairs(x, index, inside, CONFIG)
    if CONFIG.rest_block > 0:
        row += (read(x, index, inside, 2 * CONFIG.pairs, CONFIG.width - 2 * CONFIG.pairs, CONFIG.rest_block),)
    return row


@triton.jit
def store(x: Strided, index: tl.tuple, inside: tl.tensor, row: tl.tuple, CONFIG: tl.constexpr) -> None:
    PAIRS: tl.constexpr = CONFIG.pairs
    if PAIRS > 0 and CONFIG.interleaved:
        write(x, index, inside, tl.join(row[0], row[1]).reshape(row[0].shape[0], 2 * CONFIG.pairs_block), 0, 2 * PAIRS)
    elif PAIRS > 0:
        write(x, index, inside, row[0], 0, PAIRS)
        write(x, index, inside, row[1], PAIRS, PAIRS)
    if CONFIG.rest_block > 0:
        write(x, index, inside, row[len(row) - 1], 2 * PAIRS, CONFIG.width - 2 * PAIRS)


@triton.jit
def rotate(
    row: tl.tuple, tables: tl.tuple, block: tl.tensor, shape: tl.tuple, BACKWARDS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    if given(tables):
        index, inside = locate(block, shape, CONFIG, CONFIG.rows_of_a_token)
        cos, sin = load_table(tables[0], index, inside, CONFIG), load_table(tables[1], index, inside, CONFIG)
        if BACKWARDS:
            sin = sin[1] * -1, sin[0] * -1
        rotated = multiply_add(cos, row, (row[1] * sin[0] * -1, row[0] * sin[1]))
        if CONFIG.rest_block > 0:
            rotated += (row[2],)
        return rotated
    else:
        return row


@triton.jit
def load_table(table: Strided, index: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    if CONFIG.table_for_each:
        return [for_each_row(x, CONFIG) for x in load_pairs(table, index, inside, CONFIG)]
    else:
        shared = for_each_row(read(table, index, inside, 0, CONFIG.pairs, CONFIG.pairs_block), CONFIG)
        return shared, shared


@triton.jit
def for_each_row(table: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.rows_of_a_token > 1:
        table = table[:, None, :].broadcast_to(table.shape[0], CONFIG.rows_of_a_token, table.shape[1])
        table = table.reshape(CONFIG.rows, CONFIG.pairs_block)
    return table


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    row = ()
    for i in tl.static_range(len(a)):
        row += (a[i] + b[i],)
    return row


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    row = ()
    for i in tl.static_range(len(a)):
        row += (a[i] * b[i],)
    return row


@triton.jit
def multiply_add(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    row = ()
    for i in tl.static_range(len(a)):
        row += (tl.fma(a[i], b[i], c[i]),)
    return row


@triton.jit
def scaled(row: tl.tuple, factors: tl.tensor) -> tl.tuple:
    return [segment * factors for segment in row]


@triton.jit
def zeros(like: Strided, CONFIG: tl.constexpr) -> tl.tuple:
    row = ()
    if CONFIG.pairs_block > 0:
        half = tl.zeros([CONFIG.rows, CONFIG.pairs_block], like.pointer.dtype.element_ty)
        row += (half, half)
    if CONFIG.rest_block > 0:
        row += (tl.zeros([CONFIG.rows, CONFIG.rest_block], like.pointer.dtype.element_ty),)
    return row


@triton.jit
def centred(row: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """The columns that do not exist stay 0."""
    middle, found = mean(row, CONFIG), ()
    for i in tl.static_range(len(row)):
        count = CONFIG.pairs if CONFIG.pairs > 0 and i < 2 else CONFIG.width - 2 * CONFIG.pairs
        found += (tl.where(tl.arange(0, row[i].shape[1])[None, :] < count, row[i] - middle, 0.0),)
    return found


@triton.jit
def mean(row: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    total = tl.sum(row[0], 1)
    for i in tl.static_range(1, len(row)):
        total += tl.sum(row[i], 1)
    return total[:, None] / CONFIG.width
