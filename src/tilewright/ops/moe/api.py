"""`moe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import Family, forced_backend
from tilewright.core.checks import FLOATS, INDICES, allows_tf32, check_length, check_shape, check_tensor
from tilewright.core.operation import Operation, nothing
from tilewright.ops.gemm import common
from tilewright.ops.gemm.grouped import grouped_linear
from tilewright.ops.gemm.problem import width_after
from tilewright.ops.moe import unfused
from tilewright.ops.moe.problem import Options, Tensors, gradient_of
from tilewright.ops.moe.routing import route

Activation = str | Callable[[Tensor], Tensor] | None

family = Family("tilewright.ops.moe", lambda tensors, options: tensors.x.dtype)


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "swiglu",
) -> Tensor:
    """Each token's weighted sum of `down(activation(up(x)))` over its experts. No token is dropped.

    Args:
        x: `[T, H]`.
        expert_ids: `[T, top_k]` integers. One outside `0..E-1` adds nothing, and a repeated one counts each time.
        expert_weights: `[T, top_k]`, of any float type.
        up: `[E, 2I, H]` with the gate's rows first, or `[E, I, H]` when the activation is not gated.
        down: `[E, H, I]`. Both may be float32 beside a half-precision `x`, and then get true float32 gradients.
        up_bias: `[E, 2I]` or `[E, I]`.
        down_bias: `[E, H]`, inside the weighted sum.
        activation: A name, as in `matmul`, which is fused. Or a function of each row, which gets
            `[T * top_k, width]` in no stated order.
    """
    dtype, name = check_arguments(x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation)
    x, backend = x.to(dtype), forced_backend()
    offsets, tokens, rows = route(expert_ids, up.shape[0])
    if callable(activation) or expert_ids.numel() == 0 or up.numel() == 0:
        pre = grouped_linear(
            unfused.spread(x, tokens, rows, offsets, backend), up, offsets, up_bias, activation=name or None
        )
        activated = activation(pre) if callable(activation) else pre
        check_shape("the activation's result", activated, "[T * top_k, I]", (pre.shape[0], down.shape[2]))
        values = grouped_linear(activated.to(dtype), down, offsets, down_bias)
        result: Tensor = unfused.combine(values, expert_weights, rows, offsets, backend)
        return result
    keep_pre = common.needs_gradient(x, expert_weights, up, down, up_bias, down_bias)
    tensors = Tensors(x, expert_ids, expert_weights, offsets, tokens, rows, up, down, up_bias, down_bias)
    result = _moe(*tensors[:10], name, keep_pre, backend)[0]
    return result


def check_arguments(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> tuple[torch.dtype, str]:
    """Returns the type to multiply in, and the name of the activation if it is fused."""
    dtype = common.operand_type("x", x, "up", up, master_weight=True)
    common.operand_type("x", x, "down", down, master_weight=True)
    check_shape("x", x, "[T, H]", (None, None))
    check_tensor("expert_ids", expert_ids, INDICES, x)
    check_shape("expert_ids", expert_ids, "[T, top_k]", (x.shape[0], None))
    check_tensor("expert_weights", expert_weights, FLOATS, x)
    check_shape("expert_weights", expert_weights, "[T, top_k]", tuple(expert_ids.shape))
    check_shape("up", up, "[E, width, H]", (None, None, x.shape[1]))
    name = "" if callable(activation) else common.activation_name(activation, up.shape[1])
    inner = None if callable(activation) else width_after(name, up.shape[1])
    check_shape("down", down, "[E, H, I]", (up.shape[0], x.shape[1], inner))
    for bias_name, bias, weight in (("up_bias", up_bias, up), ("down_bias", down_bias, down)):
        if bias is not None:
            check_tensor(bias_name, bias, FLOATS, x)
            check_shape(bias_name, bias, "[E, width]", tuple(weight.shape[:2]))
    return dtype, name


@Operation
def _moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    rows: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    keep_pre: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    tensors = Tensors(x, ids, weights, offsets, tokens, rows, up, down, up_bias, down_bias)
    check_length("an axis of up", max(up.shape))
    out, pre = family.run("forward", backend, tensors, Options(activation, allows_tf32(x.dtype), keep_pre))
    return out, pre if keep_pre else nothing(out)


@_moe.fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    t, keep_pre = Tensors(*inputs[:10]), inputs[11]
    return t.x.new_empty(t.x.shape), t.x.new_empty(t.tokens.shape[0], t.up.shape[1]) if keep_pre else nothing(t.x)


@Operation
def _moe_backward(tensors: list[Tensor | None], activation: str, wanted: list[bool], backend: str) -> list[Tensor]:
    """Returns the gradients that are wanted, and only those."""
    t = Tensors._make(tensors)
    grads = family.run("backward", backend, t, Options(activation, allows_tf32(t.x.dtype), wanted=tuple(wanted)))
    return [grad for grad in grads if grad is not None]


@_moe_backward.fake
def _(tensors: list[Tensor | None], activation: str, wanted: list[bool], backend: str) -> list[Tensor]:
    t = Tensors._make(tensors)
    inputs = (t.x, t.weights, t.up, t.down, t.up_bias, t.down_bias)
    chosen = [x for x, want in zip(inputs, wanted, strict=True) if want and x is not None]
    return [gradient_of(x) if x.ndim == 3 else x.new_empty(x.shape) for x in chosen]


_DIFFERENTIABLE = (0, 2, 6, 7, 8, 9)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.activation, _, ctx.backend = inputs[10:]
    ctx.save_for_backward(*inputs[:10], output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * 13
    if grad is not None:
        wanted = [ctx.needs_input_grad[i] for i in _DIFFERENTIABLE]
        found = iter(_moe_backward([*ctx.saved_tensors, grad], ctx.activation, wanted, ctx.backend))
        for i in _DIFFERENTIABLE:
            grads[i] = next(found) if ctx.needs_input_grad[i] else None
    return tuple(grads)


_moe.differentiate(_remember, _backward)
_moe_backward.refuse_gradients()
