"""From a product's sums to logits, for both of the loss's epilogues."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common.elements import LOG2_E, exact_tanh
from tilewright.ops.gemm.epilogues import Place, absolute, chunk_place, row_vector
from tilewright.ops.loss.problem import Options, Tensors, vocabulary
from tilewright.runtime.arguments import Strided, optional, scalar
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer


class Head(NamedTuple):
    """The output layer's options, and some tokens' targets."""

    target: Pointer
    ignore_index: Int
    size: Int  # The size of the vocabulary.
    bias: Strided | None
    scale: Float
    softcap: Float
    half_precision: bool
    scales: Pointer | None  # These tokens' own scales, in the place of `scale`.
    smoothing_weights: Strided | None


def head_of(t: Tensors, options: Options, start: int, count: int) -> Head:
    scale = scalar(options.scale, t.x.dtype) if options.scale != 1 else None
    softcap = scalar(options.softcap, t.x.dtype) if options.softcap else None
    target, scales = (None if x is None else x.narrow(0, start, count) for x in (t.target, t.scales))
    layer = options.ignore_index, vocabulary(t), optional(t.bias), scale, softcap, t.x.dtype.itemsize == 2
    return Head(target, *layer, scales, optional(t.smoothing_weights))


@triton.jit
def targets(head: Head, rows: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's target, or -1 if that is outside the vocabulary; and whether the row counts."""
    target = tl.load(head.target + rows, inside, other=0)
    known = (target >= 0) & (target < head.size)
    return tl.where(known, target, -1).to(tl.int32), inside & (target != head.ignore_index)


@triton.jit
def relative(column: tl.tensor, within: Place, CHUNK: tl.constexpr) -> tl.tensor:
    """A column as it compares with `within.columns`. Each chunk's own columns would take a register apiece."""
    return column - (within.tile.column + CHUNK * within.columns.shape[1])


@triton.jit
def of_classes(vector: Strided, head: Head, within: Place, CHUNK: tl.constexpr) -> tl.tensor:
    known = within.columns < relative(head.size, within, CHUNK)
    return tl.load(vector.pointer + chunk_place(absolute(within), CHUNK).columns * vector.strides[0], known, other=0.0)


@triton.jit
def own_scales(head: Head, within: Place) -> tl.tensor:
    rows = row_vector(absolute(within))
    return tl.load(head.scales + rows, rows < within.tile.row_end, other=0.0)[:, None]


@triton.jit
def capped(head: Head, sums: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if given(scale):
        sums *= scale
    if given(head.softcap):
        sums = head.softcap * tanh(sums * (1 / head.softcap), head.half_precision)
    return sums


@triton.jit
def logits(head: Head, sums: tl.tensor, within: Place, CHUNK: tl.constexpr) -> tl.tensor:
    if given(head.bias):
        sums += of_classes(head.bias, head, within, CHUNK).to(sums.dtype)
    return capped(head, sums, own_scales(head, within) if given(head.scales) else head.scale)


@triton.jit
def through_softcap(head: Head, values: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """`values` times the cap's slope at these logits."""
    if given(head.softcap):
        capped = logits * (1 / head.softcap)
        values *= tl.maximum(1 - capped * capped, 0.0)
    return values


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below 1e-38."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x: tl.tensor, HALF_PRECISION: tl.constexpr) -> tl.tensor:
    """The hardware's has 11 bits, which a cap of 30 would turn into an error of 0.01 in a logit."""
    if HALF_PRECISION:  # This form is accurate to about 20 bits.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        return tl.where(square < 0.04, series, 1 - 2 / (1 + exp(2 * x)))
    else:
        return exact_tanh(x)
