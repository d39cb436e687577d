"""The two passes. Each reads and writes an element once; the backward pass works out a row's norm again."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.rowwise.kernels import rows
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int


class Arguments(NamedTuple):
    x: Strided
    weight: Strided | None
    residual: Strided | None
    tables: tuple[Strided, Strided] | None
    shape: tuple[Int, ...]
    eps: Float
    offset: Float


@triton.jit
def load_weight(a: Arguments, CONFIG: tl.constexpr) -> tl.tuple:
    zero = tl.zeros([1, 1], tl.int32)
    return [segment + a.offset for segment in rows.load(a.weight, (zero, zero, zero), zero == 0, CONFIG)]


@triton.jit
def inverse_rms(x: tl.tuple, eps: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    square = rows.mean(rows.times(x, x), CONFIG) + eps
    if square.dtype == tl.float64:
        return 1 / tl.sqrt(square)
    else:
        return tl.div_rn(tl.full(square.shape, 1, tl.float32), tl.sqrt_rn(square))


@triton.jit
def forward_kernel(a: Arguments, out: Strided, total: Strided | None, CONFIG: tl.constexpr) -> None:
    index, inside = rows.locate(tl.program_id(0), a.shape, CONFIG)
    row = rows.load(a.x, index, inside, CONFIG)
    if given(a.residual):
        row = rows.plus(row, rows.load(a.residual, index, inside, CONFIG))
        rows.store(total, index, inside, row, CONFIG)
    if CONFIG.normalise:
        row = rows.scaled(row, inverse_rms(row, a.eps, CONFIG))
    if given(a.weight):
        row = rows.times(row, load_weight(a, CONFIG))
    rows.store(out, index, inside, rows.rotate(row, a.tables, index, inside, False, CONFIG), CONFIG)


@triton.jit
def factors_kernel(a: Arguments, out: tl.tensor, CONFIG: tl.constexpr) -> None:
    index, inside = rows.locate(tl.program_id(0), a.shape, CONFIG)
    tl.store(out + index[2], inverse_rms(rows.load(a.x, index, inside, CONFIG), a.eps, CONFIG).to(tl.float32), inside)


@triton.jit
def backward_kernel(
    a: Arguments, grad: Strided, out: Strided, shares: Strided | None, blocks: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """It is persistent, and each program keeps its share of the weight's gradient."""
    weight = load_weight(a, CONFIG) if given(a.weight) else 0
    if given(shares):
        share = [tl.zeros([CONFIG.rows, segment.shape[1]], shares.pointer.dtype.element_ty) for segment in weight]
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=CONFIG.stages):
        index, inside = rows.locate(block, a.shape, CONFIG)
        row = rows.rotate(rows.load(grad, index, inside, CONFIG), a.tables, index, inside, True, CONFIG)
        if CONFIG.normalise:
            x = rows.load(a.x, index, inside, CONFIG)
            inverse = tl.where(inside, inverse_rms(x, a.eps, CONFIG), 0.0)
            unit = rows.scaled(x, inverse)
            if given(shares):
                share = rows.multiply_add(row, unit, share)
            if given(a.weight):
                row = rows.times(row, weight)
            along = rows.mean(rows.times(row, unit), CONFIG)
            row = rows.scaled(rows.multiply_add(unit, [-along for _ in unit], row), inverse)
        if given(a.residual):
            row = rows.plus(row, rows.load(a.residual, index, inside, CONFIG))
        rows.store(out, index, inside, row, CONFIG)
    if given(shares):
        zero = tl.zeros([1, 1], tl.int32)
        sums = [tl.sum(segment, 0)[None, :] for segment in share]
        rows.store(shares, (zero, zero, zero + tl.program_id(0)), zero == 0, sums, CONFIG)


@triton.jit
def add_shares_kernel(
    shares: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([256, BLOCK], shares.dtype.element_ty)
    for first in range(0, count, 256):
        programs = first + tl.arange(0, 256)[:, None]
        total += tl.load(
            shares + programs * WIDTH + columns[None, :], (programs < count) & (columns < WIDTH), other=0.0
        )
    tl.store(out + columns, tl.sum(total, 0).to(out.dtype.element_ty), columns < WIDTH)
