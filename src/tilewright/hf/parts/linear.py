"""Linear layers, and where tilewright's products are faster than PyTorch's."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.core import backends
from tilewright.core.checks import HALVES, autocast_type, is_dtensor
from tilewright.core.dispatch import failed_backends
from tilewright.hf.fp8 import in_fp8
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import is_ordinary, only_input, shape_of
from tilewright.hf.switch import has_hooks, note, part_of, stock, trains, warn, why_declined
from tilewright.ops.gemm.api import linear
from tilewright.runtime.torch_compat import constant_when_compiled

NAME = "linear layer"
REQUEST = "tilewright_loss"  # the keyword by which the loss asks an output layer to compute it
FEWEST_ROWS, NARROWEST = 1024, 256  # below these, cuBLAS has better tiles and its launch is cheaper


@dataclass(frozen=True)
class Linear:
    fp8: bool = False

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(REQUEST, None)
        x = only_input(args, kwargs)
        if x is None:
            return self.without(module, "it was not given one plain tensor", *args, **kwargs)
        weight, bias = module.weight, module.bias  # only once, since a parametrization computes them each time
        if request is not None and (answer := request.answer(x, weight, bias)) is not None:
            return answer
        if not takes(x, weight, bias):
            self.report(module, why_not_weight(weight) or "its input and its weight differ in type or device")
            return F.linear(x, weight, bias)
        reason = None if self.fp8 else why_unpaid(module, x, weight)
        note(module, reason)
        if self.fp8:
            return in_fp8(module, x, weight, bias)
        return F.linear(x, weight, bias) if reason else linear(x, weight, bias)

    def without(self, module: Any, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        self.report(module, reason)
        return stock(module, *args, **kwargs)

    def report(self, module: Any, reason: str) -> None:
        note(module, reason)
        if self.fp8:
            warn(module, "fp8", f"tw.hf.enable's fp8=True has no effect on a linear layer: {reason}")

    def why_not(self, module: Any, /) -> str | None:
        weight = module.weight
        if self.fp8:
            return why_not_weight(weight)
        return why_not_weight(weight) or why_slower(weight, torch.bfloat16 if weight.dtype == torch.float32 else None)

    def renewed(self, module: Any, /) -> "Linear | str":
        return found if isinstance(found := recognise(module), str) else self


def is_candidate(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear)


def recognise(module: Any) -> Linear | str:
    if getattr(getattr(type(module).forward, "__code__", None), "co_qualname", None) != "Linear.forward":
        return "it has a forward of its own"
    return why_not_stock(module) or Linear()


def why_not_plain(module: Any) -> str | None:
    """Why this layer may compute something other than `x @ weight.T + bias`."""
    if isinstance(part_of(module), Linear):
        return why_declined(module) and "runs code that is not PyTorch's own"
    if isinstance(module, torch.nn.Linear) and not torch.compiler.is_compiling() and recognise(module) == Linear():
        return None
    return f"is a {type(module).__module__.partition('.')[0]} {type(module).__name__}"


def why_not_bare(module: Any) -> str | None:
    """Why a fused form may not read the weight of this projection instead of calling it."""
    if reason := why_not_plain(module):
        return reason
    return "has hooks" if has_hooks(module) else "is parametrized" if "parametrizations" in module._modules else None


def why_not_weight(weight: Tensor) -> str | None:
    """Tells `explain` if the weight is quantized. A DTensor passes, since FSDP's weights are those between steps."""
    return None if is_ordinary(weight) or is_dtensor(weight) else "its weight is quantized"


def takes(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `linear` would do just what PyTorch's does, which includes refusing mixed types."""
    if not is_ordinary(weight) or not (bias is None or is_ordinary(bias)) or weight.device != x.device:
        return False
    return weight.dtype == x.dtype or (autocast_type(x) is not None and weight.dtype != torch.float64)


def why_unpaid(module: Module, x: Tensor, weight: Tensor) -> str | None:
    """Why cuBLAS should keep this product.

    In evaluation mode ours serves for every size, so that a row's bits do not depend on its batch.
    """
    dtype = autocast_type(x)
    if not trains(module) and weight.shape[1] % 8 == 0 and _serves("hopper", weight.device):
        return None if (dtype or weight.dtype) in HALVES else "it is not in half precision"
    if x.numel() < FEWEST_ROWS * x.shape[-1] and not backends.forced_backend():
        return why_slower(weight, dtype) or "cuBLAS is faster on fewer than 1,024 rows"
    return why_slower(weight, dtype)


def why_slower(weight: Tensor, dtype: torch.dtype | None) -> str | None:
    return why_shape_is_slower(
        weight.shape if weight.ndim == 2 else shape_of(weight), dtype or weight.dtype, weight.device
    )


def why_shape_is_slower(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, has_adapters: bool = False
) -> str | None:
    """Why cuBLAS should keep a weight of this shape.

    On an A100 or an RTX card, adapters inside our products save far more than cuBLAS would gain.
    """
    if backends.forced_backend():
        return None
    if not (_serves("hopper", device) or (has_adapters and _serves("ampere", device))) or dtype not in HALVES:
        return "our products are the faster ones only on Hopper GPUs, in half precision"
    rows, columns = shape
    if min(rows, columns) < NARROWEST or rows % 8 or columns % 8:
        return f"cuBLAS is faster on widths below {NARROWEST}, or that 8 does not divide"
    return None


@constant_when_compiled
def _serves(backend: str, device: torch.device) -> bool:
    return _is_here(backend, device) and backend not in failed_backends()


@functools.cache
def _is_here(backend: str, device: torch.device) -> bool:
    return backends.why_not_here(backend, device, forced=False) is None
