"""Decays between the places of a chunk, for one number a token or one a channel.

Every decay is the exponential of a sum of `log_decay` over exactly its own tokens, and never of a difference of running
sums. So nothing overflows or cancels, however fast a head forgets. A *span* is a 0-1 matrix with a row for each such
sum, and the sums' gradients go back through its transpose.

With a decay for each channel, that between two tokens belongs inside their product. The chunk is then halved again and
again. At each level, the pairs that straddle a cut have a decay up to the cut and one from it, which are factors of the
product's two operands.
"""

import triton
import triton.language as tl

from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import Chunk, Inputs
from tilewright.runtime.triton_compat import given


@triton.jit
def finite(log_decay: tl.tensor) -> tl.tensor:
    """The floor's exponential is 0, and unlike -inf it can be multiplied by 0 and subtracted from itself."""
    FLOOR: tl.constexpr = -1024.0 if log_decay.dtype == tl.float64 else -128.0
    return tl.where(log_decay < FLOOR, FLOOR, log_decay)


@triton.jit
def load(inputs: Inputs, chunk: Chunk, channels: tl.tensor, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A column, or one for each of these channels."""
    if not given(inputs.log_decay):
        found = tl.zeros([ROWS, 1], tl.float32)
    elif CONFIG.by_channel:
        found = chunks.load(inputs.log_decay, chunk, chunk.head, channels, CONFIG.key_size, ROWS)
    else:
        found = chunks.load(inputs.log_decay, chunk, chunk.head, tl.arange(0, 1), 1, ROWS)
    return finite(found.to(inputs.scale.dtype))


@triton.jit
def places(CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.arange(0, CONFIG.chunk)[:, None], tl.arange(0, CONFIG.chunk)[None, :]


@triton.jit
def sums(span: tl.tensor, x: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr) -> tl.tensor:
    """`span @ x`, which beside half precision keeps 16 bits of `x`."""
    if x.shape[1] == 1:
        return chunks.row_sums(tl.where(span, x.T, 0.0))
    elif inputs.v.pointer.dtype.element_ty.primitive_bitwidth > 16:
        return chunks.dot(span.to(x.dtype), x, None, CONFIG)
    else:
        ones, high = span.to(tl.float32).to(tl.bfloat16), x.to(tl.bfloat16)
        return tl.dot(ones, high, tl.dot(ones, (x - high.to(x.dtype)).to(tl.bfloat16)))


@triton.jit
def at_the_ends(log_decay: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The decays from the chunk's start to each token, from each token to its end, and over all of it."""
    i, j = places(CONFIG)
    entering, leaving = sums(j <= i, log_decay, inputs, CONFIG), sums(j > i, log_decay, inputs, CONFIG)
    return tl.exp(entering), tl.exp(leaving), tl.exp(tl.sum(log_decay, 0))[None, :]


@triton.jit
def at_the_ends_backward(
    entering: tl.tensor, leaving: tl.tensor, through: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr
) -> tl.tensor:
    """The gradient of `log_decay`, from those of the three logarithms, which have a column for each channel."""
    i, j = places(CONFIG)
    if not CONFIG.by_channel:
        entering, leaving, through = chunks.row_sums(entering), chunks.row_sums(leaving), chunks.row_sums(through)
    return sums(i <= j, entering, inputs, CONFIG) + sums(i > j, leaving, inputs, CONFIG) + through


@triton.jit
def between(log_decay: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr) -> tl.tensor:
    """The decay from each column's token to each row's, where each head has one decay. It is 1 above the diagonal."""
    i, j = places(CONFIG)
    return tl.exp(sums(j <= i, tl.where(i > j, log_decay, 0.0), inputs, CONFIG))


@triton.jit
def between_backward(grad: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr) -> tl.tensor:
    """The gradient of `log_decay`, from that of those decays' logarithms."""
    i, j = places(CONFIG)
    return chunks.row_sums(tl.where(i > j, sums(i <= j, grad, inputs, CONFIG), 0.0))


@triton.jit
def straddles(later: tl.tensor, earlier: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether two tokens lie in the two halves of one run of `2 ** (level + 1)`."""
    return (later > earlier) & ((later ^ earlier) >> level == 1)


@triton.jit
def to_the_cut(token: tl.tensor, other: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The span between each token and the middle of that run."""
    return (token >> level == other >> level) & ((other <= token) == ((token >> level) % 2 == 1))
