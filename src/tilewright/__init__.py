"""GPU kernels for training transformers in PyTorch."""

from tilewright.core.backends import Explanation, backend, explain
from tilewright.ops.gemm.api import linear, matmul
from tilewright.ops.gemm.grouped import grouped_linear, grouped_weight_grad
from tilewright.ops.moe.api import moe

__version__ = "0.1.0"
