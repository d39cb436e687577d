"""Keys and values that several rows share, as attention reads them, and the sums of those copies' gradients."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.copies import Copies, copy_into
from tilewright.ops.common.elements import widened
from tilewright.runtime.arguments import Constant, Strided, anywhere, strided
from tilewright.runtime.integers import next_power_of_two
from tilewright.runtime.plan import Plan


def copied(plan: Plan, heads: Tensor, copies: Copies) -> Tensor:
    """Along the tokens of a `[1, S, H, D]` tensor."""
    out = plan.empty((1, copies.sources.shape[0], *heads.shape[2:]), heads.dtype)
    plan.call(copy_into, heads[0], copies, out[0])
    return out


def added_up(plan: Plan, grad: Tensor, copies: Copies) -> Tensor:
    tokens, (heads, size) = copies.firsts.shape[0], grad.shape[2:]
    out = plan.empty((1, tokens, heads, size), grad.dtype)
    lists = anywhere(copies.by_source), copies.by_source.shape[0], copies.firsts
    sizes = map(Constant, (heads, size, next_power_of_two(int(heads)), next_power_of_two(int(size))))
    plan.launch(add_up_kernel, tokens, strided(grad[0]), *lists, strided(out[0]), *sizes)
    return out


@triton.jit
def token_at(x: Strided, token: tl.tensor, heads: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return x.pointer + token * x.strides[0] + heads * x.strides[1] + channels * x.strides[2]


@triton.jit
def add_up_kernel(
    grad: Strided,
    by_source: tl.tensor,
    count: tl.tensor,
    firsts: tl.tensor,
    out: Strided,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, heads, channels = tl.program_id(0), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (channels < SIZE)
    end = tl.load(firsts + token + 1, token + 1 < tl.num_programs(0), other=count)
    total = widened(tl.zeros([HEAD_BLOCK, BLOCK], out.pointer.dtype.element_ty))
    for place in range(tl.load(firsts + token).to(tl.int32), end.to(tl.int32)):
        total += widened(tl.load(token_at(grad, tl.load(by_source + place), heads, channels), inside, other=0.0))
    tl.store(token_at(out, token, heads, channels), total, inside)
