"""Branches that belong to one warp. Gluon's own reductions span a whole partition, and take three barriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Shows the compiler that all lanes agree, so that what follows from the value stays in uniform registers."""
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Warps may disagree, so a branch on this must hold no barrier. Each thread has an even number of the flags.

    Inline assembly returns the shape that it was given. The flags therefore go into a register of a scope that the
    first statement opens and the last, a scalar one, reads and closes.
    """
    OPEN: gl.constexpr = "{ .reg .pred any; setp.ne.b32 any, $1, 0; mov.b32 $0, 0;"
    ADD: gl.constexpr = "or.b32 $0, $2, $3; setp.ne.or.b32 any, $0, 0, any;"
    VOTE: gl.constexpr = "vote.sync.any.pred any, any, -1; selp.b32 $0, 1, 0, any; }"
    gl.inline_asm_elementwise(OPEN, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)
    gl.inline_asm_elementwise(ADD, "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise(VOTE, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """Keeps the compiler from moving the making or the use of `values` into or out of a branch."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=PACK)
