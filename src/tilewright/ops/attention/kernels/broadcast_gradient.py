"""The gradient of what is broadcast over the scores: `bias`, or an element that `score_mod` reads of a tensor.

A program owns a block of it, and recomputes the scores of every sequence, head and block that it was broadcast over.
That costs two products. A bias then needs no atomics and no float32 copy. A captured tensor gets the block by atomics.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.core.functions.program import INPUTS, parsed
from tilewright.ops.attention.kernels import generated, planning, products, scheduler, score, softmax, tiling, walk
from tilewright.ops.attention.kernels.block import Block
from tilewright.ops.attention.kernels.scheduler import Config, View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.terms import Term, terms_for
from tilewright.ops.attention.kernels.tiling import TritonConfig
from tilewright.ops.attention.problem import Backward, Options, Tensors, terms_of
from tilewright.runtime.arguments import Strided, strided
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Int


class Extents(NamedTuple):
    sequences: Int
    heads: Int
    query_blocks: Int
    key_blocks: Int


class Goal(NamedTuple):
    """Where the sums go: into `out[part]`, or to the places in `out` that `scatter` gives."""

    out: Strided
    by_query: bool  # Whether the gradient varies along the queries, and along the keys.
    by_key: bool
    scatter: Term | None = None


@dataclasses.dataclass(frozen=True)
class Gradients:
    plan: Plan
    b: Backward
    options: Options
    rows: Rows
    half_precision: bool

    def of_bias(self, out: Tensor) -> None:
        def goal(parts: int) -> Goal:
            found = out[None] if parts == 1 else self.plan.empty((parts, *out.shape), self.rows.stats.dtype)
            return Goal(strided(found), out.shape[2] > 1, out.shape[3] > 1)

        found = self._sum(terms_for_bias(self.b.inputs, self.options), [size != 1 for size in out.shape], goal)
        if found is None:
            self.plan.call(Tensor.zero_, out)
        elif found.out.pointer.shape[0] > 1:
            self.plan.call(lambda total, x: total.copy_(x.sum(0)), out, found.out.pointer)

    def of_captured(self, slot: int, out: Tensor) -> None:
        if self.options.deterministic:
            raise ValueError(
                "the gradient of a tensor that score_mod captures is summed by atomics, and cannot repeat bit for bit: "
                "pass deterministic=False, detach the tensor, or give its values as bias"
            )
        wider = torch.float32 if self.options.tile in HALVES else torch.float64  # each atomic rounds the whole sum
        text = self.options.score_mod
        total = self.plan.zeros([out.numel()], wider)
        for read, partial in parsed(text).partials if text else ():
            if parsed(text).nodes[read].slot == slot:
                *earlier, last = terms_for(self.b.inputs, self.options) or ()
                terms = (
                    *_without_derivatives(earlier),
                    last._replace(derivative=generated.function(text, partial, "derivative")),
                )
                used = parsed(text).operations_in(read)
                if "score" in used:
                    raise ValueError("a tensor that score_mod indexes by the score gets no gradient: detach it")
                scatter = Term(last.state, generated.function(text, read, "place"))
                goal = Goal(strided(total), "query" in used, "key" in used, scatter)
                self._sum(terms, [name in used for name in INPUTS[1:]], lambda parts: goal)  # noqa: B023
        self.plan.call(Tensor.copy_, out, total.unflatten(0, out.shape))

    def _sum(self, terms: tuple[Term, ...], varies: list[bool], goal_for: Callable[[int], Goal]) -> Goal | None:
        """Along the axes on which it does not vary. What is small is summed in parts."""
        plan = self.plan
        t = self.b.inputs
        goals = list[Goal]()
        operands = t.q, t.k, t.v, self.b.grad

        def launch(config: TritonConfig, compile_options: dict[str, int]) -> None:
            config = dataclasses.replace(config, half_precision=self.half_precision)
            work, config = planning.work_of(plan, t, self.options, config, lists=False)
            work = work._replace(score=work.score._replace(terms=terms))
            inputs = [products.operand(plan, x, config.parts) for x in operands]
            owned, summed = extents(work, config, varies)
            programs, steps = math.prod(owned), math.prod(summed)
            each = cdiv(steps, min(cdiv(2 * plan.target.sms, programs), steps))
            goals.append(goal_for(cdiv(steps, each)))
            arguments = work, *inputs, self.rows, goals[-1], owned, summed, each, config
            plan.launch(
                broadcast_gradient_kernel,
                cdiv(steps, each) * programs,
                *arguments,
                **compile_options,
                **planning.COMPILE,
            )

        if t.k.shape[2]:
            tiling.launch_largest(plan, t, self.options, "bias", launch)
        return goals[-1] if goals else None


def extents(work: Work, config: Config, varies: Sequence[bool]) -> tuple[Extents, Extents]:
    """The extents of the blocks that are owned, and of those that each is summed over."""
    whole = (work.sequences, work.heads, cdiv(work.q_len, config.queries), cdiv(work.k_len, config.keys))
    axes = list(zip(varies, whole, strict=True))
    return Extents(*(count if own else 1 for own, count in axes)), Extents(
        *(1 if own else count for own, count in axes)
    )


def terms_for_bias(t: Tensors, options: Options) -> tuple[Term, ...]:
    terms = terms_for(t, options) or ()
    before = list(terms_of(t, options)).index("bias")
    return _without_derivatives(terms[:before]) + terms[before:]


def _without_derivatives(terms: Sequence[Term]) -> tuple[Term, ...]:
    return tuple(term._replace(derivative=None) for term in terms)


@triton.jit
def unravel(index: tl.tensor, extents: Extents) -> Extents:
    lane, block = (
        index // (extents.query_blocks * extents.key_blocks),
        index % (extents.query_blocks * extents.key_blocks),
    )
    return Extents(lane // extents.heads, lane % extents.heads, block // extents.key_blocks, block % extents.key_blocks)


@triton.jit
def place_in_band(work: Work, own: Extents, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether a block of a matrix is seen, and whether it needs a mask. Unless offsets differ, all its steps agree."""
    seen, masked = True, True
    if work.q_offset is None:
        tile = WorkTile(scheduler.sequence_at(work, own.sequences, CONFIG), own.heads, own.query_blocks)
        band = walk.band(work, tile, CONFIG)
        seen = (own.key_blocks >= band.first) & (own.key_blocks < band.first + band.blocks)
        if not (
            given(work.score.mask)
            or given(work.score.mask_mod)
            or given(work.score.keep)
            or given(work.score.key_start)
        ):
            masked = (own.key_blocks < band.clear_first) | (own.key_blocks >= band.clear_end)
    return seen, masked


@triton.jit
def score_gradient(
    work: Work,
    block: Block,
    dots: tl.tensor,
    weight_grad: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tuple,
    masked: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    row_max, log_sum, delta = statistics
    scores, derivatives = score.scores_of(work, block, dots, bias, CONFIG)
    if masked:
        scores = score.hide(work, block, scores)
    weights = softmax.probabilities(work, scores - row_max, log_sum)
    kept = score.after_dropout(work, block, weights)
    return score.through_terms(softmax.score_gradient(work, weights, kept, weight_grad, delta), derivatives)


@triton.jit
def broadcast_gradient_kernel(
    work: Work,
    q: View,
    k: View,
    v: View,
    grad: View,
    rows: Rows,
    goal: Goal,
    owned: Extents,
    summed: Extents,
    each: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    programs = owned.sequences * owned.heads * owned.query_blocks * owned.key_blocks
    part, own = tl.program_id(0) // programs, unravel(tl.program_id(0) % programs, owned)
    first = part * each
    end = tl.minimum(first + each, summed.sequences * summed.heads * summed.query_blocks * summed.key_blocks)
    MATRIX: tl.constexpr = goal.by_query and goal.by_key
    own_queries = own.query_blocks * CONFIG.queries + tl.arange(0, CONFIG.queries)[:, None]
    own_keys = own.key_blocks * CONFIG.keys + tl.arange(0, CONFIG.keys)[None, :]
    masked = True
    if MATRIX:
        own_sequence = scheduler.sequence_at(work, own.sequences, CONFIG)
        bias = score.bias_of(work, score.block_of(work, own_sequence, own.heads, own_queries, own_keys))
        seen, masked = place_in_band(work, own, CONFIG)
        end = tl.where(seen, end, first)
    channels, value_channels = tl.arange(0, CONFIG.head_size)[None, :], tl.arange(0, CONFIG.value_size)[None, :]
    acc = tl.zeros([CONFIG.queries, CONFIG.keys], rows.stats.dtype.element_ty)
    for step in range(first, end):
        other = unravel(step, summed)
        sequence, head = scheduler.sequence_at(work, own.sequences + other.sequences, CONFIG), own.heads + other.heads
        queries, keys = own_queries, own_keys
        if not MATRIX:
            queries, keys = own_queries + other.query_blocks * CONFIG.queries, own_keys + other.key_blocks * CONFIG.keys
        if not MATRIX or given(goal.scatter):
            bias = score.bias_of(work, score.block_of(work, sequence, head, queries, keys))
        block, key_rows = score.block_of(work, sequence, head, queries, keys), tl.trans(keys)
        others = products.load(k, sequence, head // work.group, key_rows, channels, True, CONFIG)
        values = products.load(v, sequence, head // work.group, key_rows, value_channels, True, CONFIG)
        dots = products.pairs(products.load(q, sequence, head, queries, channels, False, CONFIG), others, CONFIG)
        weight_grad = products.pairs(
            products.load(grad, sequence, head, queries, value_channels, False, CONFIG), values, CONFIG
        )
        statistics = softmax.load_statistics(work, rows, sequence, head, queries, CONFIG)
        acc += score_gradient(work, block, dots, weight_grad, bias, statistics, masked, CONFIG)
    acc *= softmax.gradient_factor(work, rows, 1.0)
    inside = True
    if goal.by_query:
        inside = own_queries < work.q_len
    else:
        acc, own_queries = tl.sum(acc, 0, keep_dims=True), 0
    if goal.by_key:
        inside = inside & (own_keys < work.k_len)
    else:
        acc, own_keys = tl.sum(acc, 1, keep_dims=True), 0
    out = goal.out.pointer
    if given(goal.scatter):
        owned_block = score.block_of(
            work, scheduler.sequence_at(work, own.sequences, CONFIG), own.heads, own_queries, own_keys
        )
        places = goal.scatter.value(goal.scatter.state, owned_block, acc, CONFIG)
        lowest = tl.min(places)
        # Most blocks of a table of clamped distances read one entry, and need only one atomic.
        if lowest == tl.max(places):
            tl.atomic_add(out + lowest, tl.sum(acc), sem="relaxed")
        else:
            tl.atomic_add(out + places, acc, inside & (acc != 0), sem="relaxed")
    else:
        out += part * goal.out.strides[0] + own.sequences * goal.out.strides[1] + own.heads * goal.out.strides[2]
        places = own_queries * goal.out.strides[3] + own_keys * goal.out.strides[4] + tl.zeros(acc.shape, tl.int32)
        tl.store(out + places, acc.to(out.dtype.element_ty), inside)
