"""The gated delta rule's two gates from their projections, as its models define them, and the way back.

log_decay = -exp(log_rate) * softplus(forgetting + bias)          beta = scale * sigmoid(strength)
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common.elements import at
from tilewright.runtime.arguments import Constant, Strided, scalar, table
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

TILE = 1024


class Gates(NamedTuple):
    forgetting: Tensor  # [B, T, H]
    strength: Tensor
    log_rate: Tensor  # [H]
    bias: Tensor
    scale: float


class Problem(NamedTuple):
    forgetting: Strided
    strength: Strided
    log_rate: Strided
    bias: Strided
    scale: Float
    tokens: Int
    heads: Int
    out: tuple[Strided, Strided]  # The two gates, or the gradients of their projections.
    grads: tuple[Strided, Strided] | None
    shares: Pointer | None  # [programs, 2, H] of the gradients of `log_rate` and of `bias`


def forward(plan: Plan, gates: Gates) -> tuple[Tensor, Tensor]:
    log_decay, beta = (plan.empty(gates.forgetting.shape, sum_type(gates.forgetting.dtype)) for _ in range(2))
    _launch(plan, gates, (log_decay, beta), None)
    return log_decay, beta


def backward(plan: Plan, gates: Gates, grads: tuple[Tensor, Tensor], out: tuple[Tensor, Tensor]) -> Tensor:
    """Returns the shares, which have yet to be added up."""
    shares = _launch(plan, gates, out, grads)
    assert shares is not None
    return shares


def _launch(plan: Plan, gates: Gates, out: tuple[Tensor, Tensor], grads: tuple[Tensor, Tensor] | None) -> Tensor | None:
    def matrices(*tensors: Tensor) -> tuple[Strided, ...]:
        return tuple(table(x.flatten(0, 1)) for x in tensors)

    (batch, length, heads), dtype = gates.forgetting.shape, gates.forgetting.dtype
    columns = next_power_of_two(int(heads))
    programs = cdiv(batch * length, rows := max(TILE // columns, 1))
    shares = grads and plan.empty((programs, 2, heads), sum_type(dtype))
    given = *matrices(*gates[:2]), table(gates.log_rate), table(gates.bias), scalar(gates.scale, dtype)
    problem = Problem._make((*given, batch * length, heads, matrices(*out), grads and matrices(*grads), shares))
    plan.launch(gates_kernel, programs, problem, Constant(rows), Constant(columns))
    return shares


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`, in a form that keeps its digits where it is small."""
    power = tl.exp(-tl.abs(x))
    total = 1 + power
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) + tl.where(total == 1, power, tl.log(total) * power / (total - 1))


@triton.jit
def gates_kernel(p: Problem, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows, heads = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < p.tokens) & (heads < p.heads)
    rate = -tl.exp(tl.load(p.log_rate.pointer + heads * p.log_rate.strides[0], heads < p.heads, 0.0).to(p.scale.dtype))
    bias = tl.load(p.bias.pointer + heads * p.bias.strides[0], heads < p.heads, 0.0).to(p.scale.dtype)
    forgetting = tl.load(at(p.forgetting, rows, heads), inside, 0.0).to(p.scale.dtype) + bias
    strength = tl.load(at(p.strength, rows, heads), inside, 0.0).to(p.scale.dtype)
    first, second = rate * softplus(forgetting), p.scale * tl.sigmoid(strength)
    if given(p.grads):
        grad = tl.load(at(p.grads[0], rows, heads), inside, 0.0)
        shares = p.shares + tl.program_id(0).to(tl.int64) * 2 * p.heads + heads
        tl.store(shares, tl.sum(grad * first, 0)[None, :], heads < p.heads)
        first = grad * rate * tl.sigmoid(forgetting)
        tl.store(shares + p.heads, tl.sum(first, 0)[None, :], heads < p.heads)
        second *= tl.load(at(p.grads[1], rows, heads), inside, 0.0) * tl.sigmoid(-strength)
    tl.store(at(p.out[0], rows, heads), first, inside)
    tl.store(at(p.out[1], rows, heads), second, inside)
