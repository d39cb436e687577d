"""The part of a layer that runs as a block. With a hook or anything unknown inside, a smaller block runs, or none."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.core.backends import forced_backend
from tilewright.core.checks import autocast_type
from tilewright.hf.adoption import adopt
from tilewright.hf.blocks import checkpointing, recurrence, wiring
from tilewright.hf.blocks.watch import SHARED
from tilewright.hf.blocks.weights import Setting, as_trained, backend_of, gathered
from tilewright.hf.blocks.wiring import Extent, Wiring
from tilewright.hf.findings import remembered
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import cache_in, is_ordinary, mixer, norm, tensors_in
from tilewright.hf.parts.deferred import Proxy, proxy_of
from tilewright.hf.source import asks_for_attention
from tilewright.hf.switch import basis_of, current_part, has_hooks, inner, note, part_of, why_declined
from tilewright.ops.attention.api import LARGEST_HEAD
from tilewright.ops.block.api import block, block_around, is_fused, sinks_of
from tilewright.ops.block.checks import Misfit
from tilewright.ops.block.problem import Attending, Layer, Rotation
from tilewright.runtime.torch_compat import wrapped_layer

NAME = "whole layer"
EXTENTS = tuple(Extent)  # The compiler of PyTorch 2.11 cannot iterate over an enumeration.
ONLY_ATTENTION = "only its attention is fused: "
BY_PARTS = "its parts run one by one: "
# A block understands these keywords, or they mean nothing to a layer. Any other must be `None` or `False`.
KEYWORDS = {"attention_mask", "position_ids", "position_embeddings", "cache", "past_key_values", "use_cache", SHARED}
KEYWORDS |= {"cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
KEYWORDS |= {"num_items_in_batch", "shift_labels", "labels", "logits_to_keep", "return_dict"}
KEYWORDS |= {"output_hidden_states", "output_router_logits", mixer.KEYWORD}


class Found(NamedTuple):
    """The largest block that the layer allows at present."""

    wiring: Wiring
    layer: Layer
    attention: Any
    backend: str  # The name by which that module asks Transformers for its attention function.
    why_not_whole: str | None


class Ready(NamedTuple):
    """What one call comes to."""

    found: Found
    x: Tensor
    keywords: dict[str, Any]
    rotation: Rotation | None
    attending: Attending | None  # Without this, the block calls Transformers' cache and attention between its plans.


class _Attending(Proxy):
    """Takes the place of the attention module, for one call of the layer's own code."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class Block:
    def __init__(self, layer: Module, wirings: dict[Extent, Wiring | str]) -> None:
        """The last of the `wirings` is the first that was found. Smaller ones are looked for when they are needed."""
        self.wirings = wirings
        self.largest: Wiring = wirings[max(wirings)]  # type: ignore[assignment]
        self.skipped = [*self.largest.skipped, *(x.name for x in self.largest.design.norms)]
        self.parameters = [_parameters_of(x) for x in (layer, inner(layer, self.largest.attention))]

    def own_code(self, forward: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(layer, *args, **kwargs)

    def run(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return self._run(layer, args, kwargs, type(layer).forward)
        checkpointing.take_over(layer)
        if checkpointing.checkpoints_call(layer):
            return self._run(layer, args, kwargs, type(layer).forward)
        if cache_in(kwargs) is not None:
            return self.own_code(type(layer).forward, layer, *args, **kwargs)
        return getattr(layer, checkpointing.CHECKPOINT)(functools.partial(self._checkpointed, layer, **kwargs), *args)

    def _checkpointed(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The layer's call inside a checkpoint.

        It runs again in the backward pass, where nothing has checked the layer yet.
        """
        unwrapped = type(layer).forward.__wrapped__
        if why_declined(layer):
            return self.own_code(unwrapped, layer, *args, **kwargs)
        return self._run(layer, args, kwargs, unwrapped)

    def recomputing(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Runs the layer as one node that keeps only its input, if it can."""
        found = self.found_for(layer, args)
        if isinstance(found, str) or found.why_not_whole or not is_fused(args[0], found.layer):
            return None
        ready = self.ready(found, args, kwargs)
        if isinstance(ready, str) or ready.attending is None or cache_in(ready.keywords) is not None:
            return None
        try:
            return _run_ready(layer, ready, recomputes=True)
        except Misfit:
            return None

    def _run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Callable[..., Any]) -> Any:
        found = self.found_for(layer, args)
        if not isinstance(found, str) and found.wiring.extent == Extent.ATTENTION_MODULE:
            if torch.compiler.is_compiling():  # It cannot make the proxy's class, and a block would be a chain anyway.
                return self.own_code(forward, layer, *args, **kwargs)
            attention = _Attending(found.attention, {"_call": functools.partial(self._attend, layer, found)})
            return self.own_code(forward, proxy_of(layer, {found.wiring.attention: attention}), *args, **kwargs)
        return self._try(layer, found, args, kwargs, functools.partial(self.own_code, forward, layer))

    def _attend(self, layer: Any, found: Found, /, *args: Any, **kwargs: Any) -> Any:
        out = self._try(layer, found, args, kwargs, found.attention)
        return (out, None) if isinstance(out, Tensor) and found.wiring.design.recurrence is None else out

    def _try(
        self,
        layer: Any,
        found: Found | str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        otherwise: Callable[..., Any],
    ) -> Any:
        ready = found if isinstance(found, str) else self.ready(found, args, kwargs)
        if not isinstance(ready, str):
            try:
                return _run_ready(layer, ready)
            except Misfit as misfit:  # A weight was resized through `.data`, which nothing else can notice.
                ready = str(misfit)
        note(layer, ready)
        return otherwise(*args, **kwargs)

    def found_for(self, layer: Any, args: tuple[Any, ...]) -> Found | str:
        if not args or not is_ordinary(x := args[0]):
            return "it was not given a plain tensor"
        setting = Setting(x.dtype, autocast_type(x), x.device, forced_backend())
        return remembered(layer, setting, lambda: self.found(layer, setting), _is_made_of_parameters)

    def found(self, layer: Any, setting: Setting) -> Found | str:
        """A probe cannot run while the model is being compiled."""
        if not hasattr(self, "wirings"):  # It comes from a pickle of format 1, and was compiled before its first call.
            return "it has not been probed"
        if not torch.compiler.is_compiling() and self.largest.extent != Extent.WHOLE:
            adopt(layer)
        reason = ""
        for extent in EXTENTS:
            if extent not in self.wirings and not torch.compiler.is_compiling():
                self.wirings[extent] = wiring.find(layer, self.largest.attention, extent)
            if isinstance(known := self.wirings.get(extent, ""), str):
                reason = reason or known
            elif isinstance(weights := gathered(layer, known, setting), str):
                reason = weights
            else:
                attention = inner(layer, known.attention)
                return Found(known, weights, attention, backend_of(attention), reason or None)
        return reason

    def ready(self, found: Found, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ready | str:
        """Works out how this call runs as a block, or says why it cannot."""
        names = self.parameters[found.wiring.extent == Extent.ATTENTION_MODULE]
        keywords = dict(zip(names, args, strict=False)) | kwargs
        x = keywords.pop(names[0], None)
        if len(args) > len(names) or not is_ordinary(x) or x.ndim != 3:
            return "it was not given one plain tensor"
        for name, value in keywords.items():
            if name not in KEYWORDS and value is not None and value is not False:
                return f"it was given {name}"
        ready = self.for_mixer(found, x, keywords)
        if isinstance(ready, str) or not found.layer.design.stored:
            return ready
        has_past = ready.attending is None and torch.is_grad_enabled()
        is_decoded = not has_past and is_fused(x, found.layer)
        return ready if is_decoded else "its weights are quantized, and this call is traced or has a past"

    def for_mixer(self, found: Found, x: Tensor, keywords: dict[str, Any]) -> Ready | str:
        w, module = found.wiring, found.attention
        if (cache := cache_in(keywords)) is not None and (w.cache is None or hasattr(cache, "self_attention_cache")):
            return "it was given a cache that a block does not know"
        if not _attention().serves(found.backend):
            return "its attention is not tilewright's"
        tables = keywords.get("position_embeddings")
        rotation = w.rotation.for_block(x, w.design.head_size, tables) if w.rotation else None
        if w.rotation and not rotation:
            return "its rotation's tables do not fit its input"
        attending = None
        if cache is None or torch.is_grad_enabled():
            dropout = w.dropout if module.training else 0.0
            attending = _attention().within_block(module, x, keywords, w.declared, w.scale, w.softcap, dropout)
        if attending is None and keywords.get("attention_mask") is None:
            return "it was given no mask"
        return Ready(found, x, keywords, rotation, attending)

    def around(self, ready: Ready) -> Tensor:
        """Runs the block with Transformers' cache and attention between its two plans."""
        (w, weights, module, *_), x, keywords, rotation, _ = ready
        update = functools.partial(_updated, w, module, keywords)
        settings = w.scale, w.softcap, w.dropout if module.training else 0.0, sinks_of(weights)
        attend = functools.partial(_attention().around_block, module, keywords, update, *settings)
        return block_around(x, weights, rotation, attend)

    def why_not(self, layer: Any, /) -> str | None:
        weight = like_the_stream(layer)
        if hasattr(weight, "ds_id"):
            return "ZeRO-3 gathers its weights one by one"
        if not is_ordinary(weight) or not weight.numel():  # A sharded layer is whole only in its step.
            return None
        autocast = torch.bfloat16 if weight.dtype == torch.float32 else None
        found = self.found(layer, Setting(weight.dtype, autocast, weight.device, forced_backend()))
        return found if isinstance(found, str) else found.why_not_whole and ONLY_ATTENTION + found.why_not_whole

    def renewed(self, layer: Any, /) -> "Block | str":
        return recognise(layer)


def _run_ready(layer: Any, ready: Ready, recomputes: bool = False) -> Tensor:
    (w, weights, module, _, why_not_whole), x, keywords, rotation, attending = ready
    if attending is None:
        x = part_of(layer).around(ready)
    else:
        stores = w.shares_as is not None or cache_in(keywords) is not None
        update = functools.partial(_updated, w, module, keywords) if stores else None
        x = block(x, weights, rotation, attending, recomputes, update)
    note(layer, why_not_whole and ONLY_ATTENTION + why_not_whole)
    if w.rest is not None:
        x = _rest_by_parts(layer, w, x)
    return x if w.factor is None else (x * getattr(layer, w.factor)).to(x.dtype)


def _updated(w: Wiring, module: Any, keywords: dict[str, Any], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """What the layer's own code does with its keys and values before it attends."""
    if w.cache is not None and cache_in(keywords) is not None:
        k, v = w.cache.update(module, keywords, k, v)
    if w.shares_as is not None:
        keywords[SHARED][w.shares_as] = k, v
    return k, v


def _rest_by_parts(layer: Any, w: Wiring, x: Tensor) -> Tensor:
    assert w.rest is not None
    branch = as_trained(layer, w.rest.branch, w.droppers[1])
    result = inner(layer, branch.last)(x if branch.before is None else inner(layer, branch.before.name)(x))
    result = result[0] if w.rest.returns_pair else result
    result = result if branch.after is None else inner(layer, branch.after.name)(result)
    return torch.add(x, F.dropout(result, branch.dropout) if branch.dropout else result, alpha=branch.multiplier)


def _attention() -> Any:
    import tilewright.hf.attention as attention  # This imports Transformers.

    return attention


def _is_made_of_parameters(found: Found | str) -> bool:
    """Whether what was found may be remembered.

    A tensor that is no parameter may be a node of autograd's graph, and has to be fetched in each call.
    """
    return isinstance(found, str) or all([type(x) is torch.nn.Parameter for x in found.layer.tensors])


def _parameters_of(module: Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD][1:]


def like_the_stream(layer: Module) -> Tensor:
    """A parameter of the type that the layer's input will have. A quantized layer's own have others."""
    norms = (x for x in layer.modules() if isinstance(part_of(x), norm.Norm))
    return next(tensors_in(*norms, layer))


def layers_of(body: Module) -> list[Any]:
    """A model's layers, without the wrappers that FSDP1 or PyTorch's checkpointing may have put around them."""
    lists = [x for x in body._modules.values() if isinstance(x, torch.nn.ModuleList)]
    return [_unwrapped(layer) for x in lists for layer in x._modules.values()]


def _unwrapped(layer: Any) -> Any:
    return layer if layer is None or (held := wrapped_layer(layer)) is None else _unwrapped(held)


def ran_within(layer: Module) -> list[Module]:
    """The modules whose work the layer's block did in the last training step."""
    ran = basis_of(layer).ran if isinstance(part := part_of(layer), Block) else None
    if ran is None or (ran and not ran.startswith(ONLY_ATTENTION)):
        return []
    branch = part.largest.design.attention
    norms = [x.name for x in (branch.before, branch.after) if x]
    if not all(current_part(x := inner(layer, path)) and not has_hooks(x) for path in norms):
        norms = []  # Only the attention module was a block.
    paths = [part.largest.attention, *norms] if ran else layer._modules
    return [x for path in paths for x in layer.get_submodule(path).modules()]


def _attention_in(module: Module, depth: int = 2) -> list[str]:
    """The paths of its children that attend or recur, or in BERT's way, those of its grandchildren."""
    found = []
    for name, child in module.named_children() if depth else ():
        if asks_for_attention(type(child)) or recurrence.is_candidate(child):
            found.append(name)
        elif not isinstance(child, torch.nn.ModuleList) and not hasattr(child, "gradient_checkpointing"):
            found += [f"{name}.{path}" for path in _attention_in(child, depth - 1)]
    return found


def is_candidate(module: Module) -> bool:
    return hasattr(module, "gradient_checkpointing") and len(_attention_in(module)) == 1


def recurs(layer: Module) -> bool:
    return any(map(recurrence.is_candidate, layer.children()))


def recognise(layer: Any, kind: type[Block] = Block) -> Block | str:
    """Returns the layer's block, or why it has none. Its children must be switched already."""
    if not is_candidate(layer):
        return "it has not just one attention module"
    if reason := why_not_stock(layer):
        return reason
    wirings: dict[Extent, Wiring | str] = {}
    for extent in EXTENTS:
        found = wirings[extent] = wiring.find(layer, _attention_in(layer)[0], extent)
        if isinstance(found, str):
            continue
        if found.rest is not None:
            wirings[Extent.WHOLE] = f"its {found.rest.branch.last} is not a plain MLP"
        if found.design.head_size > LARGEST_HEAD:
            return f"its heads are wider than {LARGEST_HEAD}"
        return kind(layer, wirings)
    return str(wirings[Extent.WHOLE if "." in _attention_in(layer)[0] else Extent.ATTENTION_MODULE])
