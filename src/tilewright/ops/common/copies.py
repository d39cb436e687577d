"""Rows that are used in several places, as a shared prefix's tokens are. Their gradients add up in a fixed order."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Copies(NamedTuple):
    sources: Tensor  # The row that each copy is of.
    by_source: Tensor  # The copies whose gradients count, in the order of their rows,
    firsts: Tensor  # and where in that list each row's begin.

    def to(self, device: torch.device) -> "Copies":
        return Copies(*[x.to(device) for x in self])


def copy_into(x: Tensor, copies: Copies, out: Tensor) -> None:
    torch.index_select(x, 0, copies.sources, out=out)


def added_up(grad: Tensor, copies: Copies) -> Tensor:
    """`index_add` would round each sum, in any order."""
    return F.embedding_bag(copies.by_source, grad.flatten(1), copies.firsts, mode="sum").view(-1, *grad.shape[1:])


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return x.index_select(0, copies.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return added_up(grad, ctx.copies), None


def copied(x: Tensor, copies: Copies) -> Tensor:
    """Along the first axis."""
    return _Copy.apply(x, copies.to(x.device))


def copied_heads(x: Tensor, copies: Copies) -> Tensor:
    """Along the tokens of a `[1, H, S, D]` tensor."""
    return copied(x[0].transpose(0, 1), copies).transpose(0, 1)[None]
