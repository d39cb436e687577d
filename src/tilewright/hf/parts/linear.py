"""Linear layers, and where tilewright's products are faster than PyTorch's."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core import backends
from tilewright.core.checks import HALVES, autocast_type, is_dtensor
from tilewright.core.dispatch import failed_backends
from tilewright.hf.fp8 import in_fp8, normed_input
from tilewright.hf.parts import Stock, is_ordinary, only_input, stock_forward
from tilewright.hf.parts.deferred import Logits, is_asked
from tilewright.ops.gemm.api import linear
from tilewright.runtime.torch_compat import constant_when_compiled, has_hooks

NAME = "linear layer"
FEWEST_ROWS, NARROWEST = 1024, 256  # below these, cuBLAS has better tiles and its launch is cheaper


@dataclass(frozen=True)
class Linear:
    fp8: bool = False

    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        x, weight, bias = only_input(args, kwargs), module.weight, module.bias
        if self.fp8 and x is None:
            x = normed_input(args, kwargs)
        if x is None or not takes(x, weight, bias):
            return stock(*args, **kwargs)
        if is_asked(module):
            return Logits(lambda: stock(x), x, weight, bias)
        if self.fp8:
            return in_fp8(module, x, weight, bias)
        return linear(x, weight, bias) if pays(module, x, weight) else stock(x)

    def why_not(self, module: Any, /) -> str | None:
        weight = module.weight
        if self.fp8:
            return why_not_weight(weight)
        return why_not_weight(weight) or why_slower(weight, torch.bfloat16 if weight.dtype == torch.float32 else None)


def is_candidate(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear)


def recognise(module: Any) -> Linear | str:
    return Linear() if stock_forward(module) is torch.nn.Linear.forward else "it has a forward of its own"


def why_not_bare(module: Any) -> str | None:
    """Why a fused form may not read the weight of this projection instead of calling it."""
    if not isinstance(module, torch.nn.Linear) or stock_forward(module) is not torch.nn.Linear.forward:
        return f"is a {type(module).__module__.partition('.')[0]} {type(module).__name__}"
    return "has hooks" if has_hooks(module) else None


def why_not_weight(weight: Tensor) -> str | None:
    """For `explain`. Between steps, FSDP's weights are DTensors too."""
    return None if is_ordinary(weight) or is_dtensor(weight) else "its weight is quantized"


def takes(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `linear` would do just what PyTorch's does, which includes refusing mixed types."""
    if not is_ordinary(weight) or not (bias is None or is_ordinary(bias)) or weight.device != x.device:
        return False
    return weight.dtype == x.dtype or (autocast_type(x) is not None and weight.dtype != torch.float64)


def pays(module: Module, x: Tensor, weight: Tensor) -> bool:
    """In evaluation mode ours serves for every size, so that a row's bits do not depend on its batch."""
    if not module.training and weight.shape[1] % 8 == 0 and _is_hopper(weight.device):
        return (autocast_type(x) or weight.dtype) in HALVES
    many = x.numel() >= FEWEST_ROWS * x.shape[-1]
    return (many or bool(backends.forced_backend())) and why_slower(weight, autocast_type(x)) is None


def why_slower(weight: Tensor, dtype: torch.dtype | None) -> str | None:
    if backends.forced_backend():
        return None
    if not _is_hopper(weight.device) or (dtype or weight.dtype) not in HALVES:
        return "our products are the faster ones only on Hopper GPUs, in half precision"
    rows, columns = weight.shape
    if min(rows, columns) < NARROWEST or rows % 8 or columns % 8:
        return f"cuBLAS is faster on widths below {NARROWEST}, or that 8 does not divide"
    return None


@constant_when_compiled
def _is_hopper(device: torch.device) -> bool:
    return _has_hopper(device) and "hopper" not in failed_backends()


@functools.cache
def _has_hopper(device: torch.device) -> bool:
    return backends.why_not_here("hopper", device) is None
