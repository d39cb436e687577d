"""GPU kernels for training transformers in PyTorch."""

from tilewright import compat, distributed, hf, nn, sparse
from tilewright.core.backends import Explanation, backend, explain
from tilewright.core.layout import BlockLayout
from tilewright.core.rehearsal import precompile
from tilewright.ops.attention.api import attention, attention_varlen
from tilewright.ops.attention.paged import attention_paged
from tilewright.ops.attention.precision import Precision
from tilewright.ops.conv.api import causal_conv
from tilewright.ops.gemm.api import grouped_linear, grouped_weight_grad, linear, matmul
from tilewright.ops.gemm.lora import LoRA
from tilewright.ops.indexed.api import attention_indexed
from tilewright.ops.loss.api import LogProbs, cross_entropy, linear_cross_entropy, linear_distillation, linear_log_probs
from tilewright.ops.mlp.api import gated, gated_mlp
from tilewright.ops.moe.api import moe
from tilewright.ops.recurrent.api import delta_rule, linear_attention
from tilewright.ops.rowwise.api import layer_norm, rms_norm, rope

__version__ = "0.1.0"

__all__ = [
    "BlockLayout",
    "Explanation",
    "LoRA",
    "LogProbs",
    "Precision",
    "attention",
    "attention_indexed",
    "attention_paged",
    "attention_varlen",
    "backend",
    "causal_conv",
    "compat",
    "cross_entropy",
    "delta_rule",
    "distributed",
    "explain",
    "gated",
    "gated_mlp",
    "grouped_linear",
    "grouped_weight_grad",
    "hf",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_log_probs",
    "matmul",
    "moe",
    "nn",
    "precompile",
    "rms_norm",
    "rope",
    "sparse",
]
