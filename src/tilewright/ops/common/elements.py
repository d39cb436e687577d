"""What kernels of several families do to single elements."""

import triton
import triton.language as tl

from tilewright.runtime.arguments import Strided

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """In the type that sums are kept in."""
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
