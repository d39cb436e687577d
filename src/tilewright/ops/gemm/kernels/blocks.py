"""A tile of FP8's blocks: where it lies in its matrix, and how its two forms are written and read."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import ragged
from tilewright.ops.common.order import rasterized
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.scales import BLOCK
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Int


@dataclass(frozen=True)
class Config:
    rows: int  # A tile has this many rows, and is one block wide.
    warps: int
    weight: bool = False  # A weight has one scale for each tile.
    shuffled: bool = False

    @property
    def run(self) -> int:
        """The compiler deals a tile's rows out to the threads in turn, two to a warp. If they are `shuffled` first,
        each thread gets this many neighbours, and transposes whole words instead of bytes."""
        return self.rows // (2 * self.warps) if self.shuffled else 1


class Grid(NamedTuple):
    rows: Int
    columns: Int
    down: Int  # The number of tiles down the matrix. With groups, it is the most that there can be.
    across: Int
    # This many tiles side by side are walked down together, so that rows which are gathered again are still in L2.
    raster_group: Int
    groups: Ragged | None


class Tile(NamedTuple):
    batch: Int
    down: Int
    across: Int
    rows: Int
    row_end: Int
    columns: Int
    column_end: Int


class Written(NamedTuple):
    """`Scaled` with a batch axis."""

    codes: Strided
    scales: Strided


class Outputs(NamedTuple):
    rowwise: Written | None
    columnwise: Written | None


@triton.jit
def tile_of(grid: Grid, index: tl.tensor, CONFIG: tl.constexpr) -> Tile:
    """The tile with this index. One that no group has gets no rows."""
    batch = index // (grid.down * grid.across)
    across, down = rasterized(index % (grid.down * grid.across), grid.across, grid.down, grid.raster_group)
    start, end, rows = down * CONFIG.rows, grid.rows, tl.arange(0, CONFIG.rows)
    if given(grid.groups):
        end = 0
        if down < ragged.tile_count(grid.groups):
            group, place = ragged.owner_of(grid.groups, down)
            start, end = ragged.extent(grid.groups, group)
            start += place * BLOCK
    if CONFIG.run > 1:
        rows = rows % (BLOCK // CONFIG.run) * CONFIG.run + rows // (BLOCK // CONFIG.run)
    return Tile(batch, down, across, start + rows, end, across * BLOCK + tl.arange(0, BLOCK), grid.columns)


@triton.jit
def at(x: Strided, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x.pointer + batch * x.strides[0] + rows.to(tl.int64) * x.strides[1] + columns.to(tl.int64) * x.strides[2]


@triton.jit
def codes_at(x: Written, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The pointers to FP8 codes, for threads that take `WIDTH` at a time.

    Rows are whole blocks and shorter than 2^32, which saves multiplying.
    """
    starts = rows.to(tl.uint32).to(tl.int64) * x.codes.strides[1].to(tl.uint32).to(tl.int64)
    first = x.codes.pointer + batch * x.codes.strides[0] + columns[None, :]
    return tl.max_contiguous(first + tl.multiple_of(starts, BLOCK)[:, None], [1, WIDTH])


@triton.jit
def inside(tile: Tile) -> tl.tensor:
    return (tile.rows < tile.row_end)[:, None] & (tile.columns < tile.column_end)[None, :]


@triton.jit
def load(x: Strided, tile: Tile, rows: tl.tensor) -> tl.tensor:
    return tl.load(at(x, tile.batch, rows[:, None], tile.columns[None, :]), inside(tile), other=0.0).to(tl.float32)


@triton.jit
def load_dequantized(x: Written, tile: Tile) -> tl.tensor:
    """Loads a tile of a rowwise form, and applies its scales."""
    exists = tile.rows < tile.row_end
    codes = tl.load(codes_at(x, tile.batch, tile.rows, tile.columns, 8), exists[:, None], other=0.0)
    return codes.to(tl.float32) * tl.load(at(x.scales, tile.batch, tile.across, tile.rows), exists, other=0.0)[:, None]


@triton.jit
def peaks_of(values: tl.tensor, AXIS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.weight:
        return tl.max(tl.abs(values)) + tl.zeros([BLOCK], tl.float32)
    else:
        return tl.max(tl.abs(values), AXIS)


@triton.jit
def store(out: Outputs, tile: Tile, values: tl.tensor, CONFIG: tl.constexpr) -> None:
    if given(out.rowwise):
        scale, inverse = scales.scale_and_inverse(peaks_of(values, 1, CONFIG))
        exists = tile.rows < tile.row_end
        tl.store(at(out.rowwise.scales, tile.batch, tile.across, tile.rows), scale, exists)
        places = codes_at(out.rowwise, tile.batch, tile.rows, tile.columns, 8)
        tl.store(places, scales.rounded(values * inverse[:, None]), exists[:, None])
    if given(out.columnwise):
        scale, inverse = scales.scale_and_inverse(peaks_of(values, 0, CONFIG))
        exists, along = tile.columns < tile.column_end, tile.down * BLOCK + tl.arange(0, BLOCK)
        tl.store(at(out.columnwise.scales, tile.batch, tile.down, tile.columns), scale, exists)
        runs = (values * inverse[None, :]).reshape(CONFIG.run, BLOCK // CONFIG.run, BLOCK)
        codes = scales.rounded(runs.permute(2, 1, 0).reshape(BLOCK, BLOCK))
        tl.store(codes_at(out.columnwise, tile.batch, tile.columns, along, 16), codes, exists[:, None])
