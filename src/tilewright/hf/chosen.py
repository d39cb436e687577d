"""For models whose indexer chooses keys, or blocks of them, for each query."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.masks import Keys
from tilewright.ops.indexed.api import attention_indexed


def attend_to_chosen(
    module: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Keys,
    bias: Tensor | None,
    keywords: dict[str, Any],
    **options: Any,
) -> Tensor:
    """The list combines with the model's mask. Such a model's additive mask only hides."""
    indices, block = keywords.get("indices"), 1
    if indices is None:
        indices = keywords["block_indices"]
        block = getattr(getattr(module, "indexer", None), "block_size", 0)
    if not block or any([options.pop("softcap"), options.pop("dropout")]):
        raise ValueError(
            f"{type(module).__name__} chooses keys for each query, which tilewright's attention cannot combine with "
            "dropout, a softcap, or blocks whose size is not indexer.block_size"
        )
    indices = indices if indices.ndim == 4 else indices[:, None]
    if 1 < indices.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        indices = indices.repeat_interleave(q.shape[1] // indices.shape[1], 1)
    offset = keys.q_offset
    banded = keys.window is None and keys.key_range is None and keys.mask is None
    if (
        banded
        and bias is None
        and keys.mask_mod is None
        and isinstance(offset, int)
        and offset == k.shape[2] - q.shape[2]
    ):
        return attention_indexed(q, k, v, indices, block=block, causal=keys.causal, **options)
    chosen = (indices[..., None].long() * block + torch.arange(block, device=q.device)).flatten(3)
    return attention_indexed(q, k, v, torch.where(_counts(chosen, keys, bias, k.shape[2]), chosen, -1), **options)


def _counts(chosen: Tensor, keys: Keys, bias: Tensor | None, length: int) -> Tensor:
    counts = (chosen >= 0) & (chosen < length)
    safe = chosen.clamp(0, length - 1)
    b, i = (torch.arange(chosen.shape[axis], device=chosen.device) for axis in (0, 2))
    offset = keys.q_offset if isinstance(keys.q_offset, int) else keys.q_offset.view(-1, 1, 1, 1)
    ahead = chosen - i[:, None] - offset
    left, right = keys.window or (None, None)
    if left is not None:
        counts &= ahead >= -left
    if keys.causal or right is not None:
        counts &= ahead <= (0 if keys.causal else right or 0)
    if keys.key_range is not None:
        start, end = (x.expand(len(b), len(i))[:, None, :, None] for x in keys.key_range)
        counts &= (chosen >= start) & (chosen < end)
    if keys.mask_mod is not None:
        counts &= keys.mask_mod(b.view(-1, 1, 1, 1), b.new_zeros(()), i[:, None], safe)

    def at_chosen(x: Tensor) -> Tensor:
        """The heads of a group have one mask."""
        return x[:, :: max(x.shape[1] // chosen.shape[1], 1)].expand(*chosen.shape[:3], length).gather(3, safe)

    if keys.mask is not None:
        counts &= at_chosen(keys.mask)
    return counts if bias is None else counts & (at_chosen(bias) == 0)
