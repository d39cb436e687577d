"""A queue of tiles in shared memory, between one loader and its readers.

Step `n` uses slot `n % stages`. The loader waits on the slot's `empty` barrier and starts copies that complete its
`full` barrier; every reader waits on `full` and arrives on `empty`. A slot may hold several tiles, one in each buffer.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewright.sm90.compat import barrier, tma_load


class Ring(NamedTuple):
    buffers: Any  # each [stages, ...]
    full: Any
    empty: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """An arrival is made by a whole partition, and counts once."""
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(allocated.index(i), count=ARRIVALS)
    return allocated


@gluon.jit
def buffer_for(tiles: gl.base_value, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, [COUNT] + tiles.block_type.shape, tiles.layout)


@gluon.jit
def ring_for(sources: gl.tuple, STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Ring:
    """A ring with one buffer for each descriptor."""
    buffers = ()
    for i in gl.static_range(len(sources)):
        buffers += (buffer_for(sources[i], STAGES),)
    return Ring(buffers, barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@gluon.jit
def slot_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(step).to(gl.uint32) % ring.full.shape[0]).to(gl.int32)  # unsigned division is cheaper


@gluon.jit
def phase_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(step).to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def reserve(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Wait until the step's slot may be overwritten."""
    slot = slot_of(ring, step)
    mbarrier.wait(ring.empty.index(slot), phase_of(ring, step) ^ 1)
    return slot


@gluon.constexpr_function
def _bytes(sources: Any) -> int:
    return sum(source.block_type.nbytes for source in sources)


@gluon.jit
def fetch(ring: Ring, step: gl.tensor, sources: gl.tuple, coordinates: gl.tuple) -> None:
    """Fill the step's slot with one tile from each descriptor."""
    slot = reserve(ring, step)
    mbarrier.expect(ring.full.index(slot), _bytes(sources))
    for i in gl.static_range(len(sources)):
        tma_load(sources[i], coordinates[i], ring.full.index(slot), ring.buffers[i].index(slot))


@gluon.constexpr_function
def _matrix_shape(shape: Any) -> list[int]:
    rows = 1
    for size in shape[:-1]:
        rows *= size
    return [rows, shape[-1]]


@gluon.jit
def matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A descriptor's block without its leading axes."""
    if len(buffer.shape) > 2:
        return buffer.reshape(_matrix_shape(buffer.shape))
    else:
        return buffer


@gluon.jit
def peek(ring: Ring, step: gl.tensor, counter: gl.tensor = None) -> gl.tuple:
    """The step's tiles, whether or not they have arrived.

    The compiler works out every address in a tile that a loop keeps using, and holds them all in registers. Making
    the tile seem to depend on the loop's non-negative `counter` prevents that.
    """
    slot, tiles = slot_of(ring, step), ()
    if counter is not None:
        slot += counter >> 31
    for i in gl.static_range(len(ring.buffers)):
        tiles += (matrix(ring.buffers[i].index(slot)),)
    return tiles


@gluon.jit
def wait(ring: Ring, step: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, step)), phase_of(ring, step), pred=when)


@gluon.jit
def hold_order(ring: Ring, step: gl.tensor) -> None:
    """Wait again for a step that has arrived. The branch in that stops ptxas from moving a later wait for the tensor
    cores above the arithmetic that is meant to run under them."""
    wait(ring, step)


@gluon.jit
def acquire(ring: Ring, step: gl.tensor) -> gl.tuple:
    wait(ring, step)
    return peek(ring, step)


@gluon.jit
def release(ring: Ring, step: gl.tensor, when: gl.tensor = True) -> None:
    """For tiles that only the tensor cores have read. One thread arrives: a warpgroup completes a product as one."""
    mbarrier.arrive(ring.empty.index(slot_of(ring, step)), pred=when)


@gluon.jit
def release_after_loads(ring: Ring, step: gl.tensor) -> None:
    """Without the fence, the copy engine may overwrite a tile that is still being loaded into registers."""
    fence_async_shared()
    barrier()
    release(ring, step)
