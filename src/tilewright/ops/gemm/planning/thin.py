"""Fits the thin GEMMs of adapters to their kernel: the tiles, the parts of each sum, and the launches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common import ragged
from tilewright.ops.common.dropout import Dropout
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.common.together import Launcher
from tilewright.ops.gemm.kernels import factors, quantize, thin
from tilewright.ops.gemm.kernels.factors import SPLIT_RANKS, Parts, Placed, Side, Split
from tilewright.ops.gemm.kernels.scales import scales_of
from tilewright.ops.gemm.kernels.thin import Config, Rank, Streamed, Term
from tilewright.ops.gemm.matrices import Operand
from tilewright.ops.gemm.problem import BLOCK, Scaled
from tilewright.runtime.arguments import Constant, Size, Strided, as_4d, scalar, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan

HELD = 128  # One program keeps the sums of at most this many ranks.
ROWS, ROWS_IN_PART = 128, 512  # A program covers this many rows: where it goes along them, and where along the columns.


class Thin(Launcher):
    """Adds thin GEMMs to a plan. The adapters' gradients are complete only after `add_up`."""

    def __init__(
        self, plan: Plan, dtype: torch.dtype, tf32: bool, adds: bool = False, offsets: Tensor | None = None
    ) -> None:
        """With `adds`, the adapters' gradients are added to what their tensors hold.

        `offsets` give each expert's rows.
        """
        super().__init__(plan, thin.thin_kernel)
        self.dtype = dtype
        self.precision = "tf32" if tf32 else "ieee"
        self.adds = adds
        self.offsets = offsets
        self.later: list[Callable[[], None]] = []  # These passes wait for a launch that they can share.
        self.gradients: list[tuple[Tensor, Tensor]] = []  # Partial sums, each with the matrix that they add up to.
        self._groups: dict[int, Ragged | None] = {}  # The experts' rows, as cut into tiles of each height.

    def add_up(self) -> None:
        with self.together():
            self.catch_up()
        with self.together():
            for parts, out in self.gradients:
                self.add_parts(parts, out, 1.0, self.adds, self._groups[ROWS_IN_PART])

    def catch_up(self) -> None:
        while self.later:
            self.later.pop(0)()

    def place(self, source: Tensor | None, out: Tensor, first: int = 0) -> None:
        m, n = out.shape[-2:]
        columns = min(next_power_of_two(max(int(n), 1)), 256)
        shape = (0, 0) if source is None else (source.shape[-2], Size(source.shape[-1]))
        sizes = shape, Constant(first), _by_expert(out), m, Size(n)
        problem = Placed(
            factors.place, Config(4096 // columns, columns), None if source is None else _by_expert(source), *sizes
        )
        self.add(problem, _experts(out) * cdiv(m, 4096 // columns) * cdiv(n, columns), num_warps=8)

    def split(self, source: Tensor, is_b: bool) -> Scaled:
        """A thin operand in FP8, with no loss: see the kernel."""
        m = source.shape[-2]
        blocks = cdiv(int(source.shape[-1]), SPLIT_RANKS)
        out = quantize.empty(self.plan, source.shape[:-2], m, blocks)
        problem = Split(factors.split, Side(is_b), _by_expert(source), m, source.shape[-1], *out)
        self.add(problem, _experts(source) * cdiv(m, BLOCK) * blocks, num_warps=8)
        return out

    def along_rows(self, y: Operand, rights: Sequence[Tensor], dropouts: Sequence[Dropout | None]) -> list[Tensor]:
        """The partial sums of each `y @ right`. How they are cut does not depend on the number of rows."""
        m, n = y.size(2), y.size(3)
        part = 512 if n < 4096 else 1024
        parts = [self._empty(cdiv(n, part), m, x.shape[-1]) for x in rights]
        terms = [
            Term(Rank(x.shape[-1]), dropout, _by_expert(x), own, None, None)
            for x, dropout, own in zip(rights, dropouts, parts, strict=True)
        ]
        self._stream(thin.along_rows, y, terms, Config(ROWS, 128 // self.dtype.itemsize, part), ROWS, cdiv(n, part))
        return parts

    def along_columns(
        self, y: Operand, lefts: Sequence[Tensor], dropouts: Sequence[Dropout | None], right: Tensor | None = None
    ) -> list[Tensor]:
        """The partial sums of each `y.T @ left`. With one of those and a `right`, then those of `y @ right`."""
        m, n = y.size(2), y.size(3)
        columns = max((256 if right is None else 512) // self.dtype.itemsize, 64)
        parts = [self._empty(self._tiles(m, ROWS_IN_PART), n, x.shape[1]) for x in lefts]
        by_token = None if right is None else self._empty(cdiv(n, columns), m, right.shape[-1])
        of_expert = None if right is None else _by_expert(right)
        terms = [
            Term(Rank(x.shape[1]), dropout, of_expert, by_token, _by_expert(x), own)
            for x, dropout, own in zip(lefts, dropouts, parts, strict=True)
        ]
        self._stream(thin.along_columns, y, terms, Config(64, columns, ROWS_IN_PART), ROWS_IN_PART, cdiv(n, columns))
        return parts if by_token is None else [*parts, by_token]

    def spread(self, out: Tensor, terms: Sequence[tuple[Tensor, Tensor, Dropout | None]]) -> None:
        """`out` gets the sum of each `left @ right.T` under its mask."""
        config = Config(ROWS, 128 // self.dtype.itemsize, precision=self.precision)
        each = [Term(Rank(a.shape[1]), mask, _by_expert(b), None, _by_expert(a), None) for a, b, mask in terms]
        self._add(thin.spread, Operand(as_4d(out)), each, config, ROWS, cdiv(out.shape[1], config.columns))

    def add_parts(
        self, parts: Tensor, out: Tensor, scale: float, adds: bool = False, groups: Ragged | None = None
    ) -> None:
        number, m, rank = parts.shape
        rows = 1024 // int(parts.shape[2])
        numbers = m, out.shape[-1], scalar(scale, self.dtype), int(adds)
        problem = Parts(factors.add_parts, Config(rows, rank), parts, number, groups, _by_expert(out), *numbers)
        self.add(problem, _experts(out) * cdiv(m, rows), num_warps=8)

    def _empty(self, *shape: int) -> Tensor:
        return self.plan.empty(shape, sum_type(self.dtype))

    def _tiles(self, rows: int, height: int) -> int:
        if self.offsets is None:
            self._groups[height] = None
            return cdiv(rows, height)
        self._groups[height] = groups = self.plan.once(ragged.cut, self.offsets, rows, height)
        return ragged.most_tiles(rows, groups.groups, height)

    def _stream(self, run: Any, y: Operand, terms: Sequence[Term], tile: Config, height: int, across: int) -> None:
        is_roomy = self.plan.target.shared_memory > 128 * 1024 and self.dtype.itemsize == 2
        config = Config(tile.rows, tile.columns, tile.part, 3 if is_roomy else 2, self.precision)
        step = max(HELD * 2 // self.dtype.itemsize // max(int(x.rank.width) for x in terms), 1)
        for first in range(0, len(terms), step):
            self._add(run, y, terms[first : first + step], config, height, across)

    def _add(self, run: Any, y: Operand, terms: Sequence[Term], config: Config, height: int, across: int) -> None:
        tiles = self._tiles(y.size(2), height)
        scales = None if y.scales is None else scales_of(y.scales)
        large = strided(y.matrix[0, 0]), y.gather, scales, self._groups[height], y.size(2), Size(y.size(3))
        self.add(Streamed(run, config, *large, tuple(terms)), tiles * across, num_warps=8)


def _experts(x: Tensor) -> int:
    return math.prod(x.shape[:-2])


def _by_expert(x: Tensor) -> Strided:
    """A matrix, whose third stride leads to the next expert's."""
    pointer, strides = strided(x)
    return Strided(pointer, (*strides[-2:], strides[0] if x.ndim == 3 else Constant(0)))
