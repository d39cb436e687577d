"""A block of scores: whose they are, and how to read a tensor that goes with them."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.kernels.scheduler import Sequence
from tilewright.ops.attention.problem import Options
from tilewright.runtime.arguments import Strided, scalar
from tilewright.runtime.types import Int


class Block(NamedTuple):
    """`heads`, `queries` and `keys` are shaped to broadcast against the scores, in either orientation."""

    sequence: Sequence
    heads: Int
    queries: Int  # The queries and the keys may run past the sequence's end.
    keys: Int
    first_rng_key: Int  # Dropout's two keys, for this sequence and head.
    second_rng_key: Int


def number(value: float, options: Options) -> float:
    """The number as a kernel's argument, in the type of the scores."""
    return scalar(value, options.tile)


@triton.jit
def element(tensor: Strided, block: Block) -> tl.tensor:
    """A block of a tensor that broadcasts to `[B, H, Sq, Sk]`. It keeps size 1 along an axis that is broadcast."""
    pointers = tensor.pointer + block.sequence.index * tensor.strides[0] + block.heads * tensor.strides[1]
    inside = block.sequence.k_len > 0
    if tensor.strides[2] is not None:
        pointers += block.queries * tensor.strides[2]
        inside &= block.queries < block.sequence.q_len
    if tensor.strides[3] is not None:
        pointers += block.keys * tensor.strides[3]
        inside &= block.keys < block.sequence.k_len
    return tl.load(pointers, inside, other=0)
