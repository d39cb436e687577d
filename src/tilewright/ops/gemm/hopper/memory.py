"""How an epilogue reaches global memory on Hopper: TMA stores from staging buffers, and reads through the pipeline."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tilewright.gluon.sm90 import descriptors, layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import as_staging, store_staged
from tilewright.ops.gemm.epilogues import Memory, Output, Place, Prefetched
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.gluon_compat import as_blocks, tma_load
from tilewright.runtime.types import Int, SharedTile


class Context(NamedTuple):
    """A consumer's, while it runs an epilogue."""

    staging: SharedTile
    stages: Pipeline
    step: Int  # The pipeline's first step after the tile's products.
    consumer: Int


@dataclass(frozen=True)
class ThroughTma(Memory):
    box: tuple[int, int] | None  # the rows of a staging buffer and the bytes of each, if there are any
    chunk: int  # An epilogue stores this many columns at a time, except in FP8, where it stores whole blocks.
    ragged_rows: bool

    def output(self, tensor: Tensor) -> Output:
        direct = super().output(tensor)
        if self.box is None or not descriptors.storable(tensor):
            return direct
        box = self.box[0], self.box[1] // tensor.element_size()
        if box[1] != self.chunk and tensor.element_size() > 1:
            return direct
        if self.ragged_rows:
            return direct._replace(
                store=store_up_to_the_groups_end, tiles=descriptors.describe_bounded(tensor[0, 0], box)
            )
        return direct._replace(store=store, tiles=descriptors.describe(tensor, box))

    def reduce_add(self, tensor: Tensor) -> Output | None:
        """The tensor as an output that TMA adds to, if it can.

        Only float32 is added by TMA, since a narrower sum would be rounded twice.
        """
        output = self.output(tensor)
        return output._replace(adds=True) if output.tiles is not None and tensor.element_size() == 4 else None

    def prefetched(self, parts: tuple[Tensor, ...]) -> Prefetched:
        if not all(descriptors.describable(part[0, 0]) for part in parts):
            return super().prefetched(parts)
        return Prefetched(None, load_prefetched, tuple(descriptors.describe(part[0, 0], (64, 64)) for part in parts))


@gluon.jit
def allocate_staging(CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    """One consumer's staging memory. Each store takes it as buffers of its own type."""
    SHAPE: gl.constexpr = [CONFIG.staging_bytes // 8192, 64, 64]
    return gl.allocate_shared_memory(gl.float16, SHAPE, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def store(
    output: Output, place: Place, values: gl.tensor, context: Context, NTH: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    coordinates = place.tile.outer, place.tile.inner, place.row, place.column
    store_staged(output.tiles, coordinates, values, as_staging(context.staging, output.tiles), NTH, output.adds)


@gluon.jit
def store_up_to_the_groups_end(
    output: Output, place: Place, values: gl.tensor, context: Context, NTH: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    coordinates = descriptors.bounded((), place.row, place.tile.row_end, place.column)
    store_staged(output.tiles, coordinates, values, as_staging(context.staging, output.tiles), NTH, output.adds)


@gluon.jit
def block_of(
    parts: gl.tuple, stages: Pipeline, slot: gl.tensor, consumer: gl.tensor, PART: gl.constexpr, CONFIG: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Prefetched matrices come as one more step of the pipeline for every 64 columns.

    This is a consumer's 64 x 64 block of such a step: the first part takes A's place, and the second B's.
    """
    EACH: gl.constexpr = (CONFIG.rows if PART == 0 else CONFIG.columns) // 64
    return as_blocks(stages.buffers[PART], parts[PART], CONFIG.stages * EACH).index(slot * EACH + consumer)


@gluon.jit
def prefetch(
    parts: gl.tuple, tile: WorkTile, column: gl.tensor, stages: Pipeline, slot: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """The producer loads one such step."""
    full = stages.full.index(slot)
    mbarrier.expect(full, len(parts) * CONFIG.rows // 64 * parts[0].block_type.nbytes)
    for part in gl.static_range(len(parts)):
        for consumer in gl.static_range(CONFIG.rows // 64):
            block = block_of(parts, stages, slot, consumer, part, CONFIG)
            tma_load(parts[part], (tile.row + 64 * consumer, column), full, block)
    if CONFIG.by_threads:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def load_prefetched(
    prefetched: Prefetched, place: Place, context: Context, CHUNK: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    WIDTH: gl.constexpr = place.columns.shape[1]
    step, found = context.step + CHUNK * WIDTH // 64, ()
    pipeline.wait(context.stages, step)
    for part in gl.static_range(len(prefetched.tiles)):
        slot = pipeline.slot_of(context.stages, step)
        block = block_of(prefetched.tiles, context.stages, slot, context.consumer, part, CONFIG)
        found += (block.slice(CHUNK * WIDTH % 64, WIDTH, dim=1).load(layouts.mma_layout(WIDTH)),)
    if (CHUNK + 1) * WIDTH % 64 == 0:
        pipeline.release_after_loads(context.stages, step)
    return found
