"""Indexed attention on Hopper, for groups that fill a 64-row tile. The rest is `portable`'s."""

from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.ops.indexed import portable
from tilewright.ops.indexed.hopper import backward_pass, forward_pass
from tilewright.ops.indexed.problem import Options, Tensors
from tilewright.runtime.plan import Plan


def why_not(t: Tensors, options: Options) -> str | None:
    return None if t.q.dtype in HALVES else f"it multiplies float16 and bfloat16, not {t.q.dtype}"


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    return forward_pass.attend(plan, t, options) or portable.forward(plan, t, options)


def backward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return backward_pass.differentiate(plan, t, options) or portable.backward(plan, t, options)
