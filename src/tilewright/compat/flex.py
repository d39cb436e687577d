"""`torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.core.checks import check_values
from tilewright.core.layout import BLOCKS, BlockLayout
from tilewright.ops.attention.api import attention, check_batches
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

NO_OP_BLOCK = 2**30  # the one block of the mask that PyTorch makes when it is given none, for any lengths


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
    """Replaces PyTorch's function of this name, with its `BlockMask`, and with no need for `torch.compile`.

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
    layout, mask_mod = (None, None) if block_mask is None else _masks(block_mask, query.shape[2], key.shape[2])
    out, lse = attention(
        query, key, value, scale=scale, layout=layout, score_mod=score_mod, mask_mod=mask_mod, return_lse=True
    )
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # This is slow to import.

    return out, AuxOutput(lse if return_aux.lse else None)


def _masks(mask: Any, queries: int, keys: int) -> tuple[BlockLayout | None, Callable[..., Any] | None]:
    """A layout for its blocks, and its `mask_mod`. Blocks that no layout can express become a part of the function."""
    if type(mask).__name__ != "BlockMask":
        raise TypeError(f"block_mask must be PyTorch's BlockMask, got {type(mask).__name__}")
    height, width = mask.BLOCK_SIZE
    if min(height, width) >= NO_OP_BLOCK:
        return None, mask.mask_mod
    if tuple(mask.seq_lengths) != (queries, keys):
        raise ValueError(f"block_mask was made for the lengths {list(mask.seq_lengths)}, got {[queries, keys]}")
    keep = _kept_blocks(mask, cdiv(keys, width))
    block = next((x for x in sorted(BLOCKS, reverse=True) if height % x == width % x == 0), None)
    side = block or min(BLOCKS)
    layout = BlockLayout(_in_blocks_of(side, _in_blocks_of(side, keep, -2, height, queries), -1, width, keys), side)

    def exactly(b: Any, h: Any, i: Any, j: Any) -> Any:
        listed = keep[b if len(keep) > 1 else 0, h if keep.shape[1] > 1 else 0, i // height, j // width]
        return listed & mask.mask_mod(b, h, i, j)

    return layout, mask.mask_mod if block else exactly


def _kept_blocks(mask: Any, columns: int) -> Tensor:
    """`[B, H, rows, columns]`, true for the blocks that either of its lists has."""
    keep = mask.kv_indices.new_zeros((*mask.kv_indices.shape[:-1], columns + 1), dtype=torch.bool)
    for counts, indices in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)):
        if counts is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            valid = ~listed | ((indices >= 0) & (indices < columns))
            check_values(valid, f"block_mask lists a block of keys outside 0 to {columns - 1}")
            keep.scatter_(-1, torch.where(listed, indices, columns).long(), True)
    return keep[..., :-1][(None,) * (4 - keep.ndim)]


def _in_blocks_of(side: int, keep: Tensor, axis: int, size: int, length: int) -> Tensor:
    """Along an axis whose blocks have `size` positions: which blocks of `side` positions overlap one that is kept."""
    if side == size:
        return keep.narrow(axis, 0, cdiv(length, side))
    starts = torch.arange(0, length, side, device=keep.device)
    first, last = starts // size, ((starts + side).clamp(max=length) - 1) // size
    so_far = keep.cumsum(axis, dtype=torch.int32)
    return keep.index_select(axis, first) | (so_far.index_select(axis, last) > so_far.index_select(axis, first))
