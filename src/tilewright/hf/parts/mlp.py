"""Gated MLPs, with separate projections for the gate and the linear half, or one for both."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.parts import is_ordinary, linear, only_input, probe, tensors_in, tensors_of
from tilewright.hf.switch import has_users_hooks, note, part_of, stock
from tilewright.ops.gemm.problem import GATES
from tilewright.ops.gemm.reference import FUNCTIONS
from tilewright.ops.mlp.api import gated, gated_mlp
from tilewright.runtime.torch_compat import bare_copy

NAME = "MLP"
ONLY_THE_GATE = "only its gate is fused: "


@dataclass(frozen=True)
class MLP:
    projections: tuple[str, ...]  # the children's names, with the last projection last
    activation: str
    others: tuple[tuple[str, type], ...]  # the other children, which a fused form does not call

    @property
    def skipped(self) -> list[str]:
        return [name for name, _ in self.others]

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        fp8 = self._is_fp8(module)
        if x is None or self.why_stock(module):
            note(module, self.why_stock(module) or "it was not given one plain tensor")
            return stock(module, *args, **kwargs)
        if not (reason := self.why_only_the_gate(module)):
            weights = [getattr(module, name).weight for name in self.projections]
            if not all([linear.takes(x, weight) for weight in weights]):
                reason = "its weights are quantized, or differ from its input in type"
            elif not fp8:
                reason = linear.why_unpaid(module, x, weights[-1])
        note(module, reason and f"{ONLY_THE_GATE}{reason}")
        if reason:
            return self.around_the_gate(module, x)
        gate, up = weights[0].chunk(2) if len(weights) == 2 else weights[:2]
        return gated_mlp(x, gate, up, weights[-1], activation=self.activation, fp8=fp8)

    def around_the_gate(self, module: Any, x: Tensor) -> Any:
        *first, down = [getattr(module, name) for name in self.projections]
        gate, up = first[0](x).chunk(2, -1) if len(first) == 1 else (first[0](x), first[1](x))
        if is_ordinary(gate) and is_ordinary(up) and gate.dtype == up.dtype:
            return down(gated(gate, up, activation=self.activation))
        return down(FUNCTIONS[GATES[self.activation]](gate) * up)

    def why_not(self, module: Any, /) -> str | None:
        if reason := self.why_stock(module):
            return reason
        reason = self.why_only_the_gate(module) or linear.Linear(self._is_fp8(module)).why_not(
            getattr(module, self.projections[-1])
        )
        return reason and f"{ONLY_THE_GATE}{reason}"

    def renewed(self, module: Any, /) -> "MLP | str":
        with probe.probing():
            return recognise(module)

    def _is_fp8(self, module: Any) -> bool:
        return getattr(part_of(getattr(module, self.projections[-1])), "fp8", False)

    def why_stock(self, module: Any) -> str | None:
        for name, _ in self.others:
            if has_users_hooks(getattr(module, name)):
                return f"its {name} has hooks"
        return None

    def why_only_the_gate(self, module: Any) -> str | None:
        for name in self.projections:
            layer = getattr(module, name)
            if reason := linear.why_not_bare(layer) or (layer.bias is not None and "has a bias"):
                return f"its {name} {reason}"
        return None


def _projections(module: Module) -> list[str]:
    return [name for name, child in module.named_children() if hasattr(child, "in_features")]


def is_candidate(module: Module) -> bool:
    """Two or three projections, and beside them nothing that learns."""
    names = _projections(module)
    learning = [name for name, child in module.named_children() if list(tensors_in(child))]
    is_layer = hasattr(module, "in_features") or type(module).forward is Module.forward
    has_weights = tensors_of(module).keys() - module._buffers.keys()
    return len(names) in (2, 3) and learning == names and not has_weights and not is_layer


def recognise(module: Any) -> MLP | str:
    names = _projections(module)
    twin = bare_copy(module)
    others = {name: child for name, child in module.named_children() if name not in names}
    if len(others) > 1 or any(list(x.children()) or isinstance(x, torch.nn.Dropout) for x in others.values()):
        return "it has more than its projections and an activation"
    if reason := next(filter(None, map(probe.why_not, (module, *others.values()))), None):
        return reason
    for name, child in others.items():  # Each child is probed without its hooks.
        vars(twin)[name] = functools.partial(type(child).forward, child)
    twin.training, x = True, probe.random(2, 3, 8) * torch.tensor([[1.0], [20.0], [1000.0]], dtype=torch.float32)
    for order in itertools.permutations(names):
        for name in order:
            width = 16 if len(order) == 2 and name == order[0] else 8
            twin._modules[name] = torch.nn.Linear(8, width, bias=False, dtype=torch.float32)
        theirs = probe.outcome(functools.partial(stock, twin), x)
        for activation in GATES if theirs else ():
            part = MLP(order, activation, tuple((name, type(child)) for name, child in others.items()))
            if probe.agree(theirs, probe.outcome(functools.partial(part.around_the_gate, twin), x)):
                return part
    return "it is not a SwiGLU or GeGLU between projections"
