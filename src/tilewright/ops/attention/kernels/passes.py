"""The two passes as sequences of launches, around the main kernels of either backend."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.attention.kernels import planning, scheduler
from tilewright.ops.attention.kernels.bias_gradient import bias_gradient
from tilewright.ops.attention.kernels.block import number
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.arguments import Constant, Stride, Strided, table
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan


class Gradients(NamedTuple):
    """Where the main kernels write. `k` and `v` have one head for every `share` query heads."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    share: int


Attend = Callable[[Plan, Tensors, Options, Tensor, Rows], None]
Differentiate = Callable[[Plan, Tensors, Options, Gradients, Rows], None]


def forward(attend: Attend, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    out = planning.allocate_like(plan, t.q, options.saved_dtype, t.v.shape[3])
    lse = plan.empty(t.q.shape[:3], sum_type(t.q.dtype))
    stats = plan.empty((2, *lse.shape), sum_type(options.tile))
    if lse.numel():
        attend(
            plan,
            planning.in_tile_type(plan, t, options),
            options,
            out,
            Rows(stats, Stride(lse.numel()), lse, None, None, None),
        )
    return out, lse, stats


def backward(
    differentiate: Differentiate, plan: Plan, t: Tensors, options: Options, half_precision: bool
) -> tuple[Tensor | None, ...]:
    assert t.stats is not None
    want_q, want_k, want_v, want_bias, want_sinks = options.wanted
    q, k, v = (
        planning.allocate_like(plan, x, x.dtype) if want else None
        for x, want in zip(t[:3], options.wanted, strict=False)
    )
    bias = plan.empty(t.bias.shape, t.bias.dtype) if want_bias and t.bias is not None else None
    sinks = plan.empty(t.sinks.shape, t.sinks.dtype) if want_sinks and t.sinks is not None else None
    results = (q, k, v, bias, sinks)
    if not t.stats.numel():
        for result in results:
            if result is not None:
                plan.call(Tensor.zero_, result)
        return results
    t, rows = prepare(plan, planning.in_tile_type(plan, t, options), options)
    if want_q or want_k or want_v:
        parts = group_parts(plan, t, options) if want_k or want_v else 1
        k_parts, v_parts = (x if x is None or parts == 1 else _parts_of(plan, x, parts, options) for x in (k, v))
        differentiate(plan, t, options, Gradients(q, k_parts, v_parts, t.q.shape[1] // t.k.shape[1] // parts), rows)
        for whole, found in ((k, k_parts), (v, v_parts)):
            if found is not None and whole is not None and found is not whole:
                add_parts(plan, found, whole)
    if bias is not None:
        bias_gradient(plan, t, options, rows, bias, half_precision)
    if sinks is not None:
        plan.call(_sink_gradient, sinks, t.sinks, t.stats, rows.delta, rows.grad_scale, options.dropout)
    return results


def group_parts(plan: Plan, t: Tensors, options: Options) -> int:
    """One tile sums dK and dV over a whole group of query heads, unless that would leave the GPU short of tiles.

    It takes more causal tiles to even out their lengths, which is worth the parts' memory only for a large group.
    """
    group, tiles = t.q.shape[1] // t.k.shape[1], t.k.shape[0] * t.k.shape[1] * cdiv(t.k.shape[2], 128)
    if t.q.shape[2] < 4 * plan.target.sms:
        return 1
    triangular = options.right is not None and options.left is None and t.cu_q is None and t.key_start is None
    rounds = tiles / plan.target.sms
    enough = [parts for parts in range(1, group) if group % parts == 0 and rounds * parts >= 1.5]
    even = [parts for parts in enough if not triangular or group <= 4 * parts or rounds * parts >= 6]
    return (even or enough or [group])[0]


def _parts_of(plan: Plan, whole: Tensor, parts: int, options: Options) -> Tensor:
    return plan.empty((whole.shape[0], whole.shape[1] * parts, *whole.shape[2:]), sum_type(options.tile))


def add_parts(plan: Plan, parts: Tensor, whole: Tensor) -> None:
    (batch, heads, length, _), width = whole.shape, max(next_power_of_two(whole.shape[3]), 16)
    sizes = heads, length, parts.shape[1] // heads, Constant(2048 // width), Constant(width)
    programs = batch * heads * cdiv(length, 2048 // width)
    plan.launch(add_parts_kernel, programs, planning.view(parts), planning.view(whole), *sizes)


def prepare(plan: Plan, t: Tensors, options: Options) -> tuple[Tensors, Rows]:
    """Bring dO into the tiles' type, and compute each row's delta from it."""
    assert t.out is not None and t.grad is not None and t.stats is not None
    grad, grad_scale = t.grad, None
    if grad.dtype != options.tile and options.tile == torch.float16:
        grad, grad_scale = plan.empty(grad.shape, options.tile), plan.empty([], torch.float32)
        plan.call(_scale_into_float16, grad, grad_scale, t.grad, t.lse_grad)
    elif grad.dtype != options.tile:
        grad = plan.copy(grad, options.tile)
    delta = plan.empty(t.stats.shape[1:], t.stats.dtype)
    width = max(next_power_of_two(grad.shape[3]), 16)
    height = Constant(4096 // width)
    lse_grad = None if t.lse_grad is None else table(t.lse_grad)
    rows = Rows(t.stats, Stride(delta.numel()), None, delta, plan.counter(), grad_scale)
    tensors = planning.view(t.out), planning.view(grad), lse_grad, rows, number(1 - options.dropout, options)
    programs = delta.shape[0] * delta.shape[1] * cdiv(delta.shape[2], height.value)
    plan.launch(delta_kernel, programs, *tensors, *delta.shape[1:], height, Constant(width))
    return t._replace(grad=grad), rows


def _scale_into_float16(scaled: Tensor, scale: Tensor, grad: Tensor, lse_grad: Tensor | None) -> None:
    """By the power of two that brings the largest gradient to between 2 and 4, so that small ones survive."""
    largest = torch.linalg.vector_norm(grad, math.inf).float()
    if lse_grad is not None:
        largest = torch.maximum(largest, lse_grad.abs().amax().float())
    exponent = (largest.view(torch.int32) >> 23).clamp(8, 247)  # as stored: 127 for 1.0
    scale.copy_(((255 - exponent) << 23).view(torch.float32))
    torch.mul(grad, scale.view(1), out=scaled)


def _sink_gradient(
    out: Tensor, sinks: Tensor, stats: Tensor, delta: Tensor, grad_scale: Tensor | None, dropout: float
) -> None:
    shift, log_sum = stats
    probability = torch.exp2((sinks.to(stats.dtype)[:, None] - shift) * math.log2(math.e) - log_sum)
    total = -torch.where(log_sum == math.inf, 0, probability * delta).sum((0, 2)) / (1 - dropout)
    out.copy_(total if grad_scale is None else total / grad_scale)


@triton.jit
def delta_kernel(
    out: View,
    grad: View,
    lse_grad: Strided,
    rows: Rows,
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
    tl.store(rows.shifted + 0 * queries, 1, shift != 0)


@triton.jit
def add_parts_kernel(
    parts: View,
    out: View,
    heads: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence, head, rows = scheduler.plain_rows(heads, length, ROWS)
    columns, total = tl.arange(0, WIDTH)[None, :], tl.zeros([ROWS, WIDTH], parts.pointer.dtype.element_ty)
    for part in range(count):
        total += scheduler.load(parts, sequence, head * count + part, rows[:, None], columns, False)
    scheduler.store(out, sequence, head, rows[:, None], columns, total, False)
