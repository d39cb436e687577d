"""The RMS norms after a recurrence. A gate multiplies their result, or in Mamba-2 their input."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.parts import is_ordinary, norm, probe, shape_of, tensors_of
from tilewright.hf.switch import note, stock
from tilewright.ops.mlp.api import gated
from tilewright.ops.rowwise.api import rms_norm
from tilewright.ops.rowwise.problem import GATE_ACTIVATIONS
from tilewright.runtime.torch_compat import bare_copy

NAME = "gated norm"


@dataclass(frozen=True)
class GatedNorm:
    activation: str
    gates_input: bool = False
    groups: int = 1  # The channels are normalised in this many groups.

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_usual = not kwargs and _fit(module.weight, *args)
        note(module, reason := self.why_not(module) or (None if is_usual else "its tensors are unusual"))
        return stock(module, *args, **kwargs) if reason else self.compute(module.variance_epsilon, module.weight, *args)

    def compute(self, eps: float, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        if self.groups == 1:
            return self._normed(eps, weight, x, gate)
        by_group = [y.unflatten(-1, (self.groups, -1)) for y in (x, gate)]
        return (self._normed(eps, None, *by_group).flatten(-2) * weight).to(x.dtype)

    def _normed(self, eps: float, weight: Tensor | None, x: Tensor, gate: Tensor) -> Tensor:
        if not self.gates_input:
            return rms_norm(x, weight, eps=eps, gate=gate, gate_activation=self.activation)
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # The product could overflow in float16.
        return rms_norm(gated(gate.to(dtype), x.to(dtype)), weight, eps=eps, out_dtype=x.dtype)

    def why_not(self, module: Any, /) -> str | None:
        return None

    def renewed(self, module: Any, /) -> "GatedNorm | str":
        with probe.probing():
            return recognise(module)


def _fit(weight: Any, x: Any = None, gate: Any = None) -> bool:
    if not (is_ordinary(weight) and is_ordinary(x) and is_ordinary(gate)):
        return False
    return x.shape == gate.shape and x.shape[-1:] == weight.shape and x.device == gate.device == weight.device


def is_candidate(module: Module) -> bool:
    is_norm = "variance_epsilon" in vars(module) and norm.is_candidate(module)
    return is_norm and "gate" in inspect.signature(type(module).forward).parameters


def _choices(module: Any, width: int) -> list[GatedNorm]:
    """Lists the forms that this norm may have.

    One of its integer settings may be the number of its groups, or their size.
    """
    divisors = [x for x in vars(module).values() if type(x) is int and 0 < x <= width and width % x == 0]
    counts = sorted({1, *divisors, *(width // x for x in divisors)})
    gates = [*((name, False) for name in GATE_ACTIVATIONS), ("silu", True)]
    return [GatedNorm(*gate, groups) for groups, gate in itertools.product(counts, gates)]


def recognise(module: Any) -> GatedNorm | str:
    if reason := probe.why_not(module):
        return reason
    if is_candidate(module) and list(tensors_of(module)) == ["weight"] and not module._modules:
        twin = bare_copy(module)
        (width,) = shape_of(module.weight)
        eps = module.variance_epsilon
        sizes = torch.tensor([eps**0.5, 1.0, 1e4], dtype=torch.float32)[:, None]
        inputs = probe.random(width), probe.random(2, 3, width) * sizes, 3 * probe.random(2, 3, width)

        def theirs(weight: Any, x: Tensor, gate: Tensor) -> Any:
            vars(twin)["weight"] = weight
            return stock(twin, x, gate)

        expected = probe.outcome(theirs, *inputs)
        for part in _choices(module, width):
            if probe.agree(expected, probe.outcome(functools.partial(part.compute, eps), *inputs)):
                return part
    return "it is not an RMS norm with a gate on its input or its result"
