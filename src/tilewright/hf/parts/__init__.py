"""The parts of a model that Transformers has no interface for: norms, rotations, MLPs, linear layers and the loss.

Each file here recognises one kind. It first asks `origin` whether the module's code is a library's own, and then tells
that library's forms apart by running it on a small input beside ours. A module that agrees is switched to a `Part`.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import FLOATS
from tilewright.hf.switch import Part, attach


class Kind(Protocol):
    """A file here."""

    NAME: str

    def is_candidate(self, module: Module, /) -> bool: ...

    def recognise(self, module: Any, /) -> Part | str:
        """The part, or why there is none."""


def _unpickled(kind: type[Module]) -> Module:
    """Pickles of format 1 make each switched module with this."""
    attach(module := object.__new__(kind))
    return module


def is_ordinary(x: object) -> bool:
    """Whether it is a plain float tensor, which is neither quantized nor sharded."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.dtype in FLOATS  # type: ignore[attr-defined]


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The one tensor of a call that has nothing else."""
    return args[0] if len(args) == 1 and not kwargs and is_ordinary(args[0]) and args[0].ndim else None


def cache_in(keywords: dict[str, Any]) -> Any:
    """Releases of Transformers name it in two ways."""
    return keywords.get("past_key_values") if keywords.get("cache") is None else keywords["cache"]


def tensors_of(module: Module) -> dict[str, Tensor]:
    """The tensors that it holds itself. FSDP1 and `DataParallel` turn a module's parameters into plain attributes."""
    tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
    return {name: x for table in tables for name, x in table.items() if isinstance(x, Tensor)}


def tensors_in(*modules: Module) -> Iterator[Tensor]:
    """The tensors that these modules and their descendants hold."""
    return (x for module in modules for child in module.modules() for x in tensors_of(child).values())


def shape_of(weight: Tensor) -> torch.Size:
    """DeepSpeed's ZeRO-3 leaves a weight empty until its module runs."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))
