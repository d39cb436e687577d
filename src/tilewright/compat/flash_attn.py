"""FlashAttention-2's functions, with its signatures and its `[B, S, H, D]` layout.

`return_attn_probs` gives `(out, lse, None)`. The maximum lengths are accepted but not needed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat.flash_kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from tilewright.compat.flash_kvcache import window_of
from tilewright.core.checks import FLOATS, check_shape, check_tensor
from tilewright.ops.attention.api import attention, attention_varlen
from tilewright.ops.attention.paged import attention_paged


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor] | None,
    tail: tuple[Any, ...],
    pages: Tensor | None = None,
) -> Any:
    dropout, scale, causal, window, softcap, slopes, deterministic, return_attn_probs = tail
    options = {
        "causal": causal,
        "window": window_of(window),
        "scale": scale,
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": None if slopes is None else slopes.detach(),
        "dropout": dropout,
        "deterministic": deterministic or None,
        "return_lse": True,
    }
    if offsets is None:
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, x, FLOATS)
            check_shape(name, x, "[B, S, H, D]", (None,) * 4)
        out, lse = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
        out = out.transpose(1, 2)
    elif pages is not None:
        if options.pop("dropout"):
            raise ValueError("dropout_p cannot be used with block_table")
        del options["deterministic"]
        out, lse = attention_paged(q, k, v, pages, offsets[1].diff(), offsets[0], **options)
    else:
        out, lse = attention_varlen(q, k, v, *offsets, **options)
    out = out.contiguous()  # callers view it
    return (out, lse, None) if return_attn_probs else out


def _unpack(name: str, x: Tensor, count: int, ndim: int) -> tuple[Tensor, ...]:
    check_tensor(name, x, FLOATS)
    check_shape(name, x, f"[{'B, S' if ndim == 5 else 'T'}, {count}, H, D]", (*[None] * (ndim - 3), count, None, None))
    return x.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`q [B, Sq, H, D]`, and `k` and `v [B, Sk, Hk, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _attend(q, k, v, None, tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv [B, S, 3, H, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpack("qkv", qkv, 3, 5)
    return _attend(q, k, v, None, tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv [B, Sk, 2, Hk, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpack("kv", kv, 2, 5)
    return _attend(q, k, v, None, tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`q [Tq, H, D]`, and `k` and `v [Tk, Hk, D]`, or with `block_table` pages `[P, page, Hk, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k), tail, block_table)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv [T, 3, H, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpack("qkv", qkv, 3, 4)
    return _attend(q, k, v, (cu_seqlens, cu_seqlens), tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv [Tk, 2, Hk, D]`."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpack("kv", kv, 2, 4)
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k), tail)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[B, S, ...]` that a `[B, S]` mask keeps. This reads the mask on the host.

    Returns them, their flat indices, the sequences' offsets, the longest length, and the lengths without `unused_mask`.
    """
    check_shape("attention_mask", attention_mask, "[B, S]", tuple(hidden_states.shape[:2]))
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    lengths = kept.sum(1)
    indices = kept.flatten().nonzero()[:, 0]
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    longest = max(lengths.tolist(), default=0)
    return (
        hidden_states.flatten(0, 1).index_select(0, indices),
        indices,
        offsets,
        longest,
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros for the padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
