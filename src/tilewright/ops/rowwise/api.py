"""`rms_norm` (https://arxiv.org/abs/1910.07467), `layer_norm` (https://arxiv.org/abs/1607.06450) and `rope`
(https://arxiv.org/abs/2104.09864).
"""

import math
from typing import overload

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, check_shape, check_tensor, real
from tilewright.ops.rowwise import operation
from tilewright.ops.rowwise.problem import GATE_ACTIVATIONS, Options, Tensors


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: None = None,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor | tuple[Tensor, Tensor]:
    """`x / sqrt(mean(x**2) + eps) * (offset + weight)` along the last axis, in float32 and rounded once.

    Autocast leaves it alone.

    Args:
        x: `[..., N]`.
        weight: `[N]`, of any float type. Without one, the norm is not multiplied by anything.
        eps: Added to the mean square.
        offset: Added to the weight. Gemma's is 1.
        residual: Shaped like `x`. With it, `x + residual` is normalised, and the result is `(normed, x + residual)`.
        out_dtype: The result's type, by default `x`'s.
        gate: Shaped like `x`, of any float type. The result is multiplied by its activation, after the weight.
        gate_activation: `"silu"` or `"sigmoid"`.
    """
    if gate_activation not in GATE_ACTIVATIONS:
        raise ValueError(f'gate_activation must be "silu" or "sigmoid", got {gate_activation!r}')
    if gate is None and gate_activation != "silu":
        raise ValueError(f"gate_activation is {gate_activation!r}, but there is no gate")
    return _norm(Tensors(x, weight, residual, gate=gate), eps, offset, out_dtype, False, gate_activation)


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float = 0.0,
    residual: None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float = 0.0,
    residual: Tensor,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float = 0.0,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(x - mean(x)) / sqrt(var(x) + eps) * (offset + weight) + bias` along the last axis, in float32 and rounded once.

    Autocast leaves it alone.

    Args:
        x: `[..., N]`.
        weight: `[N]`, of any float type. Without one, the norm is not multiplied by anything.
        bias: `[N]`, of any float type.
        eps: Added to the variance.
        offset: Added to the weight.
        residual: Shaped like `x`. With it, `x + residual` is normalised, and the result is `(normed, x + residual)`.
        out_dtype: The result's type, by default `x`'s.
    """
    return _norm(Tensors(x, weight, residual, bias=bias), eps, offset, out_dtype, centred=True)


def _norm(
    t: Tensors, eps: float, offset: float, out_dtype: torch.dtype | None, centred: bool, gate_activation: str = ""
) -> Tensor | tuple[Tensor, Tensor]:
    check_tensor("x", x := t.x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., N], got []")
    _check_weight("weight", t.weight, x)
    _check_weight("bias", t.bias, x)
    residual, gate = _beside("residual", t.residual, x), _beside("gate", t.gate, x)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be a float type of 16 to 64 bits, got {out_dtype}")
    numbers = _numbers(eps, offset, t.weight is not None, x)
    activation = "" if gate is None else gate_activation
    options = Options(
        forced_backend(), out_dtype or x.dtype, True, *numbers, centred=centred, gate_activation=activation
    )
    t = Tensors(_with_four_axes_at_most(x), t.weight, residual, bias=t.bias, gate=gate)
    out, total = (operation.layer_norm if centred else operation.rms_norm)(t, options)
    return _shaped_like(x, out) if residual is None else (_shaped_like(x, out), _shaped_like(x, total))


def _beside(name: str, other: Tensor | None, x: Tensor) -> Tensor | None:
    if other is None:
        return None
    check_tensor(name, other, FLOATS, x)
    check_shape(name, other, "x.shape", tuple(x.shape))
    return _with_four_axes_at_most(other)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Rotates the first `R` channels of `q` and `k`, in float32 and rounded once. The other channels pass through.

    Autocast leaves it alone.

    Args:
        q: `[B, H, S, D]`.
        k: `[B, Hk, S, D]`.
        cos: `[S, R/2]` or `[B, S, R/2]`, where `B` may be 1. Of any float type; it gets no gradient.
        sin: Likewise.
        interleaved: Pair channel `2i` with `2i + 1`, instead of `i` with `i + R/2`.
        q_norm: `[D]`, the weight of an RMS norm of each query head, which is applied first.
        k_norm: The same for the keys.
        eps: Of those norms, as in `rms_norm`.
        offset: Likewise.
    """
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "[B, H, S, D]", (None,) * 4)
    batch, _, length, width = q.shape
    check_tensor("k", k, FLOATS, q)
    check_shape("k", k, "[B, Hk, S, D]", (batch, None, length, width))
    check_tensor("cos", cos, FLOATS, q)
    check_tensor("sin", sin, FLOATS, q)
    leading = (1 if cos.shape[0] == 1 else batch,) if cos.ndim == 3 else ()
    check_shape("cos", cos, "[B, S, R/2]" if leading else "[S, R/2]", (*leading, length, None))
    check_shape("sin", sin, "cos.shape", tuple(cos.shape))
    if 2 * cos.shape[-1] > width:
        raise ValueError(f"cos has {cos.shape[-1]} columns, one for each pair, but a head has only {width} channels")
    _check_weight("q_norm", q_norm, q)
    _check_weight("k_norm", k_norm, q)
    numbers = _numbers(eps, offset, q_norm is not None or k_norm is not None, q)
    tables = [x[:, None] if leading else x[None, None] for x in (cos.detach(), sin.detach())]
    return (
        rotate(q, tables[0], tables[1], cos.shape[-1], interleaved, q_norm, *numbers),
        rotate(k, tables[0], tables[1], cos.shape[-1], interleaved, k_norm, *numbers),
    )


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    pairs: int,
    interleaved: bool,
    weight: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """`rope` for one tensor, unchecked. `Tensors` says what the tables may be."""
    options = Options(forced_backend(), x.dtype, weight is not None, eps, offset, pairs, bool(interleaved))
    return operation.rope(Tensors(x, weight, None, cos, sin), options)[0]


def _check_weight(name: str, weight: Tensor | None, x: Tensor) -> None:
    if weight is not None:
        check_tensor(name, weight, FLOATS, x)
        check_shape(name, weight, "[N]", (x.shape[-1],))


def _numbers(eps: float, offset: float, has_weight: bool, x: Tensor) -> tuple[float, float]:
    eps, offset = real("eps", eps, x.dtype), real("offset", offset, x.dtype)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if offset and not has_weight:
        raise ValueError(f"offset is {offset}, but there is no weight to add it to")
    return eps, offset


def _with_four_axes_at_most(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) if x.ndim > 4 else x


def _shaped_like(x: Tensor, result: Tensor) -> Tensor:
    return result.reshape(x.shape) if x.ndim > 4 else result
