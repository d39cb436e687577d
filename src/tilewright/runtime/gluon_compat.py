"""Every Gluon call that is private or differs between Triton releases."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from tilewright.runtime.triton_compat import VERSION

__all__ = ["anew", "as_blocks", "async_load", "barrier", "builtin", "reinterpret", "tma_add", "tma_load", "tma_store"]

# Whether the compiler puts a fence before a product of a tile that threads have written.
FENCES_PRODUCTS = gl.constexpr(not VERSION.startswith("3.6."))


def _first(owner: Any, *names: str) -> Any:
    """The newest name comes first: a retired one may linger only to raise."""
    return getattr(owner, next((name for name in names if hasattr(owner, name)), names[0]))


barrier = _first(gl, "barrier", "thread_barrier")  # among the warps of one partition
tma_load = _first(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first(tma, "async_store", "async_copy_shared_to_global")
async_load = _first(async_copy, "async_load", "async_copy_global_to_shared")  # cp.async
reinterpret = _first(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


@builtin
def _tma_add(tiles: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Has TMA add a tile to memory. Before Triton 3.8, only the compiler's builder has this."""
    indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, tiles.handle, indices, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@gluon.jit
def as_blocks(
    buffer: gl.shared_memory_descriptor, tiles: gl.base_value, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same bytes, as `COUNT` of a descriptor's blocks."""
    return reinterpret(buffer, tiles.dtype, [COUNT] + tiles.block_type.shape, tiles.layout)


@gluon.jit
def anew(tile: gl.shared_memory_descriptor, zero: gl.tensor) -> gl.shared_memory_descriptor:
    """The same tile. Behind a `zero` that the compiler cannot see, its addresses are not held in registers."""
    return reinterpret(tile, tile.dtype, [1] + tile.shape, tile.layout).index(zero)
