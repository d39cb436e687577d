"""Before a model's first training step or generation, rehearses what its parts will call, to compile that side by side.

It runs no hook and no code of the user's. A kernel that it does not foresee is compiled when needed.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.backends import forced_backend
from tilewright.core.rehearsal import is_worthwhile, rehearsing
from tilewright.hf import by_token, names
from tilewright.hf.adapters import layers_behind
from tilewright.hf.masks import Keys
from tilewright.hf.parts import adapted_experts, loss, mlp, shape_of
from tilewright.hf.parts.adapted_linear import AdaptedLinear
from tilewright.hf.rehearsed_step import LARGE, Step, block_of, has_loss
from tilewright.hf.source import asks_for_attention
from tilewright.hf.switch import current_call, part_of
from tilewright.hf.unchanged import inside
from tilewright.runtime.torch_compat import is_capturing, is_watched, unobserved

# The enabled models, by the ids of their configurations.
_models: "weakref.WeakValueDictionary[int, Module]" = weakref.WeakValueDictionary()
_rehearsed: "weakref.WeakKeyDictionary[Module, set[Any]]" = weakref.WeakKeyDictionary()


def expect(model: Module, configs: list[Any]) -> None:
    """Registers an enabled model under its configurations, which are all that its masks are told of it."""
    _rehearsed[model] = set()
    _models.update({id(config): model for config in configs})


def before_step(config: Any, device: torch.device, shape: tuple[int, ...], keys: Keys, packed: bool) -> None:
    """Rehearses a step of a new kind.

    Each mask that a model makes calls this. A trainer's pass of its reference is a part of a step too.
    """
    model = None if torch.compiler.is_compiling() else _models.get(id(config))
    generates = current_call.has_cache and keys.causal and not torch.is_grad_enabled()
    if model is None or not (generates or current_call.is_scoring or (model.training and torch.is_grad_enabled())):
        return
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    kind = id(config), device, autocast, forced_backend(), keys.causal, keys.window, torch.is_grad_enabled(), generates
    case = "packed" if packed else "plain" if keys.mask is None else "padded"
    if (kind, case) in _rehearsed[model] or is_watched() or (device.type == "cuda" and is_capturing()):
        return
    cases = [x for x in ([case] if generates else _likely_beside(model, case)) if (kind, x) not in _rehearsed[model]]
    _rehearsed[model].update((kind, x) for x in cases)
    if is_worthwhile(device):
        with rehearsing(device) as rehearsal, _apart():
            modules = _one_of_each(model, config, autocast, generates)
            step = Step(model, shape[0], shape[2], autocast, keys, [case], generates)
            rehearsal.of_other_lengths = False
            step.rehearse_all(modules)
            step.rehearse_next_tokens(modules)
            described = config.to_json_string(), kind[1:], cases
            rehearsal.go_on_to_other_lengths(described, functools.partial(step.rehearse_other_lengths, modules, cases))


def _likely_beside(model: Any, case: str) -> list[str]:
    """The kinds of batch to expect, after one of this kind. A padded batch that loses its padding is a packed one."""
    skips = isinstance(part_of(model), loss.WithoutLogits) or vars(model).get(names.TRAINER) == ""
    shared = ["shared"] * getattr(part_of(model.base_model), "shares_prefixes", False)
    if skips and not by_token.why_not_by_token(model.base_model):
        return list(dict.fromkeys([case, "plain", "packed", *shared]))
    return (["packed"] if case == "packed" else ["plain", "padded"]) + shared


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """The caller's checkpointing or offloading must not see these tensors."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach), unobserved():
        yield


def _one_of_each(model: Module, config: Any, autocast: torch.dtype | None, generates: bool) -> list[Module]:
    """Modules that would need the same kernels count once. Those with the longest to compile come first."""
    holders = mlp.MLP, AdaptedLinear, adapted_experts.AdaptedExperts
    fused = {x for module in model.modules() if isinstance(part_of(module), holders) for x in inside(module)}
    heads = [x.get_output_embeddings() for x in model.modules() if has_loss(x)]  # type: ignore[operator]
    fused |= {x for head in heads for x in layers_behind(head)}
    for layer in model.modules():
        if (as_block := block_of(layer, autocast)) is not None:
            design = as_block.wiring.design
            paths = *as_block.wiring.skipped, *design.layers, *(x.name for x in design.norms)
            fused |= {layer.get_submodule(x) for x in paths if not (generates and x == as_block.wiring.attention)}
            fused |= {x for path in design.layers for x in layer.get_submodule(path).modules()}
    found: dict[Any, Module] = {}
    for module in model.modules():
        attends = asks_for_attention(type(module)) and getattr(module, "config", None) is config
        has_kernels = attends or has_loss(module) or part_of(module) is not None or hasattr(module, "_apply_gate")
        if has_kernels and module not in fused:
            weights = tuple((shape_of(x), x.dtype, x.requires_grad) for x in module.parameters())
            found.setdefault((type(module), weights, getattr(part_of(module), "largest", None)), module)
    return sorted(found.values(), key=lambda module: not isinstance(part_of(module), LARGE))
