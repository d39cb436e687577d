"""The GEMM family in plain PyTorch. It computes in a wider type, and rounds once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import extras
from tilewright.core.checks import sum_type
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.problem import (
    GATES,
    Activated,
    Factors,
    Gradients,
    Grouped,
    Linear,
    LinearBackward,
    LinearGradients,
    LinearOptions,
    Options,
    Tensors,
    empty_like_weight,
    gradients,
    halves_of,
    quantized_input,
    right_factor,
    width_after,
)
from tilewright.ops.gemm.reference_adapters import Adapters
from tilewright.ops.gemm.reference_formats import as_rows, format_for, groups, operand

aten = torch.ops.aten

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "": lambda grad, x: grad,
    "relu": lambda grad, x: aten.threshold_backward(grad, x, 0),
    "leaky_relu": lambda grad, x: aten.leaky_relu_backward(grad, x, 0.01, False),
    "relu2": lambda grad, x: 2 * grad * F.relu(x),
    "sigmoid": lambda grad, x: aten.sigmoid_backward(grad, torch.sigmoid(x)),
    "silu": aten.silu_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
}
# The steps after the activation: from the values before one and its argument, to those after it.
STEPS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "residual": lambda values, residual: values + residual,
}


def activate(preact: Tensor, activation: str) -> Tensor:
    if activation not in GATES:
        return FUNCTIONS[activation](preact)
    gate, linear = preact.tensor_split(2, -1)
    return FUNCTIONS[GATES[activation]](gate) * linear


def differentiate(grad: Tensor, preact: Tensor, activation: str) -> Tensor:
    if activation not in GATES:
        return GRADIENTS[activation](grad, preact)
    gate, linear = preact.tensor_split(2, -1)
    return torch.cat([GRADIENTS[GATES[activation]](grad * linear, gate), grad * FUNCTIONS[GATES[activation]](gate)], -1)


def take_steps(values: Tensor, t: Tensors | Linear, options: Options | LinearOptions) -> Tensor:
    for name, argument in extras.named(t, options).items():
        values = STEPS[name](values, argument)
    return values


def _deliver(result: Tensor, out: Tensor | None, options: Options) -> Tensor:
    if out is None:
        return torch.empty(result.shape, dtype=options.out_dtype, device=result.device).copy_(result)
    return out.copy_(result + out if options.accumulate else result)


def matmul(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    preact = operand(t.a, options.dtype) @ operand(right_factor(t, options), options.dtype)
    if t.bias is not None:
        preact += t.bias.to(preact.dtype)
    values = take_steps(activate(preact, options.activation), t, options)
    return _deliver(values, t.out, options), _deliver(preact, None, options) if options.keep_preact else None


def matmul_backward(t: Factors, options: Options) -> Gradients[Tensor | None]:
    return gradients(matmul, t, options)


def _each_group(t: Linear) -> Iterator[tuple[Any, slice]]:
    """The index of its weight, and its rows."""
    return iter([(..., slice(0, None))]) if t.offsets is None else groups(t.offsets)


def linear(t: Linear, options: LinearOptions) -> tuple[Tensor, Tensor | None]:
    adapted, (t, options) = lora.apart(t, options)
    seen = format_for(options.fp8, t.x)
    width = t.weight.shape[-2]
    adapters = Adapters(*adapted)
    x = seen.input_rowwise(t.x, quantized_input(t))
    preact, out = x.new_zeros(len(x), width), x.new_zeros(len(x), width_after(options.activation, width))
    for group, rows in _each_group(t):
        preact[rows] = x[rows] @ seen.weight(t.weight[group].tensor_split(halves_of(options.activation))).T
        preact[rows] += adapters.term("weight", as_rows(t.x)[rows], group, rows.start)
        if t.bias is not None:
            preact[rows] += t.bias[group].to(preact.dtype)
        out[rows] = activate(preact[rows], options.activation)
    out = take_steps(out.view(*t.x.shape[:-1], out.shape[1]), t, options).to(options.out_dtype).contiguous()
    return out, seen.kept(preact, options.activation) if options.keep_preact else None


def linear_backward(b: LinearBackward, options: LinearOptions) -> LinearGradients[Tensor | None]:
    t = b.inputs
    needs = options.needs_grad
    halves = halves_of(options.activation)
    seen = format_for(options.fp8, t.x)
    adapters = Adapters(t, options)
    grad = as_rows(b.grad).to(seen.wide)
    if b.preact is not None:
        preact = seen.recalled(b.preact, len(grad), t.weight.shape[-2], options.activation)
        grad = differentiate(grad, preact, options.activation)
    x = seen.input_columnwise(t.x, quantized_input(t), t.offsets) if needs.weight else None
    x_grad = t.x.new_zeros(len(grad), t.x.shape[-1])
    weight_grad = empty_like_weight(t.weight)
    bias_grad = grad.new_empty(t.weight.shape[:-1], dtype=sum_type(t.x.dtype))
    for group, rows in _each_group(t):
        through_weight = seen.rowwise(grad[rows], halves) @ seen.weight(t.weight[group].tensor_split(halves))
        x_grad[rows] = through_weight + adapters.backward("weight", grad[rows], as_rows(t.x)[rows], group, rows.start)
        bias_grad[group] = grad[rows].sum(0)
        if x is not None:
            weight_grad[group] = seen.columnwise(grad[rows]).T @ x[rows]
    return LinearGradients(
        x_grad.view(t.x.shape) if needs.x else None,
        weight_grad if needs.weight else None,
        bias_grad if needs.bias else None,
        adapters.gradients(),
    )


def grouped_weight_grad(t: Grouped, options: Options) -> Tensor:
    x, grad = operand(t.x, options.dtype), operand(t.grad_output, options.dtype)
    result = x.new_empty(t.offsets.shape[0] - 1, grad.shape[1], x.shape[1])
    for group, rows in groups(t.offsets):
        result[group] = grad[rows].T @ x[rows]
    return _deliver(result, t.out, options)


def activation_backward(t: Activated, options: Options) -> Tensor:
    preact = operand(t.preact, t.preact.dtype)
    return differentiate(t.grad.to(preact.dtype), preact, options.activation).to(options.dtype).contiguous()
