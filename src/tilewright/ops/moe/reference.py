"""The layer in plain PyTorch, an expert at a time. It finds each expert's tokens itself, from the ids."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.core.checks import reference_type
from tilewright.ops.gemm.reference import activate, differentiate, operand
from tilewright.ops.moe.problem import Combined, Gate, Gated, Options, Tensors, gradient_of


def _experts(t: Tensors) -> Iterator[tuple[int, Tensor, Tensor, slice]]:
    """Each expert with its tokens, which of their choices it is, and its rows."""
    first = 0
    for expert in range(t.up.shape[0]):
        tokens, choices = (t.ids == expert).nonzero(as_tuple=True)
        yield expert, tokens, choices, slice(first, first + len(tokens))
        first += len(tokens)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int, dtype: torch.dtype) -> Tensor:
    result = x @ operand(weight[expert], dtype).T
    return result if bias is None else result + bias[expert].to(x.dtype)


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    x = operand(t.x, t.x.dtype)
    by_slot = x.new_zeros(*t.ids.shape, x.shape[1])
    kept = t.x.new_zeros(t.ids.numel(), t.up.shape[1])
    for expert, tokens, choices, rows in _experts(t):
        kept[rows] = pre = _linear(x[tokens], t.up, t.up_bias, expert, t.x.dtype)
        values = _linear(activate(pre, options.activation), t.down, t.down_bias, expert, t.x.dtype)
        by_slot[tokens, choices] = values * t.weights[tokens, choices, None].to(x.dtype)
    return by_slot.sum(1).to(t.x.dtype), kept if options.keep_pre else None


def backward(t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    assert t.pre is not None and t.grad is not None
    dtype, wide = t.x.dtype, reference_type(t.x.dtype, t.x.device)
    x_by_slot = t.x.new_zeros(*t.ids.shape, t.x.shape[1], dtype=wide)
    weights, up, down = t.weights.new_zeros(t.weights.shape), gradient_of(t.up), gradient_of(t.down)
    up_bias, down_bias = (None if bias is None else bias.new_zeros(bias.shape) for bias in (t.up_bias, t.down_bias))
    for expert, tokens, choices, rows in _experts(t):
        pre, grad = t.pre[rows].to(wide), t.grad[tokens].to(wide)
        activated = activate(pre, options.activation)
        values = _linear(activated, t.down, t.down_bias, expert, dtype)
        weights[tokens, choices] = (grad * values).sum(1).to(weights.dtype)
        grad = grad * t.weights[tokens, choices, None].to(wide)
        pre_grad = differentiate(grad @ operand(t.down[expert], dtype), pre, options.activation)
        x_by_slot[tokens, choices] = pre_grad @ operand(t.up[expert], dtype)
        up[expert], down[expert] = pre_grad.T @ t.x[tokens].to(wide), grad.T @ activated
        if up_bias is not None:
            up_bias[expert] = pre_grad.sum(0)
        if down_bias is not None:
            down_bias[expert] = grad.sum(0)
    grads = (x_by_slot.sum(1).to(dtype), weights, up, down, up_bias, down_bias)
    return tuple(grad if wanted else None for grad, wanted in zip(grads, options.wanted, strict=True))


def _weights(t: Combined) -> Tensor:
    used, wide = t.rows < t.offsets[-1], reference_type(t.values.dtype, t.rows.device)
    return (used.to(wide) if t.weights is None else torch.where(used, t.weights.to(wide), 0))[..., None]


def combine(t: Combined, options: Options) -> Tensor:
    return (t.values[t.rows] * _weights(t)).sum(1).to(t.values.dtype)


def combine_backward(t: Combined, options: Options) -> tuple[Tensor, Tensor]:
    assert t.grad is not None and t.weights is not None
    used, grad = t.rows < t.offsets[-1], operand(t.grad, t.grad.dtype)[:, None]
    values_grad = t.values.new_empty(t.values.shape)
    values_grad[t.rows] = (grad * _weights(t)).to(t.values.dtype)
    return values_grad, torch.where(used, (grad * t.values[t.rows]).sum(2), 0).to(t.weights.dtype)


def clamped_gate(t: Gated, gate: Gate) -> Tensor:
    x, y = operand(t.pre, t.pre.dtype).unflatten(1, (t.pre.shape[1] // 2, 2)).unbind(2)
    capped, linear = x.clamp(max=gate.limit), y.clamp(-gate.limit, gate.limit) + 1
    opening = torch.sigmoid(gate.alpha * capped)
    if t.grad is None:
        return (linear * capped * opening).to(t.pre.dtype)
    closing = torch.sigmoid(-gate.alpha * capped)
    x_grad = torch.where(x > gate.limit, 0, t.grad * opening * linear * (1 + gate.alpha * capped * closing))
    y_grad = torch.where(y.abs() > gate.limit, 0, t.grad * opening * capped)
    return torch.stack([x_grad, y_grad], 2).flatten(1).to(t.pre.dtype)
