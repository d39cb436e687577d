"""The step that adds what the result's memory holds."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.kernels.epilogues import Place, load
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product
from tilewright.runtime.arguments import Strided, strided


def step(out: Tensor, product: Product) -> Step:
    return Step(strided(out), apply)


@triton.jit
def apply(out: Strided, values: tl.tuple, place: Place) -> tl.tuple:
    return (values[0] + load(out, place).to(values[0].dtype),)
