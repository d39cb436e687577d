"""`grouped_linear` and `grouped_weight_grad`: one weight for each group of rows."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, INDICES, allows_tf32, check_offsets, check_shape, check_tensor, sum_type
from tilewright.core.operation import Operation, nothing
from tilewright.ops.gemm import common
from tilewright.ops.gemm.common import family, products
from tilewright.ops.gemm.problem import Options, Tensors, width_after


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` with `weight[e]` and `bias[e]` for the rows `offsets[e]:offsets[e + 1]` of `x`.

    Args:
        x: `[T, K]`. Rows past the last offset give 0 and get a zero gradient.
        weight: `[E, N, K]`. It may be float32 beside a half-precision `x`, and then gets a true float32 gradient.
        offsets: `[E + 1]` integers that start at 0 and never decrease. They stay on the device.
        bias: `[E, N]`, of any float type.
        activation: As in `matmul`.
        out_dtype: The result's type, by default the operands'.
    """
    dtype = common.operand_type("x", x, "weight", weight, master_weight=True)
    check_shape("x", x, "[T, K]", (None, None))
    check_shape("weight", weight, "[E, N, K]", (None, None, x.shape[1]))
    check_tensor("offsets", offsets, INDICES, x)
    check_shape("offsets", offsets, "[E + 1]", (weight.shape[0] + 1,))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x)
        check_shape("bias", bias, "[E, N]", (weight.shape[0], weight.shape[1]))
    common.check_out_dtype(out_dtype)
    name = common.activation_name(activation, weight.shape[1])
    keep_pre = bool(name) and common.needs_gradient(x, weight, bias)
    result: Tensor = _grouped_linear(
        x.to(dtype), weight, offsets, bias, name, keep_pre, out_dtype or dtype, forced_backend()
    )[0]
    return result


def grouped_weight_grad(
    x: Tensor,
    grad_output: Tensor,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each group's `grad_output.T @ x`, as float32 `[E, N, K]` (float64 for float64). An empty group gives 0.

    Args:
        x: `[T, K]`.
        grad_output: `[T, N]`.
        offsets: As in `grouped_linear`.
        out: Where to write the result, which then has its type. Not differentiable.
        accumulate: Add to `out` instead of overwriting it.
        out_dtype: Another type for the result.
    """
    dtype = _check_pair(x, grad_output, offsets)
    common.check_out_dtype(out_dtype, out)
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs out, the tensor to add to")
        out_dtype = out_dtype or sum_type(dtype)
        result: Tensor = _grouped_weight_grad(x.to(dtype), grad_output.to(dtype), offsets, out_dtype, forced_backend())
        return result
    common.check_out(out, (offsets.shape[0] - 1, grad_output.shape[1], x.shape[1]), (x, grad_output))
    _grouped_weight_grad_into(x, grad_output, offsets, out, dtype, accumulate, forced_backend())
    return out


def _check_pair(x: Tensor, grad_output: Tensor, offsets: Tensor) -> torch.dtype:
    dtype = common.operand_type("x", x, "grad_output", grad_output, master_weight=False)
    check_shape("x", x, "[T, K]", (None, None))
    check_shape("grad_output", grad_output, "[T, N]", (x.shape[0], None))
    check_tensor("offsets", offsets, INDICES, x)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape [E + 1], got {list(offsets.shape)}")
    return dtype


def _run(function: str, backend: str, tensors: Tensors, options: Options) -> Any:
    assert tensors.offsets is not None
    check_offsets("offsets", tensors.offsets, tensors.a.shape[0])
    return products.run(function, backend, tensors, options._replace(tf32=allows_tf32(options.dtype)))


def _linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str,
    keep_pre: bool,
    out_dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor]:
    tensors = Tensors(x, weight.mT, bias, offsets=offsets)
    out, pre = _run("grouped_linear", backend, tensors, Options(x.dtype, out_dtype, activation, keep_pre))
    return out, pre if keep_pre else nothing(out)


def _linear_fake(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    activation, keep_pre, out_dtype, _ = rest
    out = x.new_empty(x.shape[0], width_after(activation, weight.shape[1]), dtype=out_dtype)
    return out, out.new_empty(x.shape[0], weight.shape[1]) if keep_pre else nothing(out)


def _weight_grad(x: Tensor, grad_output: Tensor, offsets: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    tensors = Tensors(grad_output, x, offsets=offsets)
    result: Tensor = _run("grouped_weight_grad", backend, tensors, Options(x.dtype, out_dtype))
    return result


def _weight_grad_fake(x: Tensor, grad_output: Tensor, offsets: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1, grad_output.shape[1], x.shape[1], dtype=out_dtype)


# Each product is also a step in the other's backward pass, under a name of its own that refuses a second derivative.
_grouped_linear = Operation(_linear, "grouped_linear")
_grouped_weight_grad = Operation(_weight_grad, "grouped_weight_grad")
_linear_step = Operation(_linear, "gradient_grouped_linear")
_weight_grad_step = Operation(_weight_grad, "gradient_grouped_weight_grad")
_grouped_linear.fake(_linear_step.fake(_linear_fake))
_grouped_weight_grad.fake(_weight_grad_step.fake(_weight_grad_fake))
_linear_step.refuse_gradients()
_weight_grad_step.refuse_gradients()


@functools.partial(Operation, mutates=("out",))
def _grouped_weight_grad_into(
    x: Tensor, grad_output: Tensor, offsets: Tensor, out: Tensor, dtype: torch.dtype, accumulate: bool, backend: str
) -> None:
    tensors = Tensors(common.apart_from(out, grad_output), common.apart_from(out, x), out=out, offsets=offsets)
    _run("grouped_weight_grad", backend, tensors, Options(dtype, out.dtype, accumulate=accumulate))
    torch.autograd.graph.increment_version(out)


@Operation
def _group_sum(x: Tensor, offsets: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    result: Tensor = family.run("group_sum", backend, Tensors(x, x, offsets=offsets), Options(x.dtype, out_dtype))
    return result


_grouped_weight_grad_into.fake(lambda *_: None)
_group_sum.fake(lambda x, offsets, dtype, backend: x.new_empty(offsets.shape[0] - 1, x.shape[1], dtype=dtype))
_group_sum.refuse_gradients()


def _remember_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, offsets, bias, ctx.activation, _, _, ctx.backend = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight, offsets, output[1])
    ctx.set_materialize_grads(False)


def _linear_backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    x, weight, offsets, pre = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * 8
    if grad is None:
        return tuple(grads)
    if ctx.activation:
        grad = common.activation_backward(grad, pre, ctx.activation, x.dtype, ctx.backend)
    assert grad is not None
    if ctx.needs_input_grad[3]:
        grads[3] = _group_sum(grad, offsets, ctx.bias_dtype, ctx.backend)
    grad = grad.to(x.dtype)
    if ctx.needs_input_grad[0]:
        grads[0] = _linear_step(grad, weight.mT, offsets, None, "", False, x.dtype, ctx.backend)[0]
    if ctx.needs_input_grad[1] and weight.stride(1) == 1 and weight.stride(2) != 1:  # in the weight's own layout
        grads[1] = _weight_grad_step(grad, x, offsets, weight.dtype, ctx.backend).mT
    elif ctx.needs_input_grad[1]:
        grads[1] = _weight_grad_step(x, grad, offsets, weight.dtype, ctx.backend)
    return tuple(grads)


def _remember_weight_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.backend = inputs[4]


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, grad_output, offsets = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * 5
    if ctx.needs_input_grad[0]:
        grads[0] = _linear_step(grad_output, grad.mT, offsets, None, "", False, x.dtype, ctx.backend)[0]
    if ctx.needs_input_grad[1]:
        grads[1] = _linear_step(x, grad, offsets, None, "", False, x.dtype, ctx.backend)[0]
    return tuple(grads)


_grouped_linear.differentiate(_remember_linear, _linear_backward)
_grouped_weight_grad.differentiate(_remember_weight_grad, _weight_grad_backward)
