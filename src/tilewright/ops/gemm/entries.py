"""Turns each operation into `Product`s, for the `multiply` of either kernel backend."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tilewright.core.arguments import without_broadcast
from tilewright.core.plan import Plan
from tilewright.ops.gemm import rowwise
from tilewright.ops.gemm.problem import Options, Product, Tensors, as_4d, column_major, width_after

Multiply = Callable[[Plan, Product], Tensor | None]


def cast(plan: Plan, operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps a transposed operand transposed, which makes the copy a plain stream."""
    if operand.dtype == dtype:
        return operand
    operand = without_broadcast(operand, operand.ndim - 2)
    return plan.copy(operand.mT, dtype).mT if column_major(operand) else plan.copy(operand, dtype)


def results(plan: Plan, out: Tensor | None, shape: tuple[int, ...], options: Options) -> tuple[Tensor, Tensor | None]:
    """The result and the pre-activation, for a product of this shape."""
    if out is None:
        out = plan.empty((*shape[:-1], width_after(options.activation, shape[-1])), options.out_dtype)
    return out, plan.empty(shape, options.out_dtype) if options.keep_pre else None


def matmul(multiply: Multiply, plan: Plan, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    a, b = (cast(plan, x, options.dtype) for x in (tensors.a, tensors.b))
    sizes = itertools.zip_longest(tensors.a.shape[-3::-1], tensors.b.shape[-3::-1], fillvalue=1)
    batch = tuple(y if x == 1 else x for x, y in sizes)[::-1]
    out, pre = results(plan, tensors.out, (*batch, a.shape[-2], b.shape[-1]), options)
    if out.numel():
        matrices = [x.expand(*batch, -1, -1) for x in (a, b, out, pre) if x is not None]
        for left, right, result, *kept in with_two_batch_axes(matrices):
            product = Product(
                without_broadcast(left, 2),
                without_broadcast(right, 2),
                result,
                split_k=options.split_k,
                tf32=options.tf32,
                bias=None if tensors.bias is None else as_4d(tensors.bias),
                activation=options.activation,
                accumulate=options.accumulate,
                pre=kept[0] if kept else None,
            )
            multiply(plan, product)
    return out, pre


def with_two_batch_axes(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    """Merge neighbouring batch axes where every tensor's strides allow it, and loop over any that remain."""
    for axis in reversed(range(matrices[0].ndim - 3)):
        pairs = [(x.shape[axis : axis + 2], x.stride()[axis : axis + 2]) for x in matrices]
        if all(1 in sizes or strides[0] == strides[1] * sizes[1] for sizes, strides in pairs):
            matrices = [x.flatten(axis, axis + 1) for x in matrices]
    for index in itertools.product(*map(range, matrices[0].shape[:-4])):
        yield [as_4d(x[index]) for x in matrices]


def grouped_linear(multiply: Multiply, plan: Plan, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    """`a [T, K]` and `b [E, K, N]`."""
    out, pre = results(plan, None, (tensors.a.shape[0], tensors.b.shape[2]), options)
    if out.numel() and not tensors.b.shape[0]:
        plan.call(Tensor.zero_, out)
    elif out.numel():
        product = Product(
            as_4d(cast(plan, tensors.a, options.dtype)),
            as_4d(cast(plan, tensors.b, options.dtype).expand(tensors.b.shape)),
            as_4d(out),
            "ragged_rows",
            tensors.offsets,
            tf32=options.tf32,
            bias=None if tensors.bias is None else tensors.bias[None, :, None],
            activation=options.activation,
            pre=None if pre is None else as_4d(pre),
        )
        multiply(plan, product)
    return out, pre


def grouped_weight_grad(multiply: Multiply, plan: Plan, tensors: Tensors, options: Options) -> Tensor:
    """`a [T, N]` and `b [T, K]` give each group's `a.T @ b`."""
    assert tensors.offsets is not None
    a, b = (cast(plan, x, options.dtype) for x in (tensors.a, tensors.b))
    out, _ = results(plan, tensors.out, (tensors.offsets.shape[0] - 1, a.shape[1], b.shape[1]), options)
    if out.numel():
        product = Product(
            as_4d(a.T),
            as_4d(b),
            as_4d(out),
            "ragged_depth",
            tensors.offsets,
            tf32=options.tf32,
            accumulate=options.accumulate,
        )
        multiply(plan, product)
    return out


def activation_backward(plan: Plan, tensors: Tensors, options: Options) -> Tensor:
    """`a` is the gradient of the result and `b` the pre-activation, both 2-D."""
    return rowwise.activation_backward(plan, tensors.a, tensors.b, options.activation, options.out_dtype)


def group_sum(plan: Plan, tensors: Tensors, options: Options) -> Tensor:
    """The sum of each group's rows of `a`."""
    assert tensors.offsets is not None
    return rowwise.group_sum(plan, tensors.a, tensors.offsets, options.out_dtype)
