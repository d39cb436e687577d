"""Dropout's seeds, and for the references, the hash that masks are made from."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

WORD = 2**32 - 1


def draw_seed(device: torch.device) -> Tensor:
    """Draws a seed for dropout on the device.

    Under a memory budget, `torch.compile` may draw again in the backward pass. It replays the generator for that only
    within a checkpoint, and Inductor would move a `randint` out of one.
    """

    def draw() -> Tensor:
        return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=device), 2**62)

    return checkpoint(draw, use_reentrant=False) if torch.compiler.is_dynamo_compiling() else draw()


def scramble(x: Tensor | int, first_key: Tensor, second_key: Tensor) -> Tensor:
    """Hashes `x` under two keys. All three are words of 32 bits, which int64 tensors hold."""
    mixed = ((first_key + x) & WORD) * 0x7FEB352D & WORD
    mixed = (mixed ^ (mixed >> 15) ^ (second_key & WORD)) * 0x5BD1E995 & WORD
    return mixed ^ (mixed >> 16)
