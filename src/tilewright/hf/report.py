"""`explain`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tilewright.hf import by_token, layers, models, names, trainers, untuned
from tilewright.hf.parts import block, loss, mixer, mlp
from tilewright.hf.parts.adapted_experts import AdaptedExperts
from tilewright.hf.parts.adapted_linear import AdaptedLinear
from tilewright.hf.source import asks_for_attention
from tilewright.hf.switch import BASIS, basis_of, part_of, why_bypassed, why_out_of_reach

NOT_ENABLED, NO_KERNEL = "it was not enabled", "tilewright has no kernel for it"
NOT_CALLED = "no training step has called it: the trainer has a loss of its own"
FUSED, SHARING = "output layer with loss", "shared prefixes"

IN_PART = (mlp.ONLY_THE_GATE, block.ONLY_ATTENTION, block.BY_PARTS, mixer.IN_PART, untuned.IN_PART)

Finding = tuple[Module, str, str | None]  # a module, its kind of part, and why tilewright does not run it


class Row(NamedTuple):
    part: str
    modules: int  # The number of modules that this line is about.
    runs_on: str  # "tilewright", "PyTorch", or "both"
    reason: str  # This is empty where tilewright runs them.


class Report(tuple[Row, ...]):
    """The rows of `explain`, which print as a table."""

    def __repr__(self) -> str:
        cells = [("part", "count", "runs on", "why not tilewright"), *[tuple(map(str, row)) for row in self]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def explain(model: object) -> Report:
    """What runs each kind of part in training: as in the last step, or before any, as in a large half-precision one.

    Printed, it is a table: the kind of part, how many there are, what runs them, and why if that is not tilewright.
    For a trainer it counts all the models that it holds.
    """
    found: list[Finding] = []
    for modules, parts in map(models.modules_of, trainers.models_of(model) if trainers.is_trainer(model) else [model]):
        found += [*_interfaces(modules), *_blocks(modules), *_parts(modules), *_losses(modules), *_sharing(parts)]
        found += _others(modules, parts, {module for module, _, _ in found})
    counts = Counter((part, reason or "") for _, part, reason in found)
    rows = [Row(part, count, _runner(reason), reason) for (part, reason), count in counts.items()]
    return Report(sorted(rows, key=lambda row: [x.part for x in rows].index(row.part)))


def _runner(reason: str) -> str:
    return "tilewright" if not reason else "both" if reason.startswith(IN_PART) else "PyTorch"


def _interfaces(modules: list[Any]) -> Iterator[Finding]:
    from tilewright.hf import experts  # imports Transformers

    def backend(module: Any, attribute: str) -> str | None:
        name = getattr(getattr(module, "config", None), attribute, None)
        return None if str(name).startswith(names.NAME) else f'its backend is "{name}"'

    for module in modules:
        if asks_for_attention(type(module)):
            is_untuned = any(untuned.is_untuned(x.device) for x in module.parameters())
            in_part = f"{untuned.IN_PART}packed documents, soft caps, sinks and biases" if is_untuned else None
            yield module, "attention", backend(module, "_attn_implementation") or in_part
        elif models.has_experts_backend(module):
            yield (
                module,
                "experts",
                backend(module, "_experts_implementation") or experts.why_not(module) or experts.why_untuned(module),
            )


def _why_missed(module: Module) -> str | None:
    """A user's wrapper may call our `forward`, which only a step can show."""
    is_reached = basis_of(module).reached_from == id(vars(module).get("forward"))
    return None if is_reached and why_out_of_reach(module) else why_bypassed(module)


def _why_not(module: Module) -> str | None:
    """Why a switched module does not run on tilewright."""
    basis = basis_of(module)
    return basis.declined or _why_missed(module) or part_of(module).why_not(module) or basis.ran


def _blocks(modules: list[Module]) -> Iterator[Finding]:
    for module in filter(block.is_candidate, modules):
        if isinstance(part_of(module), block.Block):
            reason = basis_of(module).declined or why_bypassed(module) or basis_of(module).ran
            reason = _why_not(module) if reason is None else reason
        elif any(part_of(x) is not None for x in module.modules()):
            reason = found if isinstance(found := block.recognise(module), str) else why_out_of_reach(module)
            reason = reason or (NOT_ENABLED if part_of(module) is None else "it also holds a recurrent layer")
        else:
            yield module, block.NAME, NOT_ENABLED
            continue
        yield module, block.NAME, reason if not reason or reason.startswith(IN_PART) else block.BY_PARTS + reason


def _parts(modules: list[Module]) -> Iterator[Finding]:
    unswitched = layers.recognise([module for module in modules if part_of(module) is None])
    fused = {x for module in modules for x in block.ran_within(module)}
    holders = [x for x in modules if isinstance(part_of(x), (AdaptedExperts, AdaptedLinear, mlp.MLP))]
    fused |= {x for module in holders if not _why_not(module) for x in module.modules()}
    for module, kind in layers.candidates(modules):
        if module in fused:
            yield module, kind.NAME, None
        elif module in unswitched:
            yield module, kind.NAME, found if isinstance(found := unswitched[module], str) else NOT_ENABLED
        elif isinstance(part_of(module), mixer.Mixer) or not isinstance(part_of(module), mixer.Carrier):
            yield module, kind.NAME, _why_not(module)


def _losses(modules: list[Module]) -> Iterator[Finding]:
    has_trained = any(BASIS in vars(module) and vars(module)[BASIS].ran is not None for module in modules)
    for model, found in layers.recognise_losses(modules).items():
        if (of_trainer := vars(model).get(names.TRAINER)) is not None:
            yield from ((model, part, of_trainer) for part in (loss.NAME, FUSED))
            continue
        installed = vars(model).get("_loss_function")
        reason = found if isinstance(found, str) else NOT_ENABLED
        if isinstance(installed, loss.Loss):
            reason = installed.why_not() or (NOT_CALLED if has_trained and not installed.ran else "")
        fused = isinstance(part_of(model), loss.WithoutLogits)
        reason = _why_not(model) or "" if fused and found == loss.PYTORCHS else reason
        yield model, loss.NAME, reason
        yield model, FUSED, (_why_not(model) or reason) if fused else "logits=False fuses them"


def _sharing(parts: list[Module]) -> Iterator[Finding]:
    if bodies := [x for x in parts if getattr(part_of(x), "shares_prefixes", False)]:
        yield bodies[-1], SHARING, by_token.why_not_shared(bodies[-1]) or basis_of(bodies[-1]).ran


def _others(modules: list[Module], parts: list[Module], known: set[Module]) -> Iterator[Finding]:
    """Whatever else learns or attends."""
    mixers = [x for model in parts for x in mixer.find(model)]
    inside = {x for module in mixers for x in module.modules()}
    yield from ((module, mixer.NAME, NO_KERNEL) for module in mixers if module not in known)
    for module in (x for x in modules if x not in known and x not in inside):
        name = type(module).__name__
        if isinstance(module, torch.nn.Embedding):
            yield module, "embedding", NO_KERNEL
        elif name.endswith("Attention") and not any(asks_for_attention(type(x)) for x in module.modules()):
            yield module, "attention", "it does not call Transformers' attention interface"
        elif list(module.parameters(recurse=False)) and module not in parts:
            yield module, "router" if "Router" in name else name, NO_KERNEL
