"""A launch's tiles: which sequence, head and block each one is, and where that sequence starts and ends.

A tile owns a block of queries and walks over keys, or, for the gradients of K and V, the other way round.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import ragged
from tilewright.core.order import in_bands


@dataclass(frozen=True)
class Form:
    """What an attention kernel is compiled for."""

    queries: int  # in a block
    keys: int
    by_keys: bool = False
    stacked_heads: int = 1  # query heads that share one tile, when each has only a few queries
    packed: bool = False
    plain: bool = True
    shared: bool = False  # whether a tile of keys serves several query heads
    in_order: bool = False  # whether the tiles of keys take turns at each block of dQ, for which they walk backwards
    half_precision: bool = False  # allows shortcuts whose error is far below that of half-precision tiles


class Job(NamedTuple):
    sequences: Any
    heads: Any
    group: Any  # query heads for each key head
    share: Any  # query heads that a tile of keys walks over
    q_len: Any  # when packed, of all sequences together
    k_len: Any
    q_offset: Any  # Strided, or None for `fixed_offset`
    fixed_offset: Any
    q_groups: Any  # Ragged when packed; the tiles' own side is cut into their blocks
    k_groups: Any
    tile_heads: Any  # tiles for each block of a sequence
    together: Any  # how many of those are walked side by side, longest blocks first
    tiles: Any  # when packed, the most that there can be
    left: Any  # the band, with None for no limit
    right: Any
    lists: Any  # Strided block lists, or None to walk the band
    score: Any


class Sequence(NamedTuple):
    index: Any  # when packed, `Job.sequences` stands for the rows past the last offset
    q_start: Any
    q_len: Any
    k_start: Any
    k_len: Any
    offset: Any  # query i stands at position i + offset


class Tile(NamedTuple):
    sequence: Any
    head: Any  # the first of its query heads
    block: Any


class View(NamedTuple):
    """A `[B, H, S, width]` tensor."""

    pointer: Any
    strides: Any
    width: Any


@triton.jit
def sequence_at(job: Job, index: tl.tensor, F: tl.constexpr) -> Sequence:
    if F.packed:
        q_start, q_end = ragged.extent(job.q_groups, index)
        k_start, k_end = ragged.extent(job.k_groups, index)
        if F.by_keys:  # the leftover rows of one side meet none of the other's
            q_end = tl.where(index < job.sequences, q_end, q_start)
        else:
            k_end = tl.where(index < job.sequences, k_end, k_start)
        return Sequence(index, q_start, q_end - q_start, k_start, k_end - k_start, k_end - k_start - q_end + q_start)
    else:
        start, offset = 0 * index, job.fixed_offset
        if job.q_offset is not None:
            offset = tl.load(job.q_offset.pointer + index * job.q_offset.strides[0])
            offset = tl.minimum(tl.maximum(offset, -(2**29)), 2**29).to(tl.int32)
        return Sequence(index, start, job.q_len, start, job.k_len, offset)


@triton.jit
def tile_count(job: Job, F: tl.constexpr) -> tl.tensor:
    if F.packed:
        return ragged.tile_count(job.k_groups if F.by_keys else job.q_groups) * job.tile_heads
    else:
        return job.tiles


@triton.jit
def tile_at(job: Job, index: tl.tensor, F: tl.constexpr) -> Tile:
    sequence, head, block = place_of(job, index, F)
    return Tile(sequence_at(job, sequence, F), head, block)


@triton.jit
def place_of(job: Job, index: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's sequence, head and block. Late queries and early keys come first: causal gives them the most work."""
    if F.packed:
        groups = job.k_groups if F.by_keys else job.q_groups
        blocks = ragged.tile_count(groups)
        head, block = in_bands(index, job.tile_heads, blocks, job.together)
        sequence, block = ragged.owner_of(groups, block if F.by_keys else blocks - 1 - block)
    else:
        blocks = tl.cdiv(job.k_len, F.keys) if F.by_keys else tl.cdiv(job.q_len, F.queries // F.stacked_heads)
        lane, block = in_bands(index, job.sequences * job.tile_heads, blocks, job.together)
        sequence, head = lane // job.tile_heads, lane % job.tile_heads
        block = block if F.by_keys else blocks - 1 - block
    if F.stacked_heads > 1:
        stacks = tl.cdiv(job.group, F.stacked_heads)
        head = head // stacks * job.group + head % stacks * F.stacked_heads
    elif F.shared:
        head *= job.share
    return sequence, head, block


@triton.jit
def queries_of(job: Job, tile: Tile, rows: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The head and the query in each of a tile's `rows`. A row that holds none gets a query past the end."""
    if F.stacked_heads == 1:
        return tile.head + 0 * rows, tile.block * F.queries + rows
    else:
        EACH: tl.constexpr = F.queries // F.stacked_heads
        exists = tile.head % job.group + rows // EACH < job.group
        queries = tl.where(exists, tile.block * EACH + rows % EACH, tile.sequence.q_len)
        return tl.where(exists, tile.head + rows // EACH, tile.head), queries


@triton.jit
def plain_rows(heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """This program's sequence, head and rows, in a kernel that treats every row of a tensor alike."""
    lane, block = tl.program_id(0) // tl.cdiv(length, ROWS), tl.program_id(0) % tl.cdiv(length, ROWS)
    zero = 0
    return Sequence(lane // heads, zero, length, zero, zero, zero), lane % heads, block * ROWS + tl.arange(0, ROWS)


@triton.jit
def row_numbers(job: Job, sequence: Sequence, heads: tl.tensor, queries: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Indices into a contiguous `[B, H, Sq]`."""
    lanes = heads.to(tl.int64)
    if not F.packed:
        lanes += sequence.index.to(tl.int64) * job.heads
    return lanes * job.q_len + (sequence.q_start + queries)


@triton.jit
def addresses(
    view: View, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor, OF_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a sequence's `rows`, and which of them exist."""
    start, length = (sequence.k_start, sequence.k_len) if OF_KEYS else (sequence.q_start, sequence.q_len)
    first = view.pointer + (sequence.index * view.strides[0] + start * view.strides[2])
    pointers = first + heads * view.strides[1] + rows * view.strides[2] + columns * view.strides[3]
    return pointers, (rows < length) & (columns < view.width)


@triton.jit
def load(
    view: View, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor, OF_KEYS: tl.constexpr
) -> tl.tensor:
    pointers, inside = addresses(view, sequence, heads, rows, columns, OF_KEYS)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store(
    view: View,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    OF_KEYS: tl.constexpr,
) -> None:
    pointers, inside = addresses(view, sequence, heads, rows, columns, OF_KEYS)
    tl.store(pointers, values.to(view.pointer.dtype.element_ty), inside)
