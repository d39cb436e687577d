"""`attention` and `attention_varlen`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, INDICES, check_broadcast, check_shape, check_tensor
from tilewright.core.integers import cdiv
from tilewright.core.layout import BlockLayout, check_layout
from tilewright.ops.attention import operation
from tilewright.ops.attention.precision import Precision, resolve
from tilewright.ops.attention.problem import INPUTS, Tensors

LARGEST_HEAD = 512

Window = tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    key_range: tuple[Tensor, Tensor] | None = None,
    layout: BlockLayout | None = None,
    dropout: float = 0.0,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scores) @ v`, without ever storing the scores.

    Query `i` stands at position `p = i + q_offset`. Its score for key `j` is `scale * (q[i] . k[j])`, then
    `softcap * tanh(score / softcap)`, plus `bias - alibi_slopes[h] * |p - j|`. A key counts only if `causal`, `window`,
    `mask`, `key_range` and `layout` all allow it. A query that sees no key gives 0.

    Args:
        q: `[B, H, Sq, D]`, with any strides.
        k: `[B, Hk, Sk, D]`. Query head `h` uses key head `h // (H // Hk)`.
        v: `[B, Hk, Sk, Dv]`. `D` and `Dv` are from 1 to 512.
        causal: Keys count where `j <= p`.
        window: `(left, right)`: keys count where `p - left <= j <= p + right`. `None` is no limit.
        q_offset: An integer or `[B]`. The default `Sk - Sq` lines the last query up with the last key.
        scale: By default `D ** -0.5`.
        softcap: A positive bound on the scaled scores.
        alibi_slopes: `[H]` or `[B, H]`. They get no gradient.
        bias: 4-D, broadcast to `[B, H, Sq, Sk]`. A score of `-inf` hides its key.
        sinks: `[H]`, one more logit in each softmax's denominator.
        mask: Boolean and 4-D, broadcast like `bias`. Keys count where it is true.
        key_range: `(start, end)`, integers broadcast to `[B, Sq]`. Keys count where `start <= j < end`.
        layout: Keys count where it keeps the block of `(i, j)`. The lengths need not fill its last blocks.
        dropout: The chance that a probability is dropped. Follows `torch.manual_seed`.
        precision: The types to compute in.
        deterministic: Make the gradients repeatable bit for bit, as the forward pass always is. `None` follows
            `torch.are_deterministic_algorithms_enabled()`.
        return_lse: Also return each row's natural log-sum-exp, `[B, H, Sq]`, which is differentiable.

    Returns:
        `[B, H, Sq, Dv]`, laid out in memory like `q`; with `return_lse`, that and the LSE.
    """
    check_batches(q, k, v)
    batch, heads, q_len, _ = q.shape
    for name, value, dtypes in (("bias", bias, FLOATS), ("mask", mask, (torch.bool, torch.uint8))):
        if value is not None:
            check_tensor(name, value, dtypes, q)
            check_broadcast(name, value, "[B, H, Sq, Sk]", (batch, heads, q_len, k.shape[2]))
    start, end = (None, None) if key_range is None else _key_range(key_range, q)
    q_offsets = None
    if isinstance(q_offset, Tensor):
        check_tensor("q_offset", q_offset, INDICES, q)
        q_offsets, q_offset = q_offset.expand(batch) if q_offset.ndim == 0 else q_offset, None
        check_shape("q_offset", q_offsets, "[B]", (batch,))
    elif q_offset is not None and not isinstance(q_offset, (int, torch.SymInt)):
        raise TypeError(f"q_offset must be an integer or a tensor, got {type(q_offset).__name__}")
    keep, block = (None, 0) if layout is None else (_keep(layout, q, k), layout.block)
    tensors = Tensors(q, k, v, bias, sinks, alibi_slopes, mask, keep, start, end, q_offsets)
    out, lse = _attend(
        tensors, batch, causal, window, q_offset, block, scale, softcap, dropout, precision, deterministic
    )
    return (out, lse) if return_lse else out


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each of several sequences that are packed end to end.

    Args:
        q: `[T, H, D]`. Rows past the last offset give 0, an LSE of `-inf` and zero gradients.
        k: `[Tk, Hk, D]`.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets of the sequences, starting at 0. They stay on the device.
        cu_seqlens_k: The same for the keys, by default `cu_seqlens_q`.

    Returns:
        `[T, H, Dv]`; with `return_lse`, that and the LSE as `[H, T]`.
    """
    _check_operands(q, k, v, "[T, H, D]", 3)
    check_shape("k", k, "[Tk, Hk, D]", (None, None, q.shape[2]))
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, q)
    if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape [B + 1], got {list(cu_seqlens_q.shape)}")
    if cu_seqlens_k is not None:
        check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, q)
        check_shape("cu_seqlens_k", cu_seqlens_k, "[B + 1]", (cu_seqlens_q.shape[0],))
    q, k, v = q.transpose(0, 1).unsqueeze(0), k.transpose(0, 1).unsqueeze(0), v.transpose(0, 1).unsqueeze(0)
    tensors = Tensors(q, k, v, sinks=sinks, slopes=alibi_slopes, cu_q=cu_seqlens_q, cu_k=cu_seqlens_k)
    batch = cu_seqlens_q.shape[0] - 1
    out, lse = _attend(tensors, batch, causal, window, None, 0, scale, softcap, dropout, precision, deterministic)
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0)) if return_lse else out


def check_batches(q: Tensor, k: Tensor, v: Tensor) -> None:
    _check_operands(q, k, v, "[B, H, S, D]", 4)
    check_shape("k", k, "[B, Hk, Sk, D]", (q.shape[0], None, None, q.shape[3]))


def _check_operands(q: Tensor, k: Tensor, v: Tensor, axes: str, ndim: int) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS, q)
        if x.ndim != ndim:
            raise ValueError(f"{name} must have shape {axes}, got {list(x.shape)}")
        if not 1 <= x.shape[-1] <= LARGEST_HEAD:
            raise ValueError(f"the head size of {name} must be from 1 to {LARGEST_HEAD}, got shape {list(x.shape)}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v may differ only in their head size, got {list(k.shape)} and {list(v.shape)}")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise ValueError(f"the {k.shape[1]} heads of k must divide the {q.shape[1]} heads of q")


def _key_range(key_range: tuple[Tensor, Tensor], q: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(key_range, (tuple, list)) or len(key_range) != 2:
        raise TypeError(f"key_range must be a pair of tensors (start, end), got {type(key_range).__name__}")
    bounds = []
    for name, bound in zip(("key_range's start", "key_range's end"), key_range, strict=True):
        check_tensor(name, bound, INDICES, q)
        bounds.append(bound[(None,) * (2 - bound.ndim)])
        check_broadcast(name, bounds[-1], "[B, Sq]", (q.shape[0], q.shape[2]))
    return bounds[0], bounds[1]


def _keep(layout: BlockLayout, q: Tensor, k: Tensor) -> Tensor:
    check_layout(layout)
    keep, block = layout.keep_on(q.device), layout.block
    keep = keep[(None,) * (4 - keep.ndim)]
    needed = (q.shape[0], q.shape[1], cdiv(q.shape[2], block), cdiv(k.shape[2], block))
    if keep.shape[2:] != needed[2:] or any(
        got != 1 and got != want for got, want in zip(keep.shape, needed, strict=True)
    ):
        raise ValueError(
            f"a layout of shape {list(layout.keep.shape)} with blocks of {block} does not fit q {list(q.shape)} "
            f"and k {list(k.shape)}, which need [B, H, R, C] = {list(needed)}"
        )
    return keep


def band_of(causal: bool, window: Window | None) -> Window:
    if window is None:
        return None, 0 if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    for side in window:
        if side is not None and not isinstance(side, (int, torch.SymInt)):
            raise TypeError(f"window's entries must be integers or None, got {window!r}")
        if side is not None and side < 0:
            raise ValueError(f"window's entries cannot be negative (None is no limit), got {window!r}")
    return window[0], 0 if causal else window[1]


def _slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    check_tensor("alibi_slopes", slopes, FLOATS, q)
    if slopes.shape != (q.shape[1],) and slopes.shape != (batch, q.shape[1]):
        raise ValueError(f"alibi_slopes must be [H] or [B, H] = {[batch, q.shape[1]]}, got {list(slopes.shape)}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient: detach it, or pass learned slopes through bias")
    return slopes.unsqueeze(0) if slopes.ndim == 1 else slopes


def check_scoring(q: Tensor, scale: float | None, softcap: float | None, dropout: float, sinks: Tensor | None) -> None:
    for name, number in (("scale", scale), ("softcap", softcap), ("dropout", dropout)):
        if isinstance(number, (Tensor, str)):
            raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite (None is no cap), got {softcap}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q)
        check_shape("sinks", sinks, "[H]", (q.shape[1],))


def _draw_seed(device: torch.device) -> Tensor:
    """Under a memory budget, `torch.compile` draws again in the backward pass. It replays the generator for that only
    within a checkpoint."""

    def draw() -> Tensor:
        return torch.randint(2**62, (1,), device=device)

    return checkpoint(draw, use_reentrant=False) if torch.compiler.is_dynamo_compiling() else draw()


def _attend(
    t: Tensors,
    batch: int,
    causal: bool,
    window: Window | None,
    q_offset: int | None,
    block: int,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    precision: Precision | None,
    deterministic: bool | None,
) -> tuple[Tensor, Tensor]:
    check_scoring(t.q, scale, softcap, dropout, t.sinks)
    left, right = band_of(causal, window)
    slopes = None if t.slopes is None else _slopes(t.slopes, t.q, batch)
    q, k, v, (tile, accumulator, out_dtype, saved_dtype) = resolve(precision, t.q, t.k, t.v)
    seed = _draw_seed(q.device) if dropout > 0 else None
    tensors = (q, k, v, t.bias, t.sinks, slopes, *t[6 : INPUTS - 1], seed)
    settings = (scale, left, right, q_offset, block, softcap, float(dropout), tile, accumulator, saved_dtype, out_dtype)
    results = operation.attention(*tensors, *settings, deterministic, forced_backend())
    return results[0], results[1]
