"""The two passes. Each reads and writes an element once; the backward pass works out a row's norm again.

A launch may hold several problems, such as the queries and the keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import elements, together
from tilewright.ops.common.dropout import Dropout, kept
from tilewright.ops.rowwise.kernels import rows
from tilewright.ops.rowwise.kernels.rows import Config
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Function, Int, Pointer


class Problem(NamedTuple):
    run: Function
    config: Config
    shape: tuple[Int, ...]
    blocks: Int
    x: Strided
    weight: Strided | None
    bias: Strided | None
    residual: Strided | None
    tables: tuple[Strided, Strided] | None
    eps: Float
    offset: Float
    out: Strided | None
    total: Strided | None = None  # The forward pass writes its norm's input here, and the backward pass `out` again.
    gate: Strided | None = None
    # These are for the forward pass,
    dropout: Dropout | None = None
    factor: Float | None = None
    inverses: Pointer = None  # What the norm multiplies each row by.
    # and these for the backward pass. Each program keeps its share of the weight's gradient, and of the bias's.
    grad: Strided | None = None
    weight_shares: Strided | None = None
    bias_shares: Strided | None = None
    gate_grad: Strided | None = None


class Sum(NamedTuple):
    shares: Pointer
    count: Int
    out: Pointer
    adds: Int  # Whether the sum is added to what `out` holds.


class Columns(NamedTuple):
    run: Function
    config: Config
    total: Sum


@triton.jit
def rows_kernel(problems: tl.tuple, programs: tl.tuple) -> None:
    together.run_own(problems, programs)


@triton.jit
def load_vector(vector: Strided, CONFIG: tl.constexpr) -> tl.tuple:
    """Loads a vector once for each row.

    A single row would get a layout of its own, which the compiler may spread to the rest.
    """
    zero = tl.zeros([CONFIG.rows, 1], tl.int32)
    return rows.load(vector, (zero, zero, zero), zero == 0, CONFIG)


@triton.jit
def load_weight(p: Problem, CONFIG: tl.constexpr) -> tl.tuple:
    return [segment + p.offset for segment in load_vector(p.weight, CONFIG)]


@triton.jit
def inverse_rms(x: tl.tuple, eps: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    square = rows.mean(rows.times(x, x), CONFIG) + eps
    if square.dtype == tl.float64:
        return 1 / tl.sqrt(square)
    else:
        return tl.div_rn(tl.full(square.shape, 1, tl.float32), tl.sqrt_rn(square))


@triton.jit
def joined(
    p: Problem, row: tl.tuple, block: tl.tensor, index: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The row as it joins the residual. One that is dropped out is not rotated."""
    if given(p.dropout):
        numbers, columns = block * CONFIG.rows + tl.arange(0, CONFIG.rows), tl.arange(0, CONFIG.rest_block)
        row = (tl.where(kept(p.dropout, numbers[:, None], columns[None, :]), row[0], 0.0),)
    if given(p.factor):
        row = rows.scaled(row, p.factor)
    if given(p.residual):
        row = rows.plus(row, rows.load(p.residual, index, inside, CONFIG))
    return row


@triton.jit
def load_gate(p: Problem, index: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Loads the gate, and returns its activation and the derivative of that. A gated row is not rotated."""
    gate = rows.load(p.gate, index, inside, CONFIG)[0].to(p.eps.dtype)
    IS_HALF: tl.constexpr = p.gate.pointer.dtype.element_ty.primitive_bitwidth == 16
    sigmoid = elements.sigmoid(gate, IS_HALF)
    slope = sigmoid * elements.complement(sigmoid, gate, IS_HALF)
    if CONFIG.gate_activation == "silu":
        return (gate * sigmoid,), (sigmoid + gate * slope,)
    else:
        return (sigmoid,), (slope,)


@triton.jit
def forward(p: Problem, block: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    index, inside = rows.locate(block, p.shape, CONFIG)
    row = rows.load(p.x, index, inside, CONFIG)
    if not CONFIG.joins_last:
        row = joined(p, row, block, index, inside, CONFIG)
    if given(p.total):
        rows.store(p.total, index, inside, row, CONFIG)
    if CONFIG.centred:
        row = rows.centred(row, CONFIG)
    if CONFIG.normalise:
        inverse = inverse_rms(row, p.eps, CONFIG)
        if given(p.inverses):
            tl.store(p.inverses + block * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None], inverse, inside)
        row = rows.scaled(row, inverse)
    if given(p.weight):
        row = rows.times(row, load_weight(p, CONFIG))
    if given(p.bias):
        row = rows.plus(row, load_vector(p.bias, CONFIG))
    if given(p.gate):
        row = rows.times(row, load_gate(p, index, inside, CONFIG)[0])
    if CONFIG.joins_last:
        row = joined(p, row, block, index, inside, CONFIG)
    row = rows.rotate(row, p.tables, block, p.shape, False, CONFIG)
    if CONFIG.in_place:  # One thread may store a channel that another reads as its partner.
        tl.debug_barrier()
    if given(p.out):
        rows.store(p.out, index, inside, row, CONFIG)


@triton.jit
def store_share(shares: Strided, share: tl.tuple, program: tl.tensor, CONFIG: tl.constexpr) -> None:
    zero = tl.zeros([1, 1], tl.int32)
    sums = [tl.sum(segment, 0)[None, :] for segment in share]
    rows.store(shares, (zero, zero, zero + program), zero == 0, sums, CONFIG)


@triton.jit
def backward(p: Problem, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    """The backward pass of some rows. Its programs are persistent."""
    weight = load_weight(p, CONFIG) if given(p.weight) else 0
    if given(p.weight_shares):
        weight_share = rows.zeros(p.weight_shares, CONFIG)
    if given(p.bias_shares):
        bias_share = rows.zeros(p.bias_shares, CONFIG)
    for block in tl.range(program, p.blocks, programs, num_stages=CONFIG.stages):
        index, inside = rows.locate(block, p.shape, CONFIG)
        row = rows.rotate(rows.load(p.grad, index, inside, CONFIG), p.tables, block, p.shape, True, CONFIG)
        if given(p.bias_shares):
            bias_share = rows.plus(bias_share, row)
        if CONFIG.normalise:
            x = rows.load(p.x, index, inside, CONFIG)
            if CONFIG.centred:
                x = rows.centred(x, CONFIG)
            inverse = tl.where(inside, inverse_rms(x, p.eps, CONFIG), 0.0)
            unit = rows.scaled(x, inverse)
            if given(p.gate):
                activated, slope = load_gate(p, index, inside, CONFIG)
                normed = rows.times(unit, weight) if given(p.weight) else unit
                rows.store(p.gate_grad, index, inside, rows.times(rows.times(row, normed), slope), CONFIG)
                row = rows.times(row, activated)
            if given(p.weight_shares):
                weight_share = rows.multiply_add(row, unit, weight_share)
            if given(p.weight):
                row = rows.times(row, weight)
            along = rows.mean(rows.times(row, unit), CONFIG)
            if CONFIG.centred:
                row = rows.centred(row, CONFIG)
            row = rows.scaled(rows.multiply_add(unit, [-along for _ in unit], row), inverse)
        if given(p.residual):
            row = rows.plus(row, rows.load(p.residual, index, inside, CONFIG))
        if given(p.out):
            rows.store(p.out, index, inside, row, CONFIG)
        if given(p.total):
            rows.store(p.total, index, inside, row, CONFIG)
    if given(p.weight_shares):
        store_share(p.weight_shares, weight_share, program, CONFIG)
    if given(p.bias_shares):
        store_share(p.bias_shares, bias_share, program, CONFIG)


@triton.jit
def add_shares(p: Columns, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    columns = program * CONFIG.rest_block + tl.arange(0, CONFIG.rest_block)
    inside = columns < CONFIG.width
    total = tl.zeros([CONFIG.rows, CONFIG.rest_block], p.total.shares.dtype.element_ty)
    for first in range(0, p.total.count, CONFIG.rows):
        shares = first + tl.arange(0, CONFIG.rows)[:, None]
        places = p.total.shares + shares * CONFIG.width + columns[None, :]
        total += tl.load(places, (shares < p.total.count) & inside, other=0.0)
    before = tl.load(p.total.out + columns, inside & (p.total.adds != 0), other=0.0)
    rounded = tl.sum(total, 0).to(before.dtype)
    tl.store(p.total.out + columns, (before.to(total.dtype) + rounded.to(total.dtype)).to(before.dtype), inside)
