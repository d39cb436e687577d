"""The parts of a layer that are not products. Every kernel backend uses these."""

import dataclasses
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import ragged
from tilewright.ops.common.elements import at, widened
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm.kernels import activations
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.runtime.arguments import Constant, Size, Strided, optional, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given

SUM_ROWS, SUM_COLUMNS = tl.constexpr(64), tl.constexpr(64)


def activate(
    plan: Plan, preact: Sequence[Tensor], out: Sequence[Tensor], name: str, grad: Tensor | None = None
) -> None:
    """`preact` has a matrix for each half of a gate. With `grad`, `out` gets their gradients, and then the result."""
    m, n = preact[0].shape
    columns = min(max(next_power_of_two(n), 64), 512)
    matrices = tuple(map(strided, preact)), optional(grad), tuple(map(strided, out))
    activation = dataclasses.replace(Activation.named(name, out[0].dtype), halves=len(preact))
    constants = activation, Constant(2048 // columns), Constant(columns)
    plan.launch(activation_kernel, cdiv(m, 2048 // columns) * cdiv(n, columns), *matrices, m, Size(n), *constants)


@triton.jit
def activation_kernel(
    preact: tl.tuple,
    grad: Strided | None,
    out: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, halves = (rows < m) & (columns < n), ()
    for i in tl.static_range(ACTIVATION.halves):
        halves += (widened(tl.load(at(preact[i], rows, columns), inside, other=0.0)),)
    if given(grad):
        incoming = tl.load(at(grad, rows, columns), inside, other=0.0).to(halves[0].dtype)
        value, results = activations.differentiate(halves, incoming, ACTIVATION)
        results += (value,)
    else:
        results = (activations.activate(halves, ACTIVATION),)
    for i in tl.static_range(len(out)):
        tl.store(at(out[i], rows, columns), results[i].to(out[i].pointer.dtype.element_ty), inside)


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
