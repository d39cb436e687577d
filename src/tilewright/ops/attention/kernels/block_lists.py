"""Reduces masks, key ranges and a layout, on the device, to each tile's list of the blocks that it can see."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core.functions.program import parsed
from tilewright.ops.attention.kernels import mask_bits, score, walk
from tilewright.ops.attention.kernels.scheduler import Config, Sequence, Work, WorkTile, sequence_at
from tilewright.ops.attention.kernels.terms import Term
from tilewright.runtime.arguments import Size, Strided, strided, table
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given

SOME, ALL = tl.constexpr(1), tl.constexpr(2)
CHUNK = tl.constexpr(128)


class Summaries(NamedTuple):
    mask: Strided | None  # [B, H, query blocks, key blocks] SOME and ALL bits
    mask_mod: Strided | None  # The same bits, for a mask function.
    # This is [B, query blocks, 4]: the start and end of what any query sees, then of what every query sees.
    ranges: Strided | None


def mask_view(mask: torch.Tensor) -> Strided:
    """A padding mask is read a byte at a time anyway, so its alignment, which follows the length, is left out."""
    found = strided(mask, vectors=True)
    return found if mask.shape[2] > 1 else found._replace(strides=(*table(mask).strides[:2], *found.strides[2:]))


def with_lists(plan: Plan, work: Work, config: Config, mask_mod: str, takes_bits: bool) -> Work:
    mask, start, end = (
        None if x is None else x.pointer for x in (work.score.mask, work.score.key_start, work.score.key_end)
    )
    keep = work.score.keep
    if mask is None and start is None and keep is None and not mask_mod:
        return work
    query_blocks, key_blocks = cdiv(work.q_len, config.queries // config.pack_gqa), cdiv(work.k_len, config.keys)
    summaries = Summaries(None, None, None)
    if mask is not None:
        shape = (*mask.shape[:2], query_blocks if mask.shape[2] > 1 else 1, key_blocks if mask.shape[3] > 1 else 1)
        found = plan.empty(shape, torch.int8)
        sizes = (mask.shape[1], mask.shape[2], Size(mask.shape[3]) if mask.shape[2] > 1 else mask.shape[3])
        plan.launch(summarise_mask_kernel, found.numel(), mask_view(mask), found, *sizes, config)
        summaries = summaries._replace(mask=table(found))
    if mask_mod:
        program = parsed(mask_mod)
        used = program.operations_in(program.value)
        kept = (1, 1) if keep is None else keep.pointer.shape
        lanes = work.sequences if "batch" in used else kept[0], work.heads if "head" in used else kept[1]
        found = plan.empty((*lanes, query_blocks, key_blocks), torch.int8)
        bits = mask_bits.allocate(plan, program, found, config) if takes_bits else None
        plan.launch(summarise_function_kernel, found.numel(), work, found, bits, lanes[1], config)
        summaries = summaries._replace(mask_mod=table(found))
        if bits is not None:
            work = work._replace(score=work.score._replace(mask_mod=Term(bits, mask_bits.load)))
    if start is not None and end is not None:
        found = plan.empty((max(start.shape[0], end.shape[0]), query_blocks, 4), torch.int32)
        plan.launch(summarise_ranges_kernel, found.numel() // 4, work, found, config)
        summaries = summaries._replace(ranges=table(found))
    by_sequence = work.q_offset is not None or any(x is not None and x.pointer.shape[0] > 1 for x in (*summaries, keep))
    sequences = work.sequences if by_sequence or work.key_lengths is not None else 1
    sequences = work.sequences * work.parts if config.split else sequences
    heads = (
        work.heads // work.share if any(x is not None and x.pointer.shape[1] > 1 for x in (*summaries[:2], keep)) else 1
    )
    own, other = (key_blocks, query_blocks * work.share) if config.by_keys else (query_blocks, key_blocks)
    other = config.split // config.keys if config.split else other
    work = work._replace(lists=table(plan.empty((sequences, heads, own, 1 + other), torch.int32)))
    plan.launch(list_kernel, sequences * heads * own, work, summaries, heads, own, config)
    if keep is not None and work.score.block.value >= max(
        config.queries, config.keys
    ):  # every listed block is wholly kept
        work = work._replace(score=work.score._replace(keep=None, block=None))
    return work


@triton.jit
def summarise_mask_kernel(
    mask: Strided, found: tl.tensor, heads: tl.tensor, height: tl.tensor, width: tl.tensor, CONFIG: tl.constexpr
) -> None:
    ROWS: tl.constexpr = 1 if mask.strides[2] is None else CONFIG.queries // CONFIG.pack_gqa
    COLUMNS: tl.constexpr = 1 if mask.strides[3] is None else CONFIG.keys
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
def summarise_function_kernel(
    work: Work, found: tl.tensor, bits: Strided, heads: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Runs it on the blocks that the layout keeps. Done for each call, this cannot go stale."""
    across, down = tl.cdiv(work.k_len, CONFIG.keys), tl.cdiv(work.q_len, CONFIG.queries)
    lane, query_block, key_block = (
        tl.program_id(0) // (across * down),
        tl.program_id(0) // across % down,
        tl.program_id(0) % across,
    )
    kept, summary = lane >= 0, 0
    if given(work.score.keep):
        kept, _ = within_layout(work, lane // heads, lane % heads, query_block, key_block, kept, kept, CONFIG)
    if kept:
        queries = query_block * CONFIG.queries + tl.arange(0, CONFIG.queries)
        keys = key_block * CONFIG.keys + tl.arange(0, CONFIG.keys)
        if CONFIG.by_keys:
            queries, keys = queries[:, None], keys[None, :]
        else:
            queries, keys = queries[None, :], keys[:, None]
        zero, like = 0, (queries + keys).to(tl.float32) * work.score.scale
        sequence = Sequence(lane // heads, zero, work.q_len, zero, work.k_len, zero, zero)
        block = score.block_of(
            work, sequence, lane % heads, tl.minimum(queries, work.q_len - 1), tl.minimum(keys, work.k_len - 1)
        )
        counts = work.score.mask_mod.value(work.score.mask_mod.state, block, like, None)
        seen = tl.sum(counts.to(tl.int32))
        summary = tl.where(seen > 0, SOME, 0) + tl.where(seen == CONFIG.queries * CONFIG.keys, ALL, 0)
        if given(bits):
            walked, own = (query_block, keys) if CONFIG.by_keys else (key_block, queries)
            mask_bits.store(bits, block, walked, own, counts)
    tl.store(found + tl.program_id(0), tl.cast(summary, tl.int8))


@triton.jit
def summarise_ranges_kernel(work: Work, found: tl.tensor, CONFIG: tl.constexpr) -> None:
    ROWS: tl.constexpr = CONFIG.queries // CONFIG.pack_gqa
    blocks = tl.cdiv(work.q_len, ROWS)
    sequence, queries = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    start = score.range_bound(work.score.key_start, sequence, queries, work)
    end = score.range_bound(work.score.key_end, sequence, queries, work)
    mine = found + tl.program_id(0).to(tl.int64) * 4
    tl.store(mine, tl.min(tl.where(start < end, start, work.k_len)))
    tl.store(mine + 1, tl.max(tl.where(start < end, end, 0)))
    tl.store(mine + 2, tl.max(start))
    tl.store(mine + 3, tl.min(tl.where(queries < work.q_len, end, work.k_len)))


@triton.jit
def within_layout(
    work: Work,
    sequence: tl.tensor,
    heads: tl.tensor,
    query_block: tl.tensor,
    key_block: tl.tensor,
    some: tl.tensor,
    every: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrows `some` and `every` by the layout's blocks that each of ours overlaps."""
    SIDE: tl.constexpr = work.score.block
    first = work.score.keep.pointer + sequence * work.score.keep.strides[0] + heads * work.score.keep.strides[1]
    found = some & ~some
    for i in tl.static_range(0, CONFIG.queries, SIDE):
        for j in tl.static_range(0, CONFIG.keys, SIDE):
            query, key = query_block * CONFIG.queries + i, key_block * CONFIG.keys + j
            at = query // SIDE * work.score.keep.strides[2] + key // SIDE * work.score.keep.strides[3]
            kept = tl.load(first + at, some & (query < work.q_len) & (key < work.k_len), other=0) != 0
            found, every = found | kept, every & kept
    return found, every


@triton.jit
def list_kernel(work: Work, summaries: Summaries, heads: tl.tensor, blocks: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Goes along the tile's band, and keeps the blocks that the summaries do not rule out."""
    lane = tl.program_id(0) // blocks
    tile = WorkTile(sequence_at(work, lane // heads, CONFIG), lane % heads * work.share, tl.program_id(0) % blocks)
    band, entries = walk.band(work, tile, CONFIG), walk.list_of(work, tile) + 1
    count = 0
    for first in range(0, band.steps, CHUNK):
        steps = first + tl.arange(0, CHUNK)
        member, block = steps // band.blocks, band.first + steps % band.blocks
        query_block, key_block = (block, tile.block) if CONFIG.by_keys else (tile.block + 0 * block, block)
        some = steps < band.steps
        every = (block >= band.clear_first) & (block < band.clear_end)
        for i in tl.static_range(2):
            if given(summaries[i]):
                at = tile.sequence.index * summaries[i].strides[0] + (tile.head + member) * summaries[i].strides[1]
                at += query_block * summaries[i].strides[2] + key_block * summaries[i].strides[3]
                bits = tl.load(summaries[i].pointer + at, some, other=0)
                some, every = some & ((bits & SOME) != 0), every & ((bits & ALL) != 0)
        if given(summaries.ranges):
            limits = summaries.ranges.pointer + tile.sequence.index * summaries.ranges.strides[0]
            limits += query_block * summaries.ranges.strides[1]
            start, end = key_block * CONFIG.keys, key_block * CONFIG.keys + CONFIG.keys
            some &= (end > tl.load(limits, some, other=0)) & (start < tl.load(limits + 1, some, other=0))
            every &= (start >= tl.load(limits + 2, some, other=0)) & (end <= tl.load(limits + 3, some, other=0))
        if given(work.score.keep):
            some, every = within_layout(
                work, tile.sequence.index, tile.head + member, query_block, key_block, some, every, CONFIG
            )
        places = count + tl.cumsum(some.to(tl.int32), 0) - 1
        tl.store(
            entries + places, (member * tl.cdiv(work.q_len, CONFIG.queries) + block) * 2 + tl.where(every, 0, 1), some
        )
        count += tl.sum(some.to(tl.int32), 0)
    tl.store(entries - 1, count)
