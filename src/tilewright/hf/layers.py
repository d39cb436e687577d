"""Switches all of a model's parts, and back."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from tilewright.hf import by_token, fp8, names, quantized
from tilewright.hf.blocks import checkpointing
from tilewright.hf.parts import (
    Kind,
    adapted_experts,
    adapted_linear,
    block,
    body,
    gated_norm,
    linear,
    loss,
    mixer,
    mlp,
    norm,
    probe,
    recurrent,
    rotary,
)
from tilewright.hf.parts.recurrent_block import RecurrentBlock
from tilewright.hf.switch import BASIS, Basis, Part, part_of, switch, switch_back, why_out_of_reach

KINDS: tuple[Kind, ...] = (rotary, recurrent, linear, gated_norm, norm, mlp, adapted_linear, adapted_experts)
Losses = dict[Module, loss.Loss | str]


def candidates(modules: list[Module]) -> Iterator[tuple[Module, Kind]]:
    for module in modules:
        if kind := next((kind for kind in KINDS if kind.is_candidate(module)), None):
            yield module, kind


def recognise(modules: list[Module]) -> dict[Module, Part | str]:
    with probe.probing():
        return {module: why_out_of_reach(module) or kind.recognise(module) for module, kind in candidates(modules)}


def recognise_losses(modules: list[Module]) -> Losses:
    with probe.probing():
        return {module: loss.recognise(module) for module in modules if loss.is_candidate(module)}


def check_losses(model: Module, losses: Losses) -> None:
    """Refuses `logits=False` for a model that has no loss to fuse.

    A loss of the user's gets its logits, with a warning.
    """
    reasons = [x for x in losses.values() if isinstance(x, str) and x not in loss.KEEPING]
    if len(reasons) >= len(losses):
        raise ValueError(f"{type(model).__name__} cannot take logits=False: {[*reasons, 'it has no output layer'][0]}")


def check_fp8_layers(model: Module, layers: bool, experts: bool) -> None:
    """Refuses `fp8=True` for a model in which it would change nothing."""
    covered = list(fp8.covered(model))
    if experts and any(hasattr(module, "_apply_gate") for module in covered):
        return
    if not layers:
        raise ValueError("fp8=True needs layers=True, or experts to switch")
    found = recognise(list(filter(linear.is_candidate, covered)))
    if all(isinstance(part, str) and not quantized.is_quantized(x) for x, part in found.items()):
        raise ValueError(f"{type(model).__name__} cannot take fp8=True: its layers hold no plain torch.nn.Linear")


def check_mixers(models: list[Any]) -> None:
    """Refuses a hybrid whose `forward` was replaced. Only its own can tell its mixers of packed documents."""
    for model in models:
        if (
            why_out_of_reach(model)
            and (found := body.recognise(model, False))
            and (found.has_mixers or found.has_indexer)
        ):
            raise ValueError(
                f"{type(model).__name__} could not keep packed documents apart, because its forward was replaced: "
                "call enable before that is done"
            )


def enable_layers(modules: list[Module], said: set[str]) -> None:
    for module, part in recognise(modules).items():
        is_free = part_of(module) is None or (
            isinstance(part, recurrent.Recurrent) and type(part_of(module)) is mixer.Mixer
        )
        if not isinstance(part, str) and is_free:
            switch(module, part, said)


def enable_blocks(modules: list[Module], said: set[str]) -> None:
    """Switches the layers that can run as blocks. The parts inside them must be switched already."""
    for module in modules:
        if not block.is_candidate(module) or why_out_of_reach(module):
            continue
        recurs = block.recurs(module)
        part = part_of(module)
        if part is None or (recurs and type(part) is mixer.Carrier and len(part.children) == 1):
            found = block.recognise(module, RecurrentBlock if recurs else block.Block)
            if not isinstance(found, str):
                switch(module, found, said)


def enable_losses(losses: Losses, logits: bool, on_request: bool, said: set[str]) -> None:
    """Switches the losses.

    With `on_request`, a model that keeps its logits does without them where its trainer needs only the loss.
    """
    for model, found in losses.items():
        if not isinstance(found, str):
            model.loss_function = found  # type: ignore[assignment]
        if (logits and not on_request) or (isinstance(found, str) and found not in loss.KEEPING):
            continue
        if reason := why_out_of_reach(model):
            if not logits:
                warnings.warn(f"logits=False has no effect on {type(model).__name__}: {reason}", stacklevel=4)
            said.add("logits")
        else:
            switch(model, part := loss.without_logits(model, in_training=not logits), said)
            if isinstance(declined := part.renewed(model), str):
                vars(model)[BASIS] = Basis(model, part, said, declined)


def enable_bodies(models: list[Any], attention: bool, layers: bool, shares_prefixes: bool, said: set[str]) -> None:
    """Switches the models that hold layers.

    The losses come first, since the base of a model that has `logits=False` warns when a trainer calls it directly.
    """
    bases = {x.base_model for x in models if isinstance(part_of(x), loss.WithoutLogits) and part_of(x).in_training}
    wrapped = {decoder for x in models if (decoder := by_token.decoder_of(x)) is not x}
    for model in (x for x in models if part_of(x) is None and (attention or x in bases) and not why_out_of_reach(x)):
        if found := body.recognise(model, model in bases, shares_prefixes and model not in wrapped, adopts=layers):
            switch(model, found, said)
            mixers = mixer.find(model) if found.has_mixers and not found.refusal else []
            for module, part in [*mixer.carriers(model, mixers), *((x, mixer.Mixer(())) for x in mixers)]:
                switch(module, part, said)


def enable_fp8(model: Module, layers: bool, experts: bool, said: set[str]) -> None:
    covered = list(fp8.covered(model))
    for module in covered:
        if isinstance(part_of(module), linear.Linear):
            switch(module, linear.Linear(fp8=True), said)
        elif layers and quantized.is_quantized(module) and not why_out_of_reach(module):
            switch(module, quantized.InFp8(), said)
        elif experts and hasattr(module, "_apply_gate"):
            vars(module)[fp8.FLAG] = True
    if left := [x for x in covered if linear.is_candidate(x) and part_of(x) is None]:
        reason = next(iter(recognise(left[:1]).values()))
        reason = reason if isinstance(reason, str) else "layers=False"
        warnings.warn(f"fp8=True has no effect on {len(left)} linear layers: {reason}", stacklevel=4)


def disable(modules: list[Module]) -> None:
    for module in modules:
        switch_back(module)
        checkpointing.give_back(module)
        loss.remove(module)
        for name in (fp8.FLAG, names.AS_ADAPTED, "_tilewright_defers"):  # the last is only in pickles of format 1
            vars(module).pop(name, None)
