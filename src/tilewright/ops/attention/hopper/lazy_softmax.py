"""The running softmax of the Hopper forward pass, which most of the time takes no maximum and rescales nothing.

Any shift near a row's maximum will do. So after a tile's first block, the weights are computed with the shift that the
row already has, at one multiply-add and one exponential for each score. Only if they turn out large is the block done
again with a new shift. A row's shift depends on its own scores alone, and so do its bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90.warp import any_in_warp, pinned
from tilewright.ops.attention.kernels import softmax
from tilewright.ops.attention.kernels.scheduler import Sequence, Work
from tilewright.ops.attention.kernels.score import HIDDEN
from tilewright.ops.attention.kernels.softmax import MODEST
from tilewright.runtime.types import Registers

LARGEST_SUM = gl.constexpr(1024.0)  # of one thread's weights in a row of a block; far from float16's limit


class Running(NamedTuple):
    shift: Registers
    offset: Registers  # -shift * unit, or NaN if the shift is missing or too large to be rounded like that
    sums: Registers  # [64, 4]: the four threads that share a row add their parts only at the end


@gluon.jit
def by_thread(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each query, shaped to broadcast against `like`."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def begin(work: Work, sequence: Sequence, heads: gl.tensor, scores: gl.tensor) -> tuple[Running, gl.tensor]:
    """A tile's first block, and its weights."""
    shift, row_sum = softmax.begin(work, sequence, heads, gl.float32)
    sums = gl.zeros_like(by_thread(scores))
    running = Running(shift, shift, sums + by_row(row_sum, sums) * 0.25)
    running, weights, _shrink = move(work, running, gl.maximum(shift, gl.max(scores, 1)), scores)
    return running, weights


@gluon.jit
def attempt(work: Work, running: Running, scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The weights and their sums under the present shifts."""
    weights = gl.exp2(gl.fma(scores, work.score.unit, running.offset[:, None]))
    return weights, by_thread(weights)


@gluon.jit
def has_failed(sums: gl.tensor) -> gl.tensor:
    """Whether this warp must `retry`, rather than `accept`."""
    return any_in_warp(~(sums <= LARGEST_SUM))


@gluon.jit
def accept(running: Running, sums: gl.tensor) -> Running:
    return Running(running.shift, running.offset, running.sums + sums)


@gluon.jit
def retry(work: Work, running: Running, scores: gl.tensor, sums: gl.tensor) -> tuple[Running, gl.tensor, gl.tensor]:
    """New shifts for the rows whose attempt failed. Also returns the factor for the output so far."""
    failed = gl.convert_layout(gl.max(gl.where(sums <= LARGEST_SUM, 0, 1), 1), running.shift.type.layout, True) != 0
    return move(work, running, gl.where(failed, gl.maximum(running.shift, gl.max(scores, 1)), running.shift), scores)


@gluon.jit
def move(work: Work, running: Running, shift: gl.tensor, scores: gl.tensor) -> tuple[Running, gl.tensor, gl.tensor]:
    shrink = gl.where(shift == running.shift, 1.0, gl.exp2((running.shift - shift) * work.score.unit))
    offset = shift * work.score.unit * -1
    modest = gl.abs(offset) < MODEST
    large = ~modest & (shift != HIDDEN)
    if any_in_warp(large):
        scores -= pinned(gl.where(large, shift, 0.0))[:, None]
    weights = gl.exp2(gl.fma(scores, work.score.unit, gl.where(modest, offset, 0.0)[:, None]))
    sums = running.sums * by_row(shrink, running.sums) + by_thread(weights)
    return Running(shift, gl.where(modest, offset, float("nan")), sums), weights, shrink


@gluon.jit
def row_sums(running: Running) -> gl.tensor:
    return gl.convert_layout(gl.sum(running.sums, 1), running.shift.type.layout, True)
