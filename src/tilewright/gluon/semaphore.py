"""Flags in global memory, by which one program tells another that its writes are done."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def acquire(flag: gl.tensor, least: gl.tensor) -> None:
    """Every thread polls, so no barrier is needed afterwards."""
    POLL: gl.constexpr = """{ .reg .pred low; again:
        ld.acquire.gpu.global.b32 $0, [$1]; setp.lt.s32 low, $0, $2; @low bra.uni again; }"""
    gl.inline_asm_elementwise(POLL, "=&r,l,r", [flag, least], gl.int32, is_pure=False, pack=1)


@gluon.jit
def try_acquire(flag: gl.tensor) -> gl.tensor:
    """Reads the semaphore's present value. If that is high enough, no `acquire` is needed."""
    return gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [flag], gl.int32, False, 1)


@gluon.jit
def peek(flag: gl.tensor) -> gl.tensor:
    """Does not stall. That is enough before atomics and stores, which go to L2 and are never speculated."""
    return gl.inline_asm_elementwise("ld.relaxed.gpu.global.b32 $0, [$1];", "=r,l", [flag], gl.int32, False, 1)


@gluon.jit
def release_from_one_thread(flag: gl.tensor, value: gl.tensor) -> None:
    """The other warps run on."""
    STORE: gl.constexpr = """{ .reg .pred first; mov.b32 $0, %tid.x; setp.eq.b32 first, $0, 0;
        @first st.release.gpu.global.b32 [$1], $2; }"""
    gl.inline_asm_elementwise(STORE, "=&r,l,r", [flag, value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def release(flag: gl.tensor, value: gl.tensor) -> None:
    """Stalls until the writes that a barrier has ordered before this are visible, other warps' included."""
    STORE: gl.constexpr = "st.release.gpu.global.b32 [$1], $2; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(STORE, "=r,l,r", [flag, value], gl.int32, is_pure=False, pack=1)
