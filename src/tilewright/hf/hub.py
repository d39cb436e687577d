"""Keeps a model's parts switched while Transformers gives it kernels from the Hub.

`from_pretrained` does that by default, and it is done again whenever the training mode changes. Each time, the modules
that could have such a kernel lose the `forward` that they had, even on a device for which there is none.
"""

import weakref
from typing import Any

from torch.nn import Module

from tilewright.hf.switch import take_back

METHODS = ("set_use_kernels", "reset_kernels")


class Keeper:
    """Takes the place of one of those methods of a model."""

    def __init__(self, model: Module, method: str) -> None:
        self.model: Any = weakref.ref(model)  # The reference is weak because the model holds this object.
        self.method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return Keeper, (self.model(), self.method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        try:
            return getattr(type(model), self.method)(model, *args, **kwargs)
        finally:
            for module in model.modules():
                take_back(module)


def install(model: Module) -> None:
    for method in METHODS:
        if hasattr(model, method):
            vars(model).setdefault(method, Keeper(model, method))


def remove(model: Module) -> None:
    for method in METHODS:
        if isinstance(vars(model).get(method), Keeper):
            del vars(model)[method]
