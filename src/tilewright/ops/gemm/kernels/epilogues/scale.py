"""The step that multiplies each row by a number."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.kernels.epilogues import Place, row_vector
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product


def step(factors: Tensor, product: Product) -> Step:
    """`factors` is a contiguous vector."""
    return Step(factors, apply)


@triton.jit
def apply(factors: tl.tensor, values: tl.tuple, place: Place) -> tl.tuple:
    rows = row_vector(place)
    return (values[0] * tl.load(factors + rows, rows < place.tile.row_end, other=0.0)[:, None],)
