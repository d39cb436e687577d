"""Which elements of a block count, and with what score.

Every function takes a `Block`, whose `queries` and `keys` are shaped to broadcast against the scores, in either
orientation. An option that is off is `None`, and leaves no trace in the compiled kernel.

The kernels are compiled without fused multiply-adds of the compiler's choosing. A row's maximum must be subtracted
from the very value that it was taken from, in both passes, or a logit of 1e10 is off by hundreds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core.arguments import Strided
from tilewright.core.triton_compat import given
from tilewright.ops.attention.job import Job, Sequence

HIDDEN = tl.constexpr(float("-inf"))


class Score(NamedTuple):
    scale: Any
    unit: Any  # turns a difference of scores into a power of two
    softcap: Any
    softcap_input: Any  # scale / softcap
    slopes: Any
    bias: Any
    sinks: Any
    mask: Any
    keep: Any  # a layout's, unless the block lists have dealt with it
    block: Any
    key_start: Any
    key_end: Any
    seed: Any
    drop_below: Any  # of 2^31
    keep_scale: Any


class Block(NamedTuple):
    sequence: Any
    heads: Any
    queries: Any
    keys: Any
    first_secret: Any  # dropout's, for this sequence and head
    second_secret: Any


@triton.jit
def element(tensor: Strided, block: Block) -> tl.tensor:
    """A block of a tensor that broadcasts to `[B, H, Sq, Sk]`. It keeps size 1 along an axis that is broadcast."""
    pointers = tensor.pointer + block.sequence.index * tensor.strides[0] + block.heads * tensor.strides[1]
    inside = block.sequence.k_len > 0
    if tensor.strides[2] is not None:
        pointers += block.queries * tensor.strides[2]
        inside &= block.queries < block.sequence.q_len
    if tensor.strides[3] is not None:
        pointers += block.keys * tensor.strides[3]
        inside &= block.keys < block.sequence.k_len
    return tl.load(pointers, inside, other=0)


@triton.jit
def bias_of(job: Job, block: Block) -> tl.tensor:
    if given(job.score.bias):
        return element(job.score.bias, block)
    else:
        return block.keys  # never read


@triton.jit
def tanh(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.half_precision:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        y = -2 * tl.abs(x)
        power = tl.exp(y)
        less_one = tl.where(y < -0.5, power - 1, tl.where(power == 1, y, (power - 1) * y / tl.log(power)))  # Kahan's
        return tl.where(x < 0, less_one, -less_one) / (2 + less_one)


@triton.jit
def scores_of(
    job: Job, block: Block, products: tl.tensor, bias: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From `q . k` to scores. Also returns the softcap's slope."""
    scores, slope = products, products
    if job.score.softcap is not None:
        capped = tanh(products * job.score.softcap_input, F)
        scores, slope = capped * job.score.softcap, 1 - capped * capped
    elif not F.plain:
        scores = products * job.score.scale
    if given(job.score.bias):
        scores += bias.to(scores.dtype)
    if given(job.score.slopes):
        lane = tl.minimum(block.sequence.index, job.sequences - 1) * job.score.slopes.strides[0]
        steepness = tl.load(job.score.slopes.pointer + lane + block.heads * job.score.slopes.strides[1])
        distance = (block.queries + block.sequence.offset - block.keys).to(scores.dtype)
        scores -= steepness.to(scores.dtype) * tl.abs(distance)
    return scores, slope


@triton.jit
def through_softcap(job: Job, gradient: tl.tensor, slope: tl.tensor) -> tl.tensor:
    if job.score.softcap is not None:
        gradient *= slope
    return gradient


@triton.jit
def range_bound(bound: Strided, sequence: tl.tensor, queries: tl.tensor, job: Job) -> tl.tensor:
    pointers = bound.pointer + sequence * bound.strides[0] + queries * bound.strides[1]
    return tl.minimum(tl.maximum(tl.load(pointers, queries < job.q_len, other=0), 0), job.k_len).to(tl.int32)


@triton.jit
def limits_of(job: Job, sequence: Sequence, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lengths, the band and the key range as one interval of keys for each query."""
    position = queries + sequence.offset
    start, end = 0 if job.left is None else position - job.left, tl.where(queries < sequence.q_len, sequence.k_len, 0)
    if job.right is not None:
        end = tl.minimum(end, position + job.right + 1)
    if given(job.score.key_start):
        start = tl.maximum(start, range_bound(job.score.key_start, sequence.index, queries, job))
        end = tl.minimum(end, range_bound(job.score.key_end, sequence.index, queries, job))
    return start, end


@triton.jit
def hide(job: Job, block: Block, scores: tl.tensor) -> tl.tensor:
    """`HIDDEN` for the keys that do not count."""
    start, end = limits_of(job, block.sequence, block.queries)
    return hide_outside(job, block, scores, start, end)


@triton.jit
def hide_outside(job: Job, block: Block, scores: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    counts = block.keys < end
    if job.left is not None or given(job.score.key_start):
        counts &= block.keys >= start
    if given(job.score.mask):
        counts &= element(job.score.mask, block) != 0
    if given(job.score.keep):
        lane = block.sequence.index * job.score.keep.strides[0] + block.heads * job.score.keep.strides[1]
        rows, columns = block.queries // job.score.block, block.keys // job.score.block
        found = job.score.keep.pointer + lane + rows * job.score.keep.strides[2] + columns * job.score.keep.strides[3]
        counts &= tl.load(found, counts, other=0) != 0
    return tl.where(counts, scores, HIDDEN)


@triton.jit
def scramble(x: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    x = (x.to(tl.uint32) + first_key) * 0x7FEB352D
    x = (x ^ (x >> 15) ^ second_key) * 0x5BD1E995
    return x ^ (x >> 16)


@triton.jit
def block_of(job: Job, sequence: Sequence, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> Block:
    first, second = 0, 0
    if job.score.seed is not None:
        seed = tl.load(job.score.seed)
        low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
        first = scramble(heads, scramble(sequence.index, low, high), low)
        second = scramble(heads, scramble(sequence.index, high, low + 1), high)
    return Block(sequence, heads, queries, keys, first, second)


@triton.jit
def after_dropout(job: Job, block: Block, weights: tl.tensor) -> tl.tensor:
    """Zeroes the weights that are dropped. Scaling up the others is left to the end of the sums.

    The mask is the top bits of the product of an odd random word for the query and one for the key. The words depend
    on the seed, the sequence, the head and the position alone, so every tiling sees the same mask, and an element
    costs one multiplication, a small part of what Philox would.
    """
    if job.score.seed is not None:
        query_words = scramble(block.queries, block.first_secret, block.second_secret) | 1
        key_words = scramble(block.keys, block.second_secret, block.first_secret + 1) | 1
        weights = tl.where(query_words * key_words >= job.score.drop_below.to(tl.uint32) * 2, weights, 0.0)
    return weights
