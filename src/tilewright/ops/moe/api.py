"""`moe`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, INDICES, autocast_type, check_shape, check_tensor, needs_gradient
from tilewright.ops.gemm import checks
from tilewright.ops.gemm.api import grouped_linear
from tilewright.ops.gemm.lora import LoRA, as_extras, one_for_each
from tilewright.ops.gemm.problem import width_after
from tilewright.ops.moe import operation, unfused
from tilewright.ops.moe.problem import Combined, Options, StoredExperts, Tensors
from tilewright.ops.moe.routing import route
from tilewright.runtime.torch_compat import is_recomputing

Activation = str | Callable[[Tensor], Tensor] | None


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
    fp8: bool = False,
    lora: Sequence[LoRA | None] | None = None,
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
        fp8: As in `grouped_linear`.
        lora: An adapter or `None` for each of `up` and `down`, with an axis for the experts in front.
    """
    dtype, name = check_arguments(x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation)
    if fp8:
        checks.check_fp8(x.device)
    adapted = {} if lora is None else one_for_each(lora, up=up, down=down)
    x = x.to(dtype)
    options = Options(forced_backend(), name)
    offsets, tokens, rows = route(expert_ids, up.shape[0])
    if callable(activation) or expert_ids.numel() == 0 or up.numel() == 0:
        preact = grouped_linear(
            unfused.spread(unfused.Spread(x, tokens, rows, offsets), options),
            up,
            offsets,
            up_bias,
            activation=name or None,
            fp8=fp8,
            lora=lora[0] if lora else None,
        )
        activated = activation(preact) if callable(activation) else preact
        check_shape("the activation's result", activated, "[T * top_k, I]", (preact.shape[0], down.shape[2]))
        values = grouped_linear(activated.to(dtype), down, offsets, down_bias, fp8=fp8, lora=lora[1] if lora else None)
        return unfused.combine(Combined(values, expert_weights, rows, offsets), options)
    tensors = Tensors(x, expert_ids, expert_weights, offsets, tokens, rows, up, down, up_bias, down_bias)
    return _fused(tensors, options._replace(fp8=bool(fp8)), as_extras(x, adapted))


def moe_of_stored(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts: StoredExperts,
    activation: str,
    fp8: bool,
    lora: Sequence[LoRA | None] | None,
) -> Tensor:
    """`moe` for frozen weights in FP8, whose shapes the caller has checked."""
    x = x.to(autocast_type(x) or x.dtype)
    up, down, *scales, block = experts
    if not expert_ids.numel():
        return x * 0
    like_up, like_down = (x.new_empty(()).expand(codes.shape) for codes in (up, down))
    check_arguments(x, expert_ids, expert_weights, like_up, like_down, None, None, activation)
    adapters = as_extras(x, {} if lora is None else one_for_each(lora, up=like_up, down=like_down))
    tensors = Tensors._make(
        (x, expert_ids, expert_weights, *route(expert_ids, len(up)), up, down, None, None, *scales, None)
    )
    return _fused(tensors, Options(forced_backend(), activation, fp8=fp8, block=block), adapters)


def _fused(t: Tensors, options: Options, adapters: dict[str, Tensor | float | None]) -> Tensor:
    keep_preact = needs_gradient(t.x, t.weights, t.up, t.down, t.up_bias, t.down_bias, *adapters.values())
    t, options = extras.attach(t, options._replace(keep_preact=keep_preact), adapters)
    return _recomputed(t, options) if keep_preact and is_recomputing() else operation.moe(t, options)


_read_when_recomputed: set[tuple[torch.Size, ...]] = set()  # Such layers are known by their weights' shapes.


def _recomputed(t: Tensors, options: Options) -> Tensor:
    """A checkpoint ends its recomputation once it has all that the backward pass needs. Where the experts come last,
    that is inside their call, and their result is never read."""
    if (shapes := (t.up.shape, t.down.shape)) in _read_when_recomputed:
        return operation.moe(t, options)
    out = operation.moe(t, options._replace(only_preact=True))
    _read_when_recomputed.add(shapes)
    with torch.no_grad():
        return out.copy_(operation.moe(t, options))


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
    dtype = checks.operand_type("x", x, "up", up, master_weight=True)
    checks.operand_type("x", x, "down", down, master_weight=True)
    check_shape("x", x, "[T, H]", (None, None))
    check_tensor("expert_ids", expert_ids, INDICES, x)
    check_shape("expert_ids", expert_ids, "[T, top_k]", (x.shape[0], None))
    check_tensor("expert_weights", expert_weights, FLOATS, x)
    check_shape("expert_weights", expert_weights, "[T, top_k]", tuple(expert_ids.shape))
    check_shape("up", up, "[E, width, H]", (None, None, x.shape[1]))
    name = "" if callable(activation) else checks.activation_name(activation, up.shape[1])
    inner = None if callable(activation) else width_after(name, up.shape[1])
    check_shape("down", down, "[E, H, I]", (up.shape[0], x.shape[1], inner))
    for bias_name, bias, weight in (("up_bias", up_bias, up), ("down_bias", down_bias, down)):
        if bias is not None:
            check_tensor(bias_name, bias, FLOATS, x)
            check_shape(bias_name, bias, "[E, width]", tuple(weight.shape[:2]))
    return dtype, name
