"""Gives a program's warps their roles, and has the named barriers that warpgroups ping-pong on."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.runtime.gluon_compat import builtin

FIRST_FREE_BARRIER = gl.constexpr(8)  # the compiler keeps the lower named barriers for its partitions
LAUNCH = {"num_warps": 4, "launch_pdl": True}


@gluon.jit
def follow_previous_kernel(overlaps: gl.tensor = 0) -> None:
    """`LAUNCH` lets a kernel start and set up its barriers while the one before it ends, which saves a microsecond.

    It must call this before it touches global memory. One that `overlaps` needs nothing of that kernel, which made
    this call too. It goes straight on, and must `outlast_previous_kernel`, since the next waits only for it.
    """
    _wait_unless(gl.to_tensor(overlaps))
    START_NEXT: gl.constexpr = "griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(START_NEXT, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def outlast_previous_kernel() -> None:
    """One program waits, and the others give up their SMs."""
    _wait_unless(gl.program_id(0))


@gluon.jit
def _wait_unless(skip: gl.tensor) -> None:
    WAIT: gl.constexpr = "{ .reg .pred waits; setp.eq.b32 waits, $1, 0; @waits griddepcontrol.wait; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(WAIT, "=r,r", [skip], gl.int32, is_pure=False, pack=1)


@builtin
def specialize(
    consume: Any,
    produce: Any,
    arguments: Any,
    consumers: Any,
    producer_warps: Any,
    producer_registers: Any,
    assist: Any = None,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Run `consume(*arguments, WHO)` on each of `consumers` warpgroups, and `produce(*arguments)` beside them.

    With `assist(*arguments, WHO)`, each consumer gets a warp as its assistant, with as few registers as the producer.
    The consumers share the registers that the producer leaves. Launch with the options in `LAUNCH`.
    """
    others = int(consumers) - 1
    share = (512 - int(producer_registers)) // int(consumers) // 8 * 8
    partitions = [(consume, (*arguments, gl.constexpr(who))) for who in range(int(consumers))] + [(produce, arguments)]
    warps, registers = [4] * others + [producer_warps], [share] * others + [producer_registers]
    if getattr(assist, "value", assist) is not None:
        partitions += [(assist, given) for _, given in partitions[:-1]]
        warps, registers = warps + [1] * int(consumers), registers + [producer_registers] * int(consumers)
    gl.warp_specialize(partitions, warps, registers, _semantic=_semantic, _generator=_generator)


@gluon.jit
def sync(BARRIER: gl.constexpr, WARPS: gl.constexpr = 8) -> None:
    """Wait until this many warps, by default two warpgroups, have synced or arrived on this named barrier."""
    SYNC: gl.constexpr = "barrier.sync $1, $2; mov.b32 $0, 0;"  # `bar.sync` would need all to wait at one instruction
    operands = gl.to_tensor(FIRST_FREE_BARRIER + BARRIER), gl.to_tensor(32 * WARPS)
    gl.inline_asm_elementwise(SYNC, "=r,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def arrive(BARRIER: gl.constexpr, WARPS: gl.constexpr = 8) -> None:
    operands = gl.to_tensor(FIRST_FREE_BARRIER + BARRIER), gl.to_tensor(32 * WARPS)
    gl.inline_asm_elementwise("bar.arrive $1, $2; mov.b32 $0, 0;", "=r,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def ping_pong_wait(WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    if CONSUMERS > 1:
        sync(WHO)


@gluon.jit
def ping_pong_pass(WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    """Hand the tensor cores to the next consumer. The last one starts the round by passing without having waited."""
    if CONSUMERS > 1:
        arrive((WHO + 1) % CONSUMERS)
