"""PEFT's LoRA on experts (`target_parameters`). Its wrappers would merge the adapters into a copy of every weight."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf import adapters, names
from tilewright.hf.origin import Code, code_of, comes_from
from tilewright.hf.parts import is_ordinary, probe, shape_of
from tilewright.hf.switch import has_hooks, note, stock
from tilewright.ops.gemm.lora import LoRA

NAME = "experts' adapter"


@dataclass(frozen=True)
class AdaptedExperts:
    relies_on = "nothing"  # It checks everything in each call.

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = read(module) if len(args) == 3 and not kwargs else "it was not given tokens, ids and weights"
        note(module, found if isinstance(found, str) else None)
        if isinstance(found, str):
            return stock(module, *args, **kwargs)
        from tilewright.hf.experts import run_experts  # This imports Transformers.

        return run_experts(found[0], *args, lora=by_expert(*found))

    def why_not(self, module: Any, /) -> str | None:
        return found if isinstance(found := read(module), str) else None

    def renewed(self, module: Any, /) -> "AdaptedExperts":
        return self


def read(module: Any) -> tuple[Any, list[LoRA | None]] | str:
    """The experts inside these wrappers, with the adapters of their two weights. Or why PEFT's own code has to run."""
    if torch.compiler.is_compiling():
        return "it is being compiled"
    from tilewright.hf.experts import why_not  # This imports Transformers.

    found: dict[str, LoRA | None] = {}
    while _is_wrapper(module):
        if not _is_plain(code_of(type(module), "forward")) or module.parameter_name in found:
            return "it runs code that is not PEFT's own"
        if isinstance(adapter := adapters.active(module), str):
            return f"it {adapter}"
        found[module.parameter_name] = adapter
        if has_hooks(module := module.base_layer):
            return "its experts have hooks"
    weights = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    if module.config._experts_implementation != names.NAME or "parametrizations" in module._modules or why_not(module):
        return "its experts do not run on tilewright"
    tensors = [x for adapter in filter(None, found.values()) for x in adapter[:2]]
    dtype = module.down_proj.dtype if is_ordinary(module.down_proj) else module.config.dtype
    fits = all(is_ordinary(x) and x.dtype in (torch.float32, dtype) for x in tensors)
    if not found.keys() <= set(weights) or not fits or any(adapter and adapter.dropout for adapter in found.values()):
        return "its adapter is unusual"
    return module, [found.get(name) for name in weights]


def by_expert(experts: Any, adapters: list[LoRA | None]) -> list[LoRA | None]:
    """What `read` found, in the shapes that `moe` takes. Under ZeRO-3 the adapters have theirs only within a call."""
    return [adapter and _by_expert(adapter, shape_of(experts.down_proj)[0]) for adapter in adapters]


def _by_expert(adapter: LoRA, experts: int) -> LoRA:
    """PEFT keeps `a` as `[E * r, in]`, and `b` as `[out, r * E]`."""
    return adapter._replace(
        a=adapter.a.unflatten(0, (experts, -1)), b=adapter.b.unflatten(1, (-1, experts)).movedim(2, 0)
    )


class _Experts(Module):
    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.stack = torch.nn.Parameter(probe.random(2, 8, 8))

    def forward(self, x: Tensor) -> Tensor:
        return x @ (self.stack if self.is_transposed else self.stack.mT)


@functools.lru_cache(maxsize=16)
def _is_plain(code: Code) -> bool:
    """Whether the wrapper is PEFT's unmodified one, and this release of it lays out its adapters as we take it to."""
    if not all(
        comes_from(x, "peft")
        for x in vars(code.owner).values()
        if hasattr(x, "__code__") and not hasattr(x, "__wrapped__")
    ):
        return False
    from peft import LoraConfig, inject_adapter_in_model

    def agrees(is_transposed: bool) -> bool:
        config = LoraConfig(
            r=3, lora_alpha=7, target_modules=[], target_parameters=["0.stack"], init_lora_weights=False
        )
        model: Any = inject_adapter_in_model(config, torch.nn.Sequential(experts := _Experts(is_transposed)))
        a, b, *_ = _by_expert(LoRA(*(x["default"].weight for x in (model[0].lora_A, model[0].lora_B))), 2)
        ours = probe.outcome(lambda y: experts(y) + 7 / 3 * y @ a.mT @ b.mT, x := probe.random(2, 4, 8))
        return probe.agree(probe.outcome(model, x), ours)

    with probe.probing():
        return agrees(False) and agrees(True)


def _is_wrapper(module: Module) -> bool:
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)


def is_candidate(module: Any) -> bool:
    return _is_wrapper(module) and hasattr(module.get_base_layer(), "_apply_gate")


def recognise(module: Any) -> AdaptedExperts | str:
    return AdaptedExperts()
