"""The start of the backward pass: dO in the tiles' type, and each row's delta."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, scheduler, softmax
from tilewright.ops.attention.kernels.block import number
from tilewright.ops.attention.kernels.scheduler import Sequence, View
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Backward, Options
from tilewright.ops.common import early_launch, remainder
from tilewright.runtime.arguments import Constant, Stride, Strided, table
from tilewright.runtime.integers import cdiv, next_power_of_two, round_up
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float

CLEARED = tl.constexpr(1024)  # This many elements are cleared at a time.


class Inputs(NamedTuple):
    """What delta follows from, besides dO."""

    out: View
    remainder: View | None
    lse_grad: Strided | None
    kept: Float  # 1 - dropout


def prepare(plan: Plan, b: Backward, options: Options) -> tuple[Backward, Rows]:
    grad = b.grad
    grad_scale = None
    count = b.stats[0].numel()
    if grad.dtype != options.tile and options.tile == torch.float16:
        grad, grad_scale = plan.empty(grad.shape, options.tile), plan.empty([], torch.float32)
        plan.call(_scale_into_float16, grad, grad_scale, b.grad, b.lse_grad)
    elif grad.dtype != options.tile:
        grad = plan.copy(grad, options.tile)
    delta = plan.empty([count + 1], b.stats.dtype)
    return b._replace(grad=grad), Rows(b.stats, Stride(count), None, delta, plan.stamp(), grad_scale)


def inputs_of(b: Backward, options: Options) -> Inputs:
    lse_grad = None if b.lse_grad is None else table(b.lse_grad)
    return Inputs(
        planning.view(b.out), planning.optional_view(b.remainder), lse_grad, number(1 - options.dropout, options)
    )


def compute(plan: Plan, b: Backward, options: Options, rows: Rows, to_clear: Tensor | None = None) -> None:
    """The same launch can fill a contiguous tensor with zeros."""
    batch, heads, length = b.grad.shape[:3]
    width = max(next_power_of_two(b.grad.shape[3]), 16)
    cleared = None if to_clear is None else (to_clear, Stride(cdiv(to_clear.numel(), CLEARED.value)))
    tensors = (inputs_of(b, options), planning.view(b.grad), rows, cleared)
    height = 4096 // width
    sizes = heads, length, Constant(height), Constant(width)
    early_launch.launch(plan, delta_kernel, batch * heads * cdiv(length, height), *tensors, *sizes)


def cleared_later(plan: Plan, count: int, dtype: torch.dtype) -> Tensor:
    """Allocates at least this many elements, for `compute` to clear."""
    return plan.empty([round_up(count, CLEARED.value)], dtype)


def _scale_into_float16(scaled: Tensor, scale: Tensor, grad: Tensor, lse_grad: Tensor | None) -> None:
    """Scales the gradient by the power of two that brings the largest gradient to between 2 and 4, so that small ones
    survive.
    """
    largest = torch.linalg.vector_norm(grad, math.inf).float()
    if lse_grad is not None:
        largest = torch.maximum(largest, lse_grad.abs().amax().float())
    # The exponent is biased as it is stored, so 1.0 has 127.
    exponent = (largest.view(torch.int32) >> 23).clamp(8, 247)
    scale.copy_(((255 - exponent) << 23).view(torch.float32))
    torch.mul(grad, scale.view(1), out=scaled)


@triton.jit
def delta_kernel(
    inputs: Inputs,
    grad: View,
    rows: Rows,
    cleared: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    early_launch.follow_previous_kernel(EARLY)
    DTYPE: tl.constexpr = rows.delta.dtype.element_ty
    sequence, head, queries = scheduler.plain_rows(heads, length, ROWS)
    columns, numbers = tl.arange(0, WIDTH)[None, :], (sequence.index.to(tl.int64) * heads + head) * length + queries
    row_max = tl.load(rows.stats + numbers, queries < length, other=0.0)
    incoming = scheduler.load(grad, sequence, head, queries[:, None], columns, False).to(DTYPE)
    out = scheduler.load(inputs.out, sequence, head, queries[:, None], columns, False)
    if given(inputs.remainder):
        out = remainder.restore(out, scheduler.load(inputs.remainder, sequence, head, queries[:, None], columns, False))
    conclude(inputs, rows, sequence, head, queries, numbers, tl.sum(incoming * out.to(DTYPE), 1), row_max)
    if given(cleared):
        for piece in range(tl.program_id(0).to(tl.int64), cleared[1], tl.num_programs(0)):
            tl.store(cleared[0] + piece * CLEARED + tl.arange(0, CLEARED), 0)


@triton.jit
def conclude(
    inputs: Inputs,
    rows: Rows,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    numbers: tl.tensor,
    row_dot: tl.tensor,
    row_max: tl.tensor,
) -> tl.tensor:
    """Stores and returns the delta of rows whose dO . O is `row_dot`, and flags any that has a `row_max`."""
    inside = queries < sequence.q_len
    if given(inputs.lse_grad):
        strides = inputs.lse_grad.strides
        at = sequence.index * strides[0] + head * strides[1] + (sequence.q_start + queries) * strides[2]
        direct = tl.load(inputs.lse_grad.pointer + at, inside, other=0.0).to(row_dot.dtype)
        row_dot -= direct if rows.grad_scale is None else direct * tl.load(rows.grad_scale)
    tl.store(rows.delta + numbers, row_dot * inputs.kept, inside)
    tl.store(softmax.max_apart_flag(rows) + 0 * queries, rows.stamp, row_max != 0)
    return row_dot * inputs.kept
