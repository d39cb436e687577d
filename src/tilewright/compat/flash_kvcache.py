"""FlashAttention-2's `flash_attn_with_kvcache`."""

import torch
from torch import Tensor

from tilewright.core.checks import FLOATS, INDICES, check_shape, check_tensor, integer, may_read
from tilewright.ops.attention import operation
from tilewright.ops.attention.api import Window, prepared
from tilewright.ops.attention.paged import paged
from tilewright.ops.rowwise.api import rope


def window_of(window_size: tuple[int, int]) -> Window:
    left, right = [integer("window_size", side) for side in window_size]
    return None if left < 0 else left, None if right < 0 else right


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends `q [B, Sq, H, D]` to a cache, after appending `k` and `v [B, S, Hk, D]` to it in place.

    The caches are `[B, capacity, Hk, D]`, or with `block_table` pages of any size. `num_splits` is a hint about speed
    that is not needed: the keys are always split in the one way that keeps a sequence's bits.
    """
    for name, x in (("q", q), ("k_cache", k_cache)):
        check_tensor(name, x, FLOATS, q)
        check_shape(name, x, "[B, S, H, D]", (None,) * 4)
    table = _table(q, k_cache, block_table, cache_batch_idx)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise ValueError("appending k and v needs cache_seqlens, and a rotary embedding needs k and v")
    lengths = cache_seqlens
    if not isinstance(lengths, Tensor):
        each = table.shape[-1] * k_cache.shape[1] if lengths is None else integer("cache_seqlens", lengths)
        lengths = torch.full(q.shape[:1], each, dtype=torch.int32, device=q.device)
    t, window = paged(q.transpose(1, 2), k_cache, v_cache, table, lengths), window_of(window_size)
    if cache_leftpad is not None:
        check_tensor("cache_leftpad", cache_leftpad, INDICES, q)
        check_shape("cache_leftpad", cache_leftpad, "[B]", (q.shape[0],))
        t = t._replace(key_start=cache_leftpad[:, None], key_end=cache_leftpad.new_full((1, 1), 2**30))
    t = t._replace(slopes=alibi_slopes)
    t, options = prepared(t, causal, window, softmax_scale, softcap if softcap > 0 else None, 0.0, None, None)
    if k is not None and v is not None:
        for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
            check_tensor(name, x, (cache.dtype,), q)
            check_shape(name, x, "[B, S, Hk, D]", (q.shape[0], k.shape[1], *cache.shape[2:]))
        if rotary_cos is not None and rotary_sin is not None:
            tables = rotary_cos, rotary_sin, lengths, rotary_interleaved
            t = t._replace(q=_rotated(t.q, *tables, advances=causal or window != (None, None)))
            k = _rotated(k.transpose(1, 2), *tables, advances=True).transpose(1, 2)
        positions, size = lengths[:, None] + torch.arange(k.shape[1], device=q.device), k_cache.shape[1]
        if (
            not torch.compiler.is_compiling()
            and may_read(positions)
            and positions.numel()
            and positions.max() >= table.shape[1] * size
        ):
            raise ValueError(f"the cache has room for {table.shape[1] * size} keys, not {int(positions.max()) + 1}")
        slots = table.gather(1, positions // size), positions % size
        k_cache[slots], v_cache[slots] = k, v
        t = t._replace(k=k_cache.transpose(1, 2), v=v_cache.transpose(1, 2), key_lengths=lengths + k.shape[1])
    out, lse = operation.attention_paged(t, options)
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if return_softmax_lse else out


def _table(q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor:
    """A cache without a table has one page for each sequence."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table")
        return block_table
    if cache_batch_idx is None:
        if k_cache.shape[0] < q.shape[0]:
            raise ValueError(f"q has {q.shape[0]} sequences, and k_cache only {k_cache.shape[0]}")
        return torch.arange(q.shape[0], device=q.device)[:, None]
    check_tensor("cache_batch_idx", cache_batch_idx, INDICES, q)
    check_shape("cache_batch_idx", cache_batch_idx, "[B]", (q.shape[0],))
    return cache_batch_idx[:, None]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, interleaved: bool, advances: bool) -> Tensor:
    positions = starts[:, None] + torch.arange(x.shape[2], device=x.device) * advances
    return rope(x, x[:, :0], cos[positions], sin[positions], interleaved=interleaved)[0]
