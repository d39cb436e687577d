"""Attention on Hopper."""

import torch
from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.ops.attention.hopper.launches import attend, differentiate
from tilewright.ops.attention.kernels import passes
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.plan import Plan


def why_not(t: Tensors, options: Options) -> str | None:
    if options.tile not in HALVES:
        return f"it multiplies float16 and bfloat16 tiles, not {options.tile}"
    if options.accumulator != torch.float32:
        return f"it sums in float32, not {options.accumulator}"
    if (head_size := max(t.q.shape[3], t.v.shape[3])) > 256:
        return f"it takes head sizes up to 256, not {head_size}"
    if 0 < options.block < 64:
        return f"it takes layouts with blocks of 64 and 128, not {options.block}"
    return None


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    return passes.forward(attend, plan, t, options)


def backward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    return passes.backward(differentiate, plan, t, options, half_precision=True)
