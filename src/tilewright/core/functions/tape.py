"""Notes what a user's function does, at a fraction of the cost of translating it.

The function runs in every call, so whatever it reads from a closure, a global or an attribute is never stale. Equal
tapes give equal programs, so only a new one is played back to the tracer.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.core.functions import tracing
from tilewright.core.functions.scalar import Captured, Traced, refuse
from tilewright.runtime.torch_compat import tree_map_only


class Taped(Traced):
    """An input of the function, or the result of one of its calls."""

    trace: "Tape"

    def __init__(self, tape: "Tape", index: int) -> None:
        self.trace, self.index = tape, index

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "device"):
            return self.trace.look_up(self, name)
        return super().__getattr__(name)


class Tape:
    """The tensors that it meets are added to `tensors`, which the functions of one call share."""

    def __init__(self, name: str, device: torch.device, sizes: tuple[int, ...], tensors: list[Tensor]) -> None:
        self.name, self._device, self._sizes, self._tensors = name, device, sizes, tensors
        self.key: list[Any] = [name, device, sizes]  # everything that the translation can depend on
        self._inputs = 0
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self._result: Any = None

    def record(self, function: Callable[..., Any]) -> None:
        self._inputs = len(tracing.check_function(self.name, function))
        self._result = function(*[Taped(self, index) for index in range(self._inputs)])
        self.key.append(self._described(self._result))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Taped:
        described = [x.index if type(x) is Taped else self._described(x) for x in args]
        self.key.append((name, *described, self._described(tuple(kwargs.items())) if kwargs else None))
        self._calls.append((name, args, kwargs))
        return Taped(self, self._inputs + len(self._calls) - 1)

    def refuse(self, what: str) -> NoReturn:
        refuse(self.name, what)

    def played(self, *inputs: Any) -> Any:
        """The function again, on the tracer's inputs."""
        return self._played(self._result, inputs)

    def look_up(self, value: Taped, name: str) -> Any:
        if not (known := _answers(value.index, name, *self.key)):
            inputs = tracing.inputs_of(self.name, Captured(self._device, self._sizes))
            known.append(getattr(self._played(value, inputs), name))
        return known[0]

    def _played(self, result: Any, inputs: Any) -> Any:
        values = list(inputs)

        def translated(tree: Any) -> Any:
            return tree_map_only(Taped, lambda x: values[x.index], tree)

        for name, args, kwargs in self._calls:
            values.append(inputs[0].trace.call(name, *translated(args), **translated(kwargs)))
        return translated(result)

    def _described(self, x: Any) -> Any:
        """Describes an argument for the tape.

        Only a `Taped` gives an integer. Text keeps apart numbers that are merely equal, such as 1 and 1.0.
        """
        if type(x) is Taped:
            return x.index
        if isinstance(x, Tensor):
            if (slot := next((i for i, known in enumerate(self._tensors) if known is x), None)) is None:
                slot = len(self._tensors)
                self._tensors.append(x)
            return "tensor", slot, x.shape, x.dtype, x.device, x.requires_grad
        return tuple(map(self._described, x)) if isinstance(x, (tuple, list)) else repr(x)


@functools.lru_cache(maxsize=1024)
def _answers(*question: Any) -> list[Any]:
    return []
