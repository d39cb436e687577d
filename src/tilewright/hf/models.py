"""`register` and `enable`."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.nn import Module

from tilewright.core.checks import FLOATS

NAME = "tilewright"
OLDEST = (5, 17)

Model = TypeVar("Model", bound=Module)


def register() -> None:
    """Make `attn_implementation="tilewright"` and `experts_implementation="tilewright"` valid when loading a model.

    Transformers accepts the names even for a model that never calls them. `enable` checks that as well.
    """
    transformers = _import_transformers()
    from transformers.integrations.moe import ExpertsInterface

    from tilewright.hf.attention import attend
    from tilewright.hf.experts import run_experts
    from tilewright.hf.masks import make_mask

    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    ExpertsInterface.register(NAME, run_experts)


def enable(model: Model, *, attention: bool = True, experts: bool = True) -> Model:
    """Put a Transformers model's attention and experts on tilewright's kernels, and return it.

    Args:
        model: A Transformers model, or a module that wraps one. Its parameters and state dict do not change.
        attention: Whether to switch the attention layers.
        experts: Whether to switch the experts, if it has any.

    Raises:
        ValueError: The model would not use the kernels. It is then left as it was.
    """
    transformers = _import_transformers()
    modules = list(model.modules()) if isinstance(model, Module) else []
    parts = [module for module in modules if isinstance(module, transformers.PreTrainedModel)]
    if not parts:
        raise TypeError(f"model must be or contain a Transformers PreTrainedModel, got {type(model).__name__}")
    if not attention and not experts:
        raise ValueError("attention and experts are both False, so there is nothing to enable")
    if attention:
        _check_attention(parts)
    if experts:
        _check_experts(parts[0], modules, required=not attention)
    register()
    for config in _configs(modules, transformers.PreTrainedConfig):
        if attention:
            config._attn_implementation = NAME
        if experts:
            config._experts_implementation = NAME
    return model


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("tilewright.hf needs Transformers 5.17 or later: install tilewright's hf extra") from error
    if tuple(int(number) for number in transformers.__version__.split(".")[:2]) < OLDEST:
        raise ImportError(f"tilewright.hf needs Transformers 5.17 or later, found {transformers.__version__}")
    return transformers


def _configs(modules: list[Module], kind: type) -> Iterator[Any]:
    """Every module's own: some models copy theirs, and `set_attn_implementation` does not reach all the copies."""
    return (config for module in modules if isinstance(config := vars(module).get("config"), kind))


def _asks_for_attention(kind: type) -> bool:
    """Whether a method of this class looks up the attention backend."""
    methods = (inspect.unwrap(x) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    return any({"ALL_ATTENTION_FUNCTIONS", "get_interface"} <= set(method.__code__.co_names) for method in methods)


def _uses_attention_backend(model: Module) -> bool:
    return any(map(_asks_for_attention, {type(module) for module in model.modules()}))


def _check_attention(parts: list[Any]) -> None:
    refusing = [part for part in parts if not part._can_set_attn_implementation() and not _uses_attention_backend(part)]
    if not any(map(_uses_attention_backend, parts)):
        raise ValueError(
            f"{type(parts[0]).__name__} would not use tilewright's attention: none of its layers calls "
            "Transformers' attention interface. attention=False switches only its experts"
        )
    if refusing:
        raise ValueError(
            f"{type(refusing[0]).__name__}, a part of {type(parts[0]).__name__}, would not use tilewright's "
            "attention: it does not call Transformers' attention interface. Enable the other parts one by one"
        )


def _check_experts(model: Module, modules: list[Module], required: bool) -> None:
    name = type(model).__name__
    switchable = [module for module in modules if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")]
    fixed = [module for module in modules if type(module).__name__.endswith(("Experts", "MoE", "Moe", "MoeBlock"))]
    if not switchable and fixed:
        raise ValueError(
            f"{name} would not use tilewright's experts: {type(fixed[-1]).__name__} does not call Transformers' "
            "experts interface. experts=False switches only its attention"
        )
    if not switchable and required:
        raise ValueError(f"{name} has no experts, so with attention=False there is nothing to enable")
    for module in switchable:
        if (dtype := getattr(module.down_proj, "dtype", None)) not in FLOATS:
            raise ValueError(
                f"{name} would not use tilewright's experts: the weights of {type(module).__name__} are quantized "
                f"({dtype}). experts=False switches only its attention"
            )
