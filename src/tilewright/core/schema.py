"""Between an operation's two named tuples, of tensors and of options, and the flat arguments of its schema."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.saved_programs import ARGUMENTS, SAVED_AS

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[bool, ...]: "bool[]",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
    tuple[Tensor, ...]: "Tensor[]",
}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}


def _gradients_in(hint: Any) -> Any:
    """A family's `Gradients`, if the hint names them."""
    return typing.get_origin(hint) if hasattr(typing.get_origin(hint), "_fields") else None


class Schema:
    """An operation's signature for PyTorch.

    It follows from the annotations of `run`: every field of its tensors, and then every field of its options.

    Tensors that hold a forward pass's `inputs` travel as one list. So do gradients, of which only the needed ones are
    returned. A function that returns nothing writes to `out`. An operation that saved programs call has the arguments
    that they pass, and its other fields take their defaults.
    """

    def __init__(self, name: str, run: Callable[..., Any]) -> None:
        self.tensors, self.options, self.returns = typing.get_type_hints(run).values()
        self._hints = typing.get_type_hints(self.tensors) | typing.get_type_hints(self.options)
        self._needs, self._returns_gradients = _gradients_in(self._hints.get("needs_grad")), _gradients_in(self.returns)
        every = (*(["tensors"] if "inputs" in self.tensors._fields else self.tensors._fields), *self.options._fields)
        self._required, self._optional = (x.split() for x in ARGUMENTS.get(name, " ".join(every)).partition("|")[::2])
        self.names = self._required + self._optional

    def __str__(self) -> str:
        types = {name: _TYPES.get(hint) for name, hint in self._hints.items()}
        types |= {"tensors": "Tensor?[]", "needs_grad": "bool[]"}
        if self.returns is type(None):
            types["out"] = "Tensor(a!)"
        defaults = self.tensors._field_defaults | self.options._field_defaults
        declared = {name: f"{types[name]} {SAVED_AS.get(name, name)}" for name in self.names}
        listed = [declared[name] for name in self._required]
        listed += [f"{declared[name]}={[] if defaults[name] == () else defaults[name]!r}" for name in self._optional]
        if self._returns_gradients or self.returns == list[Tensor]:
            return f"({', '.join(listed)}) -> Tensor[]"
        several = f"({', '.join(['Tensor'] * len(typing.get_args(self.returns)))})"
        return f"({', '.join(listed)}) -> {'Tensor' if self.returns is Tensor else several}"

    def flat(self, tensors: Any, options: Any) -> list[Any]:
        """`torch.compile` traces this."""
        values = []
        for name in self.names:
            value = tensors if name == "tensors" else getattr(tensors if name in tensors._fields else options, name)
            values.append(list(extras.leaves(value)) if isinstance(value, tuple) else value)
        return values

    def grouped(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """The dispatcher drops the last values if they are the defaults."""
        given = {name: tuple(x) if isinstance(x, list) else x for name, x in zip(self.names, values, strict=False)}
        if self._needs and "needs_grad" in given:
            given["needs_grad"] = extras.by_name(self._needs, given["needs_grad"])
        options = self.options(**{name: given[name] for name in self.options._fields if name in given})
        if "tensors" in given:
            return extras.from_leaves(self.tensors, given["tensors"]), options
        return self.tensors(**{name: given[name] for name in self.tensors._fields if name in given}), options

    def flat_results(self, results: Any, options: Any) -> Any:
        """A schema cannot return `None` in place of a tensor, so a result that was not asked for is an empty one."""
        if self._returns_gradients:
            return [
                x for x, needed in zip(extras.leaves(results), extras.leaves(options.needs_grad), strict=True) if needed
            ]
        if not isinstance(results, tuple):
            return results
        return tuple(results[0].new_empty(0) if x is None else x for x in results)

    def grouped_results(self, results: Any, options: Any) -> Any:
        if not self._returns_gradients:
            return results
        found = iter(results)
        return extras.by_name(self._needs, [next(found) if x else None for x in extras.leaves(options.needs_grad)])
