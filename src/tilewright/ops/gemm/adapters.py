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

from tilewright.core import extras
from tilewright.ops.common.dropout import Dropout, dropout_of
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.formats import Format, Tokens
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.runtime.integers import next_power_of_two, round_up

NARROWEST, WIDEST = 16, 64  # A rank is filled up with zeros to pieces between these widths.
# Up to this rank, one pass over a gradient serves both of its products. Beyond it, the partial sums that this takes
# would be more traffic than a second pass.
ONE_PASS = 32


class Adapter(NamedTuple):
    """One weight's LoRA, with the tensors for its gradients. For experts, each tensor has an axis in front."""

    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scale: float
    dropout: Dropout | None
    a_grad: Tensor | None  # A backward pass writes those of these that it is given.
    b_grad: Tensor | None

    @staticmethod
    def of(
        given: lora.LoRA, seed: Tensor | None, stream: int, a_grad: Tensor | None, b_grad: Tensor | None
    ) -> "Adapter":
        scale = given.scale / (1 - given.dropout)
        dropout = dropout_of(given.dropout, seed, stream)
        return Adapter(given.a, given.b, scale, dropout, a_grad, b_grad)


class _Piece(NamedTuple):
    """Some of one adapter's ranks."""

    adapter: Adapter
    part: int  # The index of its weight.
    first: int  # They begin here among the adapter's ranks,
    start: int  # and here among the columns of `low`.
    width: int


class Adapters:
    """The adapters of the weights that read one input, in one pass.

    `Weight` asks it for the segments, once `project` or `backward` has run.
    """

    def __init__(
        self, thin: Thin, number_format: Format, adapters: Sequence[Adapter | None], is_gate: bool = False
    ) -> None:
        """Casts the adapters. A gate's halves share a segment, so each of their `b`s spans all of `low`."""
        self.thin, self.format, self.adapters, self.is_gate = thin, number_format, adapters, is_gate
        ranks = [0 if x is None else int(x.a.shape[-2]) for x in adapters]
        some = next(filter(None, adapters))
        self.widths = [
            x and (max(next_power_of_two(x), NARROWEST) if x <= WIDEST else round_up(x, WIDEST)) for x in ranks
        ]
        *self.starts, self.width = itertools.accumulate(self.widths, initial=0)
        self.a = thin.plan.empty([*some.a.shape[:-2], self.width, some.a.shape[-1]], thin.dtype)
        self.b: dict[int, Tensor] = {}
        for part, (adapter, start, width) in enumerate(zip(adapters, self.starts, self.widths, strict=True)):
            if adapter is not None:
                thin.place(adapter.a, self.a.narrow(-2, start, width))
            if is_gate or width:
                shape = *(adapter or some).b.shape[:-1], self.width if is_gate else width
                self.b[part] = thin.plan.empty(shape, thin.dtype)
                thin.place(adapter and adapter.b, self.b[part], start if is_gate else 0)
        self.low: Any = None
        self._low_grad: Any = None
        self._owed: list[tuple[_Piece, Operand]] = []  # The gradients of these `b`s wait for `low`.

    @property
    def read_input(self) -> bool:
        """Whether `finish` needs its `x`."""
        return any(
            x.a_grad is not None or (x.b_grad is not None and self.low is None) for x in filter(None, self.adapters)
        )

    @property
    def drop(self) -> bool:
        return any(x.dropout for x in filter(None, self.adapters))

    def project(self, x: Tokens) -> Tensor:
        """Works out `low`. A backward pass that is given it saves a pass over `x`."""
        pieces = list(self._pieces())
        y = self._input(x)
        with self.thin.together():
            parts = self.thin.along_rows(y, [self._of_a(z) for z in pieces], [z.adapter.dropout for z in pieces])
        self.low = self._added_up(pieces, parts)
        return self.low

    def forward_segments(self, part: int, halves: int) -> list[Segment]:
        """The adapters' segment along K for the weight of this index, which may hold both halves of a gate, or for all
        of a gate's.
        """
        if self.is_gate:
            return [self.format.low_rank_segment(self.thin, self.low, list(self.b.values()))]
        low = self.low.narrow(1, self.starts[part], self.widths[part])
        return [self.format.low_rank_segment(self.thin, low, self.b[part].chunk(halves, -2))] if part in self.b else []

    def backward(self, grads: Sequence[Tokens]) -> None:
        """Takes the gradient of each weight's result, and works out that of `low`. It comes before their dgrad."""
        pieces = list(self._pieces())
        parts = list[Tensor]()
        each = [self.format.for_adapters(x) for x in grads]
        with self.thin.together():
            for piece in pieces:
                grad = each[piece.part]
                b = self._of_b(piece)
                learns = piece.adapter.b_grad is not None
                if learns and self.low is not None and piece.width <= ONE_PASS:
                    parts += self._b_gradient(piece, grad, b)
                    continue
                parts += self.thin.along_rows(grad, [b], [None])
                if learns and self.low is None:
                    self._owed.append((piece, grad))
                elif learns:
                    self._b_gradient(piece, grad)
            self.thin.catch_up()
        self._low_grad = self._added_up(pieces, parts)

    def dgrad_segments(self, out: Tensor) -> list[Segment]:
        """The adapters' segment of dgrad.

        With dropout there is none: the masked terms are then written into `out`, for dgrad's epilogue to add.
        """
        if not self.drop:
            return [self.format.low_rank_segment(self.thin, self._low_grad, [self.a.mT])]
        terms = [(_columns(self._low_grad, x), self._of_a(x), x.adapter.dropout) for x in self._pieces()]
        self.thin.spread(out, terms)
        return []

    def finish(self, x: Tokens) -> None:
        """Plans the gradients that need the input, after `backward`.

        Their passes wait for a launch that they can share.
        """

        def launch() -> None:
            for piece, grad in self._owed:
                self._b_gradient(piece, grad)
            lefts, dropouts = [_columns(self._low_grad, z) for z in pieces], [z.adapter.dropout for z in pieces]
            for piece, parts in zip(pieces, self.thin.along_columns(y, lefts, dropouts) if pieces else (), strict=True):
                self._add_later(parts, piece.adapter.a_grad.mT, piece)  # type: ignore[union-attr]

        if self.read_input:
            pieces = [piece for piece in self._pieces() if piece.adapter.a_grad is not None]
            y = self._input(x)
            if self._owed:
                self.project(x)
            self.thin.later.append(launch)

    def _b_gradient(self, piece: _Piece, grad: Operand, b: Tensor | None = None) -> list[Tensor]:
        """Plans the gradient of this piece's `b`. With a `b`, the same pass gives the parts of `grad @ b`."""
        by_column, *by_token = self.thin.along_columns(grad, [_columns(self.low, piece)], [None], b)
        self._add_later(by_column, piece.adapter.b_grad, piece)
        return by_token

    def _pieces(self) -> Iterator[_Piece]:
        for part, (adapter, start, width) in enumerate(zip(self.adapters, self.starts, self.widths, strict=True)):
            if adapter is not None:
                for first in range(0, width, WIDEST):
                    yield _Piece(adapter, part, first, start + first, min(width, WIDEST))

    def _input(self, x: Tokens) -> Operand:
        found = self.format.for_adapters(x)
        return found._replace(matrix=found.matrix.narrow(3, 0, self.a.shape[-1]))

    def _of_a(self, piece: _Piece) -> Tensor:
        return self.a.narrow(-2, piece.start, piece.width).mT

    def _of_b(self, piece: _Piece) -> Tensor:
        return self.b[piece.part].narrow(-1, piece.start if self.is_gate else piece.first, piece.width)

    def _added_up(self, pieces: Sequence[_Piece], parts: Sequence[Tensor]) -> Tensor:
        out = self.thin.plan.empty([self.format.rows, self.width], self.thin.dtype)
        with self.thin.together():
            for piece, own in zip(pieces, parts, strict=True):
                self.thin.add_parts(own, _columns(out, piece), piece.adapter.scale)
        return out

    def _add_later(self, parts: Tensor, out: Any, piece: _Piece) -> None:
        width = min(piece.width, int(out.shape[-1]) - piece.first)
        self.thin.gradients.append((parts, out.narrow(-1, piece.first, width)))


def _columns(low: Tensor, piece: _Piece) -> Tensor:
    return low.narrow(1, piece.start, piece.width)


class GivenAdapters:
    """The adapters among an operation's extras.

    Its backward pass works out each `low` again, so nothing is kept for them.
    """

    def __init__(self, number_format: Format, t: Any, options: Any) -> None:
        self.format = number_format
        self.given = extras.named(t, options)
        self.thin = Thin(number_format.plan, number_format.dtype, options.tf32, offsets=number_format.offsets)
        self.found = {
            name: number_format.plan.empty(x.shape, x.dtype) if needed else None
            for (name, x), needed in zip(self.given.items(), options.needs_grad.extras, strict=False)
        }

    def beside(self, *inputs: Sequence[str]) -> list[Adapters | None]:
        """Returns the adapters for each input, which one weight reads, or a gate's two."""
        with self.thin.together():
            each = [[self._adapter(name) for name in weights] for weights in inputs]
            return [Adapters(self.thin, self.format, x, len(x) == 2) if any(x) else None for x in each]

    def gradients(self) -> tuple[Tensor | None, ...]:
        self.thin.add_up()
        return tuple(self.found.values())

    def _adapter(self, weight: str) -> Adapter | None:
        given = lora.among(self.given, weight)
        grads = (self.found.get(f"{weight}.lora_{x}") for x in "ab")
        return given and Adapter.of(given, self.given.get(lora.SEED), lora.stream_of(self.given, weight), *grads)
