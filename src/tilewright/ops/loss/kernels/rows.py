"""The kernels that prepare the operands of the gradients' products, and that scale their results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.elements import at, widened
from tilewright.ops.loss.kernels.logits import Head, exp, targets, through_softcap
from tilewright.ops.loss.kernels.statistics import Merged, Partials, State
from tilewright.ops.loss.problem import Options, Scale, Scaled, gain
from tilewright.runtime.arguments import Constant, Size, Strided, scalar, strided
from tilewright.runtime.integers import cdiv, round_up
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float


class Terms(NamedTuple):
    z_loss: Float
    label_smoothing: Float
    unit: Float  # the gradient of a token's loss


def settle(plan: Plan, exponentials: Tensor, state: State, merged: Merged, options: Options) -> Tensor:
    """Makes each row of `exponentials` the gradient of its logits over a factor, and returns those factors."""
    rows, dtype = exponentials.shape[0], exponentials.dtype
    factors = plan.empty([rows], merged.lse.dtype)
    always = dtype == torch.float16 or bool(options.label_smoothing)
    terms = Terms(*(scalar(x, dtype) for x in (options.z_loss, options.label_smoothing, gain(exponentials))))
    arguments = strided(exponentials), factors, state.head, state.partials, merged, terms
    plan.launch(settle_kernel, rows, *arguments, always, Constant(state.partials.width))
    return factors


@triton.jit
def settle_kernel(
    values: Strided,
    factors: tl.tensor,
    head: Head,
    partials: Partials,
    merged: Merged,
    terms: Terms,
    ALWAYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Usually only the target's element changes. The row is rewritten where one factor cannot serve."""
    DTYPE: tl.constexpr = values.pointer.dtype.element_ty
    row = tl.program_id(0)
    target, live = targets(head, row, row >= 0)
    shift, log_total = tl.load(merged.shift + row), tl.load(merged.log_total + row)
    picked = tl.load(partials.picked + row, target >= 0, other=float("nan"))
    of_probs = 1 + 2 * terms.z_loss * (shift + log_total)
    own = of_probs * exp(tl.load(merged.log_prob + row)) - (1 - terms.label_smoothing)
    own = through_softcap(head, own - terms.label_smoothing / head.size, picked)
    factor = of_probs * exp(-log_total)
    usual = (tl.load(merged.uneven + row) == 0) & (tl.abs(log_total) < 80) & (tl.abs(of_probs) > 0.5)
    if ALWAYS or not usual:
        for start in range(0, partials.tiles, 2048 // WIDTH):
            tiles = start + tl.arange(0, 2048 // WIDTH)[:, None]
            columns = tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
            below = tl.load(partials.shift + tiles * partials.rows + row, tiles < partials.tiles, other=0.0) - shift
            pointers = at(values, row, columns)
            probs = widened(tl.load(pointers, columns < head.size, other=0.0)) * exp(below - log_total)
            grad = tl.where(columns == target, own, of_probs * probs - terms.label_smoothing / head.size)
            tl.store(pointers, tl.where(live, grad * terms.unit, 0.0).to(DTYPE), columns < head.size)
        factor = tl.full([], 1, factor.dtype)
    else:
        tl.store(at(values, row, target), (own / factor).to(DTYPE), live & (target >= 0))
    tl.store(factors + row, tl.where(live, tl.where(target >= 0, factor, float("nan")), 0.0))


def weighted(plan: Plan, x: Tensor, head: Head, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row of `x` times its factor, or 0 if it is ignored; and the factors as a matrix of one column."""
    rows, width = x.shape
    out, column = (plan.empty([rows, round_up(n, 8)], x.dtype).narrow(1, 0, n) for n in (width, 1))
    programs = cdiv(rows, 16) * cdiv(width or 1, 256)
    plan.launch(weighted_kernel, programs, strided(x), head, factors, strided(out), strided(column), rows, Size(width))
    return out, column


@triton.jit
def weighted_kernel(
    x: Strided, head: Head, factors: tl.tensor | None, out: Strided, column: Strided, m: tl.tensor, n: tl.tensor
) -> None:
    DTYPE: tl.constexpr = out.pointer.dtype.element_ty
    across = tl.maximum(tl.cdiv(n, 256), 1)
    rows = tl.program_id(0) // across * 16 + tl.arange(0, 16)
    columns = tl.program_id(0) % across * 256 + tl.arange(0, 256)[None, :]
    _, live = targets(head, rows, rows < m)
    factor = tl.load(factors + rows, live, other=0.0) if given(factors) else live.to(tl.float32)
    values = tl.load(at(x, rows[:, None], columns), live[:, None] & (columns < n), other=0.0) * factor[:, None]
    tl.store(at(out, rows[:, None], columns), values.to(DTYPE), (rows < m)[:, None] & (columns < n))
    tl.store(column.pointer + rows * column.strides[0], factor.to(DTYPE), (rows < m) & (tl.program_id(0) % across == 0))


def scaled(plan: Plan, t: Scaled, options: Scale) -> Tensor:
    out = plan.empty(t.values.shape, t.like.dtype)
    scale = scalar(options.scale, t.values.dtype)
    plan.launch(scaled_kernel, cdiv(out.numel(), 2048), t.values, t.factor, scale, out, Size(out.numel()), num_warps=8)
    return out


@triton.jit
def scaled_kernel(values: tl.tensor, factor: tl.tensor, scale: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    indices = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    results = tl.load(values + indices, indices < count) * (tl.load(factor) * scale)
    tl.store(out + indices, results.to(out.dtype.element_ty), indices < count)
