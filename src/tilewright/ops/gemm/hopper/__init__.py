"""The GEMM family on Hopper."""

import functools

import torch

from tilewright.core.checks import HALVES
from tilewright.core.target import Target
from tilewright.ops.gemm import entries
from tilewright.ops.gemm.hopper.config import built_in, multiply

__all__ = ["built_in", "multiply"]


def why_not(target: Target, dtype: torch.dtype) -> str | None:
    return None if dtype in HALVES else f"it multiplies float16 and bfloat16, not {dtype}"


matmul = functools.partial(entries.matmul, multiply)
grouped_linear = functools.partial(entries.grouped_linear, multiply)
grouped_weight_grad = functools.partial(entries.grouped_weight_grad, multiply)
activation_backward = entries.activation_backward
group_sum = entries.group_sum
