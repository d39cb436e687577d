"""The step that applies an activation, or a gate."""

import triton
import triton.language as tl

from tilewright.ops.gemm.kernels import activations
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.ops.gemm.kernels.epilogues import Place
from tilewright.ops.gemm.kernels.epilogues.elementwise import Step
from tilewright.ops.gemm.kernels.product import Product


def step(name: str, product: Product) -> Step:
    return Step(Activation.named(name, product.out.dtype), apply, keeps_zeros=name != "sigmoid")


@triton.jit
def apply(ACTIVATION: tl.constexpr, values: tl.tuple, place: Place) -> tl.tuple:
    return (activations.activate(values, ACTIVATION),)
