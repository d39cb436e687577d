"""The GEMM family in plain PyTorch. Sums are float32 or float64, and round once."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.gemm.problem import GATES, Options, Tensors, width_after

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


def activate(pre: Tensor, activation: str) -> Tensor:
    if activation not in GATES:
        return FUNCTIONS[activation](pre)
    gate, linear = pre.tensor_split(2, -1)
    return FUNCTIONS[GATES[activation]](gate) * linear


def differentiate(grad: Tensor, pre: Tensor, activation: str) -> Tensor:
    if activation not in GATES:
        return GRADIENTS[activation](grad, pre)
    gate, linear = pre.tensor_split(2, -1)
    return torch.cat([GRADIENTS[GATES[activation]](grad * linear, gate), grad * FUNCTIONS[GATES[activation]](gate)], -1)


def operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to `dtype`, and held in the type of the sums."""
    return x.to(dtype).to(sum_type(dtype))


def groups(offsets: Tensor | None) -> Iterator[tuple[int, slice]]:
    assert offsets is not None
    return enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def _deliver(result: Tensor, out: Tensor | None, options: Options) -> Tensor:
    if out is None:
        return torch.empty(result.shape, dtype=options.out_dtype, device=result.device).copy_(result)
    return out.copy_(result + out if options.accumulate else result)


def matmul(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    pre = operand(tensors.a, options.dtype) @ operand(tensors.b, options.dtype)
    if tensors.bias is not None:
        pre += tensors.bias.to(pre.dtype)
    out = _deliver(activate(pre, options.activation), tensors.out, options)
    return out, _deliver(pre, None, options) if options.keep_pre else None


def grouped_linear(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    a = operand(tensors.a, options.dtype)
    pre = a.new_zeros(a.shape[0], tensors.b.shape[2])
    out = a.new_zeros(a.shape[0], width_after(options.activation, pre.shape[1]))
    for group, rows in groups(tensors.offsets):
        pre[rows] = a[rows] @ operand(tensors.b[group], options.dtype)
        if tensors.bias is not None:
            pre[rows] += tensors.bias[group].to(pre.dtype)
        out[rows] = activate(pre[rows], options.activation)
    return out.to(options.out_dtype), pre.to(options.out_dtype) if options.keep_pre else None


def grouped_weight_grad(tensors: Tensors, options: Options) -> Tensor:
    assert tensors.offsets is not None
    a = operand(tensors.a, options.dtype)
    b = operand(tensors.b, options.dtype)
    result = a.new_empty(tensors.offsets.shape[0] - 1, a.shape[1], b.shape[1])
    for group, rows in groups(tensors.offsets):
        result[group] = a[rows].T @ b[rows]
    return _deliver(result, tensors.out, options)


def activation_backward(tensors: Tensors, options: Options) -> Tensor:
    dtype = sum_type(tensors.b.dtype)
    return _deliver(differentiate(tensors.a.to(dtype), tensors.b.to(dtype), options.activation), None, options)


def group_sum(tensors: Tensors, options: Options) -> Tensor:
    assert tensors.offsets is not None
    result = tensors.a.new_empty(tensors.offsets.shape[0] - 1, tensors.a.shape[1], dtype=options.out_dtype)
    for group, rows in groups(tensors.offsets):
        result[group] = tensors.a[rows].sum(0, dtype=sum_type(tensors.a.dtype))
    return result
