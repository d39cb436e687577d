"""Indexed attention in plain Triton.

The backward pass adds dK and dV by atomics, since any query may have chosen any key. To repeat bit for bit, it adds
64-bit integers, whose sum does not depend on the order.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.attention.kernels.planning import COMPILE, allocate_like, optional_view, view
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.common import remainder
from tilewright.ops.common.elements import LOG2_E
from tilewright.ops.indexed import kernels
from tilewright.ops.indexed.kernels import HIDDEN, Config, Work, WorkTile
from tilewright.ops.indexed.problem import Backward, Forward, Options, Tensors
from tilewright.runtime.arguments import Strided, optional
from tilewright.runtime.binary import OutOfSharedMemory
from tilewright.runtime.integers import next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given


def why_not(t: Tensors, options: Options) -> str | None:
    return None


def _launch_largest(plan: Plan, t: Tensors, options: Options, backward: bool, launch: Callable[..., None]) -> None:
    row_bytes = int(max(t.q.shape[3], t.v.shape[3])) * t.q.element_size()
    most = 64 if t.q.element_size() == 2 and (plan.target.arch == 90 or row_bytes <= 512) else 16
    rows = max(min(next_power_of_two(t.q.shape[1] // t.k.shape[1]), most), 16)
    keys, stages = 64 if row_bytes <= 256 else 32 if row_bytes <= 1152 else 16, 2 if backward else 3
    warps = 8 if rows * row_bytes > 2**14 else 4
    if rows * row_bytes <= 2**12:  # A small tile waits for L2, and does best with many programs on an SM.
        keys = 16 if backward else keys
        warps = 2
        stages = 2
    while True:
        try:
            with plan.building_at_once():
                return launch(
                    kernels.config_of(t, options, rows, keys, 16), num_warps=warps, num_stages=stages, **COMPILE
                )
        except OutOfSharedMemory as error:
            if stages > 1:
                stages -= 1
            elif max(rows, keys) > 16:
                rows, keys = (rows // 2, keys) if rows > keys else (rows, keys // 2)
            else:
                sizes = f"head sizes {t.q.shape[3]} and {t.v.shape[3]} in {t.q.dtype}"
                raise ValueError(f"attention with {sizes} does not fit {plan.target.name}: {error}") from None


def forward(plan: Plan, t: Tensors, options: Options) -> Forward:
    out, stats, dropped = kernels.begin_forward(plan, t, options)

    def launch(config: Config, **settings: int) -> None:
        plan.config |= {"tile": (config.rows, config.keys)}
        arguments = kernels.work_of(t, options, stats), *map(view, (t.q, t.k, t.v, out)), optional_view(dropped), config
        plan.launch(indexed_kernel, kernels.programs(t, config), *arguments, **settings)

    if stats.numel():
        _launch_largest(plan, t, options, False, launch)
    return out, stats, dropped


def backward(plan: Plan, b: Backward, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t = b.inputs
    wide, units = sum_type(t.q.dtype), None
    dq = allocate_like(plan, t.q, t.q.dtype)
    delta = plan.empty(t.q.shape[:3], wide)
    if options.deterministic and t.k.numel() and delta.numel():
        units = plan.empty([2], torch.float64)
        plan.call(_fixed_point_units, units, t.q, t.k, t.v, b.grad, b.lse_grad, options.scale)
    sums = [plan.zeros(x.shape, wide if units is None else torch.int64) for x in (t.k, t.v)]
    work = kernels.work_of(t, options, b.stats)
    views = [view(x) for x in (t.q, t.k, t.v, b.out, b.grad, dq, *sums)]

    def launch(config: Config, **settings: int) -> None:
        arguments = work, *views, optional_view(b.remainder), optional(b.lse_grad), delta, units, config
        plan.launch(indexed_backward_kernel, kernels.programs(t, config), *arguments, **settings)

    if delta.numel():
        _launch_largest(plan, t, options, True, launch)
    dk, dv = (plan.empty(x.shape, x.dtype) for x in (t.k, t.v))
    for i, (out, total) in enumerate(zip((dk, dv), sums, strict=True)):
        if units is None:
            plan.call(Tensor.copy_, out, total)
        else:
            plan.call(lambda out, total, unit: out.copy_(total * unit), out, total, units.narrow(0, i, 1))
    return dq, dk, dv, delta


def _fixed_point_units(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, grad: Tensor, lse_grad: Tensor | None, scale: float
) -> None:
    """Finds the units of dK's and dV's fixed-point sums, which are 2^-62 of a bound on any sum.

    They are NaN where an input is.
    """
    q_norm, k_norm, v_norm = (torch.linalg.vector_norm(x, dim=3, dtype=sum_type(x.dtype)).double() for x in (q, k, v))
    grad_norm = grad.abs().sum(3, dtype=torch.float64)
    score_grad = 2 * grad_norm * v_norm.max() + (0 if lse_grad is None else lse_grad.abs())
    bounds = torch.stack([(score_grad * q_norm).sum() * abs(scale), grad_norm.sum()]) + 0 * (
        q_norm.max() + k_norm.max()
    )
    out.copy_(bounds.clamp(min=2.0**-900) * 2.0**-62)


@triton.jit
def columns_of(WIDTH: tl.constexpr, REST: tl.constexpr) -> tl.tuple:
    columns = (tl.arange(0, WIDTH)[None, :],)
    if REST > 0:
        columns += (WIDTH + tl.arange(0, REST)[None, :],)
    return columns


@triton.jit
def load_heads(x: View, work: Work, tile: WorkTile, rows: tl.tensor, columns: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(columns)):
        pointers, inside = kernels.of_heads(x, work, tile, rows[:, None], columns[i])
        found += (tl.load(pointers, inside, other=0),)
    return found


@triton.jit
def store_heads(x: View, work: Work, tile: WorkTile, rows: tl.tensor, columns: tl.tuple, sums: tl.tuple) -> None:
    for i in tl.static_range(len(columns)):
        pointers, inside = kernels.of_heads(x, work, tile, rows[:, None], columns[i])
        tl.store(pointers, sums[i].to(x.pointer.dtype.element_ty), inside)


@triton.jit
def load_keys(x: View, tile: WorkTile, keys: tl.tensor, columns: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(columns)):
        pointers, inside = kernels.of_keys(x, tile, keys[:, None], columns[i])
        found += (tl.load(pointers, inside, other=0.0),)
    return found


@triton.jit
def zeros(ROWS: tl.constexpr, columns: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(columns)):
        found += (tl.zeros([ROWS, columns[i].shape[1]], DTYPE),)
    return found


@triton.jit
def pairs(own: tl.tuple, walked: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    acc = tl.zeros([own[0].shape[0], walked[0].shape[0]], DTYPE)
    for i in tl.static_range(len(own)):
        acc = tl.dot(own[i], tl.trans(walked[i]), acc, "ieee", out_dtype=DTYPE)
    return acc


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, walked: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(sums)):
        found += (tl.dot(weights.to(walked[i].dtype), walked[i], sums[i], "ieee", out_dtype=sums[i].dtype),)
    return found


@triton.jit
def scatter(
    x: View, tile: WorkTile, keys: tl.tensor, columns: tl.tuple, weights: tl.tensor, own: tl.tuple, unit: tl.tensor
) -> None:
    for i in tl.static_range(len(columns)):
        shares = tl.dot(tl.trans(weights.to(own[i].dtype)), own[i], None, "ieee", out_dtype=weights.dtype)
        pointers, inside = kernels.of_keys(x, tile, keys[:, None], columns[i])
        if unit is not None:
            shares = (shares.to(tl.float64) * (1 / tl.load(unit))).to(tl.int64)
        tl.atomic_add(pointers, shares, inside, sem="relaxed")


@triton.jit
def indexed_kernel(
    work: Work, q: View, k: View, v: View, out: View, dropped: View | None, CONFIG: tl.constexpr
) -> None:
    WIDE: tl.constexpr = work.stats.dtype.element_ty
    tile, rows = kernels.tile_of(work, CONFIG), tl.arange(0, CONFIG.rows)
    channels, value_channels = (
        columns_of(CONFIG.head_size, CONFIG.head_rest),
        columns_of(CONFIG.value_size, CONFIG.value_rest),
    )
    queries, sums = load_heads(q, work, tile, rows, channels), zeros(CONFIG.rows, value_channels, WIDE)
    row_max, row_sum = kernels.first_maximum(work, tile, rows), tl.full([CONFIG.rows], 1, WIDE)
    for first in range(0, work.slots, CONFIG.keys):
        keys = kernels.keys_at(work, tile, first + tl.arange(0, CONFIG.keys))
        others = load_keys(k, tile, keys, channels)
        values = (others[0],) if CONFIG.shared else load_keys(v, tile, keys, value_channels)
        scores = tl.where(keys[None, :] >= 0, pairs(queries, others, WIDE) * work.scale, HIDDEN)
        weights, row_max, row_scale = kernels.advance(scores, row_max)
        row_sum = row_sum * row_scale + tl.sum(weights, 1)
        sums = add_weighted([x * row_scale[:, None] for x in sums], weights, values)
    factor = kernels.conclude(work, tile, rows, row_max, row_sum)[:, None]
    results = [x * factor for x in sums]
    store_heads(out, work, tile, rows, value_channels, results)
    if given(dropped):
        DTYPE: tl.constexpr = out.pointer.dtype.element_ty
        store_heads(dropped, work, tile, rows, value_channels, [remainder.of(x, DTYPE) for x in results])


@triton.jit
def indexed_backward_kernel(
    work: Work,
    q: View,
    k: View,
    v: View,
    out: View,
    grad: View,
    dq: View,
    dk: View,
    dv: View,
    dropped: View | None,
    lse_grad: Strided | None,
    deltas: tl.tensor,
    units: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = work.stats.dtype.element_ty
    tile, rows = kernels.tile_of(work, CONFIG), tl.arange(0, CONFIG.rows)
    channels, value_channels = (
        columns_of(CONFIG.head_size, CONFIG.head_rest),
        columns_of(CONFIG.value_size, CONFIG.value_rest),
    )
    queries, incoming = load_heads(q, work, tile, rows, channels), load_heads(grad, work, tile, rows, value_channels)
    results, delta = load_heads(out, work, tile, rows, value_channels), tl.zeros([CONFIG.rows], WIDE)
    for i in tl.static_range(len(results)):
        result = results[i]
        if given(dropped):
            result = remainder.restore(result, load_heads(dropped, work, tile, rows, (value_channels[i],))[0])
        delta += tl.sum(result.to(WIDE) * incoming[i].to(WIDE), 1)
    row_max, log_sum, delta = kernels.load_statistics(work, tile, rows, delta, lse_grad, deltas)
    sums = zeros(CONFIG.rows, channels, WIDE)
    for first in range(0, work.slots, CONFIG.keys):
        keys = kernels.keys_at(work, tile, first + tl.arange(0, CONFIG.keys))
        others = load_keys(k, tile, keys, channels)
        values = (others[0],) if CONFIG.shared else load_keys(v, tile, keys, value_channels)
        scores = tl.where(keys[None, :] >= 0, pairs(queries, others, WIDE) * work.scale, HIDDEN)
        weights = tl.exp2((scores - row_max[:, None] - log_sum[:, None]) * LOG2_E)
        score_grad = weights * (pairs(incoming, values, WIDE) - delta[:, None]) * work.scale
        sums = add_weighted(sums, score_grad, others)
        scatter(dk, tile, keys, channels, score_grad, queries, units)
        scatter(dv, tile, keys, value_channels, weights, incoming, None if units is None else units + 1)
    store_heads(dq, work, tile, rows, channels, sums)
