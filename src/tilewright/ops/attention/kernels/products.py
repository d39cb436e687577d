"""Matrix products for the kernels in plain Triton.

An operand is a tuple of parts that add up to it. Usually there is one. A float32 operand is three bfloat16 parts, and
the six largest of their nine products are as accurate as float32. Q, K, V and dO are divided once, ahead of the
kernels, so that their parts stream into the matrix units like any half-precision tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, scheduler
from tilewright.ops.attention.kernels.scheduler import Sequence, View
from tilewright.runtime.arguments import Constant, Size
from tilewright.runtime.integers import cdiv, next_power_of_two, round_up
from tilewright.runtime.plan import Plan

# One running sum over a wider head loses more than float32 may, so each warp sums a slice of it.
LONGEST_SUM, SLICES = tl.constexpr(128), tl.constexpr(8)


def operand(plan: Plan, x: Tensor, parts: int) -> View:
    """A tensor's parts follow one another within each row."""
    return planning.view(x) if parts == 1 else plan.once(divided, x, parts)


def divided(plan: Plan, x: Tensor, parts: int) -> View:
    rows = plan.empty((*x.shape[:3], parts * round_up(x.shape[3], 8)), torch.bfloat16)
    out = planning.view(rows)._replace(width=Size(x.shape[3]))
    width = max(next_power_of_two(x.shape[3]), 16)
    programs = x.shape[0] * x.shape[1] * cdiv(x.shape[2], 2048 // width)
    plan.launch(divide_kernel, programs, planning.view(x), out, *x.shape[1:3], Constant(2048 // width), Constant(width))
    return out


@triton.jit
def divide_kernel(
    x: View, out: View, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    sequence, head, rows = scheduler.plain_rows(heads, length, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    parts = parts_of(scheduler.load(x, sequence, head, rows[:, None], columns, False), tl.bfloat16, 3)
    pointers, inside = scheduler.addresses(out, sequence, head, rows[:, None], columns, False)
    for i in tl.static_range(3):
        tl.store(pointers + i * tl.cdiv(out.width, 8) * 8, parts[i], inside)


@triton.jit
def parts_of(values: tl.tensor, DTYPE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    parts = (values.to(DTYPE),)
    for i in tl.static_range(COUNT - 1):
        values -= parts[i].to(values.dtype)
        parts += (values.to(DTYPE),)
    return parts


@triton.jit
def load(
    view: View,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    OF_KEYS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    pointers, inside = scheduler.addresses(view, sequence, heads, rows, columns, OF_KEYS)
    parts = ()
    for i in tl.static_range(CONFIG.parts):
        parts += (tl.load(pointers + i * tl.cdiv(view.width, 8) * 8, inside, other=0.0),)
    return parts


@triton.jit
def pairs(own: tl.tuple, walked: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """`own @ walked.T`, with the same bits whichever of queries and keys a tile owns."""
    if CONFIG.in_slices and own[0].shape[1] > LONGEST_SUM:
        sliced = multiply(
            [slices(x).permute(1, 0, 2) for x in own], [slices(x).permute(1, 2, 0) for x in walked], CONFIG
        )
        return tl.sum(sliced, 0)
    else:
        return multiply(own, [tl.trans(x) for x in walked], CONFIG)


@triton.jit
def slices(rows: tl.tensor) -> tl.tensor:
    return rows.reshape(rows.shape[0], SLICES, rows.shape[1] // SLICES)


@triton.jit
def add_weighted(acc: tl.tensor, weights: tl.tensor, walked: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """`acc + weights @ walked`."""
    left = parts_of(weights, walked[0].dtype, CONFIG.parts)
    if CONFIG.parts == 1 and not CONFIG.half_sums:
        return tl.dot(left[0], walked[0], acc, CONFIG.precision, out_dtype=acc.dtype)
    else:  # the matrix units truncate their sums, and float16 ones would overflow, so they sum only one block
        return acc + multiply(left, walked, CONFIG)


@triton.jit
def multiply(left: tl.tuple, right: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.half_sums:
        return tl.dot(left[0], right[0], out_dtype=tl.float16).to(tl.float32)
    elif CONFIG.parts == 1:
        return tl.dot(
            left[0],
            right[0],
            None,
            CONFIG.precision,
            out_dtype=tl.float64 if left[0].dtype == tl.float64 else tl.float32,
        )
    else:
        acc = tl.dot(left[1], right[1])
        for small in tl.static_range(2, 0, -1):  # The smallest terms are added first.
            acc = tl.dot(left[small if CONFIG.by_keys else 0], right[0 if CONFIG.by_keys else small], acc)
            acc = tl.dot(left[0 if CONFIG.by_keys else small], right[small if CONFIG.by_keys else 0], acc)
        return tl.dot(left[0], right[0], acc)
