"""The convolution in plain PyTorch. It computes in a wider type, and rounds once."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import reference_type
from tilewright.ops.conv.problem import Backward, Gradients, Options, Tensors, state_shape


def _sequences(t: Tensors) -> Iterator[tuple[slice, slice, Tensor]]:
    """Which states, which tokens, and those tokens' inputs behind their state's. The rows of a batch go together."""
    states = t.x.new_zeros(state_shape(t)) if t.initial_state is None else t.initial_state
    bounds = [0, t.x.shape[1]] if t.offsets is None else t.offsets.tolist()
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        numbers = slice(None) if t.offsets is None else slice(number, number + 1)
        inputs = torch.cat([states[numbers], t.x[:, start:end]], 1)
        yield numbers, slice(start, end), inputs.to(reference_type(t.x.dtype, t.x.device))


def _preact(inputs: Tensor, t: Tensors) -> Tensor:
    taps = t.weight.shape[1]
    total = sum(inputs.narrow(1, tap, inputs.shape[1] - taps + 1) * t.weight[:, tap] for tap in range(taps))
    assert isinstance(total, Tensor)
    return total if t.bias is None else total + t.bias


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    out = t.x.new_zeros(t.x.shape)
    states = t.x.new_empty(state_shape(t))
    for numbers, tokens, inputs in _sequences(t):
        out[:, tokens] = F.silu(_preact(inputs, t)) if options.silu else _preact(inputs, t)
        states[numbers] = inputs[:, tokens.stop - tokens.start :]
    return out, states if options.return_state else None


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    wide = reference_type(b.inputs.x.dtype, b.inputs.x.device)
    x_grad = t.x.new_zeros(t.x.shape)
    state_grads = t.x.new_empty(state_shape(t))
    weight_grad, bias_grad = t.x.new_zeros(t.weight.shape, dtype=wide), t.x.new_zeros(t.x.shape[2], dtype=wide)
    for numbers, tokens, inputs in _sequences(t):
        grad = b.grad[:, tokens].to(wide)
        length = tokens.stop - tokens.start
        input_grads = torch.zeros_like(inputs)
        if options.silu:
            sigmoid = (preact := _preact(inputs, t)).sigmoid()
            grad = grad * sigmoid * (1 + preact * (1 - sigmoid))
        bias_grad += grad.sum((0, 1))
        for tap in range(t.weight.shape[1]):
            weight_grad[:, tap] += (grad * inputs[:, tap : tap + length]).sum((0, 1))
            input_grads[:, tap : tap + length] += grad * t.weight[:, tap]
        if b.state_grad is not None:
            input_grads[:, length:] += b.state_grad[numbers]
        state_grads[numbers], x_grad[:, tokens] = input_grads.split([t.weight.shape[1] - 1, length], 1)
    pairs = zip(t, (x_grad, weight_grad, bias_grad, state_grads), strict=False)
    return Gradients(*[None if x is None else grad.to(x.dtype) for x, grad in pairs])
