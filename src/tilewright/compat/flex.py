"""`torch.nn.attention.flex_attention.flex_attention`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.core.layout import BLOCKS, BlockLayout
from tilewright.ops.attention.api import attention, check_batches
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest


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
    *,
    return_aux: "AuxRequest | None" = None,
) -> "Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]":
    """As PyTorch's, with its `BlockMask`, and with no need for `torch.compile`.

    `kernel_options` is ignored, and `return_aux` cannot ask for `max_scores`.
    """
    if return_aux is not None and return_lse:
        raise ValueError("return_lse cannot be used with return_aux: pass AuxRequest(lse=True)")
    if return_aux is not None and return_aux.max_scores:
        raise ValueError("return_aux can ask for lse, but tilewright keeps no max_scores")
    key, value = (x.expand(len(query), -1, -1, -1) if x.ndim == 4 and len(x) == 1 else x for x in (key, value))
    check_batches(query, key, value)
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}: pass enable_gqa=True")
    layout = None if block_mask is None else _layout(block_mask, query.shape[2], key.shape[2])
    mask_mod = None if block_mask is None else block_mask.mask_mod
    out, lse = attention(
        query, key, value, scale=scale, layout=layout, score_mod=score_mod, mask_mod=mask_mod, return_lse=True
    )
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # slow to import

    return out, AuxOutput(lse if return_aux.lse else None)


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
