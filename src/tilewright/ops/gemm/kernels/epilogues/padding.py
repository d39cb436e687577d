"""The step that makes the rows past the last offset 0 again."""

import triton
import triton.language as tl

from tilewright.ops.gemm.kernels.epilogues import Place
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product


def step(nothing: None, product: Product) -> Step:
    return Step(None, apply, keeps_zeros=True)


@triton.jit
def apply(nothing: None, values: tl.tuple, place: Place) -> tl.tuple:
    return (tl.where(place.tile.live, values[0], 0.0),)
