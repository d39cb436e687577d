"""The backends' names, forcing one, and asking which would serve."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import set_multithreading_enabled

from tilewright.runtime import target as targets

BACKENDS = ("hopper", "ampere", "portable", "reference")
AMPERE_LIKE = (8, 12)  # the major compute capabilities whose fastest products are `mma.sync`


class _State(threading.local):
    def __init__(self) -> None:
        self.forced = ""
        self.explaining = False
        self.rehearsal: Any = None
        self.unawaited: tuple[Any, ...] = ()  # The rehearsals whose kernels no call has waited for yet.


state = _State()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a backend for the calls made inside, and for their backward passes wherever those run.

    A call that it cannot serve raises a `ValueError` with the reason. Activation checkpointing makes its calls again
    during `backward`, so with it, call `backward` inside too.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    outer, state.forced = state.forced, name
    try:  # A GPU's backward pass has a thread of its own, where those calls would not find the choice.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else set_multithreading_enabled(False):
            yield
    finally:
        state.forced = outer


def forced_backend() -> str:
    """Empty when the choice is free."""
    return state.forced


@dataclass(frozen=True)
class Explanation:
    """The backend that serves a call, its configuration, and why each faster backend declined."""

    backend: str
    config: dict[str, object]
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}"]
        lines += [f"  {name}: {value}" for name, value in self.config.items()]
        lines += [f"{name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


class Explained(BaseException):
    """Carries the explanation out of the call, before anything is launched."""


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say how `operation(*args, **kwargs)` would run, without running it.

    For a module or a function of your own, this describes the first tilewright operation that it reaches.
    """
    gpus = {x.device.index for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_cuda}
    state.explaining = True
    try:
        with torch.random.fork_rng(list(gpus)), torch.no_grad():
            operation(*args, **kwargs)
    except Explained as found:
        explanation: Explanation = found.args[0]
        return explanation
    finally:
        state.explaining = False
    raise ValueError(f"{operation!r} called no tilewright operation")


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
    if name != "portable" and target.interpreted:
        return "Triton's interpreter cannot run Gluon"
    if name == "hopper" and (target.arch != 90 or torch.version.hip):
        return f"{target.name} is not a Hopper GPU"
    if name == "ampere" and torch.version.hip:
        return f"{target.name} is not an NVIDIA GPU"
    if name == "ampere" and target.arch >= 80 and target.arch // 10 not in AMPERE_LIKE and not forced:
        return f"on {target.name} it runs only when forced"
    if target.interpreted and device.type == "cpu" and not forced:
        return "on the CPU it runs only when forced"
    if target.arch < 80:
        return f"{target.name} is older than compute capability 8.0"
    return None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
