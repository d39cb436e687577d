"""Tells in a few microseconds for each layer that nothing inside a module has changed."""

import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module

from tilewright.hf.origin import code_of
from tilewright.runtime.torch_compat import HOOK_TABLES, dict_version, hook_tables

ALWAYS = {"training", "forward", "_tilewright_part"}  # These matter whether or not a module's code reads them.
# These say which of its adapters a layer of PEFT's applies, and how.
OF_PEFT = {"_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "lora_variant"}
MOST_STATES = 8


def inside(module: Module) -> Iterator[Module]:
    """Yields a module's descendants. `modules()` also works out their names, which takes several times as long."""
    found = list(module._modules.values())
    for child in found:
        if child is not None:
            found += child._modules.values()
            yield child


class _Entries:
    """Some or all of a table's entries, as they were."""

    def __init__(self, table: dict[Any, Any], names: Iterable[Any] | None = None) -> None:
        self.table, self.size = table, len(table)
        self.values = {name: table[name] for name in (table if names is None else names)}

    def flipped(self) -> tuple[Any, ...] | None:
        """The flags that differ now, or `None` if anything else does."""
        now = self.table.get
        names = tuple([name for name, value in self.values.items() if now(name) is not value])
        are_flags = all([type(now(name)) is type(self.values[name]) is bool for name in names])
        return names if are_flags and self._has_nothing_new() else None

    def _has_nothing_new(self) -> bool:
        return len(self.table) == self.size


class _Hooks(_Entries):
    def _has_nothing_new(self) -> bool:
        """Transformers gives the embeddings one more of the same each time that checkpointing is turned on."""
        return _codes_in(self.table) == _codes_in(self.values)


class Unchanged:
    """Holds the code, children, parameters and hooks of a module's descendants, and the settings that their code reads.

    It compares the versions of the tables that hold these, in loops that run in C, and looks only into those that have
    changed. It does not hold the module itself, which would then outlive its last user.

    Trainers flip flags in every step, such as the training mode, or whether adapters apply. That is no change here, but
    each state of the flags has `findings` of its own.
    """

    def __init__(self, module: Module) -> None:
        self.findings: dict[Any, Any] = {}  # For the caller to fill in. They are those of the flags' present state.
        self.flipped: dict[int, tuple[Any, ...]] = {}  # By the index of their table.
        self.states = {frozenset[Any](): self.findings}
        self.modules = list(inside(module))
        self.kinds = list(map(type, self.modules))
        codes = {kind: code_of(kind, "forward") for kind in self.kinds}
        bindings = {(x, name): value for code in codes.values() for x, name, value in code.bindings}
        bindings |= {(kind, name): method for kind, code in codes.items() for name, method in code.methods.items()}
        self.holders, self.names = [x for x, _ in bindings], [name for _, name in bindings]
        self.bound = list(bindings.values())
        whole: list[dict[Any, Any]] = [module._modules, *hook_tables()]  # Every entry of these counts.
        hooks, self.entries, configs = [], list[_Entries](), {}
        for child in self.modules:
            own = vars(child)
            if type(child).forward is Module.forward:  # It is a container, and is never called.
                whole.append(child._modules)
                continue
            read = (codes[type(child)].names | ALWAYS) & own.keys()
            if type(child).__module__.startswith("peft."):
                read |= OF_PEFT & own.keys()
                whole += [own[name] for name in read if type(own[name]) is dict]
            self.entries.append(_Entries(own, [*read, *HOOK_TABLES]))
            whole += filter(None, (child._modules, child._parameters))
            hooks += [own[name] for name in HOOK_TABLES]
            configs[id(own.get("config"))] = getattr(own.get("config"), "__dict__", {})
        whole += configs.values()
        self.entries += [*map(_Entries, filter(None, whole)), *map(_Hooks, filter(None, hooks))]
        self.empty = list(itertools.filterfalse(None, whole + hooks))
        self.tables = [x.table for x in self.entries]
        self.versions = list(map(dict_version, self.tables))
        self.lists = [x for entries in self.entries for x in entries.values.values() if type(x) is list]
        self.contents = [list(x) for x in self.lists]
        self.touched = [*self.modules, *self.tables, *self.empty]

    def holds(self) -> bool:
        self.touched.copy()  # A step has driven them all out of the CPU's caches. So tight a loop fetches many at once.
        if list(map(type, self.modules)) != self.kinds or any(self.empty):
            return False
        if (versions := list(map(dict_version, self.tables))) != self.versions and not self._follows_flags(versions):
            return False
        bound = map(getattr, self.holders, self.names, itertools.repeat(None))
        return self.lists == self.contents and all(map(operator.is_, bound, self.bound))

    def _follows_flags(self, versions: list[int]) -> bool:
        """Goes over to the flags' new state, if nothing else has changed. It returns whether that was so."""
        changed = itertools.compress(itertools.count(), map(operator.ne, versions, self.versions))
        flipped = self.flipped | {index: self.entries[index].flipped() for index in changed}
        if None in flipped.values() or len(self.states) > MOST_STATES:
            return False
        self.versions, self.flipped = versions, {index: names for index, names in flipped.items() if names}
        self.findings = self.states.setdefault(frozenset(self.flipped.items()), {})
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module starts without one."""
        return type(None), ()


def _codes_in(hooks: dict[int, Any]) -> set[int]:
    """A wrapper's code does not tell what it runs."""
    return {id(x.__code__ if inspect.isfunction(x) and not hasattr(x, "__wrapped__") else x) for x in hooks.values()}
