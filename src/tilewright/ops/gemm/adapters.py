"""Low-rank adapters (LoRA, https://arxiv.org/abs/2106.09685) beside the weights that read one input.

    low = scale * dropout(x) @ a.T           out += low @ b.T
    low_grad = scale * grad @ b              x_grad += dropout(low_grad @ a)
    a_grad = low_grad.T @ dropout(x)         b_grad = grad.T @ low

The two products with large results are one more segment along K of the weight's own GEMMs. The others are `thin`. The
adapters of Q, K and V, or of a gate's halves, lie side by side in one `low`, so that one pass over `x` serves them all.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common.dropout import Dropout
from tilewright.ops.common.together import Launcher
from tilewright.ops.gemm.kernels import thin
from tilewright.ops.gemm.kernels.thin import Config, Parts, Placed, Rank, Streamed, Term
from tilewright.ops.gemm.matrices import Segment
from tilewright.runtime.arguments import Constant, Size, optional, scalar, strided
from tilewright.runtime.integers import cdiv, next_power_of_two, round_up
from tilewright.runtime.plan import Plan

NARROWEST, WIDEST = 16, 64  # A rank is filled up with zeros to pieces between these widths.
HELD = 128  # One program keeps the sums of at most this many ranks.
# Up to this rank, one pass over a gradient serves both of its products. Beyond it, the partial sums that this takes
# would be more traffic than a second pass.
ONE_PASS = 32


class Adapter(NamedTuple):
    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scale: float  # This includes dropout's.
    dropout: Dropout | None


class _Piece(NamedTuple):
    """Some of one adapter's ranks."""

    part: int  # The index of its weight.
    first: int  # They begin here among the adapter's ranks,
    start: int  # and here among the columns of `low`.
    width: int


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


class Adapters:
    """For one pass. `Weight` asks it for the segments, once `project` or `backward` has run."""

    def __init__(
        self, launcher: Thin, adapters: Sequence[Adapter | None], weights: Sequence[Tensor], is_gate: bool
    ) -> None:
        """Casts the adapters. A gate's halves share a segment, so each of their `b`s spans all of `low`."""
        self.thin, self.adapters, self.is_gate, plan = launcher, adapters, is_gate, launcher.plan
        ranks = [0 if x is None else int(x.a.shape[0]) for x in adapters]
        self.widths = [
            x and (max(next_power_of_two(x), NARROWEST) if x <= WIDEST else round_up(x, WIDEST)) for x in ranks
        ]
        *self.starts, self.width = itertools.accumulate(self.widths, initial=0)
        self.a = plan.empty([self.width, weights[0].shape[1]], launcher.dtype)
        self.b: list[Tensor | None] = []
        for adapter, weight, start, width in zip(adapters, weights, self.starts, self.widths, strict=True):
            if adapter is not None:
                launcher.place(adapter.a, self.a.narrow(0, start, width))
            b = (
                plan.empty([weight.shape[0], self.width if is_gate else width], launcher.dtype)
                if is_gate or width
                else None
            )
            if b is not None:
                launcher.place(adapter and adapter.b, b, start if is_gate else 0)
            self.b.append(b)
        self.low: Any = None
        self._low_grad: Any = None

    def project(self, x: Tensor) -> Tensor:
        """Works out `low`, which the backward pass needs too."""
        pieces = list(self._pieces())
        with self.thin.together():
            parts = self.thin.along_rows(x, [self._of_a(y) for y in pieces], self._dropouts(pieces))
        self.low = self._added_up(x.shape[0], pieces, parts)
        return self.low

    def forward_segments(self, part: int, halves: int) -> list[Segment]:
        """For the weight of this index, which may hold both halves of a gate, or for all of a gate's."""
        if self.is_gate:
            return [Segment.of(self.low, *(x.mT for x in self.b if x is not None))]
        if (b := self.b[part]) is None:
            return []
        return [Segment.of(self.low.narrow(1, self.starts[part], self.widths[part]), *b.mT.chunk(halves, 1))]

    def backward(self, grads: Sequence[Tensor], b_grads: Sequence[Tensor | None]) -> None:
        """Takes the gradient of each weight's result, and works out that of `low` and those of the `b`s."""
        pieces, parts = list(self._pieces()), []
        with self.thin.together():
            for piece in pieces:
                grad, b, out = grads[piece.part], self._of_b(piece), b_grads[piece.part]
                in_one_pass = out is not None and piece.width <= ONE_PASS
                if out is not None:
                    by_column, *by_token = self.thin.along_columns(
                        grad, [_columns(self.low, piece)], [None], b if in_one_pass else None
                    )
                    self._add_later(by_column, out, piece)
                parts += by_token if in_one_pass else self.thin.along_rows(grad, [b], [None])
            self.thin.catch_up()
        self._low_grad = self._added_up(grads[0].shape[0], pieces, parts)

    def dgrad_segments(self, out: Tensor) -> list[Segment]:
        """With dropout there is none. The masked terms are then written into `out`, for dgrad's epilogue to add."""
        pieces = list(self._pieces())
        if not any(dropouts := self._dropouts(pieces)):
            return [Segment.of(self._low_grad, self.a)]
        self.thin.spread(
            out, [(_columns(self._low_grad, x), self._of_a(x), y) for x, y in zip(pieces, dropouts, strict=True)]
        )
        return []

    def a_gradients(self, x: Tensor, a_grads: Sequence[Tensor | None]) -> None:
        def launch() -> None:
            lefts = [_columns(self._low_grad, piece) for piece in pieces]
            for piece, parts in zip(pieces, self.thin.along_columns(x, lefts, self._dropouts(pieces)), strict=True):
                self._add_later(parts, a_grads[piece.part].mT, piece)  # type: ignore[union-attr]

        if pieces := [piece for piece in self._pieces() if a_grads[piece.part] is not None]:
            self.thin.later.append(launch)

    def _pieces(self) -> Iterator[_Piece]:
        for part, (start, width) in enumerate(zip(self.starts, self.widths, strict=True)):
            yield from (_Piece(part, first, start + first, min(width, WIDEST)) for first in range(0, width, WIDEST))

    def _dropouts(self, pieces: Sequence[_Piece]) -> list[Dropout | None]:
        return [self.adapters[x.part].dropout for x in pieces]  # type: ignore[union-attr]

    def _of_a(self, piece: _Piece) -> Tensor:
        return self.a.narrow(0, piece.start, piece.width).mT

    def _of_b(self, piece: _Piece) -> Tensor:
        return self.b[piece.part].narrow(1, piece.start if self.is_gate else piece.first, piece.width)  # type: ignore[union-attr]

    def _added_up(self, tokens: int, pieces: Sequence[_Piece], parts: Sequence[Tensor]) -> Tensor:
        out = self.thin.plan.empty([tokens, self.width], self.thin.dtype)
        with self.thin.together():
            for piece, own in zip(pieces, parts, strict=True):
                self.thin.add_parts(own, _columns(out, piece), self.adapters[piece.part].scale)  # type: ignore[union-attr]
        return out

    def _add_later(self, parts: Tensor, out: Tensor, piece: _Piece) -> None:
        self.thin.gradients.append(
            (parts, out.narrow(1, piece.first, min(piece.width, int(out.shape[1]) - piece.first)))
        )


def _columns(low: Tensor, piece: _Piece) -> Tensor:
    return low.narrow(1, piece.start, piece.width)
