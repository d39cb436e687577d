"""On a GPU for which we have no tuned kernels, such as the B200, PyTorch keeps what cuDNN and cuBLAS serve."""

import functools
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.backends import forced_backend, why_not_here
from tilewright.runtime.target import Target, target_of
from tilewright.runtime.torch_compat import constant_when_compiled

if TYPE_CHECKING:
    from tilewright.hf.masks import Keys

REASON = "tilewright has no tuned kernels for this GPU"
IN_PART = f"{REASON}, so it serves only "


def is_untuned(device: torch.device) -> bool:
    return device.type == "cuda" and not forced_backend() and _lacks_tuned_kernels(device)


@constant_when_compiled
def _lacks_tuned_kernels(device: torch.device) -> bool:
    return (target := target_of(device)) is not None and _is_other(target)


@functools.cache
def _is_other(target: Target) -> bool:
    return all(why_not_here(name, target.device, forced=False) for name in ("hopper", "ampere"))


def serves(keys: "Keys") -> bool:
    """Whether PyTorch's attention is told of these keys as cheaply as in a stock model."""
    return keys.key_range is None and keys.mask_mod is None


def attend(q: Tensor, k: Tensor, v: Tensor, keys: "Keys", scale: float | None, dropout: float) -> Tensor:
    """Takes and returns `[B, H, S, D]`. A query that sees no key gives 0, as in ours."""
    queries, length = q.shape[2], k.shape[2]
    is_band = keys.window is None and keys.mask is None and isinstance(keys.q_offset, int)
    if is_band and (not keys.causal or (keys.q_offset == length - queries and queries in (1, length))):
        is_causal, is_grouped = bool(keys.causal and queries > 1), bool(q.shape[1] != k.shape[1])
        return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal, scale=scale, enable_gqa=is_grouped)
    behind = torch.arange(queries, device=q.device)[:, None] + keys.q_offset - torch.arange(length, device=q.device)
    left, right = keys.window or (None, None)
    mask = torch.ones_like(behind, dtype=torch.bool) if keys.mask is None else keys.mask
    mask = mask if left is None else mask & (behind <= left)
    mask = mask & (behind >= 0) if keys.causal else mask if right is None else mask & (behind >= -right)
    is_blind = ~mask.any(-1, keepdim=True)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask | is_blind, dropout, scale=scale).masked_fill(is_blind, 0)
