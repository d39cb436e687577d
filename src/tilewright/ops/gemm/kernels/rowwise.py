"""The parts of a backward pass that are not products. Both kernel backends use these."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import ragged
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm.kernels import activations
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.runtime.arguments import Constant, Size, Strided, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan

SUM_ROWS, SUM_COLUMNS = tl.constexpr(64), tl.constexpr(64)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """In the type that sums are kept in."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def at(matrix: Strided, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix.pointer + rows.to(tl.int64) * matrix.strides[0] + columns.to(tl.int64) * matrix.strides[1]


def activation_backward(plan: Plan, grad: Tensor, pre: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    (m, n), out = grad.shape, plan.empty(pre.shape, dtype)
    columns = min(max(next_power_of_two(n), 64), 512)
    block = Constant(2048 // columns), Constant(columns)
    arguments = strided(grad), strided(pre), strided(out), m, Size(n), Activation.named(activation, dtype), *block
    plan.launch(activation_backward_kernel, cdiv(m, 2048 // columns) * cdiv(n, columns), *arguments)
    return out


@triton.jit
def activation_backward_kernel(
    grad: Strided,
    pre: Strided,
    out: Strided,
    m: tl.tensor,
    n: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < m) & (columns < n)
    halves = ()
    for half in tl.static_range(ACTIVATION.halves):
        halves += (widened(tl.load(at(pre, rows, half * n + columns), inside, other=0.0)),)
    incoming = tl.load(at(grad, rows, columns), inside, other=0.0).to(halves[0].dtype)
    _, grads = activations.differentiate(halves, incoming, ACTIVATION)
    for half in tl.static_range(ACTIVATION.halves):
        tl.store(at(out, rows, half * n + columns), grads[half].to(out.pointer.dtype.element_ty), inside)


def group_sum(
    plan: Plan,
    x: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """[E, N]: the sum over each group's rows `i` of `x[gather[i]] * weights[i]`."""
    groups = plan.once(ragged.cut, offsets, (x if gather is None else gather).shape[0], 128)
    out = plan.empty([groups.groups, x.shape[1]], dtype)
    programs = groups.groups * cdiv(x.shape[1], SUM_COLUMNS.value)
    plan.launch(group_sum_kernel, programs, strided(x), gather, weights, groups, strided(out), Size(x.shape[1]))
    return out


@triton.jit
def group_sum_kernel(
    x: Strided, gather: tl.tensor, weights: tl.tensor, groups: Ragged, out: Strided, n: tl.tensor
) -> None:
    group = tl.program_id(0) // tl.cdiv(n, SUM_COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(n, SUM_COLUMNS) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    start, end = ragged.extent(groups, group)
    total = widened(tl.zeros([SUM_ROWS, SUM_COLUMNS], x.pointer.dtype.element_ty))
    for first in range(start, end, SUM_ROWS):
        rows = first + tl.arange(0, SUM_ROWS)[:, None]
        sources = rows
        if gather is not None:
            sources = tl.load(gather + rows, rows < end, other=0)
        values = widened(tl.load(at(x, sources, columns[None, :]), (rows < end) & (columns < n)[None, :], other=0.0))
        if weights is not None:
            values *= tl.load(weights + rows, rows < end, other=0.0).to(values.dtype)
        total += values
    tl.store(at(out, group, columns), tl.sum(total, 0).to(out.pointer.dtype.element_ty), columns < n)
