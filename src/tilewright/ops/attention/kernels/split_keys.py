"""A few queries cannot fill the GPU, so their keys are split among programs, as in Flash-Decoding.

The parts have a fixed size, counted from the first key, and are merged in a fixed order. An empty part adds exact
zeros, and one part alone keeps its bits. So a sequence's bits depend on neither its batch nor its cache's capacity.
Flash-Decoding is described at https://pytorch.org/blog/flash-decoding.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, scheduler, softmax
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.attention.kernels.score import HIDDEN
from tilewright.ops.attention.kernels.softmax import LN_2, Rows
from tilewright.ops.attention.problem import SPLIT, Options, Tensors, key_count
from tilewright.ops.common import early_launch
from tilewright.runtime.arguments import Constant, Stride
from tilewright.runtime.integers import next_power_of_two
from tilewright.runtime.plan import Plan

FEW_QUERIES, KEYS = 16, SPLIT
PARTS = tl.constexpr(32)  # This many parts are merged at a time.

Attend = Callable[[Plan, Tensors, Options, Tensor, Rows], None]


def attend(whole: Attend, plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    """Plans a backend's forward pass `whole`, with the keys split among programs where that applies."""
    if t.cu_q is not None or t.q.shape[2] > FEW_QUERIES or key_count(t) <= KEYS:
        return whole(plan, t, options, out, rows)
    options = options._replace(split=KEYS)
    batch, heads, length, width = out.shape
    parts = planning.split_parts(t, options)
    partial = plan.empty((batch * parts, heads, length, width), rows.stats.dtype)
    stats = plan.empty((3, *partial.shape[:3]), partial.dtype)
    of_parts = Rows(stats, Stride(stats[0].numel()), stats[2], None, None, None)
    whole(plan, t, options, partial, of_parts)
    sizes = planning.scale_log2_of(t, options), parts, heads, length, Constant(max(next_power_of_two(width), 16))
    views = planning.view(partial), of_parts, planning.view(out), rows
    early_launch.launch(plan, merge_kernel, batch * heads * length, *views, *sizes, **planning.COMPILE)


@triton.jit
def merge_kernel(
    partial: View,
    of_parts: Rows,
    out: View,
    rows: Rows,
    scale_log2: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program has one row."""
    SUM: tl.constexpr = rows.stats.dtype.element_ty
    early_launch.follow_previous_kernel(EARLY)
    sequence, head, query = scheduler.plain_rows(heads, length, 1)
    first, step = sequence.index.to(tl.int64) * parts, tl.cast(heads, tl.int64) * length
    own = first * step + tl.program_id(0) % step
    columns, hidden = tl.arange(0, WIDTH)[None, :], tl.full([], HIDDEN, SUM)
    # These are the maxima over the parts: of their `row_max`, of their logarithms under that, and of their LSEs.
    largest, top, lse = hidden, hidden, hidden
    sums, totals = tl.zeros([PARTS], SUM), tl.zeros([PARTS, WIDTH], SUM)
    for start in range(0, parts, PARTS):  # all of a step's loads are under way at once
        part, row_max, log_sum = read(of_parts, own, step, start, parts)
        lses = tl.load(of_parts.lse + own + part * step, part < parts, other=HIDDEN)
        pointers = partial.pointer + (own + part * step)[:, None] * partial.width + columns
        values = tl.load(pointers, (part < parts)[:, None] & (columns < out.width), other=0.0)
        empty, before = log_sum == HIDDEN, or_zero(largest)
        largest, lse = tl.maximum(largest, tl.max(tl.where(empty, HIDDEN, row_max))), tl.maximum(lse, tl.max(lses))
        earlier = tl.where(top == HIDDEN, HIDDEN, top + (before - or_zero(largest)) * scale_log2)
        logs = tl.where(empty, HIDDEN, (row_max - or_zero(largest)) * scale_log2 + log_sum)
        top = tl.maximum(earlier, tl.max(logs))
        row_scale, weights = tl.exp2(earlier - or_zero(top)), tl.exp2(logs - or_zero(top))
        totals = totals * row_scale + tl.where(empty[:, None], 0.0, weights[:, None] * values)
        sums = sums * row_scale + weights
    total = tl.sum(sums)
    rest, factor = tl.log2(total), tl.where(total == 0, 0.0, 1 / total)
    tl.store(rows.stats + tl.program_id(0), or_zero(largest))
    tl.store(rows.stats + rows.count + tl.program_id(0), tl.where(total == 0, -HIDDEN, top + rest))
    tl.store(rows.lse + tl.program_id(0), (lse + rest * LN_2).to(rows.lse.dtype.element_ty))
    softmax.store_result(out, rows, sequence, head, query[:, None], columns, tl.sum(totals, 0, keep_dims=True) * factor)


@triton.jit
def or_zero(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == HIDDEN, 0.0, largest)


@triton.jit
def read(
    of_parts: Rows, own: tl.tensor, step: tl.tensor, start: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Reads some parts' numbers, row maxima and logarithms. The logarithm of a part without keys is `HIDDEN`."""
    part = start + tl.arange(0, PARTS)
    row_max = tl.load(of_parts.stats + own + part * step, part < parts, other=0.0)
    log_sum = tl.load(of_parts.stats + of_parts.count + own + part * step, part < parts, other=-HIDDEN)
    return part, row_max, tl.where(log_sum == -HIDDEN, HIDDEN, log_sum)
