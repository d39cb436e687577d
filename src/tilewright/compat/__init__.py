"""Other libraries' interfaces on top of ours, so that changing an import is enough."""

from tilewright.compat import flash_attn
from tilewright.compat.pytorch import grouped_mm, scaled_dot_product_attention

__all__ = ["flash_attn", "grouped_mm", "scaled_dot_product_attention"]
