"""The layer on the GEMM family's hopper backend."""

import functools

from tilewright.ops.gemm.hopper import multiply, why_not
from tilewright.ops.moe import layer
from tilewright.ops.moe.gate_kernel import clamped_gate
from tilewright.ops.moe.layer import combine, combine_backward

__all__ = ["backward", "clamped_gate", "combine", "combine_backward", "forward", "why_not"]

forward = functools.partial(layer.forward, multiply)
backward = functools.partial(layer.backward, multiply)
