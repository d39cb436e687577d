"""Block-sparse products and softmax, and the patterns that build their layouts."""

from tilewright.ops.sparse.api import dds, dsd, sdd, softmax
from tilewright.sparse import patterns

__all__ = ["dds", "dsd", "patterns", "sdd", "softmax"]
