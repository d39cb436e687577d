"""Keeps packed documents apart. Transformers does so only without a cache and a padding mask, and not in all models."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from tilewright.core.checks import check_offsets, check_values
from tilewright.hf import rehearsal
from tilewright.hf.compaction import CannotShare
from tilewright.hf.marks import (
    Marks,
    current,
    has_warned,
    is_vouched_for,
    may_read,
    restarts_of,
    warn_of_cuts,
    warned_of,
)
from tilewright.hf.masks import Keys, Mask, make_mask
from tilewright.hf.splitting import refuse_split_sequences
from tilewright.ops.attention.api import Window

Range = tuple[Tensor, Tensor]


class Packed(NamedTuple):
    """Documents for `tw.attention_varlen`, which is faster than key ranges."""

    offsets: Tensor
    window: Window
    key_offsets: Tensor | None = None


def make_marked_mask(config: Any = None, device: torch.device | str = "cpu", **arguments: Any) -> Mask | Tensor:
    """The function for Transformers' `AttentionMaskInterface`."""
    refuse_split_sequences()
    mask = make_mask(config=config, device=device, **arguments)
    marks = current.marks if current.config is config and mask is not arguments.get("attention_mask") else None
    if marks is not None and not mask.keys.is_bidirectional():
        mask.marks, mask.settled = marks, _settled(mask, marks, torch.device(device), config)
    is_packed = mask.settled is not None and mask.settled[2] is not None
    rehearsal.before_step(config, torch.device(device), mask.shape, mask.keys, is_packed)
    if not getattr(config, "index_topk", None):
        return mask
    # DeepSeek-V3.2's indexer scores every pair, and reads the mask itself.
    dense: Tensor = masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": False}, device=device)
    if mask.settled is not None and (bounds := _key_range_of(mask, torch.device(device))) is not None:
        keys = torch.arange(dense.shape[3], device=dense.device)
        dense = dense & (keys >= bounds[0][..., None])[:, None] & (keys < bounds[1][..., None])[:, None]
    return dense


def _key_range_of(mask: Mask, device: torch.device) -> Range | None:
    return (mask.settled[1] or _within_documents(mask, mask.settled[0], device)).key_range


def refuse_documents(module: Any, mask: Mask) -> None:
    """Refuses packed documents in a layer that gets neither a mask nor its model's marks.

    A checkpoint's second run of it could not learn of them.
    """
    if (marks := current.marks) is not None and current.config is getattr(module, "config", None):
        device = next(x.device for x in marks if isinstance(x, Tensor))
        if (bounds := _within_documents(mask, marks, device).key_range) is not None:
            cause = "cannot keep packed documents apart without an attention_mask: pass one of ones"
            check_values(bounds[0] == 0, f"{type(module).__name__} {cause}")


def settle(mask: Mask, marks: Marks, device: torch.device, may_pack: bool, config: object) -> Keys | Packed:
    """The mask and the documents together. Only the first layer of a forward pass works them out."""
    if mask.whole is not None:  # The marks describe all the rows of the mask that this was cut from.
        keys = settle(mask.whole[0], marks, device, False, config)
        assert isinstance(keys, Keys)
        return keys.rows(mask.whole[1], mask.shape[2])
    if may_pack and _is_one_packed_row(mask, marks):
        assert marks.cu_seq_lens_q is not None
        return Packed(F.pad(marks.cu_seq_lens_q, (0, 1), value=mask.shape[2]), (None, None))
    settled = mask.settled
    # Under the compiler, a checkpointed layer may change nothing outside itself.
    if mask.marks is None and torch.compiler.is_compiling():
        settled = _settled(mask, marks, device, config)
    elif mask.marks is None and (settled is None or any(x is not y for x, y in zip(settled[0], marks, strict=True))):
        settled = mask.settled = _settled(mask, marks, device, config)
    found: Keys | Packed = (may_pack and settled[2]) or settled[1] or _within_documents(mask, marks, device)
    return found


def _settled(
    mask: Mask, marks: Marks, device: torch.device, config: object
) -> tuple[Marks, Keys | None, Packed | None]:
    if (shared := marks.shared) is not None and marks.cu_seq_lens_q is not None:
        if not _is_only_a_band(mask.keys):
            raise CannotShare("its mask is more than a causal window")
        window = mask.keys.window and mask.keys.window[0]
        packed = None if shared.offsets is None else Packed(marks.cu_seq_lens_q, (window, 0), shared.offsets)
        return marks, Keys(key_range=shared.key_range(window)), packed
    if is_vouched_for(offsets := marks.cu_seq_lens_q) and offsets is not None and _is_only_a_band(mask.keys):
        return marks, None, Packed(offsets, (mask.keys.window and mask.keys.window[0], 0))
    keys = _within_documents(mask, marks, device)
    if marks.cu_seq_lens_q is None and keys is not mask.keys:
        keys = _warned_of_new_cuts(mask, keys, config)
    return marks, keys, _as_packed(keys, mask)


def _is_only_a_band(keys: Keys) -> bool:
    return keys.causal and keys.key_range is None and keys.mask is None and not keys.mask_mod


def _is_one_packed_row(mask: Mask, marks: Marks) -> bool:
    """Whether the offsets alone say what is hidden, as with a vision tower's windows. They then need no reading."""
    offsets, keys = marks.cu_seq_lens_q, mask.keys
    plain = (
        not keys.causal and keys.window is None and keys.key_range is None and keys.mask is None and not keys.mask_mod
    )
    one_row = mask.shape[0] == 1 and mask.shape[2] == mask.shape[3]
    return plain and one_row and offsets is not None and offsets.ndim == 1 and marks.cu_seq_lens_k is offsets


def _warned_of_new_cuts(mask: Mask, keys: Keys, config: object) -> Keys:
    """Warns once for a model, if a document's first token would have seen the token before it."""
    assert keys.key_range is not None
    start, end = keys.key_range
    if not torch.compiler.is_compiling() and (has_warned(config) or not may_read(start)):
        return keys
    own = torch.arange(mask.shape[2], device=start.device) + mask.keys.q_offset
    cut = (start == own) & (own > 0)
    if mask.keys.key_range is not None:
        cut = cut & (mask.keys.key_range[0].to(start.device) < own)
    elif mask.keys.mask_mod is not None:
        b = torch.arange(mask.shape[0], device=own.device)[:, None]
        i = torch.arange(len(own), device=own.device)
        cut = cut & mask.keys.mask_mod(b, b.new_zeros(()), i, (own - 1).clamp(0, mask.shape[3] - 1))
    elif mask.keys.mask is not None and mask.keys.mask.shape[2] > 1:
        cut = (
            cut
            & mask.keys.mask.to(start.device)[
                :, 0, torch.arange(len(own), device=own.device), (own - 1).clamp(0, mask.shape[3] - 1)
            ]
        )
    if torch.compiler.is_compiling():
        return keys._replace(key_range=(warned_of(start, cut), end))
    if cut.any():
        warn_of_cuts(config)
    return keys


def _within_documents(mask: Mask, marks: Marks, device: torch.device) -> Keys:
    if marks.cu_seq_lens_q is not None:
        bounds = _from_offsets(mask, marks.cu_seq_lens_q, marks.cu_seq_lens_k, device)
    elif marks.cu_seq_lens_k is not None:
        raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q")
    else:
        bounds = None if marks.position_ids is None else _from_positions(mask, marks.position_ids.to(device))
    if bounds is not None and mask.keys.key_range is not None:
        start, end = (x.to(device) for x in mask.keys.key_range)
        if mask.is_chunked and mask.span:  # a later document's chunks count from its own start
            own = torch.arange(mask.shape[2], device=device) + mask.keys.q_offset
            start = torch.where(bounds[0] > 0, own - (own - bounds[0]) % mask.span, start)
        bounds = torch.maximum(bounds[0], start), torch.minimum(bounds[1], end)
    return mask.keys if bounds is None else mask.keys._replace(key_range=bounds)


def _from_offsets(mask: Mask, cu_q: Tensor, cu_k: Tensor | None, device: torch.device) -> Range | None:
    """The offsets count through the rows of the batch. Tokens past the last one make a document of their own."""
    batch, _, q_len, k_len = mask.shape
    if q_len != k_len and (mask.keys.causal or mask.keys.key_range is not None):
        raise ValueError(
            f"cu_seq_lens_q cannot be used with a cache that holds other tokens ({q_len} queries meet {k_len} keys): "
            "mark the documents with position_ids"
        )
    closed = []
    for name, offsets, total in (("q", cu_q, batch * q_len), ("k", cu_q if cu_k is None else cu_k, batch * k_len)):
        if offsets.ndim != 1 or offsets.shape != cu_q.shape or offsets.shape[0] == 0:
            raise ValueError(f"cu_seq_lens_{name} must have shape [documents + 1], got {list(offsets.shape)}")
        if may_read(offsets):
            check_offsets(f"cu_seq_lens_{name}", offsets.cpu(), total)
        else:
            steps = F.pad(offsets, (0, 1), value=total).diff()
            check_values((steps >= 0) & (offsets[0] == 0), f"cu_seq_lens_{name} must rise from 0 to at most the tokens")
        closed.append(torch.cat([offsets.to(device, torch.long), torch.full((1,), total, device=device)]))
    tokens = torch.arange(batch * q_len, device=device).view(batch, q_len)
    document = torch.searchsorted(closed[0], tokens, right=True)
    first_key = torch.arange(batch, device=device)[:, None] * k_len
    return (closed[1][document - 1] - first_key).clamp(min=0), (closed[1][document] - first_key).clamp(max=k_len)


def _from_positions(mask: Mask, positions: Tensor) -> Range | None:
    batch, _, q_len, k_len = mask.shape
    if q_len < 2 or positions.ndim != 2 or positions.shape[1] != q_len or positions.shape[0] not in (1, batch):
        return None
    offset = mask.keys.q_offset
    offset = offset.to(positions.device) if isinstance(offset, Tensor) else offset
    own = torch.arange(q_len, device=positions.device) + offset
    real = None if mask.real is None else mask.real.to(positions.device)[:, own.clamp(0, k_len - 1)]
    restarts = restarts_of(positions, real)
    if may_read(restarts) and not restarts.any():
        return None
    following = F.pad(restarts[:, 1:], (0, 1))
    start = torch.where(restarts, own, 0).cummax(1).values
    return start, torch.where(following, own + 1, k_len).flip(1).cummin(1).values.flip(1)


def _as_packed(keys: Keys, mask: Mask) -> Packed | None:
    batch, _, q_len, k_len = mask.shape
    if (
        keys.key_range is None
        or keys.mask is not None
        or keys.mask_mod
        or q_len != k_len
        or isinstance(keys.q_offset, Tensor)
    ):
        return None
    start, end = (bound.expand(batch, q_len) for bound in keys.key_range)
    if keys.q_offset or not may_read(start) or (keys.window is not None and not keys.causal):
        return None
    own = torch.arange(q_len, device=start.device)
    firsts = start == own
    left = None if mask.span is None else mask.span - 1
    expected = torch.where(firsts, own, 0).cummax(1).values
    if left is not None:
        expected = torch.maximum(expected, own - left)
        start = start if keys.window is None else torch.maximum(start, own - left)
    if not ((start == expected) & (end > own if keys.causal else end == own + 1)).all():
        return None
    return Packed(F.pad(firsts.flatten(), (0, 1), value=True).nonzero()[:, 0].int(), (left, 0))
