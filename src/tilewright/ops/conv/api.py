"""`causal_conv`."""

from typing import Literal, overload

from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, check_packing, check_shape, check_tensor
from tilewright.ops.conv import operation
from tilewright.ops.conv.problem import MOST_TAPS, Options, Tensors, state_shape


@overload
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[False] = False,
) -> Tensor: ...
@overload
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """A short convolution of each channel along the tokens, in float32 and rounded once. Autocast leaves it alone.

    Args:
        x: `[B, T, C]`.
        weight: `[C, W]`, of any float type, with `W` from 1 to 8. Its last tap meets the current token.
        bias: `[C]`, of any float type.
        activation: `None` or `"silu"`.
        initial_state: `[N, W - 1, C]` in `x`'s type: the inputs before each of the `N` sequences. By default zeros.
        cu_seqlens: `[N + 1]` offsets of packed sequences, for which `B` is 1. Tokens past the last one give 0.
        return_state: Whether to return each sequence's last `W - 1` inputs too.

    Returns:
        The result, which is like `x`, or `(result, state)`. Both are differentiable.
    """
    check_tensor("x", x, FLOATS)
    check_shape("x", x, "[B, T, C]", (None,) * 3)
    check_tensor("weight", weight, FLOATS, x)
    check_shape("weight", weight, "[C, W]", (x.shape[2], None))
    if not 1 <= weight.shape[1] <= MOST_TAPS:
        raise ValueError(f"weight must have from 1 to {MOST_TAPS} taps, got {weight.shape[1]}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x)
        check_shape("bias", bias, "[C]", (x.shape[2],))
    if activation not in (None, "silu"):
        raise ValueError(f'activation must be None or "silu", got {activation!r}')
    check_packing(cu_seqlens, x)
    t = Tensors(x, weight, bias, initial_state, cu_seqlens)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, (x.dtype,), x)
        check_shape("initial_state", initial_state, "[N, W - 1, C]", state_shape(t))
    out, state = operation.causal_conv(t, Options(forced_backend(), activation is not None, bool(return_state)))
    return (out, state) if return_state else out
