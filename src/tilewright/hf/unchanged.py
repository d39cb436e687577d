"""Tells in a few microseconds for each layer that nothing inside a module has changed."""

import inspect
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from tilewright.hf.origin import code_of
from tilewright.runtime.torch_compat import HOOK_TABLES, dict_version, hook_tables

ALWAYS = {"training", "forward", "_tilewright_part"}  # These matter whether or not a module's code reads them.
# These say which of its adapters a layer of PEFT's applies, and how.
OF_PEFT = {"_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "lora_variant"}
MOST_STATES = 8


def inside(module: Module) -> Iterator[Module]:
    """Its descendants. `modules()` also works out their names, which takes several times as long."""
    found = list(module._modules.values())
    for child in found:
        if child is not None:
            found += child._modules.values()
            yield child


class Unchanged:
    """Holds the code, children, parameters and hooks of a module's descendants, and the settings that their code reads.

    All comparisons are by identity, in loops that run in C. It does not hold the module itself, which would then
    outlive its last user.

    Trainers flip flags in every step, such as the training mode, or whether adapters apply. That is no change here, but
    each state of the flags has `findings` of its own.
    """

    def __init__(self, module: Module) -> None:
        self.findings: dict[Any, Any] = {}  # For the caller to fill in. They are those of the flags' present state.
        self.flipped = frozenset[int]()
        self.states = {self.flipped: self.findings}
        self.modules = list(inside(module))
        self.kinds = list(map(type, self.modules))
        codes = {kind: code_of(kind, "forward") for kind in self.kinds}
        self.codes = list(codes.items())
        whole: list[dict[Any, Any]] = [module._modules, *hook_tables()]  # Every entry of these counts.
        self.lists: list[list[Any]] = []
        self.hooks: list[dict[int, Any]] = []
        places, unhooked, called, configs = [], [], [], {}
        for child in self.modules:
            own = vars(child)
            if type(child).forward is Module.forward:  # It is a container, and is never called.
                whole.append(child._modules)
                continue
            read = (codes[type(child)].names | ALWAYS) & own.keys()
            if type(child).__module__.startswith("peft."):
                read |= OF_PEFT & own.keys()
                whole += [own[name] for name in read if type(own[name]) is dict]
            places += [(own, name) for name in read] + [(own, name) for name in HOOK_TABLES if own[name]]
            unhooked += [(own, name) for name in HOOK_TABLES if not own[name]]
            whole += filter(None, (child._modules, child._parameters))
            self.hooks += filter(None, map(own.get, HOOK_TABLES))
            called.append(own)
            self.lists += [own[name] for name in read if type(own[name]) is list]
            configs[id(own.get("config"))] = getattr(own.get("config"), "__dict__", {})
        whole += configs.values()
        self.lists += [x for config in configs.values() for x in config.values() if type(x) is list]
        places += [(table, name) for table in whole + self.hooks for name in table]
        self.sized = [*whole, *called]
        self.sizes, self.hook_counts = list(map(len, self.sized)), list(map(len, self.hooks))
        self.hook_codes = list(map(_codes_in, self.hooks))
        self.contents = [list(x) for x in self.lists]
        self.places, self.unhooked = (list(zip(*x, strict=True)) or [(), ()] for x in (places, unhooked))
        self.values = list(map(dict.get, *self.places))
        self.filled = list(filter(None, self.sized + self.hooks))
        self.versions: list[int] | None = None  # These two are from the last time that all entries held.
        self.empty: list[Any] = []

    def holds(self) -> bool:
        if list(map(type, self.modules)) != self.kinds:
            return False
        versions = list(map(dict_version, self.filled))
        if versions != self.versions or any(self.empty):
            if not self._entries_hold():
                return False
            self.versions = versions
            self.empty = [*itertools.filterfalse(None, self.sized), *map(dict.get, *self.unhooked)]
        return self.lists == self.contents and all([code.stands(kind) for kind, code in self.codes])

    def _entries_hold(self) -> bool:
        """Looking entries up takes several times as long as reading their tables' versions, since no cache has them."""
        if list(map(len, self.sized)) != self.sizes or any(map(dict.get, *self.unhooked)):
            return False
        if list(map(len, self.hooks)) != self.hook_counts and not self._has_only_repeated_hooks():
            return False
        return all(map(operator.is_, map(dict.get, *self.places), self.values)) or self._follows_flags()

    def _has_only_repeated_hooks(self) -> bool:
        """Transformers gives the embeddings one more of the same each time that checkpointing is turned on."""
        tables = zip(self.hooks, self.hook_counts, self.hook_codes, strict=True)
        return all(_codes_in(table) == codes for table, count, codes in tables if len(table) != count)

    def _follows_flags(self) -> bool:
        """If nothing but flags has changed, it goes over to their new state."""
        now = list(map(dict.get, *self.places))
        changed = frozenset(itertools.compress(itertools.count(), map(operator.is_not, now, self.values)))
        if len(self.states) > MOST_STATES or not all(type(now[i]) is type(self.values[i]) is bool for i in changed):
            return False
        self.values = now
        self.flipped ^= changed
        self.findings = self.states.setdefault(self.flipped, {})
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module starts without one."""
        return type(None), ()


def _codes_in(hooks: dict[int, Any]) -> set[int]:
    """A wrapper's code does not tell what it runs."""
    return {id(x.__code__ if inspect.isfunction(x) and not hasattr(x, "__wrapped__") else x) for x in hooks.values()}
