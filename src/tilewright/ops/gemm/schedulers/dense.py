"""Every tile of every matrix of the result, in raster groups that share operands in L2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl

from tilewright.ops.common.order import rasterized
from tilewright.ops.gemm.matrices import Config, Matrices, Tiling
from tilewright.ops.gemm.schedulers import Scheduler, WorkTile
from tilewright.runtime.arguments import Size
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Dense:
    split_k: int = 1  # the parts to cut K into; 0 decides by shape

    # Offsets may divide either axis. A work tile then has an end of its own there, past which lies other data.
    ragged_m: ClassVar[bool] = False
    ragged_k: ClassVar[bool] = False
    paired_steps: ClassVar[bool] = False  # whether to ask for two steps of the operands at once

    @property
    def block(self) -> int:
        """The side of the blocks that the tiles must follow, if any."""
        return 0

    def block_tiling(self, matrices: Matrices, widths: Sequence[int], tflops: float) -> Tiling:
        """For a schedule that has a `block`, the one tiling that fits it. Its free side is one of `widths`."""
        raise NotImplementedError

    def tile_count(self, matrices: Matrices, tiling: Tiling) -> int:
        columns = cdiv(matrices.n * matrices.halves, tiling.tile_n)
        return matrices.out.shape[0] * matrices.out.shape[1] * self.row_tiles(matrices, tiling) * columns

    def row_tiles(self, matrices: Matrices, tiling: Tiling) -> int:
        return cdiv(matrices.m, tiling.tile_m)

    def steps(self, matrices: Matrices, block_k: int) -> int:
        """The steps along K that a typical tile takes."""
        return cdiv(matrices.k, block_k)

    def scheduler(self, plan: Plan, matrices: Matrices, tiling: Tiling, config: Config) -> Scheduler:
        m = Size(matrices.m) if config.a_transposed else matrices.m
        k = Size(matrices.k) if not config.a_transposed or config.b_transposed else matrices.k
        tiles = self.tile_count(matrices, tiling)
        functions = (item_count, tile_at, a_at, b_at)
        return Scheduler(
            m, Size(matrices.n), k, matrices.out.shape[1], tiling.raster_group, tiles, tiles, None, *functions
        )


@triton.jit
def item_count(work: Scheduler, CONFIG: tl.constexpr) -> tl.tensor:
    return work.items


@triton.jit
def tile_at(work: Scheduler, index: tl.tensor, CONFIG: tl.constexpr) -> WorkTile:
    row_tiles, column_tiles = tl.cdiv(work.m, CONFIG.rows), tl.cdiv(work.n, CONFIG.width)
    batch = index // (row_tiles * column_tiles)
    row, column = rasterized(index % (row_tiles * column_tiles), row_tiles, column_tiles, work.raster_group)
    outer, inner = batch // work.inner_batches, batch % work.inner_batches
    k, steps, live = 0, tl.cdiv(work.k, CONFIG.block_k), True
    return WorkTile(outer, inner, row * CONFIG.rows, work.m, column * CONFIG.width, k, work.k, steps, inner, live)


@triton.jit
def a_at(work: Scheduler, tile: WorkTile, k: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    return tile.head, tile.row, k


@triton.jit
def b_at(work: Scheduler, tile: WorkTile, k: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    return tile.head, tile.column, k
