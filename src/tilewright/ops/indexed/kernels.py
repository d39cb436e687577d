"""What both backends share. A work tile is one query: its rows are the heads of a group, which see the same keys."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.attention.kernels.planning import allocate_like
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.common.elements import LOG2_E
from tilewright.ops.indexed import distinct
from tilewright.ops.indexed.problem import Forward, Options, Tensors, keeps_remainder
from tilewright.runtime.arguments import Constant, Strided, scalar, table
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

HIDDEN = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Config:
    """A head is cut into two pieces, each a power of two: 576 is 512 and 64. The second may be 0."""

    rows: int
    keys: int  # A step has this many keys.
    head_size: int
    head_rest: int
    value_size: int
    value_rest: int
    shared: bool  # the values are the first piece of the keys


class Work(NamedTuple):
    heads: Int
    group: Int
    q_len: Int
    k_len: Int
    indices: Strided
    slots: Int  # Each query's list has room for this many keys.
    block: Int
    causal: bool
    scale: Float
    sinks: Strided | None
    stats: Pointer
    rows: Int  # The rows of all sequences and heads together.


class WorkTile(NamedTuple):
    sequence: Int
    key_head: Int
    query: Int
    member: Int  # Which of the group's heads the tile's first row belongs to.


def pieces(width: int, least: int) -> tuple[int, int]:
    whole = max(next_power_of_two(width), least)
    rest = max(next_power_of_two(width - whole // 2), least)
    return (whole // 2, rest) if whole > 128 and rest < whole // 2 else (whole, 0)


def config_of(t: Tensors, options: Options, rows: int, keys: int, least: int) -> Config:
    head, value = pieces(int(t.q.shape[3]), least), pieces(int(t.v.shape[3]), least)
    return Config(rows, keys, *head, *value, options.shared and t.v.shape[3] == head[0])


def work_of(t: Tensors, options: Options, stats: Tensor) -> Work:
    lengths = t.q.shape[1], t.q.shape[1] // t.k.shape[1], t.q.shape[2], t.k.shape[2]
    lists = table(t.indices), t.indices.shape[3] * options.block, Constant(options.block), options.causal
    sinks = None if t.sinks is None else table(t.sinks)
    return Work(*lengths, *lists, scalar(options.scale, t.q.dtype), sinks, stats, stats.numel() // 2)


def programs(t: Tensors, config: Config) -> int:
    return t.q.shape[0] * t.k.shape[1] * t.q.shape[2] * cdiv(t.q.shape[1] // t.k.shape[1], config.rows)


def begin_forward(plan: Plan, t: Tensors, options: Options) -> Forward:
    """Checks the indices, and allocates the results."""
    distinct.check(plan, t, options)
    out = allocate_like(plan, t.q, t.q.dtype, t.v.shape[3])
    stats = plan.empty((2, *t.q.shape[:3]), sum_type(t.q.dtype))
    return out, stats, allocate_like(plan, t.q, torch.int8, t.v.shape[3]) if keeps_remainder(t, options) else None


@triton.jit
def tile_of(work: Work, CONFIG: tl.constexpr) -> WorkTile:
    """Neighbouring programs have one key head, which stays in L2."""
    each, key_heads = tl.cdiv(work.group, CONFIG.rows), work.heads // work.group
    lane, query = tl.program_id(0) // each // work.q_len, tl.program_id(0) // each % work.q_len
    return WorkTile(lane // key_heads, lane % key_heads, query, tl.program_id(0) % each * CONFIG.rows)


@triton.jit
def keys_at(work: Work, tile: WorkTile, slots: tl.tensor) -> tl.tensor:
    """Negative where a slot has no key that counts."""
    lane = tile.sequence * work.indices.strides[0] + tile.key_head * work.indices.strides[1]
    first = work.indices.pointer + (lane + tile.query * work.indices.strides[2])
    entries = tl.load(first + slots // work.block * work.indices.strides[3], slots < work.slots, other=-1)
    end = tile.query + 1 + work.k_len - work.q_len if work.causal else work.k_len
    keys = (
        tl.minimum(tl.maximum(entries, -1), work.k_len // work.block + 1).to(tl.int32) * work.block + slots % work.block
    )
    return tl.where(keys < end, keys, -1)


@triton.jit
def of_heads(x: View, work: Work, tile: WorkTile, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = x.pointer + (tile.sequence * x.strides[0] + tile.query * x.strides[2])
    pointers = first + (tile.key_head * work.group + tile.member + rows) * x.strides[1] + columns * x.strides[3]
    return pointers, (tile.member + rows < work.group) & (columns < x.width)


@triton.jit
def of_keys(x: View, tile: WorkTile, keys: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = x.pointer + (tile.sequence * x.strides[0] + tile.key_head * x.strides[1])
    return first + keys * x.strides[2] + columns * x.strides[3], (keys >= 0) & (columns < x.width)


@triton.jit
def row_numbers(work: Work, tile: WorkTile, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Into a contiguous `[B, H, Sq]`, and which exist."""
    heads = tile.sequence.to(tl.int64) * work.heads + tile.key_head * work.group + tile.member + rows
    return heads * work.q_len + tile.query, tile.member + rows < work.group


@triton.jit
def first_maximum(work: Work, tile: WorkTile, rows: tl.tensor) -> tl.tensor:
    """A sink is a key that has been seen already, so the running sum starts at 1."""
    row_max = rows.to(work.stats.dtype.element_ty) + HIDDEN
    if given(work.sinks):
        heads = tile.key_head * work.group + tl.minimum(tile.member + rows, work.group - 1)
        row_max = tl.load(work.sinks.pointer + heads * work.sinks.strides[0]).to(row_max.dtype)
    return row_max


@triton.jit
def advance(scores: tl.tensor, row_max: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's weights, the new maximum, and the factor by which the sums so far shrink."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    return weights_of(scores, new_max), new_max, tl.exp2((row_max - safe_max(new_max)) * LOG2_E)


@triton.jit
def weights_of(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - safe_max(row_max)[:, None]) * LOG2_E)


@triton.jit
def safe_max(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def conclude(work: Work, tile: WorkTile, rows: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Stores the rows' statistics, and returns the factor that normalises their output."""
    at, inside = row_numbers(work, tile, rows)
    empty = (row_max == HIDDEN) & (row_sum <= 1)
    tl.store(work.stats + at, tl.where(empty, 0.0, row_max), inside)
    tl.store(work.stats + work.rows + at, tl.where(empty, HIDDEN, tl.log(row_sum)), inside)
    return tl.where(empty, 0.0, 1 / row_sum)


@triton.jit
def load_statistics(
    work: Work, tile: WorkTile, rows: tl.tensor, delta: tl.tensor, lse_grad: Strided | None, deltas: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's largest score, its logarithm, and its `delta` less the gradient of its LSE, which is also stored."""
    at, inside = row_numbers(work, tile, rows)
    if given(lse_grad):
        heads = tile.key_head * work.group + tile.member + rows
        lane = tile.sequence * lse_grad.strides[0] + tile.query * lse_grad.strides[2]
        delta -= tl.load(lse_grad.pointer + lane + heads * lse_grad.strides[1], inside, other=0.0)
    tl.store(deltas + at, delta, inside)
    log_sum = tl.load(work.stats + work.rows + at, inside, other=0.0)
    return tl.load(work.stats + at, inside, other=0.0), tl.where(log_sum == HIDDEN, 0.0, log_sum), delta
