"""Whose code a module would run. Only the unmodified code of the libraries that we test against is ever replaced.

A probe can tell a library's few forms apart. It cannot show that unknown code means what ours does on every input.
"""

import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from tilewright.runtime.torch_compat import constant_when_compiled

# `kernels` wraps Transformers' functions, and DeepSpeed's ZeRO-3 puts a leaner `linear` in the place of PyTorch's.
LIBRARIES = ("torch", "transformers", "kernels", "deepspeed.runtime.zero.linear", "re", "inspect")
GETENV = os.getenv  # Transformers' checks call this. Python freezes its module, so it has no file to judge it by.
MEMOIZED = type(functools.cache(int))  # Transformers' checks for optional packages are of this type.


def function_of(x: Any) -> Any:
    """What a method, a partial or a callable object runs."""
    while isinstance(x, (functools.partial, types.MethodType)):
        x = x.func if isinstance(x, functools.partial) else x.__func__
    return type(x).forward if isinstance(x, Module) else x


def comes_from(x: Any, *packages: str) -> bool:
    """Whether a function belongs to one of these packages.

    This goes by the file that holds its code, since `functools.wraps` gives a patch the name of what it replaces.
    """
    function = function_of(x)
    function = function.__wrapped__ if type(function) is MEMOIZED else function
    if inspect.isbuiltin(function) or function is GETENV:
        return True
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in packages))
    return code is not None and code.co_filename.startswith(tuple(x.removesuffix("__init__.py") for x in files))


def hub_kernels_of(kind: type[Module]) -> dict[Any, Any]:
    """The `forward`s from the Hub that Transformers has loaded by default for this class, by their repositories.

    They mean what the class's own does, so they count as Transformers' code. A kernel that a user has chosen does not.
    """
    kernels = sys.modules.get("kernels")
    if kernels is None or (name := getattr(kind, "kernel_layer_name", None)) is None:
        return {}
    from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

    loaded = kernels.use_kernel_forward_from_hub.__globals__.get("_CACHED_LAYER", {})
    by_device = get_kernel_mapping_transformers().get(name, {}).values()
    repositories = [x for entry in by_device for x in (entry.values() if isinstance(entry, dict) else [entry])]
    return {x: loaded[x].forward for x in repositories if x in loaded}


def is_hub_kernel(module: Module, forward: Any) -> bool:
    return isinstance(forward, types.MethodType) and _is_among_hub_kernels(type(module), forward.__func__)


@constant_when_compiled
def _is_among_hub_kernels(kind: type[Module], function: Any) -> bool:
    return function in hub_kernels_of(kind).values()


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


class Code:
    """A function or a class's method, with all that it reaches by name: wrappers, other methods, and globals.

    The search stays within Transformers. What it calls of PyTorch is noted, but not looked into.
    """

    def __init__(self, owner: Any, name: str = "") -> None:
        self.owner, self.name = owner, name
        self.names: set[str] = set()  # every name that the code mentions
        self.methods: dict[str, Any] = {}  # The class's methods, by name.
        self.bindings: list[tuple[Any, str, Any]] = []  # a Python module, a name, and what it held
        self.foreign: str | None = None  # the first function that is no library's
        self._seen: set[int] = set()
        if name:
            self.methods[name] = getattr(owner, name)
        self._follow(self.methods.get(name, owner), inside=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return code_of, (self.owner, self.name)

    def __deepcopy__(self, memo: object) -> "Code":
        return self

    def stands(self, kind: Any = None) -> bool:
        """Whether the names still lead to the same code, also in a class that was derived since."""
        for name, method in self.methods.items():
            if getattr(kind or self.owner, name, None) is not method:
                return False
        for holder, name, value in self.bindings:  # noqa: SIM110
            if getattr(holder, name, None) is not value:
                return False
        return True

    def _follow(self, found: Any, inside: bool = False) -> None:
        if id(function := function_of(found)) in self._seen:
            return
        self._seen.add(id(function))
        if not comes_from(function, *LIBRARIES):
            named = getattr(function, "__code__", None)
            self.foreign = self.foreign or (named.co_qualname if named else type(function).__qualname__)
        elif inspect.isfunction(function) and (inside or comes_from(function, "transformers", "kernels")):
            for wrapped in wrapped_by(function):
                self._follow(wrapped, inside)
            if not hasattr(function, "__wrapped__"):  # a decorator's own helpers compute nothing of the result
                self._follow_names(list(dict.fromkeys(_names_in(function.__code__))), function.__globals__)

    def _follow_names(self, names: list[str], scope: dict[str, Any]) -> None:
        self.names.update(names)
        for name in names if self.name else ():
            if inspect.isfunction(method := getattr(self.owner, name, None)) and not hasattr(Module, name):
                self.methods[name] = method
                self._follow(method)
        holders = [sys.modules.get(scope.get("__name__", ""))]
        # The list grows by the Python modules that the code names, such as `torch.nn.functional`.
        for holder in holders:
            for name, value in [(x, vars(holder)[x]) for x in names if holder and x in vars(holder)]:
                if (holder, name, value) in self.bindings or (holder is not holders[0] and not _is_code(value)):
                    continue
                self.bindings.append((holder, name, value))
                if isinstance(value, types.ModuleType):
                    holders += [value] * (value not in (*holders, inspect))  # The compiler cannot compare inspect's.
                elif _is_code(value):
                    self._follow(value)


def _is_code(value: Any) -> bool:
    """Classes, and objects such as loggers and registries, are neither followed nor judged."""
    is_object = isinstance(value, type) or type(value).__module__ == "typing"
    return isinstance(value, types.ModuleType) or (callable(value) and not is_object)


def wrapped_by(function: Any) -> list[Any]:
    """A decorator names it `__wrapped__`, and `kernels` only holds it in a cell."""
    if hasattr(function, "__wrapped__"):
        return [function.__wrapped__]
    cells = function.__closure__ or () if f"{os.sep}kernels{os.sep}" in function.__code__.co_filename else ()
    return [cell.cell_contents for cell in cells if inspect.isfunction(cell.cell_contents)]


@functools.lru_cache(maxsize=1024)
def _latest(owner: Any, name: str) -> list[Code]:
    return [Code(owner, name)]


def code_of(owner: Any, name: str = "") -> Code:
    """The `Code` of a function, or of a class's method, as it is now."""
    if not (latest := _latest(owner, name))[0].stands():
        latest[0] = Code(owner, name)
    return latest[0]


def why_not_stock(module: Module, name: str = "forward") -> str | None:
    """Why calling this method may run code that is not a library's own."""
    code = code_of(type(module), name)
    own = (vars(module).get(x) for x in code.names | set(code.methods) if x != "forward")
    patch = next((x for x in own if callable(x) and not comes_from(x, *LIBRARIES)), None)
    if foreign := code.foreign or (patch and getattr(patch, "__qualname__", type(patch).__qualname__)):
        return f"it runs {foreign}, which is not Transformers' or PyTorch's own code"
    return None
