"""Results that are not computed yet, because the part that uses them can fuse that work with its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.runtime.torch_compat import tree_map_only


class Proxy:
    """A module with some of its children exchanged, for one call of its own code. Nothing else sees the exchange, so
    neither another thread nor a user's hook can meet a deferred result."""

    _module: Any = None  # The compiler asks for this before `__init__` has run.

    def __init__(self, module: Module, children: dict[str, Any]) -> None:
        object.__setattr__(self, "_module", module)
        for name, child in children.items():
            object.__setattr__(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self) if self._module is None else self._module.__class__


def proxy_of(layer: Module, children: dict[str, Any]) -> Proxy:
    """Transformers' checkpointing looks for the layer's `forward` on the proxy's own class."""
    return _proxy_with(type(layer).forward)(layer, children)


@functools.lru_cache(maxsize=256)
def _proxy_with(forward: Callable[..., Any]) -> type[Proxy]:
    return type("Proxy", (Proxy,), {"forward": forward})


class Deferred:
    """A subclass follows what models usually do on the way to that part. Anything else computes the real tensor."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.with_gradients = torch.is_grad_enabled()
        self.value: Tensor | None = None

    def computed(self) -> Tensor:
        """Computes the tensor as it would have been, even if its first use is one that needs no gradient."""
        if self.value is None:
            with torch.set_grad_enabled(self.with_gradients):
                self.value = self.compute()
        return self.value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and (loss := args[0].cross_entropy(*args[1:], **kwargs or {})) is not None:
            return loss
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """`F.cross_entropy` of it, if that needs no computing it."""
        return None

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


class Logits(Deferred):
    """`cap * tanh(scale * head(x))`, or without a `cap` the part inside, on its way to the loss."""

    def __init__(self, compute: Callable[[], Tensor], head: Module, x: Tensor, source: "Logits | None" = None) -> None:
        super().__init__(compute)
        self.head, self.x, self.scale, self.cap = head, x, 1.0, 0.0
        self._source = source
        self.labelled: Any = None  # The count of the call's labels, if they can be read.
        self.loss: Callable[..., Tensor | None] | None = None  # It takes logits, and `F.cross_entropy`'s arguments.

    @property
    def source(self) -> "Logits":
        """The one that stands for `head(x)` itself."""
        return self if self._source is None else self._source

    @property
    def device(self) -> torch.device:
        """RoBERTa's code moves its labels there."""
        return self.x.device if self.source.value is None else self.source.value.device

    def _then(self, step: Callable[[Tensor], Tensor], factor: Any = 1.0, capped: bool = False) -> Any:
        if (
            self.source.value is not None
            or not isinstance(factor, (int, float))
            or factor <= 0
            or (capped and self.cap)
        ):
            return step(self.computed())
        after = Logits(lambda: step(self.computed()), self.head, self.x, self.source)
        after.scale, after.cap = (self.scale, self.cap * factor) if self.cap else (self.scale * factor, float(capped))
        return after

    def __mul__(self, other: Any) -> Any:
        return self._then(lambda x: x * other, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then(lambda x: x / other, 1 / other if isinstance(other, (int, float)) else None)

    def tanh(self) -> Any:
        return self._then(torch.tanh, capped=True)

    def view(self, *shape: Any) -> Any:
        """Stays deferred only if the view has a row for each token."""
        if list(shape) != [-1, self.head.out_features]:
            return self.computed().view(*shape)
        return self._then(lambda x: x.flatten(0, -2))

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return self.source.loss(self, *args, **kwargs) if self.source.loss and self.source.value is None else None

    def float(self) -> Any:
        return self._then(lambda x: x.float())

    def contiguous(self) -> Any:
        return self._then(lambda x: x.contiguous())
