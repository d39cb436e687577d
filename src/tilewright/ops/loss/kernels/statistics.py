"""The epilogue that reduces a tile of logits to a few numbers for each row, and the kernel that merges those.

For a summed loss the epilogue also stores `exp(logit - shift)`. The shift is 0 wherever the exponentials are safe
without one. A row's tiles then nearly always agree, and its exponentials are its probabilities times one factor.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core.checks import sum_type
from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams, Memory, Place, absolute, chunk_place, row_vector
from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.ops.loss.kernels.logits import Head, exp, logits, of_classes, relative, targets, through_softcap
from tilewright.ops.loss.problem import Options, Statistics
from tilewright.runtime.arguments import Constant, Stride, anywhere
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

NOTHING = tl.constexpr(-3e38)  # the maximum of a tile whose logits are all -inf
NO_COLUMN = tl.constexpr(2**30)


class Partials(NamedTuple):
    """The statistics of each tile's part of a row. All but `picked` are `[tiles, rows]`."""

    shift: Pointer
    total: Pointer  # The sum of the exponentials.
    weighted: Pointer  # the sum of the exponentials times their exponents, for the entropy
    best: Pointer  # the column of the largest logit
    plain: Pointer  # the sum of the logits
    picked: Pointer  # [rows] the target's logit
    tiles: Int
    rows: Int
    width: Int  # The width of a tile.


class State(NamedTuple):
    head: Head
    partials: Partials
    lowest: Float  # a tile's largest exponent is kept between these
    highest: Float


@dataclass(frozen=True)
class Reduce(Epilogue):
    head: Head
    options: Options
    keeps_exponentials: bool  # Whether the exponentials are stored, in the product's `out`.

    @property
    def sums_by_tile(self) -> bool:
        return True

    def params(self, plan: Plan, matrices: Matrices, config: Config, memory: Memory) -> EpilogueParams:
        shape = (cdiv(matrices.n, config.width), matrices.m)
        dtype = sum_type(matrices.out.dtype)
        entropy = self.options.with_entropy
        smoothing = bool(self.options.label_smoothing)
        wanted = (dtype, dtype, entropy and dtype, entropy and torch.int32, smoothing and dtype)
        shift, total, weighted, best, plain = (plan.empty(shape, kind) if kind else None for kind in wanted)
        picked = plan.empty([matrices.m], dtype)
        rows = Stride(matrices.m)
        partials = Partials(shift, total, weighted, best, plain, picked, shape[0], rows, config.width)
        out = memory.output(matrices.out)
        if not self.keeps_exponentials:
            return EpilogueParams(out, State(self.head, partials, 0.0, 0.0), finish)
        exponents = (8.0, 8.0) if matrices.out.dtype == torch.float16 else (-44.0, 44.0)
        return EpilogueParams(out, State(self.head, partials, *exponents), finish, late=(out,))


@triton.jit
def finish(
    epilogue: EpilogueParams, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    return reduce(epilogue.state, chunks, within, CONFIG)


@triton.jit
def reduce(state: State, chunks: tl.tuple, within: Place, CONFIG: tl.constexpr) -> tl.tuple:
    """The tensor cores wait for this, so what few tiles need is behind branches."""
    first, columns, values = absolute(within), within.columns, ()
    rows = row_vector(first)
    inside, zero = rows < first.tile.row_end, rows.to(chunks[0].dtype) * 0
    target, _ = targets(state.head, rows, inside)
    for i in tl.static_range(len(chunks)):
        values += (logits(state.head, chunks[i], within, i),)
    if first.column + CONFIG.width > state.head.size:
        values = masked(values, within, state.head.size)
    top = zero + NOTHING
    for i in tl.static_range(len(chunks)):
        top = tl.maximum(top, tl.max(values[i], 1))
    shift = top - tl.minimum(tl.maximum(top, state.lowest), state.highest)

    has_target = inside & (target >= first.column) & (target < first.column + CONFIG.width)
    if tl.max(has_target.to(tl.int32), 0) > 0:
        picked = zero
        for i in tl.static_range(len(chunks)):
            picked += tl.sum(tl.where(columns == relative(target, within, i)[:, None], values[i], 0.0), 1)
        tl.store(state.partials.picked + rows, picked, has_target)

    total, weighted, plain, best, exponentials = zero, zero, zero, rows * 0 + NO_COLUMN, ()
    for i in tl.static_range(len(chunks)):
        exponents = values[i] - shift[:, None]
        powers = exp(exponents)
        total += tl.sum(powers, 1)
        if given(state.partials.weighted):
            weighted += tl.sum(powers * tl.maximum(exponents, NOTHING), 1)
            earliest = tl.min(tl.where(values[i] == top[:, None], columns, NO_COLUMN), 1)
            best = tl.minimum(best, earliest + chunk_place(first, i).column)
        if given(state.partials.plain):
            counted = tl.where(columns < relative(state.head.size, within, i), values[i], 0.0)
            if given(state.head.smoothing_weights):
                counted *= of_classes(state.head.smoothing_weights, state.head, within, i)
            plain += tl.sum(counted, 1)
        exponentials += (through_softcap(state.head, powers, values[i]),)

    here = first.column // CONFIG.width * state.partials.rows + rows
    tl.store(state.partials.shift + here, shift, inside)
    tl.store(state.partials.total + here, total, inside)
    if given(state.partials.weighted):
        tl.store(state.partials.weighted + here, weighted, inside)
        tl.store(state.partials.best + here, best, inside)
    if given(state.partials.plain):
        tl.store(state.partials.plain + here, plain, inside)
    return exponentials


@triton.jit
def masked(values: tl.tuple, within: Place, end: tl.tensor) -> tl.tuple:
    kept = ()
    for i in tl.static_range(len(values)):
        kept += (tl.where(within.columns < relative(end, within, i), values[i], -float("inf")),)
    return kept


class Merged(NamedTuple):
    """`Statistics`, for some of the tokens."""

    log_prob: Pointer
    lse: Pointer
    mean: Pointer
    entropy: Pointer
    top1: Pointer
    shift: Pointer
    log_total: Pointer
    uneven: Pointer  # whether the shifts of a row's tiles differ


def merge(plan: Plan, state: State, found: Statistics, with_uneven: bool = False) -> Merged:
    rows = found.lse.shape[0]
    block = 128 if plan.target.interpreted else 8
    uneven = plan.empty([rows], torch.int8) if with_uneven else None
    merged = Merged(*found[:-1], found.normalizer[0], anywhere(found.normalizer[1]), uneven)
    plan.launch(merge_kernel, cdiv(rows, block), state.head, state.partials, merged, Constant(block), Constant(128))
    return merged


@triton.jit
def merge_kernel(head: Head, partials: Partials, out: Merged, ROWS: tl.constexpr, TILES: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < partials.rows
    zeros = tl.zeros([TILES, ROWS], out.lse.dtype.element_ty)
    highest, lowest = zeros + NOTHING, zeros - NOTHING
    for start in range(0, partials.tiles, TILES):
        here, exists = block_at(partials, start, rows, TILES)
        shifts = tl.load(partials.shift + here, exists, other=NOTHING)
        highest, lowest = tl.maximum(highest, shifts), tl.minimum(lowest, tl.where(exists, shifts, -NOTHING))
    shift = tl.max(highest, 0)

    totals, weighted, plain, best = zeros, zeros, zeros, tl.full([TILES, ROWS], NO_COLUMN, tl.int32)
    for start in range(0, partials.tiles, TILES):
        here, exists = block_at(partials, start, rows, TILES)
        below = tl.maximum(tl.load(partials.shift + here, exists, other=NOTHING) - shift[None, :], NOTHING)
        factors, sums = exp(below), tl.load(partials.total + here, exists, other=0.0)
        totals += factors * sums
        if given(partials.weighted):
            weighted += factors * tl.load(partials.weighted + here, exists, other=0.0) + factors * below * sums
            best = tl.minimum(best, tl.load(partials.best + here, exists & (below == 0), other=NO_COLUMN))
        if given(partials.plain):
            plain += tl.load(partials.plain + here, exists, other=0.0)
    total = tl.sum(totals, 0)
    log_total = tl.log(total)

    target, live = targets(head, rows, inside)
    picked = tl.load(partials.picked + rows, inside & (target >= 0), other=float("nan"))
    exponent = picked - shift
    # The same rounding on both sides makes a certain target's loss exactly 0.
    exponent = tl.where(exponent > log_total - 1, tl.log(exp(exponent)), exponent)
    tl.store(out.log_prob + rows, tl.where(live, exponent - log_total, 0.0), inside)
    tl.store(out.lse + rows, tl.where(live, shift + log_total, 0.0), inside)
    tl.store(out.shift + rows, shift, inside)
    tl.store(out.log_total + rows, log_total, inside)
    if given(partials.weighted):
        tl.store(out.entropy + rows, tl.where(live, log_total - tl.sum(weighted, 0) / total, 0.0), inside)
        top1 = tl.min(best, 0)
        tl.store(out.top1 + rows, tl.where(live, tl.where(top1 >= NO_COLUMN, 0, top1), -1), inside)
    if given(partials.plain):
        tl.store(out.mean + rows, tl.where(live, tl.sum(plain, 0) / head.size - shift - log_total, 0.0), inside)
    if given(out.uneven):
        tl.store(out.uneven + rows, tl.min(lowest, 0) != shift, inside)


@triton.jit
def block_at(partials: Partials, start: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    tiles = start + tl.arange(0, TILES)[:, None]
    return tiles * partials.rows + rows[None, :], (tiles < partials.tiles) & (rows < partials.rows)[None, :]
