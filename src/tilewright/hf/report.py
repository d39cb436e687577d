"""`explain`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from tilewright.hf import layers, models
from tilewright.hf.parts import loss, mlp, part_of
from tilewright.hf.source import asks_for_attention

NOT_ENABLED = "it was not enabled"


class Row(NamedTuple):
    part: str
    modules: int  # how many
    runs_on: str  # "tilewright", "PyTorch", or "both"
    reason: str  # empty for "tilewright"


class Report(tuple[Row, ...]):
    """Its rows, which print as a table."""

    def __repr__(self) -> str:
        cells = [("part", "count", "runs on", "why not tilewright"), *[tuple(map(str, row)) for row in self]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def explain(model: Module) -> Report:
    """What would run each kind of part in a half-precision training step, as the model is now.

    Printed, it is a table: the kind of part, how many there are, what runs them, and why if that is not tilewright.
    """
    modules = models.modules_of(model)[0]
    counts = Counter([*_interfaces(modules), *_parts(modules), *_losses(modules)])
    rows = [Row(part, count, _runner(reason), reason or "") for (part, reason), count in counts.items()]
    return Report(sorted(rows, key=lambda row: [x.part for x in rows].index(row.part)))


def _runner(reason: str | None) -> str:
    return "tilewright" if not reason else "both" if reason.startswith(mlp.ONLY_THE_GATE) else "PyTorch"


def _interfaces(modules: list[Any]) -> Iterator[tuple[str, str | None]]:
    for module in modules:
        for part in ["attention"] * asks_for_attention(type(module)) + ["experts"] * models.has_experts_backend(module):
            attribute = "_attn_implementation" if part == "attention" else "_experts_implementation"
            name = getattr(getattr(module, "config", None), attribute, None)
            yield part, None if str(name).startswith(models.NAME) else f'its backend is "{name}"'


def _parts(modules: list[Module]) -> Iterator[tuple[str, str | None]]:
    unswitched = layers.recognise([module for module in modules if part_of(module) is None])
    for module, kind in layers.candidates(modules):
        if module in unswitched:
            yield kind.NAME, found if isinstance(found := unswitched[module], str) else NOT_ENABLED
        else:
            yield kind.NAME, _wrapped(module) or part_of(module).why_not(module)


def _wrapped(module: Module) -> str | None:
    """Accelerate keeps the `forward` that it found, and calls that."""
    own = vars(module).get("_old_forward", vars(module).get("forward"))
    return None if own is None or getattr(own, "__func__", None) is type(module).forward else "its forward was replaced"


def _losses(modules: list[Module]) -> Iterator[tuple[str, str | None]]:
    for model, found in layers.recognise_losses(modules).items():
        installed = vars(model).get("_loss_function") is found
        yield loss.NAME, found if isinstance(found, str) else None if installed else NOT_ENABLED
        part = part_of(model)
        yield "output layer with loss", part.why_not(model) if part else "logits=False fuses them"
