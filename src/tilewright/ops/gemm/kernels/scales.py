"""FP8's scales: how one follows from its block, how the values are then rounded, and where a main loop finds it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm import problem
from tilewright.runtime.arguments import table
from tilewright.runtime.types import Int, Pointer

BLOCK, LARGEST_FP8, LEAST_AMAX = map(tl.constexpr, (problem.BLOCK, problem.LARGEST_FP8, problem.LEAST_AMAX))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TO_E4M3 = tl.constexpr("""{ .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }""")


class Scales(NamedTuple):
    pointer: Pointer
    batch_stride: Int
    block_stride: Int
    rows: Int


def scales_of(tensor: Tensor) -> Scales:
    """Describes scales of the shape `[1, batch, blocks, rows]` to a kernel."""
    return Scales(tensor, table(tensor).strides[1], table(tensor).strides[2], tensor.shape[3])


@triton.jit
def addresses(scales: Scales, inner: tl.tensor, block: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return scales.pointer + (inner * scales.batch_stride + block * scales.block_stride) + rows, rows < scales.rows


@triton.jit
def scale_and_inverse(amax: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An infinite amax times its inverse is NaN, which E4M3 holds. A NaN stays one, whether or not it is the amax."""
    amax = tl.maximum(amax, LEAST_AMAX)
    return amax * (1 / LARGEST_FP8), largest_over(amax)


@triton.jit
def largest_over(amax: tl.tensor) -> tl.tensor:
    """`tl.div_rn` without its branches: an estimate and a step of Newton's method.

    It inverts a quarter of `amax`, because the inverse of the largest floats would be subnormal.
    """
    if INTERPRETED:
        return tl.div_rn(LARGEST_FP8, amax)
    else:
        inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [amax * 0.25], tl.float32, True, 1)
        estimate = inverse * (LARGEST_FP8 / 4)
        return tl.fma(tl.fma(estimate, amax * -0.25, LARGEST_FP8 / 4), inverse, estimate)


@triton.jit
def rounded(values: tl.tensor) -> tl.tensor:
    """Rounds to the nearest E4M3. For compute capability 8.9, Triton 3.6's own cast rounds twice, through float16."""
    if INTERPRETED:
        return values.to(tl.float8e4nv)
    else:
        return tl.inline_asm_elementwise(TO_E4M3, "=r,f,f,f,f", [values], tl.float8e4nv, is_pure=True, pack=4)
