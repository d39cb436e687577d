"""The step that stores the values as they are so far: the pre-activation, for the backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.kernels.epilogues import Memory, Place
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product
from tilewright.runtime.arguments import Constant
from tilewright.runtime.triton_compat import count_of


def step(pre: Tensor, product: Product, memory: Memory) -> Step:
    halves = tuple(map(memory.output, pre.chunk(product.finish.halves, 3)))
    return Step(halves, apply, keeps_zeros=True, stores=Constant(len(halves)))


@triton.jit
def apply(
    halves: tl.tuple, values: tl.tuple, place: Place, context: tl.tuple, NTH: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    for i in tl.static_range(count_of(halves)):
        halves[i].store(halves[i], place, values[i], context, NTH + i, CONFIG)
    return values
