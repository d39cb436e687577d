"""Modules built on the operations."""

from tilewright.nn.block import TransformerBlock
from tilewright.nn.linear import ActivatedLinear, GatedMLP, Linear
from tilewright.nn.moe import MoE
from tilewright.nn.norm import LayerNorm, RMSNorm
from tilewright.nn.sparse import SparseLinear

__all__ = ["ActivatedLinear", "GatedMLP", "LayerNorm", "Linear", "MoE", "RMSNorm", "SparseLinear", "TransformerBlock"]
