"""Results that are not computed yet, because the part that uses them can fuse that work with its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.runtime.torch_compat import tree_map_only

_ASKED = "_tilewright_defers"


def ask(module: Module, to_defer: bool) -> None:
    """Its parent does so for the length of one call."""
    object.__setattr__(module, _ASKED, to_defer)


def is_asked(module: Module) -> bool:
    return module.__dict__.get(_ASKED, False)


def forget(module: Module) -> None:
    vars(module).pop(_ASKED, None)


class Deferred:
    """A subclass follows what models usually do on the way to that part. Anything else computes the real tensor."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.value: Tensor | None = None

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = self.compute()
        return self.value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.computed(), name)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.computed(), name)(*others)


for _name in "add radd sub rsub mul rmul truediv rtruediv neg pow matmul lt le gt ge getitem setitem len".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def real(x: Any) -> Any:
    return x.computed() if isinstance(x, Deferred) else x


class Normed(Deferred):
    """An RMS norm of each head of `x`, on its way to a rotation."""

    def __init__(self, compute: Callable[[], Tensor], x: Tensor, norm: tuple[Tensor, float, float]) -> None:
        super().__init__(compute)
        self.x, self.norm = x, norm  # its weight, eps and offset

    def transpose(self, first: int, second: int) -> Any:
        if self.value is not None or (first, second) != (1, 2):
            return self.computed().transpose(first, second)
        return Normed(lambda: self.computed().transpose(1, 2), self.x.transpose(1, 2), self.norm)


class Logits(Deferred):
    """`cap * tanh(scale * (x @ weight.T + bias))`, or without a `cap` the part inside, on its way to the loss."""

    def __init__(self, compute: Callable[[], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(compute)
        self.x, self.weight, self.bias, self.scale, self.cap = x, weight, bias, 1.0, 0.0

    def _then(self, step: Callable[[Tensor], Tensor], factor: Any = 1.0, capped: bool = False) -> Any:
        if self.value is not None or not isinstance(factor, (int, float)) or factor <= 0 or (capped and self.cap):
            return step(self.computed())
        after = Logits(lambda: step(self.computed()), self.x, self.weight, self.bias)
        after.scale, after.cap = (self.scale, self.cap * factor) if self.cap else (self.scale * factor, float(capped))
        return after

    def __mul__(self, other: Any) -> Any:
        return self._then(lambda x: x * other, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then(lambda x: x / other, 1 / other if isinstance(other, (int, float)) else None)

    def tanh(self) -> Any:
        return self._then(torch.tanh, capped=True)

    def float(self) -> Any:
        return self._then(lambda x: x.float())

    def contiguous(self) -> Any:
        return self._then(lambda x: x.contiguous())
