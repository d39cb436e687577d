"""What kernels of several families do to single elements."""

import triton
import triton.language as tl

from tilewright.runtime.arguments import Strided

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """The values in the type that sums are kept in."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def at(matrix: Strided, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix.pointer + rows.to(tl.int64) * matrix.strides[0] + columns.to(tl.int64) * matrix.strides[1]


@triton.jit
def exact_tanh(x: tl.tensor) -> tl.tensor:
    y = -2 * tl.abs(x)
    power = tl.exp(y)
    less_one = tl.where(y < -0.5, power - 1, tl.where(power == 1, y, (power - 1) * y / tl.log(power)))  # Kahan's
    return tl.where(x < 0, less_one, -less_one) / (2 + less_one)


@triton.jit
def sigmoid(x: tl.tensor, HALF_PRECISION: tl.constexpr) -> tl.tensor:
    # This takes five instructions, where an exact exponential and a division take about twenty.
    if HALF_PRECISION:
        root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
        return root * root
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def complement(s: tl.tensor, x: tl.tensor, HALF_PRECISION: tl.constexpr) -> tl.tensor:
    """`1 - s` for `s = sigmoid(x)`. Near 1, subtracting keeps too few digits for a float32 derivative."""
    if HALF_PRECISION:
        return 1 - s
    else:
        return sigmoid(-x, HALF_PRECISION)
