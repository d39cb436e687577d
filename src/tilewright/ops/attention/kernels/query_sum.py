"""dQ as a float32 sum in global memory, which every tile of keys adds to. That makes five products in place of seven.

A block of it lies in the order of the threads that add to it, and a last kernel undoes that.

The additions come in any order, or are an *ordered reduction*, which repeats bit for bit. A semaphore then counts the
tiles that are done with a block, and the first tile stores its part, so only the semaphores are cleared. Tiles walk
from the last queries to the first: under causal all then start at the same block, and follow one step apart. They are
drawn from the counter in the order of their keys, so a tile only ever waits for a program that is running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import delta, planning, scheduler, softmax
from tilewright.ops.attention.kernels.scheduler import View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors, hides_blocks, sequence_count
from tilewright.ops.common import early_launch
from tilewright.runtime.arguments import Constant
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.types import Function, Int, Pointer, TensorMap

SEMAPHORES = tl.constexpr(2)  # Each block has two, since two warpgroups may share it.


class QuerySum(NamedTuple):
    pointer: Pointer  # [H, blocks, queries * width]
    blocks: Int
    queries: Int
    width: Int
    semaphores: Pointer  # None for any order
    as_matrix: Function  # takes a block, `queries` and `width`
    lines: TensorMap = None  # A descriptor of the same sum, through which TMA adds to it.

    @property
    def to_clear(self) -> Tensor:
        return self.pointer if self.semaphores is None else self.semaphores


def can_be_ordered(t: Tensors, options: Options) -> bool:
    """A tile must know which tiles precede it at a block, and so walk a band."""
    return not hides_blocks(t, options)


def allocate(plan: Plan, t: Tensors, queries: int, width: int, ordered: bool, as_matrix: Function) -> QuerySum:
    sequences = sequence_count(t)
    _, heads, length, _ = t.q.shape
    blocks = sequences * cdiv(length, queries) if t.cu_q is None else length // queries + sequences + 1
    semaphores = delta.cleared_later(plan, heads * blocks * SEMAPHORES.value, torch.int32) if ordered else None
    dq_sum = delta.cleared_later(plan, heads * blocks * queries * width, torch.float32)
    return QuerySum(dq_sum, blocks, Constant(queries), Constant(width), semaphores, as_matrix)


def convert(plan: Plan, t: Tensors, options: Options, dq_sum: QuerySum, rows: Rows, out: Tensor) -> None:
    work, config = planning.blocks_of_queries(plan, t, options, dq_sum.queries.value)
    early_launch.launch(
        plan, convert_kernel, work.tiles, work, dq_sum._replace(lines=None), rows, planning.view(out), config
    )


@triton.jit
def block_number(
    dq_sum: QuerySum, work: Work, tile: WorkTile, head: tl.tensor, block: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.packed:  # one spare block for each sequence leaves room for its ragged end
        first = tile.sequence.q_start // CONFIG.queries + tile.sequence.index
    else:
        first = tile.sequence.index * tl.cdiv(work.q_len, CONFIG.queries)
    return (head * dq_sum.blocks + first + block).to(tl.int64)


@triton.jit
def is_first(work: Work, tile: WorkTile, block: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Whether no earlier tile of keys visits this block of queries."""
    key = tile.block * CONFIG.keys
    first = key == 0
    if work.left is not None:
        first |= block * CONFIG.queries + tile.sequence.offset - work.left >= key
    return first


@triton.jit
def convert_kernel(
    work: Work, dq_sum: QuerySum, rows: Rows, out: View, CONFIG: tl.constexpr, EARLY: tl.constexpr
) -> None:
    early_launch.follow_previous_kernel(EARLY)
    AREA: tl.constexpr = dq_sum.queries * dq_sum.width
    if tl.program_id(0) < scheduler.tile_count(work, CONFIG):
        tile = scheduler.tile_at(work, tl.program_id(0), CONFIG)
        block = block_number(dq_sum, work, tile, tile.head, tile.block, CONFIG)
        values = dq_sum.as_matrix(
            tl.load(dq_sum.pointer + block * AREA + tl.arange(0, AREA)), dq_sum.queries, dq_sum.width
        )
        if dq_sum.semaphores is not None:  # a block that no tile visited was never written
            values = tl.where(tl.load(dq_sum.semaphores + block * SEMAPHORES) == 0, 0.0, values)
        values *= softmax.gradient_factor(work, rows, work.score.scale)
        queries = tile.block * CONFIG.queries + tl.arange(0, CONFIG.queries)[:, None]
        scheduler.store(out, tile.sequence, tile.head, queries, tl.arange(0, dq_sum.width)[None, :], values, False)
