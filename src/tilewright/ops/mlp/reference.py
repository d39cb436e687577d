"""The gated MLP in plain PyTorch."""

import torch
from torch import Tensor

from tilewright.ops.gemm.reference import activate, differentiate, operand
from tilewright.ops.mlp.problem import Halves, Options, Tensors


def _joined(gate: Tensor, up: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return operand(torch.cat([gate, up], axis), dtype).contiguous()


def _rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    dtype = t.x.dtype
    pre = operand(t.x, dtype) @ _joined(t.gate, t.up, 0, dtype).T
    out = activate(pre, options.activation) @ operand(t.down, dtype).T
    return out.to(dtype).contiguous(), _rows(pre).to(dtype) if options.keep_pre else None


def backward(t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    assert t.pre is not None and t.grad is not None
    dtype = t.x.dtype
    x, pre, grad = (_rows(operand(x, dtype)) for x in (t.x, t.pre, t.grad))
    pre_grad = differentiate(grad @ operand(t.down, dtype), pre, options.activation)
    x_grad, down_grad = pre_grad @ _joined(t.gate, t.up, 0, dtype), grad.T @ activate(pre, options.activation)
    grads = x_grad.view(t.x.shape), *(half.T @ x for half in pre_grad.tensor_split(2, 1)), down_grad
    sources = t.x, t.gate, t.up, t.down
    return tuple(x.to(of.dtype) if want else None for x, of, want in zip(grads, sources, options.wanted, strict=True))


def gated(t: Halves, options: Options) -> Tensor:
    return activate(_joined(t.gate, t.up, -1, t.gate.dtype), options.activation).to(t.gate.dtype).contiguous()


def gated_backward(t: Halves, options: Options) -> tuple[Tensor, Tensor]:
    assert t.grad is not None
    dtype = t.gate.dtype
    both = differentiate(operand(t.grad, dtype), _joined(t.gate, t.up, -1, dtype), options.activation)
    gate, up = (t.gate.new_empty(half.shape).copy_(half) for half in both.tensor_split(2, -1))
    return gate, up
