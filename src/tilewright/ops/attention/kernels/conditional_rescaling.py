"""The Gluon kernels' online softmax, with FlashAttention-4's conditional rescaling (https://arxiv.org/abs/2603.05451).

`row_max` need only be near a row's true maximum. So the weights are computed with the one that the row already has, at
one multiply-add and one exponential for each score, unless they would be large. Most blocks then rescale nothing. A
row's `row_max` depends on its own scores alone, and so do its bits.

With the registers to keep the scores, a kernel can `attempt` a block and `retry` it. Otherwise `advance` looks first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.warp import any_in_warp, pinned
from tilewright.ops.attention.kernels import softmax
from tilewright.ops.attention.kernels.scheduler import Sequence, Work
from tilewright.ops.attention.kernels.score import HIDDEN
from tilewright.ops.attention.kernels.softmax import MODEST
from tilewright.runtime.types import Registers

# One thread's weights in a row of a block may add up to this, which is far from float16's limit.
LARGEST_SUM = gl.constexpr(1024.0)
LARGEST_EXPONENT = gl.constexpr(8.0)


class Running(NamedTuple):
    row_max: Registers
    offset: Registers  # This is -row_max * scale_log2, or NaN if `row_max` is missing or too large to be rounded so.
    sums: Registers  # [rows, 4]: the four threads that share a row add their parts only at the end


@gluon.jit
def by_thread(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Shapes one value for each query so that it broadcasts against `like`."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def before_any_key(work: Work, sequence: Sequence, heads: gl.tensor, like: gl.tensor) -> Running:
    row_max, row_sum = softmax.begin(work, sequence, heads, gl.float32)
    sums = gl.zeros_like(by_thread(like))
    return Running(row_max, gl.full_like(row_max, float("nan")), sums + by_row(row_sum, sums) * 0.25)


@gluon.jit
def begin(work: Work, sequence: Sequence, heads: gl.tensor, scores: gl.tensor) -> tuple[Running, gl.tensor]:
    """A tile's first block, and its weights."""
    running = before_any_key(work, sequence, heads, scores)
    running, weights, _row_scale = move(work, running, gl.maximum(running.row_max, gl.max(scores, 1)), scores)
    return running, weights


@gluon.jit
def advance(work: Work, running: Running, scores: gl.tensor, acc_o: gl.tensor) -> tuple[Running, gl.tensor, gl.tensor]:
    """A block's weights, and the output so far under the same maxima."""
    thread_max = gl.max(gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 8, 4, 2]), 3), 1)
    offset = running.offset
    if any_in_warp(~(gl.fma(thread_max, work.score.scale_log2, by_row(offset, thread_max)) <= LARGEST_EXPONENT)):
        block_max = gl.convert_layout(gl.max(thread_max, 1), offset.type.layout, True)
        stays = gl.fma(block_max, work.score.scale_log2, offset) <= LARGEST_EXPONENT
        row_max = gl.where(stays, running.row_max, gl.maximum(running.row_max, block_max))
        running, scores, offset, row_scale = rebase(work, running, row_max, scores)
        acc_o *= by_row(row_scale, acc_o)
    weights = gl.exp2(gl.fma(scores, work.score.scale_log2, offset[:, None]))
    return accept(running, by_thread(weights)), weights, acc_o


@gluon.jit
def attempt(work: Work, running: Running, scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The weights and their sums under the present maxima."""
    weights = gl.exp2(gl.fma(scores, work.score.scale_log2, running.offset[:, None]))
    return weights, by_thread(weights)


@gluon.jit
def has_failed(sums: gl.tensor) -> gl.tensor:
    """Whether this warp must `retry`, rather than `accept`."""
    return any_in_warp(~(sums <= LARGEST_SUM))


@gluon.jit
def accept(running: Running, sums: gl.tensor) -> Running:
    return Running(running.row_max, running.offset, running.sums + sums)


@gluon.jit
def retry(work: Work, running: Running, scores: gl.tensor, sums: gl.tensor) -> tuple[Running, gl.tensor, gl.tensor]:
    """New maxima for the rows whose attempt failed. Also returns the factor for the output so far."""
    failed = gl.convert_layout(gl.max(gl.where(sums <= LARGEST_SUM, 0, 1), 1), running.row_max.type.layout, True) != 0
    return move(
        work, running, gl.where(failed, gl.maximum(running.row_max, gl.max(scores, 1)), running.row_max), scores
    )


@gluon.jit
def move(work: Work, running: Running, row_max: gl.tensor, scores: gl.tensor) -> tuple[Running, gl.tensor, gl.tensor]:
    running, scores, offset, row_scale = rebase(work, running, row_max, scores)
    weights = gl.exp2(gl.fma(scores, work.score.scale_log2, offset[:, None]))
    return accept(running, by_thread(weights)), weights, row_scale


@gluon.jit
def rebase(
    work: Work, running: Running, row_max: gl.tensor, scores: gl.tensor
) -> tuple[Running, gl.tensor, gl.tensor, gl.tensor]:
    """Goes over to new maxima.

    It returns the scores less any large one, the offset to use with those, and the factor for the output.
    """
    row_scale = gl.where(row_max == running.row_max, 1.0, gl.exp2((running.row_max - row_max) * work.score.scale_log2))
    offset = row_max * work.score.scale_log2 * -1
    modest = gl.abs(offset) < MODEST
    large = ~modest & (row_max != HIDDEN)
    if any_in_warp(large):
        scores -= pinned(gl.where(large, row_max, 0.0))[:, None]
    running = Running(row_max, gl.where(modest, offset, float("nan")), running.sums * by_row(row_scale, running.sums))
    return running, scores, gl.where(modest, offset, 0.0), row_scale


@gluon.jit
def row_sums(running: Running) -> gl.tensor:
    return gl.convert_layout(gl.sum(running.sums, 1), running.row_max.type.layout, True)
