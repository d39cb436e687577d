"""Attention on Hopper."""

import functools

import torch

from tilewright.core.checks import HALVES
from tilewright.core.target import Target
from tilewright.ops.attention import passes
from tilewright.ops.attention.hopper.launches import attend, differentiate
from tilewright.ops.attention.problem import Problem


def why_not(target: Target, problem: Problem) -> str | None:
    if problem.tile not in HALVES:
        return f"it multiplies float16 and bfloat16 tiles, not {problem.tile}"
    if problem.accumulator != torch.float32:
        return f"it sums in float32, not {problem.accumulator}"
    if problem.head_size > 256:
        return f"it takes head sizes up to 256, not {problem.head_size}"
    if 0 < problem.block < 64:
        return f"it takes layouts with blocks of 64 and 128, not {problem.block}"
    return None


forward = functools.partial(passes.forward, attend)
backward = functools.partial(passes.backward, differentiate, True)
