"""PEFT's LoRA on a linear layer that is in no block. Where the layer's product is ours, the adapter goes inside it."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from tilewright.hf import adapters
from tilewright.hf.fp8 import in_fp8
from tilewright.hf.parts import linear, only_input
from tilewright.hf.switch import note, part_of, stock
from tilewright.ops.gemm import api as gemm

NAME = "adapter"


@dataclass(frozen=True)
class AdaptedLinear:
    relies_on = "nothing"  # It checks everything in each call.

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        found, x = adapters.projection(module), only_input(args, kwargs)
        if isinstance(found, str) or x is None:
            note(module, f"it {found}" if isinstance(found, str) else "it was not given one plain tensor")
            return stock(module, *args, **kwargs)
        note(module, reason := found.why_not_for(x))
        if reason:
            return stock(module, x)
        layer, lora = found
        if found.is_fp8:
            return in_fp8(layer, x, layer.weight, layer.bias, lora)
        return gemm.linear(x, layer.weight, layer.bias, lora=lora)

    def why_not(self, module: Any, /) -> str | None:
        if isinstance(found := adapters.projection(module), str):
            return f"it {found}"
        return (part_of(found.layer) or linear.Linear()).why_not(found.layer)

    def renewed(self, module: Any, /) -> "AdaptedLinear":
        return self


def is_candidate(module: Module) -> bool:
    return adapters.is_lora(module)


def recognise(module: Any) -> AdaptedLinear | str:
    return AdaptedLinear()
