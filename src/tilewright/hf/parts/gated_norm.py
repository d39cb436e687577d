"""The RMS norms after a recurrence, whose results are multiplied by a gate."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.parts import is_ordinary, norm, probe, shape_of, why_unproven
from tilewright.hf.switch import note, stock
from tilewright.ops.rowwise.api import rms_norm
from tilewright.ops.rowwise.problem import GATE_ACTIVATIONS
from tilewright.runtime.torch_compat import bare_copy

NAME = "gated norm"


@dataclass(frozen=True)
class GatedNorm:
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        reason = why_unproven(module.weight.device) or (
            None if not kwargs and _fit(module.weight, *args) else "its tensors are unusual"
        )
        note(module, reason)
        return stock(module, *args, **kwargs) if reason else _compute(module, module.weight, *args)

    def why_not(self, module: Any, /) -> str | None:
        return why_unproven(module.weight.device)

    def renewed(self, module: Any, /) -> "GatedNorm | str":
        with probe.probing():
            return recognise(module)


def _fit(weight: Any, x: Any = None, gate: Any = None) -> bool:
    if not (is_ordinary(weight) and is_ordinary(x) and is_ordinary(gate)):
        return False
    return x.shape == gate.shape and x.shape[-1:] == weight.shape and x.device == gate.device == weight.device


def _compute(module: Any, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return rms_norm(x, weight, eps=module.variance_epsilon, gate=gate, gate_activation=module.activation)


def is_candidate(module: Module) -> bool:
    is_gated = vars(module).get("activation") in GATE_ACTIVATIONS and "variance_epsilon" in vars(module)
    return is_gated and norm.is_candidate(module) and "gate" in inspect.signature(type(module).forward).parameters


def recognise(module: Any) -> GatedNorm | str:
    if reason := probe.why_not(module):
        return reason
    if is_candidate(module) and [name for name, _ in module.named_parameters()] == ["weight"]:
        twin, (width,) = bare_copy(module), shape_of(module.weight)
        sizes = torch.tensor([module.variance_epsilon**0.5, 1.0, 1e4], dtype=torch.float32)[:, None]
        inputs = probe.random(width), probe.random(2, 3, width) * sizes, 3 * probe.random(2, 3, width)

        def theirs(weight: Any, x: Tensor, gate: Tensor) -> Any:
            twin._parameters["weight"] = weight
            return stock(twin, x, gate)

        if probe.agree(probe.outcome(theirs, *inputs), probe.outcome(lambda *x: _compute(module, *x), *inputs)):
            return GatedNorm()
    return "it is not an RMS norm with a gate after its weight"
