"""The matrices of a GEMM, and how a kernel is shaped to them. Schedulers and epilogues see only these."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.gemm.problem import column_major
from tilewright.runtime.arguments import Constant, Size, as_4d
from tilewright.runtime.integers import round_up
from tilewright.runtime.types import Int

SEAM = 64  # Each segment starts at a multiple of this along K, so that no step of a main loop straddles two.


class Operand(NamedTuple):
    """A matrix with two batch axes in front, which broadcast."""

    matrix: Tensor
    gather: Tensor | None = None  # Index `i` along `gather_axis` stands for `gather[i]`.
    gather_axis: int = 2
    scales: Tensor | None = None  # An FP8 matrix has these, laid out as `Scaled` says, and is contiguous along K.
    scale_rows: int = 1  # This many neighbouring columns of a B have the same scale.

    @property
    def mT(self) -> "Operand":
        return self._replace(matrix=self.matrix.mT, gather_axis=5 - self.gather_axis)

    def gathers(self, axis: int) -> bool:
        return self.gather is not None and axis == self.gather_axis

    def size(self, axis: int) -> int:
        return self.gather.shape[0] if self.gather is not None and self.gathers(axis) else self.matrix.shape[axis]


class Segment(NamedTuple):
    """A stretch of K with operands of its own. A tile takes the same columns of each `b`, and lays them side by side:
    there is one `b`, or one for each half of a gate."""

    a: Operand
    b: tuple[Operand, ...]

    @staticmethod
    def of(a: Tensor, *b: Tensor) -> "Segment":
        return Segment(Operand(as_4d(a)), tuple(Operand(as_4d(x)) for x in b))


class Span(NamedTuple):
    """Where a segment lies along K, as a kernel is told."""

    start: Int
    length: Int  # A segment that is all of K has `None`, and leaves the bounds to the scheduler.


@dataclass(frozen=True)
class Matrices:
    """`out` comes from the sum of the segments' products. Only the first segment may gather."""

    segments: Sequence[Segment]
    out: Tensor
    _: KW_ONLY
    tf32: bool = False
    padding: int = 0  # These last columns of `out` may be written, since TMA stores only whole 16-byte units.

    @property
    def a(self) -> Operand:
        """The first segment's. The others have its type and layout, as their `b`s have those of `b`."""
        return self.segments[0].a

    @property
    def b(self) -> Operand:
        return self.segments[0].b[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.a.matrix.dtype

    @property
    def halves(self) -> int:
        return len(self.segments[0].b)

    @property
    def m(self) -> int:
        return self.out.shape[2]

    @property
    def n(self) -> int:
        return self.out.shape[3] - self.padding

    @property
    def k(self) -> int:
        return self._starts()[-1] + self.segments[-1].a.size(3)

    @property
    def layout(self) -> str:
        """The operands' layouts as BLAS names them: "n" for row-major, and "t" for transposed."""
        return "".join("t" if column_major(x.matrix) else "n" for x in (self.a, self.b))

    def spans(self) -> list[Span]:
        if len(self.segments) == 1:
            return [Span(Constant(0), None)]
        starts = Constant(0), *map(Size, self._starts()[1:])
        return [Span(start, Size(x.a.size(3))) for start, x in zip(starts, self.segments, strict=True)]

    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(round_up(x.a.size(3), SEAM) for x in self.segments[:-1])]


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    tflops: float  # Its speed on a large product. Only the ratios between tilings matter much.
    raster_group: int = 16  # This many rows of tiles are walked together, so that they share operands in L2.

    def record(self) -> dict[str, Any]:
        """The tiling as a tuning table stores it."""
        return {"rows": self.tile_m, "columns": self.tile_n, "tflops": self.tflops, "band": self.raster_group}


@dataclass(frozen=True)
class Config:
    """What a GEMM kernel is compiled for."""

    rows: int
    columns: int  # The accumulator has this many columns.
    width: int  # The result has this many, which is half of `columns` behind a gate.
    block_k: int = 0
    stages: int = 0
    a_transposed: bool = False
    b_transposed: bool = False

    @property
    def halves(self) -> int:
        return self.columns // self.width
