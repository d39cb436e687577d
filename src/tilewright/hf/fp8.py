"""Which of a model's layers run in FP8, and how those with one input quantize it once."""

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from tilewright.core.checks import autocast_type
from tilewright.ops.gemm.api import layer, linear, quantized
from tilewright.ops.gemm.lora import LoRA, as_extras
from tilewright.ops.gemm.problem import Linear
from tilewright.runtime.torch_compat import version_of

FLAG = "_tilewright_fp8"  # This attribute is set on the modules of experts.
# A child with one of these in its name chooses, adapts or embeds, and stays out of FP8.
KEPT_WIDE = ("router", "indexer", "lora_", "embed")


def covered(module: Module, in_layer: bool = False) -> Iterator[Module]:
    """The modules inside the items of its lists. A linear layer beside experts is their router."""
    routes = any("experts" in name for name, _ in module.named_children())
    for name, child in module.named_children():
        if not any(word in name for word in KEPT_WIDE) and not (routes and hasattr(child, "in_features")):
            yield from [child] * in_layer
            yield from covered(child, in_layer or isinstance(module, ModuleList))


class _Last(threading.local):
    """The last input, for as long as it lives, with its forms and the layers that have used them."""

    def __init__(self) -> None:
        self.entry: list[Any] = []


_last = _Last()


def in_fp8(module: Module, x: Tensor, weight: Tensor, bias: Tensor | None, lora: LoRA | None = None) -> Tensor:
    """A linear layer's product in FP8. Layers that follow one another with the same input quantize it once."""
    if torch.compiler.is_compiling() or x.shape[-1] != weight.shape[1]:
        return linear(x, weight, bias, fp8=True, lora=lora)
    dtype = autocast_type(x) or x.dtype
    quantize, adapter = functools.partial(_shared_forms, module), as_extras(x, {"weight": (lora, weight)})
    return layer(Linear(weight, x, bias), dtype, dtype, quantize=quantize, adapter=adapter)


def _shared_forms(module: Module, x: Tensor, for_weight_grad: bool) -> tuple[Tensor | None, ...]:
    """A layer that meets the same tensor again is in another forward pass, and quantizes it anew."""
    if x.is_inference():
        return quantized(x, for_weight_grad)
    entry = _last.entry
    key = (version_of(x), for_weight_grad)
    if not entry or entry[0]() is not x or entry[1] != key or id(module) in entry[2]:
        entry[:] = weakref.ref(x, lambda _: entry.clear()), key, set(), quantized(x, for_weight_grad)
    entry[2].add(id(module))
    return entry[3]
