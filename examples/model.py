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

VOCABULARY, EPS = 256, 1e-5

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
    fp8: bool = False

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


class FusedMLP(TorchMLP):
    fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        return tw.gated_mlp(x, *self.up.weight.chunk(2), self.down.weight, fp8=self.fp8)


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


def torch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    cos, sin, halves = cos.to(q.dtype), sin.to(q.dtype), (q.chunk(2, -1), k.chunk(2, -1))
    return [torch.cat([first * cos - second * sin, second * cos + first * sin], -1) for first, second in halves]


class Block(nn.Module):
    def __init__(self, size: Size, stock: bool, expert_group: Group = None) -> None:
        super().__init__()
        self.size, self.stock = size, stock
        layers, head = nn if stock else tw.nn, size.width // size.heads
        self.attention_norm, self.mlp_norm = layers.RMSNorm(size.width, EPS), layers.RMSNorm(size.width, EPS)
        self.qkv = layers.Linear(size.width, (size.heads + 2 * size.key_heads) * head, bias=False)
        self.project = layers.Linear(size.width, size.width, bias=False)
        if size.experts:  # a token meets as many weights as in the dense model
            self.mlp = (TorchMoE if stock else tw.nn.MoE)(
                size.width, size.inner // size.top_k // 8 * 8, size.experts, size.top_k, group=expert_group
            )
        else:
            self.mlp = (TorchMLP if stock else FusedMLP)(size.width, size.inner)
        self.qkv.fp8 = self.project.fp8 = self.mlp.fp8 = size.fp8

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
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(heads), -1))
        q, k, v = (y.transpose(1, 2) for y in projected.split(heads, 2))
        mixed = self.attend(*(torch_rope if self.stock else tw.rope)(q, k, cos, sin), v, context_group)
        update = self.project(mixed.transpose(1, 2).flatten(2))
        if self.stock:
            normed = self.mlp_norm(x := x + update)
        else:
            normed, x = tw.rms_norm(update, self.mlp_norm.weight, eps=EPS, residual=x)
        update, balance_loss = self.mlp(normed) if self.size.experts else (self.mlp(normed), 0.0)
        return x + update, balance_loss


class Model(nn.Module):
    def __init__(self, size: Size, stock: bool, expert_group: Group = None) -> None:
        super().__init__()
        self.size = size
        self.embed = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size, stock, expert_group) for _ in range(size.layers))
        self.stock, self.norm = stock, (nn if stock else tw.nn).RMSNorm(size.width, EPS)
        self.head = (nn if stock else tw.nn).Linear(size.width, VOCABULARY, bias=False)

    def forward(
        self, tokens: Tensor, positions: Tensor, following: Tensor | None = None, context_group: Group = None
    ) -> tuple[Tensor, Tensor | float]:
        """The loss on the `following` bytes, or without them the logits; and the routers' mean balance loss.

        With a group, these are of this rank's positions.
        """
        half = self.size.width // self.size.heads // 2
        angles = positions[:, None] * 10000.0 ** -(torch.arange(half, device=tokens.device) / half)
        x, cos, sin, balance_loss = self.embed(tokens), angles.cos(), angles.sin(), 0.0
        for block in self.blocks:
            x, own_loss = block(x, cos, sin, context_group)
            balance_loss = balance_loss + own_loss / len(self.blocks)
        x = self.norm(x)
        if following is None:
            return self.head(x).float(), balance_loss
        if self.stock:
            return F.cross_entropy(self.head(x).float().flatten(0, 1), following.flatten()), balance_loss
        return tw.linear_cross_entropy(x, self.head.weight, following), balance_loss
