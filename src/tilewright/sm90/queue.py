"""Hands out tiles to persistent programs, through the loader.

Program `p` starts with tile `p`. With a counter, which must be zero at the launch, it draws each further tile from
that; without one the tiles are equal, and it takes every `P`-th. The loader works out what the tile is and announces
that to the consumers, which keeps the divisions off their critical path.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.sm90 import ring
from tilewright.sm90.compat import barrier
from tilewright.sm90.ring import Ring
from tilewright.sm90.warp import uniform


@gluon.jit
def announcements(NUMBERS: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    buffers = ()
    for _ in gl.static_range(NUMBERS):
        buffers += (gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return Ring(buffers, ring.barriers(2, 1), ring.barriers(2, CONSUMERS))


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
def announce(announced: Ring, turn: gl.tensor, numbers: gl.tuple) -> None:
    slot = ring.reserve(announced, turn)
    for i in gl.static_range(len(numbers)):
        announced.buffers[i].index(slot).store(
            gl.full([1], numbers[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        )
    mbarrier.arrive(announced.full.index(slot))


@gluon.jit
def listen(announced: Ring, turn: gl.tensor) -> gl.tuple:
    buffers, numbers = ring.acquire(announced, turn), ()
    for i in gl.static_range(len(buffers)):
        numbers += (uniform(buffers[i].load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()),)
    barrier()
    ring.release(announced, turn)
    return numbers
