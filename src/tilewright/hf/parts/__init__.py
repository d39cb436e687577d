"""The parts of a model that Transformers has no interface for: norms, rotations, MLPs, linear layers and the loss.

Each file here recognises one kind, by running it on a small input beside our form of it. A module that agrees is
*switched*: it gets a `Part`, and a subclass of its own class, with the same name, whose `forward` asks that part.
A `forward` set on the instance would be simpler, but `DataParallel`'s replicas would all call the first module's.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import FLOATS

PART = "_tilewright_part"
Stock = Callable[..., Any]  # the module's own `forward`


class Part(Protocol):
    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `stock` for whatever it cannot do: a module may gain hooks or adapters at any time."""

    def why_not(self, module: Any, /) -> str | None:
        """Why a training step would not run all of it on tilewright now."""


class Kind(Protocol):
    """A file here."""

    NAME: str

    def is_candidate(self, module: Module, /) -> bool: ...

    def recognise(self, module: Any, /) -> Part | str:
        """The part, or why there is none."""


def part_of(module: Module) -> Any:
    return module.__dict__.get(PART)


def stock_class(module: Module) -> Any:
    return type(module).__base__ if "stock_forward" in vars(type(module)) else type(module)


def stock_forward(module: Module) -> Any:
    return getattr(type(module), "stock_forward", type(module).forward)


def switch(module: Module, part: Part) -> None:
    if not hasattr(type(module), "stock_forward"):
        module.__class__ = _switched(stock_class(module))
    vars(module)[PART] = part


def switch_back(module: Module) -> None:
    """FSDP may have derived a class from ours since. That one stays, and calls the stock `forward`."""
    if vars(module).pop(PART, None) is not None:
        module.__class__ = stock_class(module)


@functools.cache
def _switched(stock: Any) -> type[Module]:
    @functools.wraps(stock.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        part, own = part_of(self), functools.partial(stock.forward, self)
        return own(*args, **kwargs) if part is None else part.run(self, own, *args, **kwargs)

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not kind:
            return stock.__reduce_ex__(self, protocol)
        return _unpickled, (stock,), self.__getstate__()

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    methods = {"forward": forward, "stock_forward": stock.forward, "__reduce_ex__": reduce}
    kind: type[Module] = type(stock)(stock.__name__, (stock,), names | methods)
    return kind


def _unpickled(stock: Any) -> Module:
    return object.__new__(_switched(stock))


def is_ordinary(x: object) -> bool:
    """Not quantized, and not sharded."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.dtype in FLOATS  # type: ignore[attr-defined]


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The one tensor of a call that has nothing else."""
    return args[0] if len(args) == 1 and not kwargs and is_ordinary(args[0]) and args[0].ndim else None
