"""Hugging Face Transformers models on tilewright's kernels. Transformers is imported only when it is needed."""

from tilewright.hf.models import disable, enable, register
from tilewright.hf.report import explain

__all__ = ["disable", "enable", "explain", "register"]
