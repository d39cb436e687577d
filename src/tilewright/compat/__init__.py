"""Other libraries' interfaces on top of ours, so that changing an import is enough."""

from tilewright.compat import causal_conv1d, fla, flash_attn
from tilewright.compat.flex import flex_attention
from tilewright.compat.pytorch import grouped_mm, scaled_dot_product_attention

__all__ = ["causal_conv1d", "fla", "flash_attn", "flex_attention", "grouped_mm", "scaled_dot_product_attention"]
