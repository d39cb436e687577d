"""Chooses the backend for a call, and keeps its plan for the calls that follow.

There are two caches. Calls of one *kind* differ only in their sizes, strides and numeric options, and share a few
plans. A call whose sizes have been seen as well finds its launches worked out. After a rehearsal, a call does not wait
for the compiler if it has a standby: see `rehearsal`.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import torch

from tilewright.core import backends
from tilewright.core.backends import Explained, Explanation, state, warn_once
from tilewright.core.checks import without_autocast
from tilewright.core.extras import O, T, from_leaves, leaves
from tilewright.core.rehearsal import Rehearsal, Rehearsed, the_workers, wait_for_rehearsed
from tilewright.runtime import contexts
from tilewright.runtime import target as targets
from tilewright.runtime.lengths import value_of
from tilewright.runtime.plan import Bind, Plan, Run, sizes_of

MOST_CALLS, MOST_PLANS = 4096, 64  # An entry remembers this many calls, and each kind of call this many plans.

T_in = TypeVar("T_in", contravariant=True)
O_in = TypeVar("O_in", contravariant=True)
R = TypeVar("R")
C = TypeVar("C")


class ServedBy(NamedTuple):
    """A backend has no kernel for this kind of call, and names the later one that takes it, also if it is forced."""

    backend: str
    reason: str


class Backend(Protocol[T_in, O_in]):
    """A module with kernels. A family adds its functions of `(plan, tensors, options)` to this."""

    def why_not(self, tensors: T_in, options: O_in, /) -> str | ServedBy | None:
        """Says why the backend declines this call, if it does.

        For a backward pass, it gets the forward pass's `inputs`.
        """


B = TypeVar("B", bound=Backend[Any, Any])


class Family(Generic[B]):
    """A family's kernel backends, each as a function that imports it, since that imports Triton."""

    def __init__(
        self, name: str, *, hopper: Callable[[], B], ampere: Callable[[], B], portable: Callable[[], B]
    ) -> None:
        self.name = name
        self.backends = {"hopper": hopper, "ampere": ampere, "portable": portable}

    def entry(
        self,
        reference: Callable[[T, O], R],
        kernels: Callable[[B], Callable[[Plan, T, O], R]],
        check: Callable[[T, O], None] = lambda tensors, options: None,
    ) -> "Entry[T, O, R]":
        """`kernels` picks a backend's function. `check` may refuse sizes, and runs only for those not seen before."""
        return Entry(self, reference, kernels, check)


class Entry(Generic[T, O, R]):
    """One function of a family, on whichever backend serves. The first tensor decides the device."""

    def __init__(
        self,
        family: Family[Any],
        reference: Callable[[T, O], R],
        kernels: Callable[[Any], Callable[[Plan, T, O], R]],
        check: Callable[[T, O], None],
    ) -> None:
        self.family, self._reference, self._kernels, self._check = family, reference, kernels, check
        self._calls: dict[Any, Callable[[Any], R]] = {}
        self._plans: dict[Any, list[_Finished]] = defaultdict(list)
        self._standbys: dict[Any, list[_Finished]] = defaultdict(list)
        self._failures: dict[str, str] = {}  # the backends whose kernels did not build
        self._is_rehearsed = False
        _entries.append(self)

    def __call__(self, tensors: T, options: O) -> R:
        if state.explaining:
            self._check(tensors, options)
            raise Explained(self._choose(tensors, options, tensors[0].device, _built)[1])
        row = leaves(tensors)
        described = [(x.shape, x.stride(), x.dtype, x.data_ptr() & 15) if x is not None else None for x in row]
        key = (options, tensors[0].device, *described)
        run = self._calls.get(key)
        if run is None:
            if len(self._calls) >= MOST_CALLS:
                self._calls.clear()
            run = self._calls[key] = self._bind(tensors, options, key)
        return run(row)

    def _bind(self, tensors: T, options: O, key: tuple[Any, ...]) -> Callable[[Any], R]:
        self._check(tensors, options)
        device = state.rehearsal.device if tensors[0].is_meta else tensors[0].device
        kind = device, *_with_numbers(options, type), *[x and (len(x[0]), *x[2:]) for x in key[2:]]
        if tensors[0].is_meta:
            self._is_rehearsed = True
            rehearsal = state.rehearsal
            if (call := (self, key, rehearsal.of_next_call, rehearsal.of_other_lengths)) not in rehearsal.planned:
                rehearsal.planned[call] = self._rehearse(tensors, options, rehearsal)
            raise Rehearsed(rehearsal.planned[call])
        wait_for_rehearsed()
        plans = self._plans[kind]
        numbers = sizes_of(leaves(tensors)) + _numbers_of(options)
        choose = functools.partial(self._choose, tensors, options, device)
        found = _fitting(plans, numbers, lambda: choose(_ordered if self._is_rehearsed else _built)[0])
        if found and found.awaits():
            standby = _fitting(self._standbys[kind], numbers, lambda: choose(_built_if_cached, is_standby=True)[0])
            if standby:
                return functools.partial(self._for_now, key, found, _on(device, standby.run))
        if found and not found.build():  # The workers have failed, or there is no standby, so this thread compiles.
            plans.remove(found.plan)
            found = _fitting(plans, numbers, lambda: choose(_built)[0], anew=True)
        return _on(device, found.run) if found else functools.partial(self._run_reference, type(tensors), options)

    def _for_now(self, key: Any, best: "_Fitting", standby: Callable[[Any], R], row: Any) -> R:
        if not best.awaits():
            self._calls.pop(key, None)
        return standby(row)

    def _rehearse(self, tensors: T, options: O, rehearsal: Rehearsal) -> R | None:
        """Gives the stand-ins for the results."""
        planned = None

        def order(wanted: list[Any], **settings: Any) -> int:
            nonlocal planned
            if (found := self._choose(tensors, options, rehearsal.device, _with_results, **settings)[0]) is None:
                return 0
            plan, planned = found
            wanted += plan.binaries
            return int(plan.turns)

        if rehearsal.of_next_call:
            order(rehearsal.needed, turn=0)
            the_workers().order(rehearsal.needed)
        if rehearsal.of_other_lengths:
            for turn in range(1, order(rehearsal.later, is_standby=True, turn=0)):
                order(rehearsal.later, is_standby=True, turn=turn)
        return planned

    def _run_reference(self, kind: type[T], options: O, row: Any) -> R:
        with torch.no_grad(), without_autocast(row[0].device):
            return self._reference(from_leaves(kind, row), options)

    def _choose(
        self, tensors: T, options: O, device: torch.device, conclude: Callable[[Plan, R], C], **settings: Any
    ) -> tuple[C | None, Explanation]:
        """What `conclude` makes of a plan with these settings and its results, or `None` for the reference."""
        forced, declined = options.backend, dict[str, str]()  # type: ignore[attr-defined]
        plan, given, chosen = None, None, forced
        for name, load in self.family.backends.items():
            reason: str | ServedBy | None
            if chosen in ("", name):
                reason = backends.why_not_here(name, device, bool(chosen)) or (
                    None if forced else self._failures.get(name)
                )
            else:
                reason = f"{chosen} is forced" if chosen == forced else f"{chosen} takes the call"
            if reason is None:
                if plan is None or given is None:  # All share one, which is held to their reasons to decline too.
                    plan, *given = _standing_in(tensors, options, device, settings)
                with self._surviving_a_failed_build(name, may_fail=name != "portable" and not forced):
                    if (reason := load().why_not(getattr(given[0], "inputs", given[0]), given[1])) is None:
                        found = conclude(plan, self._kernels(load())(plan, *given))
                        return found, Explanation(name, {k: value_of(x) for k, x in plan.config.items()}, declined)
                if reason is None:
                    reason, plan = self._failures[name], None
            if isinstance(reason, ServedBy):
                chosen, reason = reason
            elif chosen == name and forced:
                raise ValueError(f"the {name} backend cannot serve this call: {reason}")
            elif chosen == name:
                chosen = ""
            declined[name] = reason
        if device.type == "cuda" and not forced:
            warn_once(f"tilewright runs its slow reference on the GPU, because {declined['portable']}")
        return None, Explanation("reference", {}, declined)

    @contextlib.contextmanager
    def _surviving_a_failed_build(self, name: str, may_fail: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, (ValueError, OSError, targets.UnknownChip)):  # the user's sizes, folders or tools
                raise
            reason = f"its kernels do not build under Triton {targets.triton_version()}"
            if not may_fail:
                raise BuildError(f"the {name} backend cannot serve this call: {reason}") from error
            self._failures[name] = f"{reason}: {type(error).__name__}"
            _failed.add(name)
            warn_once(f"{failed_build(name)}. `tilewright check` shows the error")


class BuildError(RuntimeError):
    pass


def failed_build(name: str) -> str:
    return (
        f"tilewright's {name} kernels do not build under Triton {targets.triton_version()}, so the portable ones "
        "serve, which run attention at as little as half the speed. Upgrade tilewright, or install a PyTorch "
        f"whose Triton is from {targets.TRITONS[0]} to {targets.TRITONS[-1]}"
    )


_entries: list[Entry[Any, Any, Any]] = []
_failed: set[str] = set()


def failed_backends() -> set[str]:
    """The names of the backends with a kernel that did not build."""
    return _failed


def forget_plans() -> None:
    _failed.clear()
    for entry in _entries:
        for cache in (entry._calls, entry._plans, entry._standbys, entry._failures):
            cache.clear()
        entry._is_rehearsed = False


@contextlib.contextmanager
def as_chip(capability: str) -> Iterator[None]:
    """Inside, and in processes started there, GPUs run the code of a chip with this compute capability."""

    def become(chip: str) -> None:
        os.environ[targets.AS_CHIP] = chip
        targets.target_of.cache_clear()
        forget_plans()

    before = os.environ.get(targets.AS_CHIP, "")
    become(capability)
    try:
        yield
    finally:
        become(before)


def _with_results(plan: Plan, results: R) -> tuple[Plan, R]:
    return plan, results


@dataclass(eq=False)
class _Finished:
    bind: Bind
    ordered: list[Any]  # The workers were asked for these of its kernels, which this process has not built yet.


class _Fitting(NamedTuple):
    plan: _Finished
    run: Run

    def awaits(self) -> bool:
        return bool(self.plan.ordered) and any(map(the_workers().is_pending, self.plan.ordered))

    def build(self) -> bool:
        """Builds the kernels that were ordered, if that is quick."""
        if not all(x.is_cached() for x in self.plan.ordered):
            return False
        while self.plan.ordered:
            self.plan.ordered.pop().build()
        return True


def _fitting(
    plans: list[_Finished], numbers: list[Any], make: Callable[[], _Finished | None], anew: bool = False
) -> _Fitting | None:
    """The first of the plans that fits these sizes, or else a new one, which joins them."""
    for plan in () if anew else plans:
        if run := plan.bind(*numbers):
            return _Fitting(plan, run)
    if (fresh := make()) is None:
        return None
    plans[:] = [fresh, *plans[: MOST_PLANS - 1]]
    return _Fitting(fresh, cast(Run, fresh.bind(*numbers)))


def _built(plan: Plan, results: Any) -> _Finished:
    """Finishes a plan. All its kernels are compiled first, so that it fails before any of it has run."""
    if plan.binaries:
        the_workers().build(plan.binaries)
    return _Finished(plan.finish(results), [])


def _ordered(plan: Plan, results: Any) -> _Finished:
    if all(x.is_cached() for x in plan.binaries):
        return _built(plan, results)
    the_workers().order(plan.binaries)
    return _Finished(plan.finish(results), list(plan.binaries))


def _built_if_cached(plan: Plan, results: Any) -> _Finished | None:
    return _built(plan, results) if all(x.is_cached() for x in plan.binaries) else None


def _on(device: torch.device, run: Any) -> Callable[[Any], Any]:
    return functools.partial(contexts.on_gpu, device.index, run) if device.type == "cuda" else lambda row: run(*row)


def _standing_in(tensors: Any, options: Any, device: torch.device, settings: dict[str, Any]) -> tuple[Plan, Any, Any]:
    target = targets.target_of(device)
    assert target is not None
    plan = Plan(target, leaves(tensors), _numbers_of(options), **settings)
    numbers = iter(plan.numbers)
    traced = _with_numbers(options, lambda _: next(numbers))
    return plan, from_leaves(type(tensors), plan.inputs), type(options)(*traced)


def _with_numbers(options: tuple[Any, ...], replace: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The options with each number replaced, also inside tuples. A plan takes those numbers as its inputs."""
    replaced = []
    for x in options:
        replaced.append(replace(x) if type(x) in (int, float) else _with_numbers(x, replace) if type(x) is tuple else x)
    return tuple(replaced)


def _numbers_of(options: tuple[Any, ...]) -> list[Any]:
    numbers: list[Any] = []
    _with_numbers(options, numbers.append)
    return numbers
