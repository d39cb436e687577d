"""`register`, `enable` and `disable`."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module

from tilewright.core.rehearsal import get_ready
from tilewright.hf import batching, hub, trainers
from tilewright.hf import layers as switching
from tilewright.hf.names import FOR_OFFSETS, NAME, WITHOUT_PACKING
from tilewright.hf.parts import recurrent
from tilewright.hf.source import a_method_mentions, asks_for_attention, passes_keyword, takes_its_mask_for_a_tensor
from tilewright.hf.trainers import references, scoring
from tilewright.ops.gemm.checks import check_fp8

RECORD, GIVEN = "_before_tilewright", "_tilewright_given"
# In these models, padding reaches real tokens through layers that never look at the mask.
PADDING_LEAKS = ("recurrent_gemma",)
OLDEST = (5, 17)

Model = TypeVar("Model")


class Settings(NamedTuple):
    """`enable`'s arguments, with their defaults for a model."""

    attention: bool = True
    experts: bool = True
    layers: bool = True
    logits: bool = True
    packing: bool = True
    fp8: bool = False
    share_prefixes: bool = False


class Before(NamedTuple):
    """A module's backends before `enable`. Unpickling this registers ours, so a saved model runs in a new process."""

    attention: str | None
    experts: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, tuple(self)


def _unpickled(attention: str | None, experts: str | None) -> Before:
    register()
    return Before(attention, experts)


def register() -> None:
    """Make `attn_implementation="tilewright"` and `experts_implementation="tilewright"` valid when loading a model.

    Transformers accepts the names even for a model that never calls them. `enable` checks that as well.
    """
    transformers = _import_transformers()
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from tilewright.hf.attention import attend, attend_without_packing
    from tilewright.hf.documents import make_marked_mask
    from tilewright.hf.experts import run_experts

    for name, function in (
        (NAME, attend),
        (WITHOUT_PACKING, attend_without_packing),
        (FOR_OFFSETS, attend_without_packing),
    ):
        transformers.AttentionInterface.register(name, function)
        transformers.AttentionMaskInterface.register(name, make_marked_mask)
    for name in (batching.NAME, f"paged|{NAME}"):
        transformers.AttentionInterface.register(name, attend)
    ExpertsInterface.register(NAME, run_experts)
    FP8ExpertsInterface.register(NAME, run_experts)


def enable(
    model: Model,
    *,
    attention: bool | None = None,
    experts: bool | None = None,
    layers: bool | None = None,
    logits: bool | None = None,
    packing: bool | None = None,
    fp8: bool | None = None,
    share_prefixes: bool | None = None,
) -> Model:
    """Put a Transformers model or a trainer on tilewright's kernels, and return it. `explain` shows what was switched.

    Called again, it leaves a model as if only the last call had been made. For a trainer it covers the policy, the
    reference, the teachers and the loss, and an argument that is not given keeps what the policy was enabled with.

    Args:
        model: A Transformers model, a module that wraps one, or a `Trainer`. Parameters and state dicts do not change.
            Each model gets its own copy of its configuration, so no other is touched.
        attention: Whether to switch the attention layers. By default it does.
        experts: Whether to switch the experts, if it has any. By default it does.
        layers: Whether to switch the norms, rotary embeddings, MLPs, linear layers and loss, where that keeps their
            meaning and is faster, and to run whole decoder layers as blocks. By default it does.
        logits: False fuses the output layer with the loss, which saves the most memory. In training mode with
            `labels`, the result's `logits` is then `None`. By default a model keeps its logits, and a trainer gets
            them only where it reads them.
        packing: Whether `position_ids` that start again keep a decoder's documents apart even where Transformers'
            own backends would not. By default they do, and `cu_seq_lens_q` always does.
        fp8: Whether the projections, MLPs and experts inside the layers multiply in FP8. Embeddings, routers,
            adapters, the output layer and attention itself keep their types. By default they do not.
        share_prefixes: Whether a prefix that several rows have in common is computed once. By default it is only for
            a DPO or GRPO trainer.

    Raises:
        ValueError: A model would not use the kernels, has no layer that `fp8` covers, or with `logits=False`
            cannot keep its loss. Everything is then left as it was.
    """
    values = attention, experts, layers, logits, packing, fp8, share_prefixes
    given = {name: bool(x) for name, x in zip(Settings._fields, values, strict=True) if x is not None}
    if trainers.is_trainer(model):
        _enable_trainer(model, given)
    else:
        _switch(model, given, settings := Settings(**given), _checked(model, settings))
    return model


def _enable_trainer(trainer: Any, given: dict[str, bool]) -> None:
    models = trainers.models_of(trainer)
    given = vars(modules_of(models[0])[1][0]).get(GIVEN, {}) | given
    shares = trainers.is_trls(trainer, *trainers.SHARING) and given.get("attention", True) and given.get("layers", True)
    settings = Settings(**{"share_prefixes": shares} | given)
    if trainers.is_trls(trainer):  # It builds no logits anyway.
        settings = settings._replace(logits=True)
    fuses_on_request = given.get("logits") is not True and not trainers.is_trls(trainer)

    def enable_new_model(model: Module) -> Module:
        _switch(model, given, settings, _checked(model, settings), fuses_on_request)
        return model

    for model, losses in [(x, _checked(x, settings)) for x in models]:
        _switch(model, given, settings, losses, fuses_on_request)
    trainers.detach(trainer)
    trainers.attach(trainer, [modules_of(x)[1][0] for x in models], enable_new_model)
    if isinstance(reference := getattr(trainer, "ref_model", None), Module):
        references.follow_adapters(models[0], reference)
    references.score_again(trainer, settings)


def _checked(model: Any, s: Settings) -> switching.Losses:
    """Raises before anything has changed. Returns what it had to find out about the losses."""
    modules, parts = modules_of(model)
    others = s.layers or not s.logits
    if not s.attention and not s.experts and not others:
        raise ValueError("attention, experts and layers are all False, so there is nothing to enable")
    if s.share_prefixes and not (s.attention and s.layers):
        raise ValueError("share_prefixes=True needs attention=True and layers=True")
    if s.attention:
        _check_attention(parts)
        switching.check_mixers(parts)
    if s.experts:
        _check_experts(parts[0], modules, required=not s.attention and not others)
    if s.fp8:
        switching.check_fp8_layers(model, s.layers, s.experts)
    for device in {x.device for x in model.parameters()} if s.fp8 else ():
        check_fp8(device)
    losses = switching.recognise_losses(modules)
    if not s.logits:
        switching.check_losses(parts[0], losses)
    if s.attention and parts[0].config.model_type in PADDING_LEAKS:
        warnings.warn(
            f"{type(parts[0]).__name__} lets padding on the left reach the real tokens. tilewright's attention gives "
            "such rows 0, as sdpa does, so a batch padded on the left differs from eager's: pad on the right",
            stacklevel=3,
        )
    return losses if others else {}


def _switch(
    model: Any, given: dict[str, bool], s: Settings, losses: switching.Losses, fuses_on_request: bool = False
) -> None:
    modules, parts = modules_of(model)
    get_ready(next(model.parameters()).device)
    disable(model)
    register()
    configured = _configured(modules)
    for module in configured:
        vars(module)[RECORD] = Before(module.config._attn_implementation, module.config._experts_implementation)
    for module in configured:
        if s.attention:
            module.config._attn_implementation = NAME if s.packing else WITHOUT_PACKING
        if s.experts:
            module.config._experts_implementation = NAME
    for config in _taking_offsets(configured) if s.attention else ():
        config._attn_implementation = FOR_OFFSETS
    for part in parts if s.attention else ():
        batching.install(part)
    for part in parts:
        hub.install(part)
    said: set[str] = set()
    switching.enable_losses(losses, s.logits, fuses_on_request, said)
    switching.enable_bodies(parts, s.attention, s.layers, s.share_prefixes, said)
    switching.enable_layers(modules if s.layers else [], said)
    if s.fp8:
        switching.enable_fp8(model, s.layers, s.experts, said)
    switching.enable_blocks(modules if s.layers and s.attention else [], said)
    vars(parts[0])[GIVEN] = given
    from tilewright.hf import rehearsal  # This imports Transformers.

    rehearsal.expect(parts[0], [module.config for module in configured])


def disable(model: Model) -> Model:
    """Give a model, or a trainer and its models, back what they had before `enable`, and return it."""
    if trainers.is_trainer(model):
        trainers.detach(model)
        for held in trainers.models_of(model):
            disable(held)
        references.score_again(model)
        return model
    modules, parts = modules_of(model)
    for part in parts:
        scoring.detach(part)
        hub.remove(part)
        vars(part).pop(GIVEN, None)
    switching.disable(modules)
    for module in _with_own_configs(modules):
        batching.remove(module)
        if before := vars(module).pop(RECORD, None):
            module.config._attn_implementation, module.config._experts_implementation = before
    return model


def modules_of(model: object) -> tuple[list[Module], list[Any]]:
    """Returns all the model's modules, and those among them that are Transformers models."""
    transformers = _import_transformers()
    modules = list(model.modules()) if isinstance(model, Module) else []
    parts = [module for module in modules if isinstance(module, transformers.PreTrainedModel)]
    if not parts:
        raise TypeError(f"model must be or contain a Transformers PreTrainedModel, got {type(model).__name__}")
    return modules, parts


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("tilewright.hf needs Transformers 5.17 or later: install tilewright's hf extra") from error
    if tuple(int(number) for number in transformers.__version__.split(".")[:2]) < OLDEST:
        raise ImportError(f"tilewright.hf needs Transformers 5.17 or later, found {transformers.__version__}")
    return transformers


def _with_own_configs(modules: list[Module]) -> list[Any]:
    """Copies every configuration, which other models may share, and returns the modules that have one.

    Some models copy theirs for a part, and `set_attn_implementation` does not reach all the copies.
    """
    kind = _import_transformers().PreTrainedConfig
    copies = dict[int, Any]()
    for module in modules:
        vars(module).update({name: copy.deepcopy(x, copies) for name, x in vars(module).items() if isinstance(x, kind)})
    return _configured(modules)


def _configured(modules: list[Module]) -> list[Any]:
    kind = _import_transformers().PreTrainedConfig
    return [module for module in modules if isinstance(vars(module).get("config"), kind)]


def _taking_offsets(modules: list[Any]) -> Iterator[Any]:
    """The configurations whose attention layers all get `cu_seqlens`, and would make one call for each window."""
    layers = [module for module in modules if asks_for_attention(type(module))]
    for config in {id(layer.config): layer.config for layer in layers}.values():
        kinds = {type(layer) for layer in layers if layer.config is config}
        if all(a_method_mentions(kind, "is_flash_attention_requested", "cu_seqlens") for kind in kinds):
            yield config


def _uses_attention_backend(model: Module) -> bool:
    return any(map(asks_for_attention, {type(module) for module in model.modules()}))


def _check_attention(parts: list[Any]) -> None:
    if recurrent.takes_attentions_place(parts[0]):
        return
    refusing = [part for part in parts if not part._can_set_attn_implementation() and not _uses_attention_backend(part)]
    if not any(map(_uses_attention_backend, parts)):
        raise ValueError(
            f"{type(parts[0]).__name__} would not use tilewright's attention: none of its layers calls "
            "Transformers' attention interface. attention=False switches the rest"
        )
    if refusing:
        raise ValueError(
            f"{type(refusing[0]).__name__}, a part of {type(parts[0]).__name__}, would not use tilewright's "
            "attention: it does not call Transformers' attention interface. Enable the other parts one by one"
        )
    layers = [module for part in parts for module in part.modules() if asks_for_attention(type(module))]
    for kind in {type(layer) for layer in layers}:
        if takes_its_mask_for_a_tensor(kind) and not passes_keyword(kind, "indices", "block_indices"):
            raise ValueError(
                f"{type(parts[0]).__name__} cannot use tilewright's attention: an attention layer works on its mask as "
                "a tensor, which is never built. attention=False switches the rest"
            )


def has_experts_backend(module: Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def _check_experts(model: Module, modules: list[Module], required: bool) -> None:
    name = type(model).__name__
    switchable = [module for module in modules if has_experts_backend(module)]
    fixed = [module for module in modules if type(module).__name__.endswith(("Experts", "MoE", "Moe", "MoeBlock"))]
    if not switchable and fixed:
        raise ValueError(
            f"{name} would not use tilewright's experts: {type(fixed[-1]).__name__} does not call Transformers' "
            "experts interface. experts=False switches the rest"
        )
    if not switchable and required:
        raise ValueError(f"{name} has no experts, so without attention and layers there is nothing to enable")
    from tilewright.hf.experts import why_quantized

    if reason := next(filter(None, map(why_quantized, switchable)), None):
        raise ValueError(f"{name} would not use tilewright's experts: {reason}. experts=False switches the rest")
