"""What a product sees of its operands in each number format, in plain PyTorch and in a wider type."""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import reference_type
from tilewright.ops.gemm.problem import (
    BLOCK,
    FP8,
    LARGEST_FP8,
    LEAST_AMAX,
    Quantized,
    QuantizerOptions,
    Scaled,
    Unquantized,
    blocks_of,
    halves_of,
    preact_halves,
    width_after,
)


def operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` rounded to `dtype`, and held in a wider type."""
    return x.to(dtype).to(reference_type(dtype, x.device))


def groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


class Plain:
    """The unquantized format, for layers whose tokens are like this `x`. Only they and the weights are rounded."""

    def __init__(self, x: Tensor) -> None:
        self.dtype = x.dtype
        self.wide = reference_type(x.dtype, x.device)

    def rowwise(self, x: Tensor, halves: int = 1) -> Tensor:
        return x.to(self.wide)

    def columnwise(self, x: Tensor) -> Tensor:
        return x.to(self.wide)

    def weight(self, halves: Sequence[Tensor]) -> Tensor:
        return operand(torch.cat(list(halves)), self.dtype)

    def input_rowwise(self, x: Tensor, quantized: Quantized) -> Tensor:
        return as_rows(x).to(self.wide)

    def input_columnwise(self, x: Tensor, quantized: Quantized, offsets: Tensor | None = None) -> Tensor:
        return as_rows(x).to(self.wide)

    def kept(self, preact: Tensor, activation: str) -> Tensor:
        return preact.to(self.dtype).contiguous()

    def recalled(self, preact: Tensor, rows: int, width: int, activation: str) -> Tensor:
        return preact.to(self.wide)


class Fp8(Plain):
    """DeepSeek-V3's blocks and scales. The halves of a gate are quantized apart."""

    def rowwise(self, x: Tensor, halves: int = 1) -> Tensor:
        return torch.cat([self._rounded(half) for half in x.tensor_split(halves, 1)], 1)

    def columnwise(self, x: Tensor) -> Tensor:
        return self._rounded(x.T).T

    def weight(self, halves: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._rounded(half, BLOCK) for half in halves])

    def input_rowwise(self, x: Tensor, quantized: Quantized) -> Tensor:
        return widened(quantized.rowwise, self.wide)[:, : x.shape[-1]]

    def input_columnwise(self, x: Tensor, quantized: Quantized, offsets: Tensor | None = None) -> Tensor:
        moved = widened(quantized.columnwise, self.wide).T
        rows = x.new_zeros(as_rows(x).shape, dtype=self.wide)
        for own, places in _spans(len(rows), offsets):
            rows[own] = moved[places]
        return rows

    def kept(self, preact: Tensor, activation: str) -> Tensor:
        """See `preact_bytes`."""
        values, scales = zip(*map(scaled, preact.tensor_split(halves_of(activation), 1)), strict=True)
        return torch.cat([x.flatten().view(torch.uint8) for x in (*values, *scales)])

    def recalled(self, preact: Tensor, rows: int, width: int, activation: str) -> Tensor:
        halves = preact_halves(preact, rows, width, activation)
        return torch.cat([widened(half, self.wide)[:, : width_after(activation, width)] for half in halves], 1)

    def _rounded(self, x: Tensor, height: int = 1) -> Tensor:
        return widened(scaled(x, height), self.wide)[:, : x.shape[1]]


def format_for(fp8: bool, x: Tensor) -> Plain:
    return Fp8(x) if fp8 else Plain(x)


def scaled(x: Tensor, height: int = 1) -> Scaled:
    """`x` quantized by row, with one scale for each `height` rows of a block."""
    rows = x.shape[0]
    blocks = blocks_of(x.shape[1])
    padded = F.pad(x.float(), (0, blocks * BLOCK - x.shape[1], 0, -rows % height)).contiguous()
    tiles = padded.view(padded.shape[0] // height, height, blocks, BLOCK)
    amax = tiles.abs().amax((1, 3), keepdim=True).clamp(min=LEAST_AMAX).expand(-1, height, -1, -1)
    values = (tiles * (torch.full_like(amax, LARGEST_FP8) / amax)).to(FP8).view(padded.shape)
    scales = amax.reshape(padded.shape[0], blocks)[:rows].T * (1 / LARGEST_FP8)
    return Scaled(values[:rows].clone(), x.new_empty(scales.shape, dtype=torch.float32).copy_(scales))


def widened(x: Scaled | None, dtype: torch.dtype) -> Tensor:
    assert x is not None
    return x.values.to(dtype) * x.scales.T.to(dtype).repeat_interleave(BLOCK, 1)


def _spans(rows: int, offsets: Tensor | None) -> list[tuple[slice, slice]]:
    """Each group's rows, and where they lie in a columnwise form."""
    own = [slice(0, rows)] if offsets is None else [span for _, span in groups(offsets)]
    starts = itertools.accumulate((x.stop - x.start + (x.start - x.stop) % BLOCK for x in own), initial=0)
    return [(x, slice(start, start + x.stop - x.start)) for x, start in zip(own, starts, strict=False)]


def quantize(t: Unquantized, options: QuantizerOptions) -> tuple[Tensor | None, ...]:
    if t.row_factors is not None and t.column_factors is not None:
        t = t._replace(x=t.x.float() * t.row_factors[:, None] * t.column_factors.float())
    if not options.columnwise:
        return *scaled(t.x), None, None
    moved = t.x.new_zeros(blocks_of(t.x.shape[0], t.offsets) * BLOCK, t.x.shape[1])
    for rows, places in _spans(t.x.shape[0], t.offsets):
        moved[places] = t.x[rows]
    return *scaled(t.x), *scaled(moved.T)
