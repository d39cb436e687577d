"""Named tuples of tensors or gradients as flat rows, and the options that travel in them by name.

Score terms and epilogue steps are such *extras*, so that adding one changes no schema. A family's `Tensors` ends with
`extras`, and its `Options` has `extra_names` and `extra_numbers`. The names are those of the tensors and then those of
the numbers. The tensors of a backward pass end with the forward pass's, as `inputs`.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T", bound=tuple[Any, ...])
O = TypeVar("O", bound=tuple[Any, ...])  # noqa: E741
G = TypeVar("G")  # A family's `Gradients` holds tensors, or for each whether it is needed.


def attach(tensors: Any, options: Any, extras: dict[str, Tensor | float | None]) -> tuple[Any, Any]:
    """An extra that is `None` is left out."""
    given = {name: x for name, x in extras.items() if x is not None}
    if not given:
        return tensors, options
    held = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    numbers = {name: x for name, x in given.items() if not isinstance(x, Tensor)}
    return (
        tensors._replace(extras=tuple(held.values()) or None),
        options._replace(extra_names=" ".join([*held, *numbers]), extra_numbers=tuple(numbers.values())),
    )


def named(tensors: Any, options: Any) -> dict[str, Any]:
    return dict(zip(options.extra_names.split(), (*(tensors.extras or ()), *options.extra_numbers), strict=True))


def leaves(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The tensors in a row. Only the last field may be a tuple itself."""
    return (*tensors[:-1], *leaves(tensors[-1])) if tensors and isinstance(tensors[-1], tuple) else tensors


def from_leaves(kind: Any, row: Sequence[Tensor | None]) -> Any:
    count = len(kind._fields) - 1
    last = kind._fields[-1]
    if last == "inputs":
        return kind(*row[:count], from_leaves(kind.__annotations__[last], row[count:]))
    if last != "extras" or len(row) <= count or row[count] is None:
        return kind(*row)
    return kind(*row[:count], tuple(row[count:]))


def names_of(kind: Any) -> tuple[str, ...]:
    """The names of this tuple's leaves. One name stands for all the extras."""
    last = kind._fields[-1]
    return (*kind._fields[:-1], *names_of(kind.__annotations__[last])) if last == "inputs" else kind._fields


def by_name(kind: Any, row: Sequence[Any]) -> Any:
    """A family's `Gradients`, from its leaves."""
    count = len(kind._fields) - 1
    return kind(*row[:count], tuple(row[count:])) if kind._fields[-1] == "extras" else kind(*row)
