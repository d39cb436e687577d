"""A Llama-style language model over bytes, on tilewright's kernels or on stock PyTorch's.

Both versions have the same parameters, created in the same order, so one seed gives both the same start.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from hybrid import DeltaBlock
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
    hybrid: bool = False  # Whether only every fourth layer, counted from the last, has attention.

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
        tokens = x.flatten(0, -2)
        kind = x.device.type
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
    cos = cos.to(q.dtype)
    sin = sin.to(q.dtype)
    halves = (q.chunk(2, -1), k.chunk(2, -1))
    return [torch.cat([first * cos - second * sin, second * cos + first * sin], -1) for first, second in halves]


def experts_of(size: Size, kind: type[tw.nn.MoE], group: Group) -> tw.nn.MoE:
    """A token meets as many weights as in the dense model."""
    return kind(size.width, size.inner // size.top_k // 8 * 8, size.experts, size.top_k, group=group, fp8=size.fp8)


def distributed_attention(group: Group) -> Callable[..., Tensor]:
    return functools.partial(tw.distributed.attention, group=group, causal=True)


class Block(tw.nn.TransformerBlock):
    def __init__(self, size: Size, expert_group: Group) -> None:
        mlp = experts_of(size, tw.nn.MoE, expert_group) if size.experts else size.inner
        super().__init__(size.width, size.heads, mlp, key_heads=size.key_heads, eps=EPS, fp8=size.fp8)
        self.size = size

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, context_group: Group) -> tuple[Tensor, Tensor | float]:
        attend = None if context_group is None else distributed_attention(context_group)
        if self.size.pattern:
            attend = functools.partial(tw.attention, causal=True, layout=sparse_layout(self.size, x.shape[1], x.device))
        result = super().forward(x, cos, sin, attend=attend)
        return result if self.size.experts else (result, 0.0)


class TorchBlock(nn.Module):
    def __init__(self, size: Size, expert_group: Group) -> None:
        super().__init__()
        self.size = size
        experts = experts_of(size, TorchMoE, expert_group) if size.experts else None
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width, EPS), nn.RMSNorm(size.width, EPS)
        self.qkv = nn.Linear(size.width, (size.heads + 2 * size.key_heads) * (size.width // size.heads), bias=False)
        self.project = nn.Linear(size.width, size.width, bias=False)
        self.mlp = experts or TorchMLP(size.width, size.inner)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = sparse_mask(self.size, q.shape[2], q.device) if self.size.pattern else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, context_group: Group) -> tuple[Tensor, Tensor | float]:
        heads = (self.size.heads, self.size.key_heads, self.size.key_heads)
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(heads), -1))
        q, k, v = (y.transpose(1, 2) for y in projected.split(heads, 2))
        attend = self.attend if context_group is None else distributed_attention(context_group)
        x = x + self.project(attend(*torch_rope(q, k, cos, sin), v).transpose(1, 2).flatten(2))
        update, balance_loss = self.mlp(self.mlp_norm(x)) if self.size.experts else (self.mlp(self.mlp_norm(x)), 0.0)
        return x + update, balance_loss


def block_of(size: Size, layer: int, stock: bool, expert_group: Group) -> nn.Module:
    if not size.hybrid or (size.layers - 1 - layer) % 4 == 0:
        return (TorchBlock if stock else Block)(size, expert_group)
    if size.experts:
        mlp = experts_of(size, TorchMoE if stock else tw.nn.MoE, expert_group)
    else:
        mlp = TorchMLP(size.width, size.inner) if stock else tw.nn.GatedMLP(size.width, size.inner, fp8=size.fp8)
    return DeltaBlock(size.width, size.heads, mlp, EPS, stock, size.fp8)


class Model(nn.Module):
    def __init__(self, size: Size, stock: bool, expert_group: Group = None) -> None:
        super().__init__()
        self.size = size
        self.embed = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(block_of(size, layer, stock, expert_group) for layer in range(size.layers))
        self.stock = stock
        self.norm = (nn if stock else tw.nn).RMSNorm(size.width, EPS)
        self.head = (nn if stock else tw.nn).Linear(size.width, VOCABULARY, bias=False)

    def forward(
        self, tokens: Tensor, positions: Tensor, following: Tensor | None = None, context_group: Group = None
    ) -> tuple[Tensor, Tensor | float]:
        """The loss on the `following` bytes, or without them the logits; and the routers' mean balance loss.

        With a group, these are of this rank's positions.
        """
        half = self.size.width // self.size.heads // 2
        angles = positions[:, None] * 10000.0 ** -(torch.arange(half, device=tokens.device) / half)
        x = self.embed(tokens)
        cos = angles.cos()
        sin = angles.sin()
        balance_loss = 0.0
        for block in self.blocks:
            x, own_loss = block(x, cos, sin, context_group)
            balance_loss = balance_loss + own_loss / len(self.blocks)
        x = self.norm(x)
        if following is None:
            return self.head(x).float(), balance_loss
        if self.stock:
            return F.cross_entropy(self.head(x).float().flatten(0, 1), following.flatten()), balance_loss
        return tw.linear_cross_entropy(x, self.head.weight, following), balance_loss
