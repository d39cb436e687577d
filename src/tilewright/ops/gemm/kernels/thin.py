"""The thin GEMMs of low-rank adapters. They only stream a large matrix, so every backend runs them in plain Triton.

For a large `y`, with a row for each token, a *term* asks for `y @ right`, or for `y.T @ left`, or for both in one pass.
Each program covers a part of the summed axis and leaves its float32 sums, which `add_parts` adds in a fixed order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import together
from tilewright.ops.common.dropout import Dropout, kept
from tilewright.ops.common.elements import at, widened
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Float, Function, Int, Pointer


@dataclass(frozen=True)
class Config:
    rows: int  # A program holds a tile of this shape at once.
    columns: int
    part: int = 0  # It covers this much of the axis that it loops along.
    stages: int = 1
    precision: str = "ieee"


@dataclass(frozen=True)
class Rank:
    width: int  # It is a power of two.


class Term(NamedTuple):
    rank: Rank
    dropout: Dropout | None  # It applies to `y`.
    right: Strided | None  # [N, rank]
    by_token: Pointer  # [parts of N, T, rank]
    left: Strided | None  # [T, rank]
    by_column: Pointer  # [parts of T, N, rank]


class Streamed(NamedTuple):
    run: Function
    config: Config
    y: Strided
    m: Int
    n: Int
    terms: tuple[Term, ...]


class Parts(NamedTuple):
    run: Function
    config: Config
    parts: Pointer  # [count, m, config.columns]
    number: Int
    out: Strided  # [m, n]
    m: Int
    n: Int
    scale: Float
    adds: Int  # Whether the rounded sum is added to what `out` holds.


class Placed(NamedTuple):
    """A matrix that is copied into a larger one of zeros, from a column on."""

    run: Function
    config: Config
    source: Strided | None
    source_shape: tuple[Int, Int]
    first: Int
    out: Strided
    m: Int
    n: Int


@triton.jit
def thin_kernel(problems: tl.tuple, programs: tl.tuple) -> None:
    together.run_own(problems, programs)


@triton.jit
def tile_at(program: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of a program's region. Neighbours share rows."""
    return program // tl.cdiv(n, COLUMNS) * ROWS, program % tl.cdiv(n, COLUMNS) * COLUMNS


@triton.jit
def thin_rows(matrix: Strided, rows: tl.tensor, count: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    return tl.load(at(matrix, rows[:, None], tl.arange(0, RANK)[None, :]), rows[:, None] < count, other=0.0)


@triton.jit
def store_part(parts: tl.tensor, index: tl.tensor, rows: tl.tensor, count: tl.tensor, sums: tl.tensor) -> None:
    starts = parts + (index.to(tl.int64) * count + rows[:, None]) * sums.shape[1]
    tl.store(starts + tl.arange(0, sums.shape[1])[None, :], sums, rows[:, None] < count)


@triton.jit
def load_large(p: Streamed, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    inside = (rows[:, None] < p.m) & (columns[None, :] < p.n)
    return tl.load(at(p.y, rows[:, None], columns[None, :]), inside, other=0.0)


@triton.jit
def dropped(y: tl.tensor, term: Term, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    if given(term.dropout):
        y = tl.where(kept(term.dropout, rows[:, None], columns[None, :]), y, tl.zeros_like(y))
    return y


@triton.jit
def no_sums(p: Streamed, ROWS: tl.constexpr) -> tl.tuple:
    sums = ()
    for i in tl.static_range(count_of(p.terms)):
        sums += (widened(tl.zeros([ROWS, p.terms[i].rank.width], p.y.pointer.dtype.element_ty)),)
    return sums


@triton.jit
def along_rows(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """`y @ right`."""
    row, start = tile_at(program, p.n, CONFIG.rows, CONFIG.part)
    rows, sums = row + tl.arange(0, CONFIG.rows), no_sums(p, CONFIG.rows)
    for column in tl.range(start, tl.minimum(start + CONFIG.part, p.n), CONFIG.columns, num_stages=CONFIG.stages):
        columns = column + tl.arange(0, CONFIG.columns)
        y, added = load_large(p, rows, columns), ()
        for i in tl.static_range(count_of(p.terms)):
            right, own = (
                thin_rows(p.terms[i].right, columns, p.n, p.terms[i].rank.width),
                dropped(y, p.terms[i], rows, columns),
            )
            added += (tl.dot(own, right, sums[i], CONFIG.precision, out_dtype=sums[i].dtype),)
        sums = added
    for i in tl.static_range(count_of(p.terms)):
        store_part(p.terms[i].by_token, start // CONFIG.part, rows, p.m, sums[i])


@triton.jit
def along_columns(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """`y.T @ left`, and for a term that has a `right`, each tile's share of `y @ right`."""
    start, column = tile_at(program, p.n, CONFIG.part, CONFIG.columns)
    columns, sums = column + tl.arange(0, CONFIG.columns), no_sums(p, CONFIG.columns)
    if given(p.terms[0].right):
        right = thin_rows(p.terms[0].right, columns, p.n, p.terms[0].rank.width)
    for row in tl.range(start, tl.minimum(start + CONFIG.part, p.m), CONFIG.rows, num_stages=CONFIG.stages):
        rows = row + tl.arange(0, CONFIG.rows)
        y, added = load_large(p, rows, columns), ()
        for i in tl.static_range(count_of(p.terms)):
            left, own = (
                thin_rows(p.terms[i].left, rows, p.m, p.terms[i].rank.width),
                dropped(y, p.terms[i], rows, columns),
            )
            added += (tl.dot(own.T, left, sums[i], CONFIG.precision, out_dtype=sums[i].dtype),)
        sums = added
        if given(p.terms[0].right):
            share = tl.dot(y, right, input_precision=CONFIG.precision, out_dtype=sums[0].dtype)
            store_part(p.terms[0].by_token, column // CONFIG.columns, rows, p.m, share)
    for i in tl.static_range(count_of(p.terms)):
        store_part(p.terms[i].by_column, start // CONFIG.part, columns, p.n, sums[i])


@triton.jit
def spread(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Writes `y`, as the sum of each term's `left @ right.T` under its mask."""
    row, column = tile_at(program, p.n, CONFIG.rows, CONFIG.columns)
    rows, columns = row + tl.arange(0, CONFIG.rows), column + tl.arange(0, CONFIG.columns)
    total = widened(tl.zeros([CONFIG.rows, CONFIG.columns], p.y.pointer.dtype.element_ty))
    for i in tl.static_range(count_of(p.terms)):
        left = thin_rows(p.terms[i].left, rows, p.m, p.terms[i].rank.width)
        right = thin_rows(p.terms[i].right, columns, p.n, p.terms[i].rank.width)
        product = tl.dot(left, right.T, input_precision=CONFIG.precision, out_dtype=total.dtype)
        total += dropped(product, p.terms[i], rows, columns)
    inside = (rows[:, None] < p.m) & (columns[None, :] < p.n)
    tl.store(at(p.y, rows[:, None], columns[None, :]), total.to(p.y.pointer.dtype.element_ty), inside)


@triton.jit
def add_parts(p: Parts, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    rows, columns = program * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.columns)[None, :]
    total = tl.zeros([CONFIG.rows, CONFIG.columns], p.parts.dtype.element_ty)
    for first in range(0, p.number, 8):
        for i in tl.static_range(8):  # This keeps eight loads in flight.
            places = p.parts + ((first + i) * p.m.to(tl.int64) + rows) * CONFIG.columns + columns
            total += tl.load(places, (first + i < p.number) & (rows < p.m), other=0.0)
    places, inside = at(p.out, rows, columns), (rows < p.m) & (columns < p.n)
    before = tl.load(places, inside & (p.adds != 0), other=0.0)
    rounded = (total * p.scale).to(before.dtype)
    tl.store(places, (before.to(total.dtype) + rounded.to(total.dtype)).to(before.dtype), inside)


@triton.jit
def place(p: Placed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    row, column = tile_at(program, p.n, CONFIG.rows, CONFIG.columns)
    rows, columns = row + tl.arange(0, CONFIG.rows)[:, None], column + tl.arange(0, CONFIG.columns)[None, :]
    values = tl.zeros([CONFIG.rows, CONFIG.columns], p.out.pointer.dtype.element_ty)
    if given(p.source):
        inside = (rows < p.source_shape[0]) & (columns >= p.first) & (columns - p.first < p.source_shape[1])
        values = tl.load(at(p.source, rows, columns - p.first), inside, other=0.0).to(values.dtype)
    tl.store(at(p.out, rows, columns), values, (rows < p.m) & (columns < p.n))
