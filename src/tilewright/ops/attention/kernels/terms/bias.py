"""`score + bias`. `broadcast_gradient` has its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels.block import Block
from tilewright.ops.attention.kernels.terms import Term
from tilewright.ops.attention.problem import Options, Tensors


def term(bias: Tensor, t: Tensors, options: Options) -> Term:
    return Term(None, value, staged=True)


@triton.jit
def value(bias: tl.tensor, block: Block, scores: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return scores + bias.to(scores.dtype)
