"""The products on the GEMM family's Hopper backend. The softmax is bound by memory, and is the portable one."""

import functools

from tilewright.core.target import Target
from tilewright.ops.gemm import hopper as gemm
from tilewright.ops.sparse import matmul
from tilewright.ops.sparse.problem import Problem
from tilewright.ops.sparse.softmax import softmax, softmax_backward

__all__ = ["product", "softmax", "softmax_backward", "why_not"]

product = functools.partial(matmul.product, gemm.multiply)


def why_not(target: Target, problem: Problem) -> str | None:
    if problem.block < 64:
        return f"it takes blocks of 64 and 128, not {problem.block}"
    return gemm.why_not(target, problem.dtype)
