"""The gated delta rule (https://arxiv.org/abs/2412.06464), KDA (https://arxiv.org/abs/2510.26692) and Mamba-2's
linear attention (https://arxiv.org/abs/2405.21060).
"""

from typing import Literal, overload

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import (
    FLOATS,
    autocast_type,
    check_packing,
    check_shape,
    check_tensor,
    needs_gradient,
    real,
    sum_type,
)
from tilewright.ops.recurrent import operation
from tilewright.ops.recurrent.problem import LARGEST_HEAD, Options, Tensors, state_shape
from tilewright.runtime.torch_compat import is_intercepted


@overload
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[False] = False,
) -> Tensor: ...
@overload
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated delta rule. Each head has a state `S [K, V]`, and each token in turn computes this:

        S *= exp(log_decay)
        S += beta * outer(k, v - S.T @ k)
        result = scale * S.T @ q

    Autocast casts `q`, `k` and `v`.

    Args:
        q: `[B, T, Hk, K]`, with `K` at most 256.
        k: Likewise.
        v: `[B, T, H, V]`, with `V` at most 256. Each run of `H / Hk` value heads shares a key head.
        log_decay: `[B, T, H]`, or for KDA `[B, T, H, K]`, of any float type. It is at most 0, and may be `-inf`.
            `None` means no decay.
        beta: `[B, T, H]`, of any float type, from 0 to 2.
        scale: By default `K ** -0.5`.
        normalize: Whether to divide each `q` and `k` by `sqrt(sum(x * x) + 1e-6)` first.
        initial_state: `[N, H, K, V]` for `N` sequences, in float32, or beside float64 in that. By default zeros.
        cu_seqlens: `[N + 1]` offsets of packed sequences, for which `B` is 1. Tokens past the last one give 0.
        return_state: Whether to return the final states too.

    Returns:
        The result, shaped like `v`, or `(result, state)`. Both are differentiable.
    """
    check_tensor("beta", beta, FLOATS)
    return recurrence(Tensors(q, k, v, log_decay, beta, initial_state, cu_seqlens), scale, normalize, return_state)


@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[False] = False,
) -> Tensor: ...
@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Linear attention with a decay, which is Mamba-2's recurrence. Each token in turn computes this:

        S = S * exp(log_decay) + outer(k, v)
        result = scale * S.T @ q

    The arguments and results are `delta_rule`'s, and `log_decay` is `[B, T, H]` or `None`.
    """
    return recurrence(Tensors(q, k, v, log_decay, None, initial_state, cu_seqlens), scale, False, return_state)


def recurrence(t: Tensors, scale: float | None, normalize: bool, return_state: bool) -> Tensor | tuple[Tensor, Tensor]:
    """Either of those, with the gates shaped as their callers give them."""
    t = _with_gates(_with_heads(t))
    check_packing(t.offsets, t.v)
    if t.initial_state is not None:
        check_tensor("initial_state", t.initial_state, (sum_type(t.v.dtype),), t.v)
        check_shape("initial_state", t.initial_state, "[N, H, K, V]", state_shape(t))
    scale = max(t.k.shape[3], 1) ** -0.5 if scale is None else real("scale", scale, t.v.dtype)
    # How much is kept depends on the backend, which a traced call does not know yet. Its backward pass prepares again.
    keeps = not (torch.compiler.is_compiling() or is_intercepted()) and needs_gradient(*t)
    options = Options(forced_backend(), scale, bool(normalize), bool(return_state), keeps=keeps)
    out, state = operation.recurrence(t, options)
    return (out, state) if return_state else out


def _with_heads(t: Tensors) -> Tensors:
    for name, x in (("q", t.q), ("k", t.k), ("v", t.v)):
        check_tensor(name, x, FLOATS, None if name == "q" else t.q)
    q, k, v = [x.to(autocast_type(x) or x.dtype) for x in t[:3] if x is not None]
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one type, got {q.dtype}, {k.dtype} and {v.dtype}")
    check_shape("q", q, "[B, T, Hk, K]", (None,) * 4)
    check_shape("k", k, "q.shape", tuple(q.shape))
    check_shape("v", v, "[B, T, H, V]", (*q.shape[:2], None, None))
    if v.shape[2] % q.shape[2] if q.shape[2] else v.shape[2]:
        raise ValueError(f"the {v.shape[2]} heads of v must be a multiple of the {q.shape[2]} heads of q and k")
    if q.shape[3] > LARGEST_HEAD or v.shape[3] > LARGEST_HEAD:
        raise ValueError(f"the heads of k and v may have {LARGEST_HEAD} channels, got {k.shape[3]} and {v.shape[3]}")
    return t._replace(q=q, k=k, v=v)


def _with_gates(t: Tensors) -> Tensors:
    log_decay = t.log_decay
    beta = t.beta
    heads = tuple(t.v.shape[:3])
    if beta is not None:
        check_tensor("beta", beta, FLOATS, t.v)
        check_shape("beta", beta, "[B, T, H]", heads)
        beta = beta.unsqueeze(3)
    if log_decay is not None:
        check_tensor("log_decay", log_decay, FLOATS, t.v)
        if log_decay.ndim == 4 and beta is not None:
            check_shape("log_decay", log_decay, "[B, T, H, K]", (*heads, t.k.shape[3]))
        else:
            check_shape("log_decay", log_decay, "[B, T, H]", heads)
            log_decay = log_decay.unsqueeze(3)
    return t._replace(log_decay=log_decay, beta=beta)
