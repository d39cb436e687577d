"""The start of the backward pass: dO in the tiles' type, and each row's delta."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, scheduler, softmax
from tilewright.ops.attention.kernels.block import number
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.arguments import Constant, Stride, Strided, table
from tilewright.runtime.integers import cdiv, next_power_of_two, round_up
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given

CLEARED = tl.constexpr(1024)  # elements at a time


def prepare(plan: Plan, t: Tensors, options: Options) -> tuple[Tensors, Rows]:
    assert t.grad is not None and t.stats is not None
    grad, grad_scale, count = t.grad, None, t.stats[0].numel()
    if grad.dtype != options.tile and options.tile == torch.float16:
        grad, grad_scale = plan.empty(grad.shape, options.tile), plan.empty([], torch.float32)
        plan.call(_scale_into_float16, grad, grad_scale, t.grad, t.lse_grad)
    elif grad.dtype != options.tile:
        grad = plan.copy(grad, options.tile)
    delta = plan.empty([count + 1], t.stats.dtype)
    return t._replace(grad=grad), Rows(t.stats, Stride(count), None, delta, plan.stamp(), grad_scale)


def compute(plan: Plan, t: Tensors, options: Options, rows: Rows, to_clear: Tensor | None = None) -> None:
    """The same launch can fill a contiguous tensor with zeros."""
    assert t.out is not None and t.grad is not None
    (batch, heads, length), width = t.grad.shape[:3], max(next_power_of_two(t.grad.shape[3]), 16)
    height, lse_grad = 4096 // width, None if t.lse_grad is None else table(t.lse_grad)
    cleared = None if to_clear is None else (to_clear, Stride(cdiv(to_clear.numel(), CLEARED.value)))
    tensors = planning.view(t.out), planning.view(t.grad), lse_grad, rows, cleared
    sizes = number(1 - options.dropout, options), heads, length, Constant(height), Constant(width)
    plan.launch(delta_kernel, batch * heads * cdiv(length, height), *tensors, *sizes)


def cleared_later(plan: Plan, count: int, dtype: torch.dtype) -> Tensor:
    """At least this many elements, for `compute` to clear."""
    return plan.empty([round_up(count, CLEARED.value)], dtype)


def _scale_into_float16(scaled: Tensor, scale: Tensor, grad: Tensor, lse_grad: Tensor | None) -> None:
    """By the power of two that brings the largest gradient to between 2 and 4, so that small ones survive."""
    largest = torch.linalg.vector_norm(grad, math.inf).float()
    if lse_grad is not None:
        largest = torch.maximum(largest, lse_grad.abs().amax().float())
    exponent = (largest.view(torch.int32) >> 23).clamp(8, 247)  # as stored: 127 for 1.0
    scale.copy_(((255 - exponent) << 23).view(torch.float32))
    torch.mul(grad, scale.view(1), out=scaled)


@triton.jit
def delta_kernel(
    out: View,
    grad: View,
    lse_grad: Strided,
    rows: Rows,
    cleared: tl.tuple,
    kept: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = rows.delta.dtype.element_ty
    sequence, head, queries = scheduler.plain_rows(heads, length, ROWS)
    columns, numbers = tl.arange(0, WIDTH)[None, :], (sequence.index.to(tl.int64) * heads + head) * length + queries
    shift = tl.load(rows.stats + numbers, queries < length, other=0.0)
    incoming = scheduler.load(grad, sequence, head, queries[:, None], columns, False).to(DTYPE)
    total = tl.sum(incoming * scheduler.load(out, sequence, head, queries[:, None], columns, False).to(DTYPE), 1)
    if lse_grad is not None:
        at = sequence.index * lse_grad.strides[0] + head * lse_grad.strides[1] + queries * lse_grad.strides[2]
        direct = tl.load(lse_grad.pointer + at, queries < length, other=0.0).to(DTYPE)
        total -= direct if rows.grad_scale is None else direct * tl.load(rows.grad_scale)
    tl.store(rows.delta + numbers, total * kept, queries < length)
    tl.store(softmax.shift_flag(rows) + 0 * queries, rows.stamp, shift != 0)
    if given(cleared):
        for piece in range(tl.program_id(0).to(tl.int64), cleared[1], tl.num_programs(0)):
            tl.store(cleared[0] + piece * CLEARED + tl.arange(0, CLEARED), 0)
