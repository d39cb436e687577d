"""Every Gluon call that is private or differs between Triton releases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps of one partition


@gluon.jit
def as_blocks(
    buffer: gl.shared_memory_descriptor, tiles: gl.base_value, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same bytes, as `COUNT` of a descriptor's blocks."""
    return buffer._reinterpret(buffer.dtype, [COUNT] + tiles.block_type.shape, tiles.layout)
