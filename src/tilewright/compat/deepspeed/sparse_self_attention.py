"""DeepSpeed's attention module, on the fused kernel."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.compat.deepspeed.sparsity_config import FixedSparsityConfig, SparsityConfig
from tilewright.compat.triton_blocksparse import bias_or_mask
from tilewright.core.layout import BlockLayout
from tilewright.ops.attention.api import attention


class SparseSelfAttention(torch.nn.Module):
    """The layout is made once for `max_seq_length` and stored as `master_layout`; shorter inputs use its top left."""

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
    ) -> None:
        super().__init__()
        self.sparsity_config = sparsity_config or FixedSparsityConfig(num_heads=4)
        self.key_padding_mask_mode, self.attn_mask_mode = key_padding_mask_mode, attn_mask_mode
        self.register_buffer("master_layout", self.sparsity_config.make_layout(max_seq_length))
        self._layouts: dict[int, BlockLayout] = {}
        self._agreed = False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._layouts.clear()

    def get_layout(self, L: int) -> Tensor:
        block = self.sparsity_config.block
        longest = self.master_layout.shape[1] * self.sparsity_config.block
        if L % block or L > longest:
            raise ValueError(f"the length must be a multiple of {block} and at most max_seq_length, {longest}, got {L}")
        if not self._agreed and dist.is_available() and dist.is_initialized():  # random blocks differ between ranks
            dist.broadcast(self.master_layout, 0)
            self._agreed = True
            self._layouts.clear()
        return self.master_layout[:, : L // block, : L // block]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """`query`, `key` and `value` are `[B, H, L, D]`, `key_padding_mask` `[B, L]`, and `attn_mask` `[L, L]`."""
        length = query.shape[2]
        keep = self.get_layout(length)
        if length not in self._layouts:
            self._layouts[length] = BlockLayout(keep, self.sparsity_config.block)
        if key_padding_mask is not None:
            key_padding_mask = key_padding_mask.reshape(-1, 1, 1, length).to(query.dtype)
        if attn_mask is not None:
            attn_mask = attn_mask.reshape(-1, 1, length, length).to(query.dtype)
        key_bias, key_mask = bias_or_mask("key_padding_mask", key_padding_mask, self.key_padding_mask_mode)
        bias, mask = bias_or_mask("attn_mask", attn_mask, self.attn_mask_mode)
        biases = [x[(None,) * (4 - x.ndim)] for x in (rpe, key_bias, bias) if x is not None]
        if key_mask is not None:
            mask = key_mask if mask is None else mask & key_mask
        key = key if key.shape[2] == length else key.mT
        bias = sum(biases[1:], biases[0]) if biases else None
        out: Tensor = attention(query, key, value, layout=self._layouts[length], bias=bias, mask=mask)
        return out
