"""Gated MLPs, with separate projections for the gate and the linear half, or one for both."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf import adapters
from tilewright.hf.adapters import Projection
from tilewright.hf.parts import is_ordinary, linear, only_input, probe, tensors_in, tensors_of
from tilewright.hf.switch import has_users_hooks, note, stock
from tilewright.ops.gemm.lora import LoRA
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
        if x is None or self.why_stock(module):
            note(module, self.why_stock(module) or "it was not given one plain tensor")
            return stock(module, *args, **kwargs)
        found = self.read(module)
        reason = found if isinstance(found, str) else _why_not_for(x, found)
        note(module, reason and ONLY_THE_GATE + reason)
        if reason or isinstance(found, str):
            return self.around_the_gate(module, x)
        return self.fused(x, [y.layer.weight for y in found], [y.lora for y in found], found[-1].is_fp8)

    def read(self, module: Any) -> list[Projection] | str:
        """Reads the MLP's projections, or says why they have to be called."""
        found = []
        for name in self.projections:
            if isinstance(each := adapters.projection(getattr(module, name)), str):
                return f"its {name} {each}"
            if each.layer.bias is not None:
                return f"its {name} has a bias"
            found.append(each)
        if len(found) == 2 and found[0].lora is not None and found[0].lora.dropout:
            return f"the halves of its {self.projections[0]} share one adapter's dropout mask"
        return found

    def fused(self, x: Tensor, weights: list[Tensor], loras: list[LoRA | None], fp8: bool) -> Tensor:
        """The whole MLP as one operation, with a weight and perhaps an adapter for each of its projections."""
        if len(weights) == 2:
            both = loras[0]
            halves = [None, None] if both is None else [both._replace(b=b) for b in both.b.chunk(2)]
            weights, loras = [*weights[0].chunk(2), weights[1]], [*halves, loras[1]]
        lora = loras if any([y is not None for y in loras]) else None
        return gated_mlp(x, *weights, activation=self.activation, fp8=fp8, lora=lora)

    def around_the_gate(self, module: Any, x: Tensor) -> Any:
        *first, down = [getattr(module, name) for name in self.projections]
        gate, up = first[0](x).chunk(2, -1) if len(first) == 1 else (first[0](x), first[1](x))
        if is_ordinary(gate) and is_ordinary(up) and gate.dtype == up.dtype:
            return down(gated(gate, up, activation=self.activation))
        return down(FUNCTIONS[GATES[self.activation]](gate) * up)

    def why_not(self, module: Any, /) -> str | None:
        if reason := self.why_stock(module):
            return reason
        found = self.read(module)
        reason = found if isinstance(found, str) else linear.Linear(found[-1].is_fp8).why_not(found[-1].layer)
        return reason and f"{ONLY_THE_GATE}{reason}"

    def renewed(self, module: Any, /) -> "MLP | str":
        with probe.probing():
            return recognise(module)

    def why_stock(self, module: Any) -> str | None:
        for name, _ in self.others:
            if has_users_hooks(getattr(module, name)):
                return f"its {name} has hooks"
        return None


def _why_not_for(x: Tensor, found: list[Projection]) -> str | None:
    """Whether the products are ours goes by the last projection's shape, which has both widths."""
    return next((y.why_not_for(x) for y in found if not y.takes(x)), None) or found[-1].why_not_for(x)


def _projections(module: Module) -> list[str]:
    return [name for name, child in module.named_children() if hasattr(child, "in_features")]


def is_candidate(module: Module) -> bool:
    """Two or three projections, and beside them nothing that learns."""
    names = _projections(module)
    learning = [name for name, child in module.named_children() if list(tensors_in(child))]
    is_layer = hasattr(module, "in_features") or type(module).forward is Module.forward
    has_weights = tensors_of(module).keys() - module._buffers.keys()
    is_shaped_so = len(names) in (2, 3) and learning == names and not has_weights and not is_layer
    # With PEFT's adapters, a router and its experts look like two projections.
    return is_shaped_so and not any(hasattr(x, "_apply_gate") for x in module.modules())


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
