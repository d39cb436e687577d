"""From registers to global memory, through a staging buffer and TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.gluon.sm90.pipeline import matrix
from tilewright.runtime.gluon_compat import as_blocks, barrier, tma_add, tma_store


@gluon.jit
def as_staging(buffer: gl.shared_memory_descriptor, tiles: gl.base_value) -> gl.shared_memory_descriptor:
    """Views any idle buffer as staging buffers for a descriptor."""
    return as_blocks(buffer, tiles, buffer.numel * buffer.dtype.primitive_bitwidth // 8 // tiles.block_type.nbytes)


@gluon.jit
def store_staged(
    tiles: gl.base_value,
    coordinates: gl.tuple,
    values: gl.tensor,
    staging: gl.shared_memory_descriptor,
    NTH: gl.constexpr,
    adds: gl.tensor = False,
) -> None:
    """Start storing `values`, or adding them to what is there. `NTH` counts the calls since the last `drain_stores`."""
    buffer = staging.index(NTH % staging.shape[0])
    values = values.to(tiles.dtype)
    tma.store_wait(staging.shape[0] - 1)
    barrier()  # one thread issued the earlier copies, and only it knows that they have read the buffer
    matrix(buffer).store(values)
    fence_async_shared()
    barrier()
    if adds:
        tma_add(tiles, coordinates, buffer)
    else:
        tma_store(tiles, coordinates, buffer)


@gluon.jit
def drain_stores() -> None:
    """Wait until the staging buffers have been read. A partition must do so before it ends."""
    tma.store_wait(0)


@gluon.jit
def complete_stores() -> None:
    """Wait until they have been written too, so that a semaphore's release covers them."""
    WAIT: gl.constexpr = "cp.async.bulk.wait_group 0; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(WAIT, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def fence_async_global() -> None:
    """Puts TMA's next store after a semaphore that has been acquired."""
    FENCE: gl.constexpr = "fence.proxy.async.global; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(FENCE, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)
