"""Runs a library's own code with some of its global functions exchanged for ours. Nobody else sees the exchange."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.hf.origin import function_of, wrapped_by


def with_globals(function: Any, names: dict[str, Any]) -> types.FunctionType:
    """A copy that sees other values for these globals."""
    return _copy(function, scope_of(function, names), function.__closure__)


def scope_of(function: Any, names: dict[str, Any]) -> dict[str, Any]:
    """The function's globals as they are now, with these names given other values."""
    scope: dict[str, Any] = function.__globals__ | names
    del scope["__name__"]  # or PyTorch 2.11's compiler would look the names up in the module of that name
    return scope


def rebound(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """The same behind decorators, each of whose wrappers gets a copy of what it wraps."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return with_globals(function, names)
    stock, ours = types.CellType(inner), types.CellType(rebound(inner, names))
    return _copy(
        function, function.__globals__, tuple(ours if cell == stock else cell for cell in function.__closure__ or ())
    )


def _copy(function: Any, scope: dict[str, Any], cells: tuple[types.CellType, ...] | None) -> types.FunctionType:
    """Copies a function.

    The copy gets a code object of its own, since the compiler files its work under that, for one set of globals.
    """
    copy = types.FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def undecorated(function: Any) -> Any:
    """The function behind all its wrappers.

    With the `kernels` package installed, Transformers makes modules of some functions.
    """
    function = function_of(function)
    while inspect.isfunction(function) and (inner := wrapped_by(function)):
        function = inner[0]
    return function


def called_by(function: Any) -> dict[str, Any]:
    """The global functions that it names, by those names."""
    function = undecorated(function)
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: x for name, x in named.items() if inspect.isfunction(undecorated(x))}


@contextlib.contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives this one object another value for an attribute or a method, for a while."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)
