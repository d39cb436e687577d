"""Reads PEFT's LoRA layers, so that our products can do their work. Their objects stay as they are."""

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import autocast_type
from tilewright.hf.origin import Code, code_of, comes_from
from tilewright.hf.parts import is_ordinary, linear, probe
from tilewright.hf.switch import has_hooks, is_ours, part_of
from tilewright.ops.gemm.lora import LARGEST_RANK, LoRA
from tilewright.runtime.torch_compat import constant_when_compiled

LAYERS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))
OF_WRAPPER = ("_forward_wrapped", "_forward_wrapped_passthrough")  # PEFT's wrapper for `modules_to_save` calls these.


def is_lora(module: Module) -> bool:
    return any([type(module) is getattr(sys.modules.get(file), name, None) for file, name in LAYERS])


def layers_behind(module: Any) -> list[Module]:
    """A call of PEFT's wrapper for `modules_to_save` is a call of one of these. Any other module is its own."""
    if not _is_plain_wrapper(type(module)) or any([name in module.__dict__ for name in OF_WRAPPER]):
        return [module]
    return [module.original_module, *module.modules_to_save.values()]


@constant_when_compiled
def _is_plain_wrapper(kind: type[Module]) -> bool:
    is_it = kind is getattr(sys.modules.get("peft.utils.other"), "ModulesToSaveWrapper", None)
    return is_it and all(comes_from(getattr(kind, name, None), "peft") for name in ("forward", *OF_WRAPPER))


class Projection(NamedTuple):
    """A linear layer whose tensors may be read in the place of calling it, with the adapter that applies to it now."""

    layer: Any
    lora: LoRA | None

    @property
    def is_fp8(self) -> bool:
        return getattr(part_of(self.layer), "fp8", False)

    def takes(self, x: Tensor) -> bool:
        """Whether our product takes these types and devices. An adapter may be float32 beside half precision."""
        factors = () if self.lora is None else self.lora[:2]
        types = (x.dtype,) if x.dtype == torch.float64 else (torch.float32, autocast_type(x) or x.dtype)
        fits = all([is_ordinary(y) and y.dtype in types and y.device == x.device for y in factors])
        return fits and linear.takes(x, self.layer.weight, self.layer.bias)

    def why_not_for(self, x: Tensor) -> str | None:
        """Why our product does not serve this input."""
        if not self.takes(x):
            return "its weights are quantized, or differ from its input in type"
        return None if self.is_fp8 else linear.why_unpaid(self.layer, x, self.layer.weight)


def projection(module: Any) -> Projection | str:
    """Reads a linear layer, or PEFT's LoRA layer around one. A string says why that has to be called instead."""
    lora = read(module) if is_lora(module) else None
    if isinstance(lora, str):
        return lora
    layer = module.base_layer if is_lora(module) else module
    return linear.why_not_bare(layer) or Projection(layer, lora)


def read(module: Any) -> LoRA | str | None:
    """What a LoRA layer adds to its base layer's result at present, or why that is not just a low-rank product."""
    if torch.compiler.is_compiling():
        return "has an adapter, and is being compiled"
    if has_hooks(module):
        return "has hooks"
    return active(module) if _is_plain_lora(code_of(type(module), "forward")) else "runs code that is not PEFT's own"


def active(module: Any) -> LoRA | str | None:
    """The adapter that any of PEFT's LoRA layers applies at present, or why there is not just one."""
    if _hides_a_method(module):
        return "runs code that is not PEFT's own"
    if module.disable_adapters and module.merged:
        return "has yet to unmerge its disabled adapter"
    names = (
        [] if module.disable_adapters or module.merged else [x for x in module.active_adapters if x in module.lora_A]
    )
    if len(names) != 1:
        return "has several active adapters" if names else None
    (name,) = names
    a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if name in module.lora_variant or type(dropout) not in (torch.nn.Identity, torch.nn.Dropout):
        return "has a variant of LoRA, such as DoRA"
    if any(map(linear.why_not_bare, (a, b))) or has_hooks(dropout) or a.bias is not None or b.bias is not None:
        return "has an adapter with hooks or a bias"
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    scale = module.scaling[name]
    if not 0 < module.r[name] <= LARGEST_RANK or rate >= 1 or not isinstance(scale, (int, float)):
        return f"has an adapter whose rank is above {LARGEST_RANK}, or whose dropout or scale is unusual"
    return LoRA(a.weight, b.weight, float(scale), float(rate))


def _hides_a_method(module: Any) -> bool:
    """Whether a user has put a function on it in the place of one of its class's."""
    own = vars(module)
    return any(
        [callable(own[name]) and not is_ours(own[name]) for name in _methods_of(module.__class__).intersection(own)]
    )


@functools.lru_cache(maxsize=16)
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


@functools.lru_cache(maxsize=16)
def _is_plain_lora(code: Code) -> bool:
    """Whether the class is PEFT's unmodified one, and this release of it computes what we take it to."""
    if not comes_from(code.owner.forward, "peft"):
        return False
    from peft import LoraConfig, inject_adapter_in_model

    with probe.probing():
        config = LoraConfig(r=3, lora_alpha=7, target_modules=["0"], init_lora_weights=False)
        model: Any = inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(8, 5, dtype=torch.float32)))
        layer = model[0]
        a, b = (x["default"].weight for x in (layer.lora_A, layer.lora_B))
        x = probe.random(2, 4, 8)
        ours = probe.outcome(lambda y: layer.base_layer(y) + 7 / 3 * y @ a.T @ b.T, x)
        return probe.agree(probe.outcome(functools.partial(code.owner.forward, layer), x), ours)
