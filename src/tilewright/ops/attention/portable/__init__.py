"""Attention in plain Triton. Its backward pass has no atomics, and so is always repeatable."""

import functools

from tilewright.core.target import Target
from tilewright.ops.attention import passes
from tilewright.ops.attention.portable.backward_pass import differentiate
from tilewright.ops.attention.portable.forward_pass import attend
from tilewright.ops.attention.problem import Problem


def why_not(target: Target, problem: Problem) -> str | None:
    return None


forward = functools.partial(passes.forward, attend)
backward = functools.partial(passes.backward, differentiate, False)
