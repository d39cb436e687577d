"""Which backend serves a call, and why.

A backend is a module named `hopper`, `portable` or `reference` in a family's package. The first two have
`why_not(target, problem)` and functions `(plan, tensors, options)`; the reference has functions `(tensors, options)`.
"""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.core import target as targets

BACKENDS = ("hopper", "portable", "reference")
MOST_PLANS = 2048


class _State(threading.local):
    def __init__(self) -> None:
        self.forced = ""
        self.explaining = False


_state = _State()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a backend for the calls made inside, and for their backward passes wherever those run.

    A call that it cannot serve raises a `ValueError` with the reason.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    outer, _state.forced = _state.forced, name
    try:
        yield
    finally:
        _state.forced = outer


def forced_backend() -> str:
    """Empty when the choice is free."""
    return _state.forced


@dataclass(frozen=True)
class Explanation:
    """The backend that serves a call, its configuration, and why each faster backend declined."""

    backend: str
    config: dict[str, Any]
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}"]
        lines += [f"  {name}: {value}" for name, value in self.config.items()]
        lines += [f"{name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


class _Explained(BaseException):
    """Carries the explanation out of the call, before anything is launched."""


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say how `operation(*args, **kwargs)` would run, without running it.

    For a module or a function of your own, this describes the first tilewright operation that it reaches.
    """
    gpus = {x.device.index for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_cuda}
    _state.explaining = True
    try:
        with torch.random.fork_rng(list(gpus)), torch.no_grad():
            operation(*args, **kwargs)
    except _Explained as found:
        explanation: Explanation = found.args[0]
        return explanation
    finally:
        _state.explaining = False
    raise ValueError(f"{operation!r} called no tilewright operation")


class _Choice(NamedTuple):
    run: Callable[[Any], Any]
    explanation: Explanation


_choices: dict[Any, _Choice] = {}


def forget_plans() -> None:
    _choices.clear()


class Family:
    """The backends of one package. `problem(tensors, options)` is what their `why_not` judges.

    `check(tensors)` may refuse shapes. It runs only for those that have no plan yet, and so costs later calls nothing.
    """

    def __init__(
        self, package: str, problem: Callable[[Any, Any], Any], check: Callable[[Any], None] = lambda tensors: None
    ) -> None:
        self.package, self.problem, self.check = package, problem, check

    def run(self, function: str, forced: str, tensors: Any, options: Hashable) -> Any:
        """Call a backend's `function` on a named tuple of tensors, the first of which decides the device."""
        described = [x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in tensors]
        key = (self, function, forced, options, tensors[0].device, *described)
        choice = _choices.get(key)
        if choice is None:
            choice = self._choose(function, forced, tensors, options)
            if len(_choices) >= MOST_PLANS:
                _choices.clear()
            _choices[key] = choice
        if _state.explaining:
            raise _Explained(choice.explanation)
        return choice.run(tensors)

    def _choose(self, function: str, forced: str, tensors: Any, options: Hashable) -> _Choice:
        self.check(tensors)
        device = tensors[0].device
        declined: dict[str, str] = {}
        for name in BACKENDS[:2]:
            reason = f"{forced} is forced" if forced not in ("", name) else why_not_here(name, device, bool(forced))
            if reason is None:
                found = self._plan(name, function, tensors, options, may_fail=name == "hopper" and not forced)
                if not isinstance(found, str):
                    return _Choice(found.run, Explanation(name, found.config, declined))
                reason = found
            if forced == name:
                raise ValueError(f"the {name} backend cannot serve this call: {reason}")
            declined[name] = reason
        if device.type == "cuda" and not forced:
            warn_once(f"tilewright runs its slow reference on the GPU, because {declined['portable']}")
        reference = getattr(importlib.import_module(f"{self.package}.reference"), function)

        def run(tensors: Any) -> Any:
            with torch.no_grad(), _without_autocast(device):
                return reference(tensors, options)

        return _Choice(run, Explanation("reference", {}, declined))

    def _plan(self, name: str, function: str, tensors: Any, options: Hashable, may_fail: bool) -> Any:
        """The backend's plan, or its reason to decline."""
        from tilewright.core import plan, triton_compat  # these import Triton

        target = targets.target_of(tensors[0].device)
        assert target is not None
        try:
            module = importlib.import_module(f"{self.package}.{name}")
            if reason := module.why_not(target, self.problem(tensors, options)):
                return reason
            recorded = plan.Plan(target, tensors)
            recorded.finish(getattr(module, function)(recorded, type(tensors)(*recorded.inputs), options))
        except Exception as error:
            if triton_compat.TESTED or not may_fail:
                raise
            reason = f"its Gluon kernels do not build under Triton {triton_compat.VERSION}"
            warn_once(f"tilewright uses the portable backend, because {reason}")
            return f"{reason}: {type(error).__name__}"
        return recorded


def why_not_here(name: str, device: torch.device, forced: bool = True) -> str | None:
    """The reason why a backend can serve no call at all on this device."""
    if name == "reference":
        return None
    if not targets.has_triton():
        return "Triton is not installed"
    target = targets.target_of(device)
    if target is None:
        hint = ", and TRITON_INTERPRET=1 is not set" if name == "portable" and device.type == "cpu" else ""
        return f"the tensors are on {device.type}{hint}"
    if name == "hopper" and target.interpreted:
        return "Triton's interpreter cannot run Gluon"
    if name == "hopper" and (target.arch != 90 or torch.version.hip):
        return f"{target.name} is not a Hopper GPU"
    if target.interpreted and device.type == "cpu" and not forced:
        return "on the CPU it runs only when forced"
    if target.arch < 80:
        return f"{target.name} is older than compute capability 8.0"
    return None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    available = torch.amp.autocast_mode.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if available else contextlib.nullcontext()
