"""Attention on Hopper."""

from torch import Tensor

from tilewright.ops.attention import ampere
from tilewright.ops.attention.hopper.launches import attend, differentiate, differentiate_bias
from tilewright.ops.attention.hopper.tiling import rates, takes_bias_gradient
from tilewright.ops.attention.kernels import passes, planning
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.plan import Plan


def why_not(t: Tensors, options: Options) -> str | None:
    if 0 < options.block < 64:
        return f"it takes layouts with blocks of 64 and 128, not {options.block}"
    return planning.why_not_in_gluon(t, options)


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    if t.page_table is not None:  # TMA cannot gather rows, and `cp.async` can
        return ampere.forward(plan, t, options)
    return passes.forward(attend, plan, t, options)


def backward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    of_bias = differentiate_bias if takes_bias_gradient(plan.target, t) else None
    return passes.backward(differentiate, plan, t, options, rates(t, options), half_precision=True, of_bias=of_bias)
