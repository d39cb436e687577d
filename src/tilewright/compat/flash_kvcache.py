"""FlashAttention-2's `flash_attn_with_kvcache`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import FLOATS, INDICES, check_shape, check_tensor, check_values, integer, is_checked_on_host
from tilewright.ops.attention import operation
from tilewright.ops.attention.api import Window, prepared
from tilewright.ops.attention.paged import paged
from tilewright.ops.attention.problem import Tensors
from tilewright.ops.rowwise.api import rope

# Errors name this argument where there is no page table, and each sequence has its own row of the cache.
OWN_ROWS = "k_cache"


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
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, x, FLOATS, q)
        check_shape(name, x, "[B, S, H, D]", (None,) * 4)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise ValueError("appending k and v needs cache_seqlens, and a rotary embedding needs k and v")
    table, table_name = _table(q, k_cache, block_table, cache_batch_idx)
    lengths = _lengths(q, table.shape[1] * k_cache.shape[1] if cache_seqlens is None else cache_seqlens)
    t = paged(q.transpose(1, 2), k_cache, v_cache, table, lengths)
    window = window_of(window_size)
    if cache_leftpad is not None:
        _check_each_sequence("cache_leftpad", cache_leftpad, q)
        t = t._replace(key_start=cache_leftpad[:, None], key_end=cache_leftpad.new_full((1, 1), 2**30))
    t = t._replace(slopes=alibi_slopes)
    t, options = prepared(t, causal, window, softmax_scale, softcap if softcap > 0 else None, 0.0, None, None)
    if is_checked_on_host(table):
        operation.check_pages(t, table_name, "cache_seqlens")
    if k is not None and v is not None:
        _check_new(q, k, v, k_cache, v_cache)
        t = t._replace(key_lengths=lengths + k.shape[1])
        if is_checked_on_host(table):  # The table is checked before a write can spoil another sequence's page.
            operation.check_pages(t, table_name, "cache_seqlens with the new keys")
        if rotary_cos is not None and rotary_sin is not None:
            tables = rotary_cos, rotary_sin, lengths, rotary_interleaved
            t = t._replace(q=_rotated(t.q, *tables, advances=causal or window != (None, None)))
            k = _rotated(k.transpose(1, 2), *tables, advances=True).transpose(1, 2)
        slots = _slots(t, lengths, k.shape[1], table_name)
        k_cache[slots], v_cache[slots] = k, v
        t = t._replace(k=k_cache.transpose(1, 2).to(t.k.dtype), v=v_cache.transpose(1, 2).to(t.v.dtype))
    out, lse = operation.attention_paged(t, options)
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if return_softmax_lse else out


def _slots(t: Tensors, starts: Tensor, count: int, table_name: str) -> tuple[Tensor, Tensor]:
    """The pages and the places in them for `count` new keys. A bad one must not spoil another sequence's keys."""
    assert t.page_table is not None
    positions = starts[:, None] + torch.arange(count, device=starts.device)
    pages, _, size, _ = t.k.shape
    chosen = t.page_table.gather(1, positions // size)
    places = positions % size
    if table_name != OWN_ROWS:
        bounded = F.pad((chosen.long() * size + places).flatten().sort().values, (1, 0), value=-1)
        message = f"{table_name} must give each new key a slot of its own, in pages 0 to {pages - 1}"
        check_values(bounded.diff() > 0, message)
    return chosen, places


def _check_each_sequence(name: str, values: Tensor, q: Tensor) -> None:
    check_tensor(name, values, INDICES, q)
    check_shape(name, values, "[B]", (q.shape[0],))


def _check_new(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("k", k, (k_cache.dtype,), q)
    check_shape("k", k, "[B, S, Hk, D]", (q.shape[0], None, *k_cache.shape[2:]))
    check_tensor("v", v, (v_cache.dtype,), q)
    check_shape("v", v, "[B, S, Hk, D]", (*k.shape[:2], *v_cache.shape[2:]))


def _lengths(q: Tensor, cache_seqlens: int | Tensor) -> Tensor:
    if not isinstance(cache_seqlens, Tensor):
        return torch.full(q.shape[:1], integer("cache_seqlens", cache_seqlens), dtype=torch.int32, device=q.device)
    _check_each_sequence("cache_seqlens", cache_seqlens, q)
    return cache_seqlens


def _table(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> tuple[Tensor, str]:
    """Returns the page table, and the argument that an error should blame.

    A cache without a table has one page for each sequence.
    """
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table")
        check_tensor("block_table", block_table, INDICES, q)
        check_shape("block_table", block_table, "[B, most]", (q.shape[0], None))
        return block_table, "block_table"
    if cache_batch_idx is None:
        if k_cache.shape[0] < q.shape[0]:
            raise ValueError(f"q has {q.shape[0]} sequences, and k_cache only {k_cache.shape[0]}")
        return torch.arange(q.shape[0], device=q.device)[:, None], OWN_ROWS
    _check_each_sequence("cache_batch_idx", cache_batch_idx, q)
    return cache_batch_idx[:, None], "cache_batch_idx"


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, interleaved: bool, advances: bool) -> Tensor:
    positions = starts[:, None] + torch.arange(x.shape[2], device=x.device) * advances
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, FLOATS, x)
        check_shape(name, table, "[positions, R/2]", (None, None))
        if is_checked_on_host(positions) and (positions >= len(table)).any():
            raise ValueError(f"{name} has {len(table)} rows, too few for position {int(positions.max())}")
    return rope(x, x[:, :0], cos[positions], sin[positions], interleaved=interleaved)[0]
