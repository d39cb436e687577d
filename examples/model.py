"""A Llama-style language model over bytes, on tilewright's kernels or on stock PyTorch's.

Both versions have the same parameters, created in the same order, so one seed gives both the same start.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw

VOCABULARY = 256

Group = Any  # a process group, or None


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    key_heads: int
    inner: int
    experts: int = 0
    pattern: str = ""  # of block-sparse attention
    block: int = 128

    @property
    def top_k(self) -> int:
        return min(8, max(self.experts // 4, 1))


def swiglu(pre: Tensor) -> Tensor:
    gate, linear = pre.chunk(2, -1)
    return F.silu(gate) * linear


class TorchMLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.up(x)))


class TorchMoE(tw.nn.MoE):
    """The same router, with the experts on `grouped_mm`."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens, kind = x.flatten(0, -2), x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        ids, weights, balance_loss = self.route(tokens)
        experts, order = ids.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.experts, device=x.device), right=True, out_int32=True)
        rows = tokens.to(dtype)[order // self.top_k]
        rows = swiglu(F.grouped_mm(rows, self.up.to(dtype).mT, offs=ends))
        rows = F.grouped_mm(rows, self.down.to(dtype).mT, offs=ends) * weights.flatten()[order, None].to(dtype)
        return rows[order.argsort()].view(*x.shape[:-1], self.top_k, -1).sum(-2, dtype=dtype), balance_loss


@functools.cache
def sparse_layout(size: Size, length: int, device: torch.device) -> tw.BlockLayout:
    drawn = {"generator": torch.Generator().manual_seed(0)} if size.pattern == "bigbird" else {}
    return getattr(tw.sparse.patterns, size.pattern)(length, size.block, causal=True, device=device, **drawn)


@functools.cache
def sparse_mask(size: Size, length: int, device: torch.device) -> Tensor:
    """The same pattern, spelled out for stock PyTorch."""
    blocks = torch.arange(length, device=device) // size.block
    return sparse_layout(size, length, device).keep[0, blocks[:, None], blocks].tril()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos.to(x.dtype) + torch.cat([-second, first], -1) * sin.to(x.dtype)


class Block(nn.Module):
    def __init__(self, size: Size, stock: bool, expert_group: Group = None) -> None:
        super().__init__()
        self.size, self.stock = size, stock
        linear, head = nn.Linear if stock else tw.nn.Linear, size.width // size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width, 1e-5), nn.RMSNorm(size.width, 1e-5)
        self.qkv = linear(size.width, (size.heads + 2 * size.key_heads) * head, bias=False)
        self.project = linear(size.width, size.width, bias=False)
        if size.experts:  # a token meets as many weights as in the dense model
            self.mlp = (TorchMoE if stock else tw.nn.MoE)(
                size.width, size.inner // size.top_k // 8 * 8, size.experts, size.top_k, group=expert_group
            )
        else:
            self.mlp = (TorchMLP if stock else tw.nn.GatedMLP)(size.width, size.inner)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context_group: Group = None) -> Tensor:
        if context_group is not None:
            return tw.distributed.attention(q, k, v, group=context_group, causal=True)
        if self.stock:
            mask = sparse_mask(self.size, q.shape[2], q.device) if self.size.pattern else None
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        layout = sparse_layout(self.size, q.shape[2], q.device) if self.size.pattern else None
        return tw.attention(q, k, v, causal=True, layout=layout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, context_group: Group) -> tuple[Tensor, Tensor | float]:
        heads = (self.size.heads, self.size.key_heads, self.size.key_heads)
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(heads), -1)).split(heads, 2)
        mixed = self.attend(*(y.transpose(1, 2) for y in (rotate(q, cos, sin), rotate(k, cos, sin), v)), context_group)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        update, balance_loss = self.mlp(self.mlp_norm(x)) if self.size.experts else (self.mlp(self.mlp_norm(x)), 0.0)
        return x + update, balance_loss


class Model(nn.Module):
    def __init__(self, size: Size, stock: bool, expert_group: Group = None) -> None:
        super().__init__()
        self.size = size
        self.embed = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size, stock, expert_group) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, 1e-5)
        self.head = (nn.Linear if stock else tw.nn.Linear)(size.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, context_group: Group = None) -> tuple[Tensor, Tensor | float]:
        """The next byte's logits, and the routers' mean balance loss. With a group, for this rank's positions."""
        half = self.size.width // self.size.heads // 2
        angles = positions[:, None, None] * 10000.0 ** -(torch.arange(2 * half, device=tokens.device) % half / half)
        x, cos, sin, balance_loss = self.embed(tokens), angles.cos(), angles.sin(), 0.0
        for block in self.blocks:
            x, own_loss = block(x, cos, sin, context_group)
            balance_loss = balance_loss + own_loss / len(self.blocks)
        return self.head(self.norm(x)).float(), balance_loss
