"""Quantizes to FP8. A program takes one tile, and writes it by row and by column in the same pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import ragged
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm import problem
from tilewright.ops.gemm.kernels import activations
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.ops.gemm.kernels.blocks import (
    Config,
    Grid,
    Outputs,
    Written,
    at,
    inside,
    load,
    load_dequantized,
    store,
    tile_of,
)
from tilewright.ops.gemm.problem import FP8, Quantized, Scaled, blocks_of, preact_halves
from tilewright.runtime.arguments import Size, Strided, strided, table
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of, given

RASTER_GROUP = 4
WEIGHT, BY_ROW = Config(problem.BLOCK, warps=4, weight=True), Config(32, warps=4)
BY_COLUMN, BACKWARDS = Config(problem.BLOCK, warps=4, shuffled=True), Config(problem.BLOCK, warps=8, shuffled=True)


def empty(plan: Plan, batch: Sequence[int], rows: int, blocks: int) -> Scaled:
    values = plan.empty((*batch, rows, blocks * problem.BLOCK), FP8)
    return Scaled(values, plan.empty((*batch, blocks, rows), torch.float32))


@dataclass(frozen=True)
class Quantizer:
    """Plans the quantization of matrices with this many rows, which `offsets` may divide into groups."""

    plan: Plan
    rows: int
    offsets: Tensor | None = None

    @property
    def groups(self) -> Ragged | None:
        return None if self.offsets is None else self.plan.once(ragged.cut, self.offsets, self.rows, problem.BLOCK)

    def __call__(
        self,
        parts: Sequence[Tensor],
        rowwise: bool,
        columnwise: bool,
        gather: Tensor | None = None,
        weight: bool = False,
        factors: tuple[Tensor, Tensor] | None = None,
    ) -> Quantized:
        """Quantizes the `parts` side by side, each of which starts a block. A `weight` has one scale for each tile.

        A norm's `factors`, of the rows and of the columns, are applied first.
        """
        forms, outputs = self._allocate(parts[0], len(parts), rowwise, columnwise)
        config = WEIGHT if weight else BY_COLUMN if columnwise else BY_ROW
        grid = self._grid(parts[0], config)
        batches = _batched(parts[0]).shape[0]
        for part, out in zip(parts, outputs if rowwise or columnwise else (), strict=False):
            arguments = grid, strided(_batched(part)), gather, factors and tuple(map(table, factors)), out, config
            self.plan.launch(quantize_kernel, batches * grid.down * grid.across, *arguments, num_warps=config.warps)
        return forms

    def through_activation(
        self,
        grad: Tensor,
        preact: Tensor,
        name: str,
        parts: int,
        forms: tuple[bool, bool, bool],
        result_forms: tuple[bool, bool],
        row_weights: Tensor | None,
    ) -> tuple[list[tuple[Quantized, Tensor | None]], Quantized, Tensor | None]:
        """What the step `activation_backward` computes, from `grad` in place of its sums.

        The gradient of `preact` comes in this many `parts`, each in the `forms` rowwise, columnwise and unquantized.
        It is followed by the activation's result, and by the dot products.
        """
        activation = Activation.named(name, FP8)
        grid = self._grid(grad, BACKWARDS)
        rowwise, columnwise, unquantized = forms
        each = activation.halves // parts
        grads, outputs = zip(*(self._allocate(grad, each, rowwise, columnwise) for _ in range(parts)), strict=True)
        wide = [self.plan.empty((self.rows, each * grad.shape[1]), grad.dtype) for _ in range(parts * unquantized)]
        activated, (out,) = self._allocate(grad, 1, *result_forms)
        dots = None if row_weights is None else self.plan.empty((grid.across, self.rows), torch.float32)
        kept = preact_halves(preact, self.rows, activation.halves * grad.shape[1], name)
        halves = tuple(Written(strided(half.values[None]), table(half.scales[None])) for half in kept)
        plain = tuple(strided(half[None]) for part in wide for half in part.chunk(each, 1)) or None
        arguments = grid, strided(grad[None]), halves, row_weights, sum(outputs, ()), plain, out, dots, activation
        programs = (activation.halves + 1) * grid.down * grid.across
        settings = {"num_warps": BACKWARDS.warps}
        self.plan.launch(through_activation_kernel, programs, *arguments, BACKWARDS, **settings, maxnreg=128)
        return list(itertools.zip_longest(grads, wide)), activated, dots

    def _grid(self, like: Tensor, config: Config) -> Grid:
        columns = like.shape[-1]
        whole = config.rows == problem.BLOCK
        return Grid(
            Size(self.rows) if like.stride(-2) == 1 else self.rows,
            Size(columns),
            blocks_of(self.rows, self.offsets) if whole else cdiv(self.rows, config.rows),
            blocks_of(columns),
            RASTER_GROUP,
            self.groups if whole else None,
        )

    def _allocate(
        self, like: Tensor, parts: int, rowwise: bool, columnwise: bool
    ) -> tuple[Quantized, tuple[Outputs, ...]]:
        batch, columns = like.shape[:-2], like.shape[-1]
        forms = Quantized(
            empty(self.plan, batch, self.rows, parts * blocks_of(columns)) if rowwise else None,
            empty(self.plan, batch, parts * columns, blocks_of(self.rows, self.offsets)) if columnwise else None,
        )

        def part(form: Scaled | None, index: int, axis: int) -> Written | None:
            if form is None:
                return None
            values, scales = form.values.chunk(parts, axis)[index], form.scales.chunk(parts, -3 - axis)[index]
            return Written(strided(_batched(values)), table(_batched(scales)))

        return forms, tuple(Outputs(part(forms.rowwise, i, -1), part(forms.columnwise, i, -2)) for i in range(parts))


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[None]


@triton.jit
def quantize_kernel(
    grid: Grid, x: Strided, gather: tl.tensor, factors: tl.tuple, out: Outputs, CONFIG: tl.constexpr
) -> None:
    tile = tile_of(grid, tl.program_id(0), CONFIG)
    rows = tile.rows
    if gather is not None:
        rows = tl.load(gather + rows, rows < tile.row_end, other=0)
    values = load(x, tile, rows)
    if given(factors):
        values *= along(factors[0], rows, tile.row_end)[:, None]
        values *= along(factors[1], tile.columns, tile.column_end)[None, :]
    store(out, tile, values, CONFIG)


@triton.jit
def along(vector: Strided, indices: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(vector.pointer + indices * vector.strides[0], indices < end, other=0.0).to(tl.float32)


@triton.jit
def through_activation_kernel(
    grid: Grid,
    grad: Strided,
    preact: tl.tuple,
    row_weights: tl.tensor,
    preact_grad: tl.tuple,
    unquantized: tl.tuple,
    activated: Outputs,
    dots: tl.tensor,
    ACTIVATION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A tile has a program for each half's gradient and one for the result: one program's registers would not do."""
    PARTS: tl.constexpr = count_of(preact) + 1
    for part in tl.static_range(PARTS):
        if tl.program_id(0) % PARTS == part:
            tile = tile_of(grid, tl.program_id(0) // PARTS, CONFIG)
            exists, incoming = tile.rows < tile.row_end, load(grad, tile, tile.rows)
            weights = exists.to(tl.float32)[:, None]
            if row_weights is not None:
                weights = tl.load(row_weights + tile.rows, exists, other=0.0).to(tl.float32)[:, None]
            weighted = incoming if row_weights is None else incoming * weights
            value, grads = activations.differentiate(
                [load_dequantized(half, tile) for half in preact], weighted, ACTIVATION
            )
            if part < PARTS - 1:
                store(preact_grad[part], tile, grads[part], CONFIG)
                if given(unquantized):
                    places = at(unquantized[part], tile.batch, tile.rows[:, None], tile.columns[None, :])
                    tl.store(places, grads[part].to(unquantized[part].pointer.dtype.element_ty), inside(tile))
            else:
                if dots is not None:
                    places = dots + tile.across.to(tl.int64) * grid.rows + tile.rows
                    tl.store(places, tl.sum(incoming * value, 1), exists)
                store(activated, tile, value * weights, CONFIG)
