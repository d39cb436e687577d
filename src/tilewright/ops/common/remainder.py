"""One byte of what rounding to half precision drops from a result, for a backward pass that needs more digits.

Attention's backward pass subtracts dO . O from every dP of a row. Rounding O therefore gives all of that row's dS an
error of one sign, and biases dQ and dK (Qiu and Yao, https://arxiv.org/abs/2510.04212). With the byte, O is known to
seven more bits.

The byte is the lowest of the value's float32 bits after rounding those to seven more than the result has. The result
is less than 128 such steps away, whichever way it was rounded, so the two give the finer value without ambiguity.
"""

import triton
import triton.language as tl


@triton.jit
def of(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The remainder bytes of `values` that are about to be rounded to `DTYPE`."""
    DROPPED: tl.constexpr = 23 - DTYPE.fp_mantissa_width - 7
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    return ((bits + (1 << (DROPPED - 1))) >> DROPPED).to(tl.int8)


@triton.jit
def restore(rounded: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    """Puts rounded values and their remainder bytes together again, in float32."""
    DROPPED: tl.constexpr = 23 - rounded.dtype.fp_mantissa_width - 7
    bits = rounded.to(tl.float32).to(tl.int32, bitcast=True)
    steps = ((remainder.to(tl.int32) << DROPPED) - bits) << (24 - DROPPED) >> (24 - DROPPED)
    if rounded.dtype == tl.float16:  # a value that underflowed to 0 may be any number of steps away
        steps = tl.where(rounded == 0, 0, steps)
    return (bits + steps).to(tl.float32, bitcast=True)
