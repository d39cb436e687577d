"""The two passes as sequences of launches, around the main kernels of either backend."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.core.extras import leaves
from tilewright.ops.attention.kernels import (
    broadcast_gradient,
    delta,
    planning,
    reads,
    scheduler,
    single_queries,
    split_keys,
    strategy,
)
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.split_keys import Attend
from tilewright.ops.attention.kernels.strategy import Rates
from tilewright.ops.attention.problem import (
    Backward,
    Forward,
    Gradients,
    Options,
    Tensors,
    first_captured,
    keeps_remainder,
)
from tilewright.ops.common import early_launch
from tilewright.runtime.arguments import Constant, Stride
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of


class Destinations(NamedTuple):
    """Where the main kernels write. `k` and `v` have one head for every `share` query heads."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    share: int
    five_products: bool  # whether the tiles of keys also add up dQ


Differentiate = Callable[[Plan, Backward, Options, Destinations, Rows], None]
OfBias = Callable[[Plan, Backward, Options, Tensor, Rows], None]  # A backend's own kernel for the bias's gradient.


def forward(attend: Attend, plan: Plan, t: Tensors, options: Options) -> Forward:
    out = planning.allocate_like(plan, t.q, options.saved_dtype, t.v.shape[3])
    remainder = planning.allocate_like(plan, t.q, torch.int8, t.v.shape[3]) if keeps_remainder(options) else None
    lse = plan.empty(t.q.shape[:3], sum_type(t.q.dtype))
    stats = plan.empty((2, *lse.shape), sum_type(options.tile))
    if lse.numel():
        reads.check(plan, t, options)
        t = planning.in_tile_type(plan, t, options)
        rows = Rows(stats, Stride(lse.numel()), lse, None, None, None, planning.optional_view(remainder))
        split_keys.attend(attend, plan, t, options, out, rows)
        if t.page_table is not None and t.cu_q is not None:
            single_queries.attend(attend, plan, t, options, out, rows)
    return out, lse, stats, remainder


def backward(
    differentiate: Differentiate,
    plan: Plan,
    b: Backward,
    options: Options,
    rates: Rates,
    half_precision: bool,
    of_bias: OfBias | None = None,
) -> Gradients[Tensor | None]:
    """`differentiate` must fill in `rows.delta`."""
    t, needs = b.inputs, options.needs_grad
    q, k, v = (
        planning.allocate_like(plan, x, x.dtype) if needed else None
        for x, needed in ((t.q, needs.q), (t.k, needs.k), (t.v, needs.v))
    )
    others = zip((t.bias, t.sinks, *(t.extras or ())), (needs.bias, needs.sinks, *needs.extras), strict=True)
    bias, sinks, *extras = (plan.empty(x.shape, x.dtype) if needed and x is not None else None for x, needed in others)
    results = Gradients(q, k, v, bias, sinks, tuple(extras))
    if not b.stats.numel():
        for result in filter(None, leaves(results)):
            plan.call(Tensor.zero_, result)
        return results
    t = planning.in_tile_type(plan, t, options)
    b, rows = delta.prepare(plan, b._replace(inputs=t), options)
    if needs.q or needs.k or needs.v:
        five_products, parts = strategy.choose(plan, t, options, rates)
        k_parts, v_parts = (x if x is None or parts == 1 else _parts_of(plan, x, parts, options) for x in (k, v))
        share = t.q.shape[1] // t.k.shape[1] // parts
        differentiate(plan, b, options, Destinations(q, k_parts, v_parts, share, five_products), rows)
        if parts > 1:
            add_parts(plan, [(x, y) for x, y in ((k_parts, k), (v_parts, v)) if x is not None and y is not None])
    else:
        delta.compute(plan, b, options, rows)
    broadcast = broadcast_gradient.Gradients(plan, b, options, rows, half_precision)
    if bias is not None and of_bias:
        of_bias(plan, b, options, bias, rows)
    elif bias is not None:
        broadcast.of_bias(bias)
    for slot, grad in enumerate(extras[first_captured(t, options) :]):
        if grad is not None:
            broadcast.of_captured(slot, grad)
    if sinks is not None:
        plan.call(_sink_gradient, sinks, t.sinks, b.stats, rows.delta, rows.grad_scale, options.dropout)
    return results


def _parts_of(plan: Plan, whole: Tensor, parts: int, options: Options) -> Tensor:
    return plan.empty((whole.shape[0], whole.shape[1] * parts, *whole.shape[2:]), sum_type(options.tile))


def add_parts(plan: Plan, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Adds up partial gradients. Each pair has the parts, and the tensor for their sum."""
    (batch, heads, length, _), width = pairs[0][1].shape, max(next_power_of_two(max(x.shape[3] for x, _ in pairs)), 16)
    sizes = heads, length, pairs[0][0].shape[1] // heads, Constant(2048 // width), Constant(width)
    parts, sums = (tuple(map(planning.view, x)) for x in zip(*pairs, strict=True))
    early_launch.launch(plan, add_parts_kernel, batch * heads * cdiv(length, 2048 // width), parts, sums, *sizes)


def _sink_gradient(
    out: Tensor, sinks: Tensor, stats: Tensor, delta: Tensor, grad_scale: Tensor | None, dropout: float
) -> None:
    row_max, log_sum = stats
    probability = torch.exp2((sinks.to(stats.dtype)[:, None] - row_max) * math.log2(math.e) - log_sum)
    total = -torch.where(log_sum == math.inf, 0, probability * delta[:-1].view(row_max.shape)).sum((0, 2)) / (
        1 - dropout
    )
    out.copy_(total if grad_scale is None else total / grad_scale)


@triton.jit
def add_parts_kernel(
    parts: tl.tuple,
    sums: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    early_launch.follow_previous_kernel(EARLY)
    sequence, head, rows = scheduler.plain_rows(heads, length, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    for i in tl.static_range(count_of(parts)):
        total = tl.zeros([ROWS, WIDTH], parts[i].pointer.dtype.element_ty)
        for part in range(count):
            total += scheduler.load(parts[i], sequence, head * count + part, rows[:, None], columns, False)
        scheduler.store(sums[i], sequence, head, rows[:, None], columns, total, False)
