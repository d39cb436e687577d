"""Attention in plain Triton. Its backward pass has no atomics, and so is always repeatable."""

from torch import Tensor

from tilewright.ops.attention.kernels import passes
from tilewright.ops.attention.portable.backward_pass import differentiate
from tilewright.ops.attention.portable.forward_pass import attend
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.plan import Plan


def why_not(t: Tensors, options: Options) -> str | None:
    return None


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    return passes.forward(attend, plan, t, options)


def backward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    return passes.backward(differentiate, plan, t, options, half_precision=False)
