"""`matmul` and `linear`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, allows_tf32, check_shape, check_tensor, sum_type
from tilewright.core.operation import Operation, nothing
from tilewright.ops.gemm import common
from tilewright.ops.gemm.common import products
from tilewright.ops.gemm.problem import Options, Tensors, width_after


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    split_k: int | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, summed in float32 (float64 for float64) and rounded once.

    Args:
        a: `[..., M, K]`. Batch axes broadcast, and a transposed view costs no copy.
        b: `[..., K, N]`.
        bias: `[N]`, of any float type.
        activation: "relu", "leaky_relu", "sigmoid", "silu", "gelu", "gelu_tanh" or "relu2"; or "swiglu", "geglu" or
            "geglu_tanh", which multiply the activation of the first half of the columns by the second half.
        out_dtype: The result's type, by default the operands'.
        out: Where to write the result, which then has its type. Not differentiable.
        accumulate: Add to `out` instead of overwriting it.
        split_k: The number of parts to cut K into, which are added in a fixed order. `None` decides by shape.
    """
    dtype = common.operand_type("a", a, "b", b, master_weight=False)
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) < 2 or len(b_shape) < 2 or a_shape[-1] != b_shape[-2]:
        raise ValueError(f"a must be [..., M, K] and b [..., K, N], got {list(a_shape)} and {list(b_shape)}")
    if len(a_shape) > 2 and len(b_shape) > 2:
        _product_shape(a, b)
    if split_k is not None and (not isinstance(split_k, int) or split_k < 1):
        raise ValueError(f"split_k must be None or a positive integer, got {split_k!r}")
    common.check_out_dtype(out_dtype, out)
    if bias is not None:
        _check_bias(bias, a, b_shape[-1])
    name = common.activation_name(activation, b_shape[-1])
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs out, the tensor to add to")
        return _product(a, b, bias, name, dtype, out_dtype or dtype, split_k or 0)
    common.check_out(out, (*_product_shape(a, b)[:-1], width_after(name, b_shape[-1])), (a, b, bias))
    if accumulate and name:
        raise ValueError(f"accumulate=True cannot be combined with an activation, got {name!r}")
    _matmul_into(a, b, bias, out, name, dtype, accumulate, split_k or 0, forced_backend())
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`activation(x @ weight.T + bias)` for `x [..., K]` and `weight [N, K]`; `matmul` lists the activations.

    A row's result does not depend on the other rows. A float32 `weight` may meet a half-precision `x`: it is rounded
    inside the operation, and its gradient arrives in true float32.
    """
    dtype = common.operand_type("x", x, "weight", weight, master_weight=True)
    x_shape, weight_shape = x.shape, weight.shape
    if len(x_shape) < 1 or len(weight_shape) != 2 or x_shape[-1] != weight_shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x_shape)} and {list(weight_shape)}")
    if bias is not None:
        _check_bias(bias, x, weight_shape[0])
    return _product(x, weight.t(), bias, common.activation_name(activation, weight_shape[0]), dtype, dtype, 1)


def _check_bias(bias: Tensor, beside: Tensor, n: int) -> None:
    check_tensor("bias", bias, FLOATS, beside)
    check_shape("bias", bias, "[N]", (n,))


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    axes = max(a.ndim, b.ndim) - 2
    left, right = ((1,) * (axes + 2 - x.ndim) + tuple(x.shape[:-2]) for x in (a, b))
    for x, y in zip(left, right, strict=True):
        if x != y and x != 1 and y != 1:
            raise ValueError(f"the batch axes of a and b do not broadcast: {list(a.shape)} and {list(b.shape)}")
    return (*[y if x == 1 else x for x, y in zip(left, right, strict=True)], a.shape[-2], b.shape[-1])


def _product(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, dtype: torch.dtype, out_dtype: torch.dtype, split_k: int
) -> Tensor:
    if a.dtype != dtype:  # here rather than inside, so that the smaller copy is the one kept for the backward pass
        a = a.to(dtype)
    if a.ndim != 2 and b.ndim == 2:  # one tall product, whose gradient for `b` needs no sum over a batch
        rows = _product(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b, bias, activation, dtype, out_dtype, split_k)
        return common.with_axes(rows, a.shape[:-1])
    result: Tensor
    if activation:
        keep_pre = common.needs_gradient(a, b, bias)
        result = _activated_matmul(a, b, bias, dtype, out_dtype, split_k, forced_backend(), activation, keep_pre)[0]
    else:
        result = _matmul(a, b, bias, dtype, out_dtype, split_k, forced_backend())
    return result


@Operation
def _matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype, split_k: int, backend: str
) -> Tensor:
    options = Options(dtype, out_dtype, "", False, False, split_k, allows_tf32(dtype))
    result: Tensor = products.run("matmul", backend, Tensors(a, b, bias), options)[0]
    return result


@_matmul.fake
def _(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype, *_: Any) -> Tensor:
    return a.new_empty(_product_shape(a, b), dtype=out_dtype)


@Operation
def _activated_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    split_k: int,
    backend: str,
    activation: str,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    options = Options(dtype, out_dtype, activation, keep_pre, False, split_k, allows_tf32(dtype))
    out, pre = products.run("matmul", backend, Tensors(a, b, bias), options)
    return out, pre if keep_pre else nothing(out)


@_activated_matmul.fake
def _(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype, *rest: Any) -> Any:
    (*_, activation, keep_pre), shape = rest, _product_shape(a, b)
    out = a.new_empty((*shape[:-1], width_after(activation, shape[-1])), dtype=out_dtype)
    return out, out.new_empty(shape) if keep_pre else nothing(out)


@functools.partial(Operation, mutates=("out",))
def _matmul_into(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: str,
    dtype: torch.dtype,
    accumulate: bool,
    split_k: int,
    backend: str,
) -> None:
    bias = None if bias is None else common.apart_from(out, bias)
    tensors = Tensors(common.apart_from(out, a), common.apart_from(out, b), bias, out)
    options = Options(dtype, out.dtype, activation, False, accumulate, split_k, allows_tf32(dtype))
    products.run("matmul", backend, tensors, options)
    torch.autograd.graph.increment_version(out)


_matmul_into.fake(lambda *_: None)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, bias, ctx.dtype, _, _, ctx.backend, *rest = inputs
    ctx.activation = rest[0] if rest else ""
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.inputs = len(inputs)
    ctx.save_for_backward(a, b, output[1] if rest else None)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    a, b, pre = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * ctx.inputs
    if grad is None:
        return tuple(grads)
    if ctx.activation:
        grad = common.activation_backward(grad, pre, ctx.activation, ctx.dtype, ctx.backend)
    assert grad is not None
    if ctx.needs_input_grad[2]:
        grads[2] = grad.sum(tuple(range(grad.ndim - 1)), dtype=sum_type(grad.dtype)).to(ctx.bias_dtype)
    grad = grad.to(ctx.dtype)
    if ctx.needs_input_grad[0]:
        grads[0] = _gradient(a, grad, b.mT, ctx)
    if ctx.needs_input_grad[1]:
        grads[1] = _gradient(b, a.mT, grad, ctx)
    return tuple(grads)


def _gradient(of: Tensor, left: Tensor, right: Tensor, ctx: Any) -> Tensor:
    """`left @ right` in the type and layout of `of`, summed over the batch axes along which that was broadcast."""
    broadcast = _product_shape(left, right) != of.shape
    dtype = sum_type(ctx.dtype) if broadcast else of.dtype
    grad: Tensor
    if of.stride(-2) == 1 and of.stride(-1) != 1:  # a weight's gradient then needs no copy to become `.grad`
        grad = _gradient_matmul(right.mT, left.mT, ctx.dtype, dtype, ctx.backend).mT
    else:
        grad = _gradient_matmul(left, right, ctx.dtype, dtype, ctx.backend)
    return grad.sum_to_size(of.shape).to(of.dtype) if broadcast else grad


@Operation
def _gradient_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, out_dtype: torch.dtype, backend: str) -> Tensor:
    result: Tensor = _matmul.function(a, b, None, dtype, out_dtype, 0, backend)
    return result


_gradient_matmul.fake(lambda a, b, dtype, out_dtype, backend: a.new_empty(_product_shape(a, b), dtype=out_dtype))
_gradient_matmul.refuse_gradients()
_matmul.differentiate(_remember, _backward)
_activated_matmul.differentiate(_remember, _backward)
