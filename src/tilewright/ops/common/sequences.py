"""The sequences of a batch, in chunks: one for each row, or those that offsets pack into a single row.

The tokens past the last offset are one more sequence. Its loads give zeros, so its results are zeros too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import ragged
from tilewright.ops.common.ragged import Ragged
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Bool, Int

RANKED = tl.constexpr(64)  # A program ranks this many sequences.


class Sequences(NamedTuple):
    count: Int  # The tokens past the last offset count as one.
    chunks: Int  # No more chunks than this exist.
    length: Int  # The number of tokens in a row.
    ragged: Ragged | None


class Sequence(NamedTuple):
    number: Int
    row: Int
    start: Int  # Its first token's place in that row.
    length: Int
    is_real: Bool  # Whether it lies before the last offset.
    first_chunk: Int


def cut(plan: Plan, x: Tensor, offsets: Tensor | None, chunk: int) -> Sequences:
    """Cuts the sequences of a tensor whose first axes are `[B, T]` into chunks."""
    batch, length = x.shape[:2]
    if offsets is None:
        return Sequences(batch, batch * cdiv(length, chunk), length, None)
    groups = plan.once(ragged.cut, offsets, length, chunk)
    return Sequences(groups.groups + 1, ragged.most_tiles(length, groups.groups, chunk), length, groups)


def longest_first(plan: Plan, sequences: Sequences) -> Tensor | None:
    """The order in which serial loops should start, so that no long one is left to run alone at the end."""
    if sequences.ragged is None:
        return None
    order = plan.empty([sequences.count], torch.int32)
    plan.launch(rank_kernel, cdiv(sequences.count, RANKED.value), sequences.ragged, order)
    return order


@triton.jit
def lengths_of(groups: Ragged, numbers: tl.tensor) -> tl.tensor:
    bounds, exists = groups.bounds + numbers, numbers <= groups.groups
    return tl.load(bounds + 1, exists, other=-1) - tl.load(bounds, exists, other=0)


@triton.jit
def rank_kernel(groups: Ragged, order: tl.tensor) -> None:
    own = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
    lengths, ranks = lengths_of(groups, own)[:, None], tl.zeros([RANKED], tl.int32)
    for first in range(0, groups.groups + 1, RANKED):
        others = first + tl.arange(0, RANKED)[None, :]
        theirs = lengths_of(groups, others)
        ranks += tl.sum(((theirs > lengths) | ((theirs == lengths) & (others < own[:, None]))).to(tl.int32), 1)
    tl.store(order + ranks, own, own <= groups.groups)


@triton.jit
def numbered(sequences: Sequences, number: tl.tensor, CHUNK: tl.constexpr) -> Sequence:
    if given(sequences.ragged):
        start, end = ragged.extent(sequences.ragged, number)
        first_chunk = tl.load(sequences.ragged.first_tiles + number)
        return Sequence(number, 0 * number, start, end - start, number < sequences.ragged.groups, first_chunk)
    else:
        first_chunk = number * tl.cdiv(sequences.length, CHUNK)
        return Sequence(number, number, 0 * number, sequences.length, number >= 0, first_chunk)


@triton.jit
def chunk_count(sequences: Sequences) -> tl.tensor:
    if given(sequences.ragged):
        return ragged.tile_count(sequences.ragged)
    else:
        return sequences.chunks


@triton.jit
def exists(sequences: Sequences, chunk: tl.tensor) -> tl.tensor:
    return chunk < chunk_count(sequences)


@triton.jit
def holding(sequences: Sequences, chunk: tl.tensor, CHUNK: tl.constexpr) -> Sequence:
    """The sequence of which this chunk is a part."""
    if given(sequences.ragged):
        number = tl.load(sequences.ragged.owners + chunk)
    else:
        number = chunk // tl.cdiv(sequences.length, CHUNK)
    return numbered(sequences, number, CHUNK)
