"""Low-rank adapters (LoRA, https://arxiv.org/abs/2106.09685) beside the weights that read one input.

    low = scale * dropout(x) @ a.T           out += low @ b.T
    low_grad = scale * grad @ b              x_grad += dropout(low_grad @ a)
    a_grad = low_grad.T @ dropout(x)         b_grad = grad.T @ low

The two products with large results are one more segment along K of the weight's own GEMMs. The others are `thin`. The
adapters of Q, K and V, or of a gate's halves, lie side by side in one `low`, so that one pass over `x` serves them all.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.ops.common.dropout import Dropout
from tilewright.ops.gemm.matrices import Segment
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.runtime.integers import next_power_of_two, round_up

NARROWEST, WIDEST = 16, 64  # A rank is filled up with zeros to pieces between these widths.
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
    scale: float
    dropout: Dropout | None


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
        self.b: list[Tensor] = []
        for adapter, weight, start, width in zip(adapters, weights, self.starts, self.widths, strict=True):
            if adapter is not None:
                launcher.place(adapter.a, self.a.narrow(0, start, width))
            self.b.append(plan.empty([weight.shape[0], self.width if is_gate else width], launcher.dtype))
            if is_gate or width:
                launcher.place(adapter and adapter.b, self.b[-1], start if is_gate else 0)
        self.low: Any = None
        self._low_grad: Any = None

    def project(self, x: Tensor) -> Tensor:
        """Works out `low`, which the backward pass needs too."""
        pieces = list(self._pieces())
        with self.thin.together():
            parts = self.thin.along_rows(x, [self._of_a(y) for y in pieces], [y.dropout for y in pieces])
        self.low = self._added_up(x.shape[0], pieces, parts)
        return self.low

    def forward_segments(self, part: int, halves: int) -> list[Segment]:
        """For the weight of this index, which may hold both halves of a gate, or for all of a gate's."""
        if self.is_gate:
            return [Segment.of(self.low, *(x.mT for x in self.b))]
        low = self.low.narrow(1, self.starts[part], self.widths[part])
        return [Segment.of(low, *self.b[part].mT.chunk(halves, 1))] if self.widths[part] else []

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
        if not any(x.dropout for x in pieces):
            return [Segment.of(self._low_grad, self.a)]
        self.thin.spread(out, [(_columns(self._low_grad, x), self._of_a(x), x.dropout) for x in pieces])
        return []

    def a_gradients(self, x: Tensor, a_grads: Sequence[Tensor | None]) -> None:
        def launch() -> None:
            lefts = [_columns(self._low_grad, piece) for piece in pieces]
            for piece, parts in zip(
                pieces, self.thin.along_columns(x, lefts, [y.dropout for y in pieces]), strict=True
            ):
                self._add_later(parts, a_grads[piece.part].mT, piece)  # type: ignore[union-attr]

        if pieces := [piece for piece in self._pieces() if a_grads[piece.part] is not None]:
            self.thin.later.append(launch)

    def _pieces(self) -> Iterator[_Piece]:
        for part, (adapter, start, width) in enumerate(zip(self.adapters, self.starts, self.widths, strict=True)):
            if adapter is not None:
                for first in range(0, width, WIDEST):
                    yield _Piece(part, first, start + first, min(width, WIDEST), adapter.scale, adapter.dropout)

    def _of_a(self, piece: _Piece) -> Tensor:
        return self.a.narrow(0, piece.start, piece.width).mT

    def _of_b(self, piece: _Piece) -> Tensor:
        return self.b[piece.part].narrow(1, piece.start if self.is_gate else piece.first, piece.width)

    def _added_up(self, tokens: int, pieces: Sequence[_Piece], parts: Sequence[Tensor]) -> Tensor:
        out = self.thin.plan.empty([tokens, self.width], self.thin.dtype)
        with self.thin.together():
            for piece, own in zip(pieces, parts, strict=True):
                self.thin.add_parts(own, _columns(out, piece), piece.scale)
        return out

    def _add_later(self, parts: Tensor, out: Tensor, piece: _Piece) -> None:
        self.thin.gradients.append(
            (parts, out.narrow(1, piece.first, min(piece.width, int(out.shape[1]) - piece.first)))
        )


def _columns(low: Tensor, piece: _Piece) -> Tensor:
    return low.narrow(1, piece.start, piece.width)
