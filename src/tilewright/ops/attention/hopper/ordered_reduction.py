"""`query_sum`'s ordered reduction, with a semaphore for each share.

Waiting on that, and for the additions to land, would stall a consumer, so each has an assistant warp that does both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon import semaphore
from tilewright.gluon.sm90 import roles
from tilewright.ops.attention.kernels.query_sum import is_first
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile

MAY_ADD, HAS_ADDED = gl.constexpr(1), gl.constexpr(3)  # named barriers, one of each for each consumer
WARPS = gl.constexpr(5)  # a consumer and its assistant


@gluon.jit
def admit(
    flag: gl.tensor, work: Work, tile: WorkTile, block: gl.tensor, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> None:
    """For the assistant: wait for the semaphore, let the consumer `add`, and then advance it."""
    semaphore.acquire(flag, gl.where(is_first(work, tile, block, CONFIG), 0, tile.block))
    roles.sync(MAY_ADD + WHO, WARPS)
    roles.sync(HAS_ADDED + WHO, WARPS)
    semaphore.release(flag, tile.block + 1)


@gluon.jit
def add(at: gl.tensor, share: gl.tensor, first: gl.tensor, WHO: gl.constexpr) -> None:
    """Predicated, since a branch here makes ptxas serialize the products that are under way."""
    STORE_OR_ADD: gl.constexpr = """{ .reg .pred first; setp.ne.b32 first, $12, 0;
        @first st.global.v4.f32 [$4], {$8, $9, $10, $11}; @!first red.global.add.v4.f32 [$4], {$8, $9, $10, $11}; }"""
    REGISTERS: gl.constexpr = "=r,=r,=r,=r,l,l,l,l,f,f,f,f,r,r,r,r"
    roles.sync(MAY_ADD + WHO, WARPS)
    operands = at.to(gl.int64), share, gl.full(share.shape, first.to(gl.int32), gl.int32, share.type.layout)
    gl.inline_asm_elementwise(STORE_OR_ADD, REGISTERS, operands, gl.int32, is_pure=False, pack=4)
    roles.arrive(HAS_ADDED + WHO, WARPS)
