"""Switches all of a model's parts, and back."""

from collections.abc import Iterator

from torch.nn import Module

from tilewright.hf import fp8
from tilewright.hf.parts import (
    Kind,
    Part,
    block,
    deferred,
    linear,
    loss,
    mlp,
    norm,
    part_of,
    probe,
    rotary,
    switch,
    switch_back,
)

KINDS: tuple[Kind, ...] = (rotary, linear, norm, mlp)


def candidates(modules: list[Module]) -> Iterator[tuple[Module, Kind]]:
    for module in modules:
        if kind := next((kind for kind in KINDS if kind.is_candidate(module)), None):
            yield module, kind


def recognise(modules: list[Module]) -> dict[Module, Part | str]:
    with probe.probing():
        return {module: kind.recognise(module) for module, kind in candidates(modules)}


def recognise_losses(modules: list[Module]) -> dict[Module, loss.Loss | str]:
    with probe.probing():
        return {module: loss.recognise(module) for module in modules if loss.is_candidate(module)}


def check_losses(model: Module, losses: dict[Module, loss.Loss | str]) -> None:
    """For `logits=False`."""
    reasons = [x for x in losses.values() if isinstance(x, str)] if losses else ["it has no output layer"]
    if len(reasons) >= len(losses):
        raise ValueError(f"{type(model).__name__} cannot take logits=False: {reasons[0]}")


def enable(modules: list[Module], losses: dict[Module, loss.Loss | str], layers: bool, logits: bool) -> None:
    for module, part in recognise(modules).items() if layers else ():
        if not isinstance(part, str):
            switch(module, part)
    for model, found in losses.items():
        if isinstance(part_of(model), loss.WithoutLogits):
            switch_back(model)
        if not isinstance(found, str) and (layers or not logits):
            loss.install(model, found, logits)


def check_fp8_layers(model: Module, layers: bool, experts: bool) -> None:
    """For `fp8=True`, which would otherwise change nothing."""
    covered = list(fp8.covered(model))
    if experts and any(hasattr(module, "_apply_gate") for module in covered):
        return
    if not layers:
        raise ValueError("fp8=True needs layers=True, or experts to switch")
    if not any(linear.is_candidate(x) and not isinstance(linear.recognise(x), str) for x in covered):
        raise ValueError(f"{type(model).__name__} cannot take fp8=True: its layers hold no plain torch.nn.Linear")


def choose_fp8(model: Module, wanted: bool, experts: bool) -> None:
    chosen = set(fp8.covered(model)) if wanted else set()
    for module in model.modules():
        vars(module).pop(fp8.FLAG, None)
        if isinstance(part_of(module), linear.Linear):
            switch(module, linear.Linear(fp8=module in chosen))
        elif experts and module in chosen and hasattr(module, "_apply_gate"):
            vars(module)[fp8.FLAG] = True
        elif isinstance(part_of(module), block.Block):
            switch_back(module)
    for module in model.modules() if wanted else ():
        if found := block.recognise(module):
            switch(module, found)
            for name in found.norms:
                vars(getattr(module, name))[fp8.FLAG] = True


def disable(modules: list[Module]) -> None:
    for module in modules:
        switch_back(module)
        loss.remove(module)
        vars(module).pop(fp8.FLAG, None)
        deferred.forget(module)
