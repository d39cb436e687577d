"""Finds a design's tensors in a layer, or the reason why they may not be read in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tilewright.core.checks import is_dtensor
from tilewright.hf import adapters, names, quantized
from tilewright.hf.blocks.wiring import Wiring
from tilewright.hf.parts import is_ordinary, linear, norm, shape_of
from tilewright.hf.switch import current_part, has_hooks, has_hooks_beside, inner, is_wrapped, part_of, why_declined
from tilewright.ops.block import checks
from tilewright.ops.block.problem import Adapter, Branch, Design, Layer


class Setting(NamedTuple):
    """What a call brings with it."""

    stream: torch.dtype
    autocast: torch.dtype | None
    device: torch.device
    backend: str
    seen_as: Callable[[Any], Any] | None = None  # A rehearsal sees weights, also sharded ones, as meta tensors.


def gathered(layer: Module, wiring: Wiring, setting: Setting) -> Layer | str:
    design, stream, autocast = wiring.design, setting.stream, setting.autocast
    if reason := _why_not_skipped(layer, wiring):
        return reason
    if autocast is not None and stream != autocast and stream != torch.float32:
        return "its input is neither float32 nor of autocast's type"
    if autocast == stream and any([x and x.centred for b in design.branches for x in (b.after, b.of_sum)]):
        return "autocast would widen its result"
    found: dict[str, Any] = {}
    layers = {path: inner(layer, path) for path in design.layers}
    low_rank = []
    stored = {}
    for path, child in layers.items():
        if adapters.is_lora(child):
            if isinstance(adapter := adapters.read(child), str):
                return f"its {path} {adapter}"
            child = layers[path] = child.base_layer
            if adapter is not None:
                low_rank.append(Adapter(path, adapter.scale, adapter.dropout))
                found |= {f"{path}.lora_a": adapter.a, f"{path}.lora_b": adapter.b}
        if quantized.is_quantized(child):
            if isinstance(weight := quantized.read(child), str):
                return f"its {path} {weight}"
            stored[path] = weight
        elif reason := linear.why_not_bare(child):
            return f"its {path} {reason}"
        else:
            found[f"{path}.weight"] = child.weight
        found[f"{path}.bias"] = child.bias
    storages = tuple((path, x.storage) for path, x in stored.items())
    design = _as_trained(layer, wiring)._replace(adapters=tuple(low_rank), stored=storages)
    for path in [x.name for x in design.norms]:
        if not isinstance(current_part(child := inner(layer, path)), norm.Norm) or has_hooks(child):
            return f"its {path} has hooks, or is not a plain norm"
        found |= {f"{path}.{name}": getattr(child, name, None) for name in ("weight", "bias")}
    if design.sinks:
        found[design.sinks] = inner(layer, design.sinks)
    if design.recurrence is not None:
        found |= {name: inner(layer, name) for name in design.recurrence.tensors}
    found = {name: x for name, x in found.items() if x is not None}
    fp8 = {getattr(part_of(child), "fp8", False) for child in layers.values()}
    if len(fp8) > 1:
        return "only some of its layers are in FP8"
    if reason := _why_not_tensors(design, found, setting):
        return reason
    if any([x.tensors["weight"].device != setting.device for x in stored.values()]):
        return "its quantized weights are on another device"
    shape = _shape_of_last(design, found)
    dtype = autocast or stream
    has_adapters = is_adapted(layer, design)
    if fp8 == {False} and (reason := linear.why_shape_is_slower(shape, dtype, setting.device, has_adapters)):
        return reason
    found |= {f"{path}.{name}": x for path, weight in stored.items() for name, x in weight.tensors.items()}
    tensors = [x if setting.seen_as is None else setting.seen_as(x) for x in found.values()]
    return Layer(design, tuple(found), tuple(tensors), dtype, True in fp8)


def is_adapted(layer: Module, design: Design) -> bool:
    """Whether to choose its kernels as for a layer with adapters. One that is turned off counts too, and so does that
    of the policy whose reference this is: both must round as a new adapter does."""
    children = [inner(layer, path) for path in design.layers]
    return names.AS_ADAPTED in layer.__dict__ or any([adapters.is_lora(x) and not x.merged for x in children])


def backend_of(module: Any) -> str:
    """The name by which it asks Transformers for its attention function."""
    return getattr(getattr(module, "config", None), "_attn_implementation", "")


def _why_not_skipped(layer: Module, wiring: Wiring) -> str | None:
    """Why a block may not skip the calls of the layer's children.

    Once asked for hidden states, Transformers leaves a hook on attention, but that only collects its probabilities.
    """
    attention = inner(layer, wiring.attention)
    if wiring.design.recurrence is None and backend_of(attention) not in (names.NAME, names.WITHOUT_PACKING):
        return "its attention is not tilewright's"
    for path in wiring.skipped:
        if has_hooks(x := inner(layer, path)):  # noqa: SIM102
            if x is not attention or is_wrapped(x) or has_hooks_beside(x, "transformers.utils.output_capturing"):
                return f"its {path} has hooks"
    return why_declined(attention) if part_of(attention) is not None else None


def _why_not_tensors(design: Design, found: dict[str, Any], setting: Setting) -> str | None:
    """A weight of another type than the stream's would change the type of the layer's result."""
    of_recurrence = () if design.recurrence is None else design.recurrence.tensors
    for name, x in found.items():
        if setting.seen_as is not None and (is_ordinary(x) or is_dtensor(x)):
            continue
        types = (setting.stream, torch.float32) if ".lora_" in name or name in of_recurrence else (setting.stream,)
        if not is_ordinary(x) or x.dtype not in types or x.device != setting.device:
            return f"its {name} is quantized, or differs from its input in type or device"
    return checks.why_not(design, _shape_of_last(design, found)[0], {name: shape_of(x) for name, x in found.items()})


def _shape_of_last(design: Design, found: dict[str, Any]) -> Sequence[int]:
    """The shape of the weight that ends attention."""
    storage = dict(design.stored).get(design.attention.last)
    return shape_of(found[f"{design.attention.last}.weight"]) if storage is None else storage.shape


def _as_trained(layer: Module, wiring: Wiring) -> Design:
    design = wiring.design
    mlp = design.mlp and as_trained(layer, design.mlp, wiring.droppers[1])
    return design._replace(attention=as_trained(layer, design.attention, wiring.droppers[0]), mlp=mlp)


def as_trained(layer: Module, branch: Branch, dropper: str) -> Branch:
    return branch if inner(layer, dropper).training else branch._replace(dropout=0.0)
