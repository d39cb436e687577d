"""Reduces a mask, key ranges and a layout, on the device, to each tile's list of the blocks that it can see."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Size, Stride, Strided, strided
from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.core.triton_compat import given
from tilewright.ops.attention import score, walk
from tilewright.ops.attention.job import Form, Job, Tile, sequence_at

SOME, ALL = tl.constexpr(1), tl.constexpr(2)
CHUNK = tl.constexpr(128)


class Summaries(NamedTuple):
    mask: Any  # [B, H, query blocks, key blocks] SOME and ALL bits
    ranges: Any  # [B, query blocks, 4] the start and end of what any query sees, then of what every query sees


def table(tensor: Tensor) -> Strided:
    """Like `strided`, but nothing about the strides is compiled in: they follow the lengths."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return Strided(tensor, tuple(Stride(0 if size == 1 else step) for size, step in steps))


def with_lists(plan: Plan, job: Job, form: Form) -> Job:
    mask, start, end = (
        None if x is None else x.pointer for x in (job.score.mask, job.score.key_start, job.score.key_end)
    )
    keep = job.score.keep
    if mask is None and start is None and keep is None:
        return job
    query_blocks, key_blocks = cdiv(job.q_len, form.queries // form.stacked_heads), cdiv(job.k_len, form.keys)
    summaries = Summaries(None, None)
    if mask is not None:
        shape = (*mask.shape[:2], query_blocks if mask.shape[2] > 1 else 1, key_blocks if mask.shape[3] > 1 else 1)
        found = plan.empty(shape, torch.int8)
        sizes = (mask.shape[1], mask.shape[2], Size(mask.shape[3]))
        plan.launch(summarise_mask_kernel, found.numel(), strided(mask, vectors=True), found, *sizes, form)
        summaries = summaries._replace(mask=table(found))
    if start is not None and end is not None:
        found = plan.empty((max(start.shape[0], end.shape[0]), query_blocks, 4), torch.int32)
        plan.launch(summarise_ranges_kernel, found.numel() // 4, job, found, form)
        summaries = summaries._replace(ranges=table(found))
    by_sequence = job.q_offset is not None or any(x is not None and x.pointer.shape[0] > 1 for x in (*summaries, keep))
    sequences = job.sequences if by_sequence else 1
    heads = (
        job.heads // job.share if any(x is not None and x.pointer.shape[1] > 1 for x in (summaries.mask, keep)) else 1
    )
    own, other = (key_blocks, query_blocks * job.share) if form.by_keys else (query_blocks, key_blocks)
    job = job._replace(lists=table(plan.empty((sequences, heads, own, 1 + other), torch.int32)))
    plan.launch(list_kernel, sequences * heads * own, job, summaries, heads, own, form)
    if keep is not None and job.score.block.value >= max(form.queries, form.keys):  # every listed block is wholly kept
        job = job._replace(score=job.score._replace(keep=None, block=None))
    return job


@triton.jit
def summarise_mask_kernel(
    mask: Strided, found: tl.tensor, heads: tl.tensor, height: tl.tensor, width: tl.tensor, F: tl.constexpr
) -> None:
    ROWS: tl.constexpr = 1 if mask.strides[2] is None else F.queries // F.stacked_heads
    COLUMNS: tl.constexpr = 1 if mask.strides[3] is None else F.keys
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    lane = tl.program_id(0) // (across * down)
    rows = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pointers = mask.pointer + lane // heads * mask.strides[0] + lane % heads * mask.strides[1]
    pointers += rows * (0 if mask.strides[2] is None else mask.strides[2])
    pointers += columns * (0 if mask.strides[3] is None else mask.strides[3])
    inside = (rows < height) & (columns < width)
    kept = tl.load(pointers, inside, other=0) != 0
    some, every = tl.max(kept.to(tl.int32)), tl.min((kept | ~inside).to(tl.int32))
    tl.store(found + tl.program_id(0), (some * SOME + every * ALL).to(tl.int8))


@triton.jit
def summarise_ranges_kernel(job: Job, found: tl.tensor, F: tl.constexpr) -> None:
    ROWS: tl.constexpr = F.queries // F.stacked_heads
    blocks = tl.cdiv(job.q_len, ROWS)
    sequence, queries = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    start = score.range_bound(job.score.key_start, sequence, queries, job)
    end = score.range_bound(job.score.key_end, sequence, queries, job)
    mine = found + tl.program_id(0).to(tl.int64) * 4
    tl.store(mine, tl.min(tl.where(start < end, start, job.k_len)))
    tl.store(mine + 1, tl.max(tl.where(start < end, end, 0)))
    tl.store(mine + 2, tl.max(start))
    tl.store(mine + 3, tl.min(tl.where(queries < job.q_len, end, job.k_len)))


@triton.jit
def within_layout(
    job: Job,
    sequence: tl.tensor,
    heads: tl.tensor,
    query_block: tl.tensor,
    key_block: tl.tensor,
    some: tl.tensor,
    every: tl.tensor,
    F: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrows `some` and `every` by the layout's blocks that each of ours overlaps."""
    SIDE: tl.constexpr = job.score.block
    first = job.score.keep.pointer + sequence * job.score.keep.strides[0] + heads * job.score.keep.strides[1]
    found = some & ~some
    for i in tl.static_range(0, F.queries, SIDE):
        for j in tl.static_range(0, F.keys, SIDE):
            query, key = query_block * F.queries + i, key_block * F.keys + j
            at = query // SIDE * job.score.keep.strides[2] + key // SIDE * job.score.keep.strides[3]
            kept = tl.load(first + at, some & (query < job.q_len) & (key < job.k_len), other=0) != 0
            found, every = found | kept, every & kept
    return found, every


@triton.jit
def list_kernel(job: Job, summaries: Summaries, heads: tl.tensor, blocks: tl.tensor, F: tl.constexpr) -> None:
    """Goes along the tile's band, and keeps the blocks that the summaries do not rule out."""
    lane = tl.program_id(0) // blocks
    tile = Tile(sequence_at(job, lane // heads, F), lane % heads * job.share, tl.program_id(0) % blocks)
    band, entries = walk.band(job, tile, F), walk.list_of(job, tile) + 1
    count = 0
    for first in range(0, band.steps, CHUNK):
        steps = first + tl.arange(0, CHUNK)
        member, block = steps // band.blocks, band.first + steps % band.blocks
        query_block, key_block = (block, tile.block) if F.by_keys else (tile.block + 0 * block, block)
        some = steps < band.steps
        every = (block >= band.clear_first) & (block < band.clear_end)
        if given(summaries.mask):
            at = tile.sequence.index * summaries.mask.strides[0] + (tile.head + member) * summaries.mask.strides[1]
            at += query_block * summaries.mask.strides[2] + key_block * summaries.mask.strides[3]
            bits = tl.load(summaries.mask.pointer + at, some, other=0)
            some, every = some & ((bits & SOME) != 0), every & ((bits & ALL) != 0)
        if given(summaries.ranges):
            limits = summaries.ranges.pointer + tile.sequence.index * summaries.ranges.strides[0]
            limits += query_block * summaries.ranges.strides[1]
            start, end = key_block * F.keys, key_block * F.keys + F.keys
            some &= (end > tl.load(limits, some, other=0)) & (start < tl.load(limits + 1, some, other=0))
            every &= (start >= tl.load(limits + 2, some, other=0)) & (end <= tl.load(limits + 3, some, other=0))
        if given(job.score.keep):
            some, every = within_layout(
                job, tile.sequence.index, tile.head + member, query_block, key_block, some, every, F
            )
        places = count + tl.cumsum(some.to(tl.int32), 0) - 1
        tl.store(entries + places, (member * tl.cdiv(job.q_len, F.queries) + block) * 2 + tl.where(every, 0, 1), some)
        count += tl.sum(some.to(tl.int32), 0)
    tl.store(entries - 1, count)
