"""Keeps what a costly `mask_mod` gives as bits, so that it runs once for a block, and not again for each head.

A block's bits are `[own, other // 32]` words, where `own` is the side that the tile owns and `other` the walked one.
"""

import torch
import triton
import triton.language as tl

from tilewright.core.functions.program import Program
from tilewright.ops.attention.kernels.block import Block
from tilewright.ops.attention.kernels.scheduler import Config
from tilewright.runtime.arguments import Strided, table
from tilewright.runtime.plan import Plan

WORD = tl.constexpr(32)
MOST_BITS = 2**30  # past these 128 MiB the kernel runs the function itself, and memory stays linear in the length
FEW = 8  # This many operations on the key take less time than a load of the bits.


def allocate(plan: Plan, program: Program, blocks: torch.Tensor, config: Config) -> Strided | None:
    """Allocates the mask's bits for `[B, H, query blocks, key blocks]`, if keeping them pays."""
    by_key = [program.nodes[i].operation for i in program.needed_by(program.value) if "key" in program.operations_in(i)]
    costly = len(by_key) > FEW or "read" in by_key
    if not costly or blocks.numel() * config.queries * config.keys > MOST_BITS:
        return None
    batch, heads, down, across = blocks.shape
    own, other = (config.keys, config.queries) if config.by_keys else (config.queries, config.keys)
    owned, walked = (across, down) if config.by_keys else (down, across)
    return table(plan.empty((batch, heads, walked, owned * own * (other // WORD.value)), torch.int32))


@triton.jit
def words_of(bits: Strided, block: Block, walked: tl.tensor, own: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    """Points to the first word of each index in `own`."""
    lane = bits.pointer + block.sequence.index * bits.strides[0] + block.heads * bits.strides[1]
    return lane + walked * bits.strides[2] + own * (OTHER // WORD)


@triton.jit
def store(bits: Strided, block: Block, walked: tl.tensor, own: tl.tensor, counts: tl.tensor) -> None:
    """`counts` is `[other, own]`, so that a word's bits are in one thread."""
    OTHER: tl.constexpr = counts.shape[0]
    shifted = counts.to(tl.int32) << (tl.arange(0, OTHER) % WORD)[:, None]
    words = tl.sum(shifted.reshape([OTHER // WORD, WORD, counts.shape[1]]), 1)
    tl.store(words_of(bits, block, walked, own, OTHER) + tl.arange(0, OTHER // WORD)[:, None], words)


@triton.jit
def load(bits: Strided, block: Block, scores: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Takes the function's place. The walked side must be the columns."""
    OTHER: tl.constexpr = scores.shape[1]
    if block.keys.shape[0] == 1:
        own, other, length = block.queries, block.keys, block.sequence.k_len
    else:
        own, other, length = block.keys, block.queries, block.sequence.q_len
    first = tl.min(other, 1)[:, None]
    # The counts start as all false.
    pointers, counts = words_of(bits, block, first // OTHER, own, OTHER), other != other
    for i in tl.static_range(OTHER // WORD):
        # What remains of the shift is a constant for each register.
        word = tl.load(pointers + i, first < length, other=0) >> (other & 6)
        counts |= (other & (OTHER - WORD) == i * WORD) & (word & (1 << (other & 25)) != 0)
    return counts
