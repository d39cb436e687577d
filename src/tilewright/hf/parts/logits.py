"""What the output layer returns while it is to be fused with the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

DEFERRING = "_tilewright_deferring"  # an attribute of the output layer, which is true meanwhile


class Logits:
    """Stands for `cap * tanh(scale * (x @ weight.T + bias))`, or without a `cap` for the part inside.

    It follows what models do between their output layer and their loss. Anything else computes the real logits.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Callable[[Tensor], Tensor]) -> None:
        self.x, self.weight, self.bias, self.layer = x, weight, bias, layer
        self.scale, self.cap = 1.0, 0.0
        self.steps: tuple[Callable[[Tensor], Tensor], ...] = ()
        self.real: Tensor | None = None

    def computed(self) -> Tensor:
        if self.real is None:
            self.real = self.layer(self.x)
            for step in self.steps:
                self.real = step(self.real)
        return self.real

    def _then(self, step: Callable[[Tensor], Tensor], factor: Any = 1.0, capped: bool = False) -> Any:
        if self.real is not None or not isinstance(factor, (int, float)) or factor <= 0 or (capped and self.cap):
            return step(self.computed())
        after = Logits(self.x, self.weight, self.bias, self.layer)
        after.steps = (*self.steps, step)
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

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.computed(), name)


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.computed(), name)(*others)


for _name in "add radd sub rsub rtruediv neg pow matmul lt le gt ge getitem setitem len".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
