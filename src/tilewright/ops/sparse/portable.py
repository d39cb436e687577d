"""The products on the GEMM family's portable backend, and the softmax."""

import functools

from tilewright.core.target import Target
from tilewright.ops.gemm import portable as gemm
from tilewright.ops.sparse import matmul
from tilewright.ops.sparse.problem import Problem
from tilewright.ops.sparse.softmax import softmax, softmax_backward

__all__ = ["product", "softmax", "softmax_backward", "why_not"]

product = functools.partial(matmul.product, gemm.multiply)


def why_not(target: Target, problem: Problem) -> str | None:
    return None
