"""Fits the thin GEMMs of adapters to their kernel: the tiles, the parts of each sum, and the launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common.dropout import Dropout
from tilewright.ops.common.together import Launcher
from tilewright.ops.gemm.kernels import thin
from tilewright.ops.gemm.kernels.thin import Config, Parts, Placed, Rank, Streamed, Term
from tilewright.runtime.arguments import Constant, Size, optional, scalar, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan

HELD = 128  # One program keeps the sums of at most this many ranks.


class Thin(Launcher):
    """Adds thin GEMMs to a plan. The adapters' gradients are complete only after `add_up`."""

    def __init__(self, plan: Plan, dtype: torch.dtype, tf32: bool, adds: bool) -> None:
        """With `adds`, those gradients are added to what their tensors hold."""
        super().__init__(plan, thin.thin_kernel)
        self.dtype, self.precision, self.adds = dtype, "tf32" if tf32 else "ieee", adds
        self.later: list[Callable[[], None]] = []  # These passes wait for a launch that they can share.
        self.gradients: list[tuple[Tensor, Tensor]] = []  # Partial sums, each with the matrix that they add up to.

    def add_up(self) -> None:
        with self.together():
            self.catch_up()
        with self.together():
            for parts, out in self.gradients:
                self.add_parts(parts, out, 1.0, self.adds)

    def catch_up(self) -> None:
        while self.later:
            self.later.pop(0)()

    def place(self, source: Tensor | None, out: Tensor, first: int = 0) -> None:
        m, n = out.shape
        columns = min(next_power_of_two(int(n)), 256)
        shape = (0, 0) if source is None else (source.shape[0], Size(source.shape[1]))
        sizes = shape, Constant(first), strided(out), m, Size(n)
        problem = Placed(thin.place, Config(4096 // columns, columns), optional(source), *sizes)
        self.add(problem, cdiv(m, 4096 // columns) * cdiv(n, columns), num_warps=8)

    def along_rows(self, y: Tensor, rights: Sequence[Tensor], dropouts: Sequence[Dropout | None]) -> list[Tensor]:
        """The partial sums of each `y @ right`. How they are cut does not depend on the number of rows."""
        (m, n), part = y.shape, 512 if y.shape[1] < 4096 else 1024
        parts = [self._empty(cdiv(n, part), m, x.shape[1]) for x in rights]
        terms = [
            Term(Rank(x.shape[1]), dropout, strided(x), own, None, None)
            for x, dropout, own in zip(rights, dropouts, parts, strict=True)
        ]
        self._stream(
            thin.along_rows, y, terms, Config(128, 128 // self.dtype.itemsize, part), cdiv(m, 128) * cdiv(n, part)
        )
        return parts

    def along_columns(
        self, y: Tensor, lefts: Sequence[Tensor], dropouts: Sequence[Dropout | None], right: Tensor | None = None
    ) -> list[Tensor]:
        """The partial sums of each `y.T @ left`. With one of those and a `right`, then those of `y @ right`."""
        (m, n), part = y.shape, 512
        columns = max((256 if right is None else 512) // self.dtype.itemsize, 64)
        parts = [self._empty(cdiv(m, part), n, x.shape[1]) for x in lefts]
        by_token = None if right is None else self._empty(cdiv(n, columns), m, right.shape[1])
        terms = [
            Term(Rank(x.shape[1]), dropout, optional(right), by_token, strided(x), own)
            for x, dropout, own in zip(lefts, dropouts, parts, strict=True)
        ]
        self._stream(thin.along_columns, y, terms, Config(64, columns, part), cdiv(m, part) * cdiv(n, columns))
        return parts if by_token is None else [*parts, by_token]

    def spread(self, out: Tensor, terms: Sequence[tuple[Tensor, Tensor, Dropout | None]]) -> None:
        """`out` gets the sum of each `left @ right.T` under its mask."""
        (m, n), config = out.shape, Config(128, 128 // self.dtype.itemsize, precision=self.precision)
        each = tuple(Term(Rank(a.shape[1]), mask, strided(b), None, strided(a), None) for a, b, mask in terms)
        problem = Streamed(thin.spread, config, strided(out), m, Size(n), each)
        self.add(problem, cdiv(m, config.rows) * cdiv(n, config.columns), num_warps=8)

    def add_parts(self, parts: Tensor, out: Tensor, scale: float, adds: bool = False) -> None:
        (number, m, rank), rows = parts.shape, 1024 // int(parts.shape[2])
        numbers = m, out.shape[1], scalar(scale, self.dtype), int(adds)
        problem = Parts(thin.add_parts, Config(rows, rank), parts, number, strided(out), *numbers)
        self.add(problem, cdiv(m, rows), num_warps=8)

    def _empty(self, *shape: int) -> Tensor:
        return self.plan.empty(shape, sum_type(self.dtype))

    def _stream(self, run: Any, y: Tensor, terms: Sequence[Term], tile: Config, programs: int) -> None:
        is_roomy = self.plan.target.shared_memory > 128 * 1024 and self.dtype.itemsize == 2
        config = Config(tile.rows, tile.columns, tile.part, 3 if is_roomy else 2, self.precision)
        step = max(HELD * 2 // self.dtype.itemsize // max(int(x.rank.width) for x in terms), 1)
        for first in range(0, len(terms), step):
            problem = Streamed(
                run, config, strided(y), y.shape[0], Size(y.shape[1]), tuple(terms[first : first + step])
            )
            self.add(problem, programs, num_warps=8)
