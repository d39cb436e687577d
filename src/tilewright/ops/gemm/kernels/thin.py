"""The thin GEMMs of low-rank adapters. They only stream a large matrix, so every backend runs them in plain Triton.

For a large `y`, with a row for each token, a *term* asks for `y @ right`, or for `y.T @ left`, or for both in one pass.
Each program covers a part of the summed axis and leaves its float32 sums, which `factors.add_parts` adds in a fixed
order. Where the rows are divided among experts, a program stays within one expert's, and takes that one's `right`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import ragged, together
from tilewright.ops.common.dropout import Dropout, kept
from tilewright.ops.common.elements import at, widened
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.scales import Scales
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Function, Int, Pointer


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
    right: Strided | None  # [N, rank], with a third stride for the experts
    by_token: Pointer  # [parts of N, T, rank]
    left: Strided | None  # [T, rank]
    by_column: Pointer  # [parts of T, N, rank]


class Streamed(NamedTuple):
    run: Function
    config: Config
    y: Strided
    gather: Pointer  # Row `i` stands for `y[gather[i]]`.
    scales: Scales | None  # A `y` in FP8 has these. A tile then lies within one block.
    groups: Ragged | None
    m: Int
    n: Int
    terms: tuple[Term, ...]


@triton.jit
def thin_kernel(problems: tl.tuple, programs: tl.tuple) -> None:
    together.run_own(problems, programs)


@triton.jit
def region_of(p: Streamed, program: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's expert, its first row, the end of its rows, and its first column. Neighbours share rows."""
    tile, column = program // tl.cdiv(p.n, COLUMNS), program % tl.cdiv(p.n, COLUMNS) * COLUMNS
    if given(p.groups):
        count = ragged.tile_count(p.groups)
        expert, place = ragged.owner_of(p.groups, tl.minimum(tile, count - 1))
        start, end = ragged.extent(p.groups, expert)
        return expert, start + place * ROWS, tl.where(tile < count, end, 0), column
    else:
        return tl.zeros_like(tile), tile * ROWS, p.m, column


@triton.jit
def has_work(p: Streamed, expert: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A launch has programs for the most tiles that there can be, and the rows past the last offset have no expert."""
    if given(p.groups):
        return (expert < p.groups.groups) & (end > 0)
    else:
        return True


@triton.jit
def thin_rows(matrix: Strided, expert: tl.tensor, rows: tl.tensor, end: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    places = at(matrix, rows[:, None], tl.arange(0, RANK)[None, :]) + expert.to(tl.int64) * matrix.strides[2]
    return tl.load(places, rows[:, None] < end, other=0.0)


@triton.jit
def store_part(
    parts: tl.tensor, index: tl.tensor, rows: tl.tensor, end: tl.tensor, count: tl.tensor, sums: tl.tensor
) -> None:
    starts = parts + (index.to(tl.int64) * count + rows[:, None]) * sums.shape[1]
    tl.store(starts + tl.arange(0, sums.shape[1])[None, :], sums, rows[:, None] < end)


@triton.jit
def load_large(
    p: Streamed, rows: tl.tensor, end: tl.tensor, column: tl.tensor, like: Strided, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns, stored = column + tl.arange(0, COLUMNS), rows
    if given(p.gather):
        stored = tl.load(p.gather + rows, rows < end, other=0)
    y = tl.load(at(p.y, stored[:, None], columns[None, :]), (rows[:, None] < end) & (columns[None, :] < p.n), other=0.0)
    if given(p.scales):
        by_row = tl.load(scales.addresses(p.scales, 0, column // scales.BLOCK, rows)[0], rows < end, other=0.0)
        y = (y.to(tl.float32) * by_row[:, None]).to(like.pointer.dtype.element_ty)
    return y


@triton.jit
def dropped(y: tl.tensor, term: Term, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    if given(term.dropout):
        y = tl.where(kept(term.dropout, rows[:, None], columns[None, :]), y, tl.zeros_like(y))
    return y


@triton.jit
def no_sums(p: Streamed, like: Strided, ROWS: tl.constexpr) -> tl.tuple:
    sums = ()
    for i in tl.static_range(count_of(p.terms)):
        sums += (widened(tl.zeros([ROWS, p.terms[i].rank.width], like.pointer.dtype.element_ty)),)
    return sums


@triton.jit
def along_rows(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """`y @ right`."""
    expert, row, end, start = region_of(p, program, CONFIG.rows, CONFIG.part)
    if has_work(p, expert, end):
        rows, sums = row + tl.arange(0, CONFIG.rows), no_sums(p, p.terms[0].right, CONFIG.rows)
        for column in tl.range(start, tl.minimum(start + CONFIG.part, p.n), CONFIG.columns, num_stages=CONFIG.stages):
            columns = column + tl.arange(0, CONFIG.columns)
            y, added = load_large(p, rows, end, column, p.terms[0].right, CONFIG.columns), ()
            for i in tl.static_range(count_of(p.terms)):
                right = thin_rows(p.terms[i].right, expert, columns, p.n, p.terms[i].rank.width)
                own = dropped(y, p.terms[i], rows, columns)
                added += (tl.dot(own, right, sums[i], CONFIG.precision, out_dtype=sums[i].dtype),)
            sums = added
        for i in tl.static_range(count_of(p.terms)):
            store_part(p.terms[i].by_token, start // CONFIG.part, rows, end, p.m, sums[i])


@triton.jit
def along_columns(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """`y.T @ left`, and for a term that has a `right`, each tile's share of `y @ right`."""
    expert, start, end, column = region_of(p, program, CONFIG.part, CONFIG.columns)
    if has_work(p, expert, end):
        columns, sums = column + tl.arange(0, CONFIG.columns), no_sums(p, p.terms[0].left, CONFIG.columns)
        if given(p.terms[0].right):
            right = thin_rows(p.terms[0].right, expert, columns, p.n, p.terms[0].rank.width)
        for row in tl.range(start, tl.minimum(start + CONFIG.part, end), CONFIG.rows, num_stages=CONFIG.stages):
            rows = row + tl.arange(0, CONFIG.rows)
            y, added = load_large(p, rows, end, column, p.terms[0].left, CONFIG.columns), ()
            for i in tl.static_range(count_of(p.terms)):
                left = thin_rows(p.terms[i].left, expert, rows, end, p.terms[i].rank.width)
                own = dropped(y, p.terms[i], rows, columns)
                added += (tl.dot(own.T, left, sums[i], CONFIG.precision, out_dtype=sums[i].dtype),)
            sums = added
            if given(p.terms[0].right):
                share = tl.dot(y, right, input_precision=CONFIG.precision, out_dtype=sums[0].dtype)
                store_part(p.terms[0].by_token, column // CONFIG.columns, rows, end, p.m, share)
        for i in tl.static_range(count_of(p.terms)):
            store_part(p.terms[i].by_column, program // tl.cdiv(p.n, CONFIG.columns), columns, p.n, p.n, sums[i])


@triton.jit
def spread(p: Streamed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Writes `y`, as the sum of each term's `left @ right.T` under its mask."""
    expert, row, end, column = region_of(p, program, CONFIG.rows, CONFIG.columns)
    rows, columns = row + tl.arange(0, CONFIG.rows), column + tl.arange(0, CONFIG.columns)
    total = widened(tl.zeros([CONFIG.rows, CONFIG.columns], p.y.pointer.dtype.element_ty))
    if has_work(p, expert, end):
        for i in tl.static_range(count_of(p.terms)):
            left = thin_rows(p.terms[i].left, expert, rows, end, p.terms[i].rank.width)
            right = thin_rows(p.terms[i].right, expert, columns, p.n, p.terms[i].rank.width)
            product = tl.dot(left, right.T, input_precision=CONFIG.precision, out_dtype=total.dtype)
            total += dropped(product, p.terms[i], rows, columns)
    inside = (rows[:, None] < end) & (columns[None, :] < p.n)
    tl.store(at(p.y, rows[:, None], columns[None, :]), total.to(p.y.pointer.dtype.element_ty), inside)
