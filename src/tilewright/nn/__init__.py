"""Modules built on the operations."""

from tilewright.nn.linear import GatedMLP, Linear
from tilewright.nn.moe import MoE

__all__ = ["GatedMLP", "Linear", "MoE"]
