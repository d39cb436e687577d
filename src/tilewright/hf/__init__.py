"""Hugging Face Transformers models on tilewright's kernels. Transformers is imported only when it is needed."""

from tilewright.hf.models import disable, enable, register

__all__ = ["disable", "enable", "register"]
