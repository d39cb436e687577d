"""`torch.nn.attention.flex_attention.flex_attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layout import BLOCKS, BlockLayout
from tilewright.ops.attention.api import attention, check_batches
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled


@never_compiled
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As PyTorch's, with its `BlockMask`, and with no need for `torch.compile`. `kernel_options` is ignored."""
    key, value = (x.expand(len(query), -1, -1, -1) if x.ndim == 4 and len(x) == 1 else x for x in (key, value))
    check_batches(query, key, value)
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}: pass enable_gqa=True")
    layout = None if block_mask is None else _layout(block_mask, query.shape[2], key.shape[2])
    mask_mod = None if block_mask is None else block_mask.mask_mod
    return attention(
        query, key, value, scale=scale, layout=layout, score_mod=score_mod, mask_mod=mask_mod, return_lse=return_lse
    )


def _layout(mask: Any, queries: int, keys: int) -> BlockLayout:
    if type(mask).__name__ != "BlockMask":
        raise TypeError(f"block_mask must be PyTorch's BlockMask, got {type(mask).__name__}")
    if tuple(mask.seq_lengths) != (queries, keys):
        raise ValueError(f"block_mask was made for the lengths {list(mask.seq_lengths)}, got {[queries, keys]}")
    height, width = mask.BLOCK_SIZE
    if (block := math.gcd(height, width, max(BLOCKS))) not in BLOCKS:
        raise ValueError(f"block_mask's BLOCK_SIZE must be multiples of 16, got {mask.BLOCK_SIZE}")
    columns = cdiv(keys, width)
    keep = mask.kv_indices.new_zeros((*mask.kv_indices.shape[:-1], columns + 1), dtype=torch.bool)
    for counts, indices in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)):
        if counts is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            keep.scatter_(-1, torch.where(listed, indices.clamp(0, columns), columns).long(), True)
    if height != block or width != block:
        keep = keep.repeat_interleave(height // block, -2).repeat_interleave(width // block, -1)
    return BlockLayout(keep[..., : cdiv(queries, block), : cdiv(keys, block)], block)
