"""Options that travel by name, so that adding one changes no schema: score terms and epilogue steps.

A family's `Tensors` ends with `extras`, and its `Options` has `extra_names` and `extra_numbers`. The names are those of
the tensors and then those of the numbers.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T", bound=tuple[Any, ...])
O = TypeVar("O", bound=tuple[Any, ...])  # noqa: E741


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


def leaves(tensors: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """The tensors in a row, with the extras last."""
    return (*tensors[:-1], *tensors[-1]) if type(tensors[-1]) is tuple else tensors


def from_leaves(kind: Any, row: Sequence[Tensor | None]) -> Any:
    count = len(kind._fields) - 1
    if len(row) <= count or kind._fields[-1] != "extras" or row[count] is None:
        return kind(*row)
    return kind(*row[:count], tuple(row[count:]))
