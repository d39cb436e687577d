"""The step that adds a tensor of the result's shape."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.kernels.epilogues import Place, load
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product
from tilewright.runtime.arguments import Strided, strided


def step(residual: Tensor, product: Product) -> Step:
    return Step(strided(residual), apply)


@triton.jit
def apply(residual: Strided, values: tl.tuple, place: Place) -> tl.tuple:
    return (values[0] + load(residual, place).to(values[0].dtype),)
