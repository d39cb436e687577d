"""A queue of tiles in shared memory, between one producer and its readers.

Step `n` uses slot `n % stages`. The producer waits on the slot's `empty` barrier and starts copies that complete its
`full` barrier; every reader waits on `full` and arrives on `empty`. A slot may hold several tiles, one in each buffer.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewright.runtime.gluon_compat import barrier, tma_load
from tilewright.runtime.types import Barrier, SharedTile


class Pipeline(NamedTuple):
    buffers: tuple[SharedTile, ...]  # each [stages, ...]
    full: Barrier
    empty: Barrier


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
def allocate(sources: gl.tuple, STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Pipeline:
    """A pipeline with one buffer for each descriptor."""
    buffers = ()
    for i in gl.static_range(len(sources)):
        buffers += (buffer_for(sources[i], STAGES),)
    return Pipeline(buffers, barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@gluon.jit
def slot_of(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(step).to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)  # unsigned division is cheaper


@gluon.jit
def phase_of(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(step).to(gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def reserve(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    """Wait until the step's slot may be overwritten."""
    slot = slot_of(pipeline, step)
    mbarrier.wait(pipeline.empty.index(slot), phase_of(pipeline, step) ^ 1)
    return slot


@gluon.constexpr_function
def _bytes(sources: Any) -> int:
    return sum(source.block_type.nbytes for source in sources)


@gluon.jit
def fetch(pipeline: Pipeline, step: gl.tensor, sources: gl.tuple, coordinates: gl.tuple) -> None:
    """Fill the step's slot with one tile from each descriptor."""
    slot = reserve(pipeline, step)
    mbarrier.expect(pipeline.full.index(slot), _bytes(sources))
    for i in gl.static_range(len(sources)):
        tma_load(sources[i], coordinates[i], pipeline.full.index(slot), pipeline.buffers[i].index(slot))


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
def peek(pipeline: Pipeline, step: gl.tensor, counter: gl.tensor = None) -> gl.tuple:
    """The step's tiles, whether or not they have arrived.

    The compiler works out every address in a tile that a loop keeps using, and holds them all in registers. Making
    the tile seem to depend on the loop's non-negative `counter` prevents that.
    """
    slot, tiles = slot_of(pipeline, step), ()
    if counter is not None:
        slot += counter >> 31
    for i in gl.static_range(len(pipeline.buffers)):
        tiles += (matrix(pipeline.buffers[i].index(slot)),)
    return tiles


@gluon.jit
def wait(pipeline: Pipeline, step: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.wait(pipeline.full.index(slot_of(pipeline, step)), phase_of(pipeline, step), pred=when)


@gluon.jit
def hold_order(pipeline: Pipeline, step: gl.tensor) -> None:
    """Wait again for a step that has arrived. The branch in that stops ptxas from moving a later wait for the tensor
    cores above the arithmetic that is meant to run under them."""
    wait(pipeline, step)


@gluon.jit
def acquire(pipeline: Pipeline, step: gl.tensor) -> gl.tuple:
    wait(pipeline, step)
    return peek(pipeline, step)


@gluon.jit
def release(pipeline: Pipeline, step: gl.tensor, when: gl.tensor = True) -> None:
    """Frees a stage that only the tensor cores have read.

    One thread arrives: a warpgroup completes a product as one.
    """
    mbarrier.arrive(pipeline.empty.index(slot_of(pipeline, step)), pred=when)


@gluon.jit
def release_after_loads(pipeline: Pipeline, step: gl.tensor) -> None:
    """Frees a stage that threads have read.

    Without the fence, TMA may overwrite a tile that is still being loaded into registers.
    """
    fence_async_shared()
    barrier()
    release(pipeline, step)
