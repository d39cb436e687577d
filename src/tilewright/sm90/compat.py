"""Every Gluon call that is private or differs between Triton releases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

__all__ = ["as_blocks", "barrier", "builtin"]

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps of one partition


@gluon.jit
def as_blocks(
    buffer: gl.shared_memory_descriptor, tiles: gl.base_value, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same bytes, as `COUNT` of a descriptor's blocks."""
    return buffer._reinterpret(tiles.dtype, [COUNT] + tiles.block_type.shape, tiles.layout)
