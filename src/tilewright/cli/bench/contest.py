"""One row of the benchmark: how it is declared, checked and measured."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli import timing
from tilewright.core.dispatch import as_chip, forget_plans

OURS = "tilewright"
WITH_LOGITS = "tilewright with logits"  # This contender is timed like a peer, but no ratio is taken against it.
LARGEST_ERROR = 2e-2  # relative to the reference, in norm; bfloat16 alone costs a few 1e-3 for each rounding

Prepare = Callable[[], Callable[[], Any]]  # does what is not timed, and returns what is


@dataclass(frozen=True)
class Contest:
    flop: float  # This is 0 where only the time counts.
    ours: Prepare
    peers: dict[str, Prepare]
    clock: Literal["gpu", "host", "wall"] = "gpu"  # the time that the ratio is of
    memory: dict[str, Callable[[], int]] = field(default_factory=dict)  # measurements in bytes, where a row has any
    checked: Prepare | None = None  # what is compared with the reference, if not `ours` itself
    remark: Callable[[], str] = str
    backend: str | None = None  # The backend to force, if the row is about one.
    chip: str | None = None  # The chip whose code a newer GPU is to run in place of its own.
    rounds: int = 12
    repeats: int = 0  # The calls in a round, where their number must not follow the clock.
    warm_up: int = 0  # Each contender first makes this many more calls, where they differ and a peer compiles for some.
    close: Callable[[], None] = lambda: None  # This ends what the row has started, such as a peer's process.


@dataclass
class Result:
    name: str
    flop: float
    error: float
    milliseconds: dict[str, float] = field(default_factory=dict)  # on the row's clock
    clock: str = "gpu"
    gpu_milliseconds: dict[str, float] = field(default_factory=dict)
    host_milliseconds: dict[str, float] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # peers that are not installed, or were left out
    refused: dict[str, str] = field(default_factory=dict)
    memory_bytes: dict[str, int] = field(default_factory=dict)
    remark: str = ""

    @property
    def accurate(self) -> bool:
        return self.error <= LARGEST_ERROR

    @property
    def fastest_peer(self) -> str | None:
        return min(self.milliseconds.keys() - {OURS, WITH_LOGITS}, key=self.milliseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed over the fastest peer's."""
        return None if self.fastest_peer is None else self.milliseconds[self.fastest_peer] / self.milliseconds[OURS]


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def forward(function: Callable[..., Any], *inputs: Any, **options: Any) -> Prepare:
    return lambda: functools.partial(function, *inputs, **options)


def backward(function: Callable[..., Any], inputs: Sequence[Tensor], grad: Tensor | Sequence[Tensor]) -> Prepare:
    def prepare() -> Callable[[], Any]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return functools.partial(torch.autograd.grad, function(*leaves), leaves, grad, retain_graph=True)

    return prepare


def both_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Prepare:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def relative_error(prepare: Prepare) -> float:
    def results() -> list[Tensor]:
        torch.manual_seed(1)
        returned = prepare()()
        return [x.detach() for x in (returned if isinstance(returned, tuple) else (returned,))]

    ours = results()
    with tw.backend("reference"):
        expected = results()
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    errors = torch.stack([norm(x - y) / norm(y) for x, y in zip(ours, expected, strict=True)])
    return errors.nan_to_num(torch.inf).max().item()


def kept_bytes(run: Callable[[], Tensor]) -> int:
    """What stays allocated after a forward pass, besides its result."""
    before = torch.cuda.memory_allocated()
    out = run()
    return torch.cuda.memory_allocated() - before - out.nbytes


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most that a call adds to what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def running_as(chip: str | None) -> contextlib.AbstractContextManager[None]:
    return as_chip(chip) if chip and torch.cuda.get_device_capability()[0] > 8 else contextlib.nullcontext()


def measure(name: str, build: Callable[[], Contest], backend: str | None = None, without: Sequence[str] = ()) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_plans()  # After an earlier row's rehearsal, a standby could be timed in place of the fastest kernel.
    gc.collect()  # This frees the last row's memory.
    contest = build()
    backend = contest.backend or backend
    forced = tw.backend(backend) if backend else contextlib.nullcontext()
    with contextlib.closing(contest), running_as(contest.chip), forced:
        result = Result(name, contest.flop, relative_error(contest.checked or contest.ours))
        if not result.accurate:
            return result
        calls = {OURS: contest.ours()} | _peers_that_run(contest, result, without)
        for call in [*calls.values()] * contest.warm_up:
            call()
        times = timing.side_by_side(calls, rounds=contest.rounds, repeats=contest.repeats)
        result.clock, result.gpu_milliseconds = contest.clock, {who: x.device for who, x in times.items()}
        result.host_milliseconds = {who: x.host for who, x in times.items()}
        result.milliseconds = result.host_milliseconds if contest.clock == "host" else result.gpu_milliseconds
        if contest.clock == "wall" and times[OURS].host < timing.ROUND_MS:  # a longer call had no head start anyway
            result.milliseconds = {who: x.device for who, x in timing.side_by_side(calls, wall=True).items()}
        absent = [*result.refused, *result.missing]
        result.memory_bytes = {who: read() for who, read in contest.memory.items() if who not in absent}
        result.remark = contest.remark()
    return result


def _peers_that_run(contest: Contest, result: Result, without: Sequence[str]) -> dict[str, Callable[[], Any]]:
    calls = {}
    for peer, prepare in contest.peers.items():
        if peer.partition(",")[0] in without:
            result.missing.append(peer)
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # a refusal is reported, so its warnings add nothing
                (call := prepare())()
            calls[peer] = call
        except ModuleNotFoundError:
            result.missing.append(peer)
        except Exception as refusal:  # a peer may refuse in any way, and the row is still worth having
            result.refused[peer] = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
    return calls
