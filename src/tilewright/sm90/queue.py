"""Hands out tiles to persistent programs. Program `p` starts with tile `p`.

With a counter, which must be zero at the launch, the loader draws each further tile from it and announces the number
to the consumers through a ring. Without one, the tiles are equal and each program takes every `P`-th.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.sm90 import ring
from tilewright.sm90.ring import Ring


@gluon.jit
def announcements(CONSUMERS: gl.constexpr) -> Ring:
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring((numbers,), ring.barriers(2, 1), ring.barriers(2, CONSUMERS))


@gluon.jit
def draw(counter: gl.tensor, announced: Ring, done: gl.tensor, current: gl.tensor) -> gl.tensor:
    """The loader's next tile, after `done` earlier draws."""
    if counter is None:
        return current + gl.num_programs(0)
    else:
        index = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        slot = ring.reserve(announced, done)
        announced.buffers[0].index(slot).store(gl.full([1], index, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        mbarrier.arrive(announced.full.index(slot))
        return uniform(index)


@gluon.jit
def follow(counter: gl.tensor, announced: Ring, done: gl.tensor, current: gl.tensor) -> gl.tensor:
    """The same tile, for a consumer."""
    if counter is None:
        return current + gl.num_programs(0)
    else:
        index = ring.acquire(announced, done)[0].load(gl.BlockedLayout([1], [32], [4], [0])).item()
        ring.release(announced, done)
        return uniform(index)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Shows the compiler that all lanes agree, so that what follows from the value stays in uniform registers."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, is_pure=False, pack=1
    )
