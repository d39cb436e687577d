"""Hands out tiles to persistent programs, through the producer.

Program `p` starts with tile `p`. With a counter, which must be zero at the launch, it draws each further tile from
that; without one the tiles are equal, and it takes every `P`-th. The producer works out what the tile is and announces
that to the consumers, which keeps the divisions off their critical path.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.warp import uniform
from tilewright.runtime.gluon_compat import barrier


@gluon.jit
def announcements(NUMBERS: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    buffers = ()
    for _ in gl.static_range(NUMBERS):
        buffers += (gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return Pipeline(buffers, pipeline.barriers(2, 1), pipeline.barriers(2, CONSUMERS))


@gluon.jit
def draw(counter: gl.tensor, current: gl.tensor) -> gl.tensor:
    if counter is None:
        return current + gl.num_programs(0)
    else:
        return uniform(gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed"))


@gluon.jit
def draw_in_order(counter: gl.tensor) -> gl.tensor:
    """For tiles that wait for earlier ones. Drawing the first tile too, none is left to a program yet to start."""
    return uniform(gl.atomic_add(counter, 1, sem="relaxed"))


@gluon.jit
def announce(announced: Pipeline, nth: gl.tensor, numbers: gl.tuple) -> None:
    slot = pipeline.reserve(announced, nth)
    for i in gl.static_range(len(numbers)):
        announced.buffers[i].index(slot).store(
            gl.full([1], numbers[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        )
    mbarrier.arrive(announced.full.index(slot))


@gluon.jit
def listen(announced: Pipeline, nth: gl.tensor) -> gl.tuple:
    buffers, numbers = pipeline.acquire(announced, nth), ()
    for i in gl.static_range(len(buffers)):
        numbers += (uniform(buffers[i].load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()),)
    barrier()
    pipeline.release(announced, nth)
    return numbers
