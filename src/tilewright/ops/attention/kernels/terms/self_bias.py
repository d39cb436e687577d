"""`score + self_bias` for a query's own key, the one at its position."""

import triton
import triton.language as tl

from tilewright.ops.attention.kernels.block import Block, number
from tilewright.ops.attention.kernels.terms import Term
from tilewright.ops.attention.problem import Options, Tensors


def term(amount: float, t: Tensors, options: Options) -> Term:
    return Term(number(amount, options), value)


@triton.jit
def value(amount: tl.tensor, block: Block, scores: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return scores + tl.where(block.keys == block.queries + block.sequence.offset, amount, 0.0)
