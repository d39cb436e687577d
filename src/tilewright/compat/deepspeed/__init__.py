"""What `deepspeed.ops.sparse_attention` held until DeepSpeed 0.19.6."""

from tilewright.compat.deepspeed.matmul import MatMul
from tilewright.compat.deepspeed.softmax import Softmax
from tilewright.compat.deepspeed.sparse_self_attention import SparseSelfAttention
from tilewright.compat.deepspeed.sparsity_config import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)

__all__ = [
    "BSLongformerSparsityConfig",
    "BigBirdSparsityConfig",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "MatMul",
    "Softmax",
    "SparseSelfAttention",
    "SparsityConfig",
    "VariableSparsityConfig",
]
