"""GPU kernels for training transformers in PyTorch."""

from tilewright import compat, distributed, hf, nn, sparse
from tilewright.core.backends import Explanation, backend, explain
from tilewright.core.layout import BlockLayout
from tilewright.ops.attention.api import attention, attention_varlen
from tilewright.ops.attention.precision import Precision
from tilewright.ops.gemm.api import grouped_linear, grouped_weight_grad, linear, matmul
from tilewright.ops.moe.api import moe

__version__ = "0.1.0"

__all__ = [
    "BlockLayout",
    "Explanation",
    "Precision",
    "attention",
    "attention_varlen",
    "backend",
    "compat",
    "distributed",
    "explain",
    "grouped_linear",
    "grouped_weight_grad",
    "hf",
    "linear",
    "matmul",
    "moe",
    "nn",
    "sparse",
]
