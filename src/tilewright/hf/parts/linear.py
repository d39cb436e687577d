"""Linear layers, and where tilewright's products are faster than PyTorch's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core import backends
from tilewright.core.checks import HALVES, autocast_type, is_dtensor
from tilewright.core.dispatch import failed_backends
from tilewright.hf.parts import Stock, is_ordinary, only_input, stock_forward
from tilewright.hf.parts.deferred import Logits, is_asked
from tilewright.ops.gemm.api import linear
from tilewright.runtime.torch_compat import constant_when_compiled, has_hooks

NAME = "linear layer"
FEWEST_ROWS, NARROWEST = 1024, 256  # below these, cuBLAS has better tiles and its launch is cheaper


@dataclass(frozen=True)
class Linear:
    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        if x is not None and is_asked(module) and takes(module, x):
            return Logits(lambda: stock(x), x, module.weight, module.bias)
        return linear(x, module.weight, module.bias) if x is not None and pays(module, x) else stock(*args, **kwargs)

    def why_not(self, module: Any, /) -> str | None:
        weight = module.weight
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


def takes(module: Any, x: Tensor) -> bool:
    """Whether `linear` would do just what the module does, which includes refusing mixed types."""
    weight, bias = module.weight, module.bias
    if not is_ordinary(weight) or not (bias is None or is_ordinary(bias)) or weight.device != x.device:
        return False
    return weight.dtype == x.dtype or (autocast_type(x) is not None and weight.dtype != torch.float64)


def pays(module: Any, x: Tensor) -> bool:
    if not takes(module, x) or why_slower(module.weight, autocast_type(x)) is not None:
        return False
    return bool(backends.forced_backend()) or math.prod(x.shape[:-1]) >= FEWEST_ROWS


def why_slower(weight: Tensor, dtype: torch.dtype | None) -> str | None:
    if backends.forced_backend():
        return None
    if not _is_hopper(weight.device) or (dtype or weight.dtype) not in HALVES:
        return "our products are the faster ones only on Hopper GPUs, in half precision"
    if min(weight.shape[0], weight.shape[1]) < NARROWEST or weight.shape[0] % 8 or weight.shape[1] % 8:
        return f"cuBLAS is faster on widths below {NARROWEST}, or that 8 does not divide"
    return None


@constant_when_compiled
def _is_hopper(device: torch.device) -> bool:
    return backends.why_not_here("hopper", device) is None and "hopper" not in failed_backends()
