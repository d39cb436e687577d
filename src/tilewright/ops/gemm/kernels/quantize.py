"""Quantizes to FP8. A program takes one 128 x 128 tile, and writes it by row and by column in the same pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import ragged
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm import problem
from tilewright.ops.gemm.kernels import activations, scales
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.ops.gemm.kernels.scales import BLOCK
from tilewright.ops.gemm.problem import FP8, Forms, Scaled, blocks_of
from tilewright.runtime.arguments import Size, Strided, strided, table
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Int


class Grid(NamedTuple):
    rows: Int
    columns: Int
    down: Int  # tiles; with groups, the most that there can be
    across: Int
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
    by_row: Written | None
    by_column: Written | None


def empty(plan: Plan, batch: Sequence[int], rows: int, blocks: int) -> Scaled:
    values = plan.empty((*batch, rows, blocks * problem.BLOCK), FP8)
    return Scaled(values, plan.empty((*batch, blocks, rows), torch.float32))


@dataclass(frozen=True)
class Quantizer:
    """For matrices with this many rows, which `offsets` may divide into groups."""

    plan: Plan
    rows: int
    offsets: Tensor | None = None

    @property
    def groups(self) -> Ragged | None:
        return None if self.offsets is None else self.plan.once(ragged.cut, self.offsets, self.rows, problem.BLOCK)

    def __call__(
        self, parts: Sequence[Tensor], by_row: bool, by_column: bool, gather: Tensor | None = None, weight: bool = False
    ) -> Forms:
        """Of the `parts` side by side, each of which starts a block. A `weight` has one scale for each tile."""
        forms, outputs = self._allocate(parts[0], len(parts), by_row, by_column)
        grid, batches = self._grid(parts[0]), _batched(parts[0]).shape[0]
        for part, out in zip(parts, outputs if by_row or by_column else (), strict=False):
            arguments = grid, strided(_batched(part)), gather, out, weight
            self.plan.launch(quantize_kernel, batches * grid.down * grid.across, *arguments)
        return forms

    def through_activation(
        self,
        grad: Tensor,
        pre: Tensor,
        name: str,
        wanted: tuple[bool, bool, bool],
        row_weights: Tensor | None = None,
        pre_grad: Tensor | None = None,
    ) -> tuple[Forms, Forms, Tensor | None]:
        """What the `ActivationBackward` epilogue computes, from `grad` in place of its sums.

        `wanted` are the gradient of `pre` by row and by column, and the activation's result by column. These are
        returned with the dot products. `pre_grad` gets that gradient unquantized.
        """
        activation, grid = Activation.named(name, FP8), self._grid(grad)
        grads, grad_outputs = self._allocate(grad, activation.halves, *wanted[:2])
        activated, (out,) = self._allocate(grad, 1, False, wanted[2])
        dots = None if row_weights is None else self.plan.empty((grid.across, self.rows), torch.float32)
        halves, plain = (
            x and tuple(strided(half[None]) for half in x.chunk(activation.halves, 1)) for x in (pre, pre_grad)
        )
        arguments = grid, strided(grad[None]), halves, row_weights, grad_outputs, plain, out, dots, activation
        self.plan.launch(
            through_activation_kernel,
            (activation.halves + 1) * grid.down * grid.across,
            *arguments,
            num_warps=8,
            maxnreg=128,
        )
        return grads, activated, dots

    def _grid(self, like: Tensor) -> Grid:
        columns = like.shape[-1]
        return Grid(
            Size(self.rows) if like.stride(-2) == 1 else self.rows,
            Size(columns),
            blocks_of(self.rows, self.offsets),
            blocks_of(columns),
            self.groups,
        )

    def _allocate(self, like: Tensor, parts: int, by_row: bool, by_column: bool) -> tuple[Forms, tuple[Outputs, ...]]:
        batch, columns = like.shape[:-2], like.shape[-1]
        forms = Forms(
            empty(self.plan, batch, self.rows, parts * blocks_of(columns)) if by_row else None,
            empty(self.plan, batch, parts * columns, blocks_of(self.rows, self.offsets)) if by_column else None,
        )

        def part(form: Scaled | None, index: int, axis: int) -> Written | None:
            if form is None:
                return None
            values, scales = form.values.chunk(parts, axis)[index], form.scales.chunk(parts, -3 - axis)[index]
            return Written(strided(_batched(values)), table(_batched(scales)))

        return forms, tuple(Outputs(part(forms.by_row, i, -1), part(forms.by_column, i, -2)) for i in range(parts))


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[None]


@triton.jit
def tile_of(grid: Grid, index: tl.tensor) -> Tile:
    """One that no group has gets no rows."""
    line, across = index // grid.across, index % grid.across
    down = line % grid.down
    start, end = down * BLOCK, grid.rows
    if given(grid.groups):
        end = 0
        if down < ragged.tile_count(grid.groups):
            group, place = ragged.owner_of(grid.groups, down)
            start, end = ragged.extent(grid.groups, group)
            start += place * BLOCK
    within = tl.arange(0, BLOCK)
    return Tile(line // grid.down, down, across, start + within, end, across * BLOCK + within, grid.columns)


@triton.jit
def at(x: Strided, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x.pointer + batch * x.strides[0] + rows.to(tl.int64) * x.strides[1] + columns.to(tl.int64) * x.strides[2]


@triton.jit
def inside(tile: Tile) -> tl.tensor:
    return (tile.rows < tile.row_end)[:, None] & (tile.columns < tile.column_end)[None, :]


@triton.jit
def load(x: Strided, tile: Tile, rows: tl.tensor) -> tl.tensor:
    return tl.load(at(x, tile.batch, rows[:, None], tile.columns[None, :]), inside(tile), other=0.0).to(tl.float32)


@triton.jit
def peaks_of(values: tl.tensor, AXIS: tl.constexpr, WEIGHT: tl.constexpr) -> tl.tensor:
    if WEIGHT:
        return tl.max(tl.abs(values)) + tl.zeros([BLOCK], tl.float32)
    else:
        return tl.max(tl.abs(values), AXIS)


@triton.jit
def store(out: Outputs, tile: Tile, values: tl.tensor, WEIGHT: tl.constexpr) -> None:
    if given(out.by_row):
        scale, inverse = scales.scale_and_inverse(peaks_of(values, 1, WEIGHT))
        exists = tile.rows < tile.row_end
        tl.store(at(out.by_row.scales, tile.batch, tile.across, tile.rows), scale, exists)
        places = at(out.by_row.codes, tile.batch, tile.rows[:, None], tile.columns[None, :])
        tl.store(places, scales.rounded(values * inverse[:, None]), exists[:, None])
    if given(out.by_column):
        scale, inverse = scales.scale_and_inverse(peaks_of(values, 0, WEIGHT))
        exists, along = tile.columns < tile.column_end, tile.down * BLOCK + tl.arange(0, BLOCK)
        tl.store(at(out.by_column.scales, tile.batch, tile.down, tile.columns), scale, exists)
        places = at(out.by_column.codes, tile.batch, tile.columns[None, :], along[:, None])
        tl.store(places, scales.rounded(values * inverse[None, :]), exists[None, :])


@triton.jit
def quantize_kernel(grid: Grid, x: Strided, gather: tl.tensor, out: Outputs, WEIGHT: tl.constexpr) -> None:
    tile = tile_of(grid, tl.program_id(0))
    rows = tile.rows
    if gather is not None:
        rows = tl.load(gather + rows, rows < tile.row_end, other=0)
    store(out, tile, load(x, tile, rows), WEIGHT)


@triton.jit
def through_activation_kernel(
    grid: Grid,
    grad: Strided,
    pre: tl.tuple,
    row_weights: tl.tensor,
    pre_grad: tl.tuple,
    unquantized: tl.tuple,
    activated: Outputs,
    dots: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """A tile has a program for each half's gradient and one for the result: one program's registers would not do."""
    PARTS: tl.constexpr = count_of(pre) + 1
    for part in tl.static_range(PARTS):
        if tl.program_id(0) % PARTS == part:
            tile, weights = tile_of(grid, tl.program_id(0) // PARTS), 1.0
            exists, incoming = tile.rows < tile.row_end, load(grad, tile, tile.rows)
            if row_weights is not None:
                weights = tl.load(row_weights + tile.rows, exists, other=0.0).to(tl.float32)[:, None]
            halves = [load(half, tile, tile.rows) for half in pre]
            value, grads = activations.differentiate(halves, incoming * weights, ACTIVATION)
            if part < PARTS - 1:
                store(pre_grad[part], tile, grads[part], False)
                if given(unquantized):
                    places = at(unquantized[part], tile.batch, tile.rows[:, None], tile.columns[None, :])
                    tl.store(places, grads[part].to(unquantized[part].pointer.dtype.element_ty), inside(tile))
            else:
                if dots is not None:
                    places = dots + tile.across.to(tl.int64) * grid.rows + tile.rows
                    tl.store(places, tl.sum(incoming * value, 1), exists)
                store(activated, tile, tl.where(exists[:, None], value * weights, 0.0), False)
