"""Gives a program's warps their roles, and has the named barriers that warpgroups ping-pong on."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.runtime.gluon_compat import builtin

FIRST_FREE_BARRIER = gl.constexpr(8)  # the compiler keeps the lower named barriers for its partitions
LAUNCH = {"num_warps": 4, "launch_pdl": True}


@gluon.jit
def follow_previous_kernel() -> None:
    """`LAUNCH` lets a kernel start and set up its barriers while the one before it ends, which saves a microsecond.

    It must call this before it touches global memory.
    """
    FOLLOW: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(FOLLOW, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)


@builtin
def specialize(
    consumer: Any,
    consumers: Any,
    helpers: Any,
    helper_registers: Any,
    producer_warps: Any = 1,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Gives the warps their roles, each of which is a function and its arguments.

    The `consumer` runs on several warpgroups, and gets their index.

    The `helpers` share one more warpgroup: the producer first, and then any others on a warp each. The consumers
    share the registers that those leave. Launch with the options in `LAUNCH`.
    """
    (consume, arguments), others = consumer, int(consumers) - 1
    share = (512 - int(helper_registers)) // int(consumers) // 8 * 8
    partitions = [(consume, (*arguments, gl.constexpr(who))) for who in range(int(consumers))] + list(helpers)
    warps = [4] * others + [producer_warps] + [1] * (len(helpers) - 1)
    registers = [share] * others + [helper_registers] * len(helpers)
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
def ping_pong_wait(WARPGROUP: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    if CONSUMERS > 1:
        sync(WARPGROUP)


@gluon.jit
def ping_pong_pass(WARPGROUP: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    """Hand the tensor cores to the next consumer. The last one starts the round by passing without having waited."""
    if CONSUMERS > 1:
        arrive((WARPGROUP + 1) % CONSUMERS)
