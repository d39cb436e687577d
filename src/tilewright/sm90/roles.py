"""Gives a program's warps their roles, and lets warpgroups take turns."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.sm90.compat import builtin

FIRST_FREE_BARRIER = gl.constexpr(8)  # the compiler keeps the lower named barriers for its partitions


@builtin
def specialize(
    consume: Any,
    load: Any,
    arguments: Any,
    consumers: Any,
    loader_warps: Any,
    loader_registers: Any,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Run `consume(*arguments, WHO)` on each of `consumers` warpgroups, and `load(*arguments)` beside them.

    The consumers share the registers that the loader leaves. Launch with `num_warps=4`.
    """
    others = int(consumers) - 1
    share = (512 - int(loader_registers)) // int(consumers) // 8 * 8
    partitions = [(consume, (*arguments, gl.constexpr(who))) for who in range(int(consumers))] + [(load, arguments)]
    warps, registers = [4] * others + [loader_warps], [share] * others + [loader_registers]
    gl.warp_specialize(partitions, warps, registers, _semantic=_semantic, _generator=_generator)


@gluon.jit
def meet(BARRIER: gl.constexpr) -> None:
    """Wait until one other warpgroup has met or passed this named barrier."""
    name = gl.to_tensor(FIRST_FREE_BARRIER + BARRIER)
    gl.inline_asm_elementwise("bar.sync $1, 256; mov.b32 $0, 0;", "=r,r", [name], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_by(BARRIER: gl.constexpr) -> None:
    name = gl.to_tensor(FIRST_FREE_BARRIER + BARRIER)
    gl.inline_asm_elementwise("bar.arrive $1, 256; mov.b32 $0, 0;", "=r,r", [name], gl.int32, is_pure=False, pack=1)


@gluon.jit
def wait_for_turn(WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    if CONSUMERS > 1:
        meet(WHO)


@gluon.jit
def end_turn(WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    """Turns go round in order. The last consumer starts them off by ending a turn that it never took."""
    if CONSUMERS > 1:
        pass_by((WHO + 1) % CONSUMERS)
