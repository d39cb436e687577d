"""The layer in plain PyTorch, an expert at a time. It finds each expert's tokens itself, from the ids."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.ops.gemm.problem import FP8, empty_like_weight, halves_of
from tilewright.ops.gemm.reference import activate, differentiate
from tilewright.ops.gemm.reference_adapters import Adapters
from tilewright.ops.gemm.reference_formats import format_for, operand
from tilewright.ops.moe.problem import (
    Backward,
    Choices,
    CombineBackward,
    Combined,
    Count,
    Gate,
    Gated,
    Gradients,
    Options,
    Routes,
    Tensors,
)


def route(t: Choices, count: Count) -> Routes:
    ids, experts = t.ids, count.experts
    keys, slots = torch.where(ids < 0, experts, ids.clamp(max=experts)).int().flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, dtype=torch.int32, device=ids.device), out_int32=True)
    rows = torch.empty(ids.shape, dtype=torch.int32, device=ids.device)
    rows.view(-1).scatter_(0, slots, torch.arange(ids.numel(), dtype=torch.int32, device=ids.device))
    return offsets, slots.int().div_(max(ids.shape[1], 1), rounding_mode="floor"), rows


def _experts(t: Tensors) -> Iterator[tuple[int, Tensor, Tensor, slice]]:
    """Yields each expert with its tokens, which of their choices it is, and its rows."""
    first = 0
    for expert in range(t.up.shape[0]):
        tokens, choices = (t.ids == expert).nonzero(as_tuple=True)
        yield expert, tokens, choices, slice(first, first + len(tokens))
        first += len(tokens)


def _decoded(t: Tensors, options: Options) -> Tensors:
    def decoded(codes: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return codes
        blocks = codes.view(FP8).float().unflatten(2, (-1, options.block[1])).unflatten(1, (-1, options.block[0]))
        return (blocks * scales[:, :, None, :, None]).to(t.x.dtype).view(codes.shape)

    return t._replace(up=decoded(t.up, t.up_scales), down=decoded(t.down, t.down_scales))


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    t = _decoded(t, options)
    seen = format_for(options.fp8, t.x)
    adapters = Adapters(t, options)
    by_slot = t.x.new_zeros(*t.ids.shape, t.x.shape[1], dtype=seen.wide)
    preact = by_slot.new_zeros(t.ids.numel(), t.up.shape[1])

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int, halves: int) -> Tensor:
        result = seen.rowwise(x) @ seen.weight(weight[expert].tensor_split(halves)).T
        return result if bias is None else result + bias[expert].to(seen.wide)

    for expert, tokens, choices, rows in _experts(t):
        preact[rows] = linear(t.x[tokens], t.up, t.up_bias, expert, halves_of(options.activation))
        preact[rows] += adapters.term("up", t.x[tokens], expert, rows.start)
        activated = activate(preact[rows], options.activation)
        values = linear(activated, t.down, t.down_bias, expert, 1)
        values += adapters.term("down", seen.rowwise(activated), expert, rows.start)
        by_slot[tokens, choices] = values * t.weights[tokens, choices, None].to(seen.wide)
    return by_slot.sum(1).to(t.x.dtype), seen.kept(preact, options.activation) if options.keep_preact else None


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = _decoded(b.inputs, options)
    halves = halves_of(options.activation)
    seen = format_for(options.fp8, t.x)
    adapters = Adapters(t, options)
    x_by_slot = t.x.new_zeros(*t.ids.shape, t.x.shape[1], dtype=seen.wide)
    weights = t.weights.new_zeros(t.weights.shape)
    up = empty_like_weight(t.up)
    down = empty_like_weight(t.down)
    up_bias, down_bias = (x.new_empty(x.shape[:2], dtype=sum_type(t.x.dtype)) for x in (t.up, t.down))
    preact = seen.recalled(b.preact, t.ids.numel(), t.up.shape[1], options.activation)
    for expert, tokens, choices, rows in _experts(t):
        grad, share = b.grad[tokens].to(seen.wide), t.weights[tokens, choices, None].to(seen.wide)
        activated = activate(preact[rows], options.activation)
        through_down = seen.rowwise(grad) @ seen.weight([t.down[expert]])
        through_down += adapters.backward("down", grad, seen.rowwise(activated * share), expert, rows.start)
        from_bias = 0 if t.down_bias is None else grad @ t.down_bias[expert].to(seen.wide)
        weights[tokens, choices] = ((through_down * activated).sum(1) + from_bias).to(weights.dtype)
        preact_grad = differentiate(through_down * share, preact[rows], options.activation)
        x_by_slot[tokens, choices] = seen.rowwise(preact_grad, halves) @ seen.weight(t.up[expert].tensor_split(halves))
        x_by_slot[tokens, choices] += adapters.backward("up", preact_grad, t.x[tokens], expert, rows.start)
        up[expert] = seen.columnwise(preact_grad).T @ seen.columnwise(t.x[tokens])
        down[expert] = seen.columnwise(grad).T @ seen.columnwise(activated * share)
        up_bias[expert], down_bias[expert] = preact_grad.sum(0), (grad * share).sum(0)
    grads = x_by_slot.sum(1).to(t.x.dtype), weights, up, down, up_bias, down_bias
    needed = (grad if needs else None for grad, needs in zip(grads, options.needs_grad, strict=False))
    return Gradients._make((*needed, adapters.gradients()))


def _weights(t: Combined | CombineBackward) -> Tensor:
    used = t.rows < t.offsets[-1]
    wide = reference_type(t.values.dtype, t.rows.device)
    return (used.to(wide) if t.weights is None else torch.where(used, t.weights.to(wide), 0))[..., None]


def combine(t: Combined, options: Options) -> Tensor:
    return (t.values[t.rows] * _weights(t)).sum(1).to(t.values.dtype)


def combine_backward(t: CombineBackward, options: Options) -> tuple[Tensor, Tensor]:
    used = t.rows < t.offsets[-1]
    grad = operand(t.grad, t.grad.dtype)[:, None]
    values_grad = t.values.new_empty(t.values.shape)
    values_grad[t.rows] = (grad * _weights(t)).to(t.values.dtype)
    return values_grad, torch.where(used, (grad * t.values[t.rows]).sum(2), 0).to(t.weights.dtype)


def clamped_gate(t: Gated, gate: Gate) -> Tensor:
    x, y = operand(t.preact, t.preact.dtype).unflatten(1, (t.preact.shape[1] // 2, 2)).unbind(2)
    capped = x.clamp(max=gate.limit)
    linear = y.clamp(-gate.limit, gate.limit) + 1
    opening = torch.sigmoid(gate.alpha * capped)
    if t.grad is None:
        return (linear * capped * opening).to(t.preact.dtype)
    closing = torch.sigmoid(-gate.alpha * capped)
    x_grad = torch.where(x > gate.limit, 0, t.grad * opening * linear * (1 + gate.alpha * capped * closing))
    y_grad = torch.where(y.abs() > gate.limit, 0, t.grad * opening * capped)
    return torch.stack([x_grad, y_grad], 2).flatten(1).to(t.preact.dtype)
