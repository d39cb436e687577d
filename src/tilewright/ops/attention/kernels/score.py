"""Which elements of a block count, and with what score.

An option that is off is `None`, and leaves no trace in the compiled kernel.

The kernels are compiled without fused multiply-adds of the compiler's choosing. A row's maximum must be subtracted
from the very value that it was taken from, in both passes, or a logit of 1e10 is off by hundreds.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.kernels.block import Block, element
from tilewright.ops.attention.kernels.scheduler import Sequence, Work
from tilewright.ops.attention.kernels.terms import Term
from tilewright.ops.common.dropout import scramble
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import count_of, given

HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def bias_of(work: Work, block: Block) -> tl.tensor:
    if given(work.score.bias):
        return element(work.score.bias, block)
    else:
        return block.keys  # Nothing reads this value.


@triton.jit
def scores_of(
    work: Work,
    block: Block,
    products: tl.tensor,
    bias: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Turns the products `q . k` into scores, and also returns the derivatives of the terms that have one."""
    scores, derivatives = products, ()
    if given(work.score.terms):
        if not work.score.terms[0].scales:
            scores *= work.score.scale
        for i in tl.static_range(count_of(work.score.terms)):
            scores, derivatives = with_term(work.score.terms[i], block, scores, derivatives, bias, CONFIG)
    elif not CONFIG.plain:
        scores *= work.score.scale
    return scores, derivatives


@triton.jit
def with_term(
    term: Term,
    block: Block,
    scores: tl.tensor,
    derivatives: tl.tuple,
    bias: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    if term.staged:
        return term.value(bias, block, scores, CONFIG), derivatives
    elif given(term.derivative):
        return term.value(term.state, block, scores, CONFIG), derivatives + (
            term.derivative(term.state, block, scores, CONFIG),
        )
    else:
        return term.value(term.state, block, scores, CONFIG), derivatives


@triton.jit
def through_terms(gradient: tl.tensor, derivatives: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(derivatives)):
        gradient *= derivatives[i]
    return gradient


@triton.jit
def range_bound(bound: Strided, sequence: tl.tensor, queries: tl.tensor, work: Work) -> tl.tensor:
    pointers = bound.pointer + sequence * bound.strides[0] + queries * bound.strides[1]
    return tl.minimum(tl.maximum(tl.load(pointers, queries < work.q_len, other=0), 0), work.k_len).to(tl.int32)


@triton.jit
def limits_of(work: Work, sequence: Sequence, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lengths, the band and the key range as one interval of keys for each query."""
    position = queries + sequence.offset
    start, end = 0 if work.left is None else position - work.left, tl.where(queries < sequence.q_len, sequence.k_len, 0)
    if work.right is not None:
        end = tl.minimum(end, position + work.right + 1)
    if given(work.score.key_start):
        start = tl.maximum(start, range_bound(work.score.key_start, sequence.index, queries, work))
        end = tl.minimum(end, range_bound(work.score.key_end, sequence.index, queries, work))
    return start, end


@triton.jit
def hide(work: Work, block: Block, scores: tl.tensor, KNOWN: tl.constexpr = -1) -> tl.tensor:
    """`HIDDEN` for the keys that do not count.

    `KNOWN` has the bits of a key that the compiler knows for each register. It then compares with constants.
    """
    start, end = limits_of(work, block.sequence, block.queries)
    return hide_outside(work, block, scores, start, end, KNOWN)


@triton.jit
def hide_outside(
    work: Work, block: Block, scores: tl.tensor, start: tl.tensor, end: tl.tensor, KNOWN: tl.constexpr = -1
) -> tl.tensor:
    known, rest = block.keys & KNOWN, block.keys & (-1 - KNOWN)
    counts = known < end - rest
    if work.left is not None or given(work.score.key_start):
        counts &= known >= start - rest
    if given(work.score.mask):
        counts &= element(work.score.mask, block) != 0
    if given(work.score.mask_mod):
        counts &= work.score.mask_mod.value(work.score.mask_mod.state, block, scores, None)
    if given(work.score.keep):
        lane = block.sequence.index * work.score.keep.strides[0] + block.heads * work.score.keep.strides[1]
        rows, columns = block.queries // work.score.block, block.keys // work.score.block
        found = (
            work.score.keep.pointer + lane + rows * work.score.keep.strides[2] + columns * work.score.keep.strides[3]
        )
        counts &= tl.load(found, counts, other=0) != 0
    return tl.where(counts, scores, HIDDEN)


@triton.jit
def block_of(work: Work, sequence: Sequence, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> Block:
    first, second = 0, 0
    if work.score.seed is not None:
        seed = tl.load(work.score.seed)
        low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
        first = scramble(heads, scramble(sequence.index, low, high), low)
        second = scramble(heads, scramble(sequence.index, high, low + 1), high)
    return Block(sequence, heads, queries, keys, first, second)


@triton.jit
def after_dropout(work: Work, block: Block, weights: tl.tensor) -> tl.tensor:
    """Zeroes the weights that are dropped. Scaling up the others is left to the end of the sums.

    The mask is the top bits of the product of an odd random word for the query and one for the key. The words depend
    on the seed, the sequence, the head and the position alone, so every tiling sees the same mask, and an element
    costs one multiplication, a small part of what Philox would.
    """
    if work.score.seed is not None:
        query_words = scramble(block.queries, block.first_rng_key, block.second_rng_key) | 1
        key_words = scramble(block.keys, block.second_rng_key, block.first_rng_key + 1) | 1
        weights = tl.where(query_words * key_words >= work.score.drop_below.to(tl.uint32) * 2, weights, 0.0)
    return weights
