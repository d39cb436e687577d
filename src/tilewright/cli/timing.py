"""Times several GPU callables fairly, and the host apart from the GPU."""

import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from tilewright.runtime.torch_compat import keep_gpu_busy

Call = Callable[[], object]
Name = TypeVar("Name")
WARM_UP_SECONDS = 0.33
ROUND_MS, LONG_MS = 10.0, 50.0
MOST_AHEAD = 64  # More calls than this could fill the queue of launches, and the host would wait for the GPU.
CYCLES_PER_MILLISECOND = 2e6  # No GPU's clock is faster than this.


class Times(NamedTuple):
    """The milliseconds that one call takes."""

    device: float
    host: float


def timed(call: Call, repeats: int, head_start: float = 0.0, lead_in: bool = True, tries: int = 3) -> Times:
    """Times one round of calls.

    With a `head_start`, in milliseconds, the GPU finds all the launches waiting, and never waits for the host.

    If the host was slower than that allowed for, the round is run again with a longer one.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if head_start:
        keep_gpu_busy(int(head_start * CYCLES_PER_MILLISECOND))
    if lead_in:
        call()
    start.record()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    host = (time.perf_counter() - began) * 1e3
    end.record()
    caught_up = head_start > 0 and start.query()
    end.synchronize()
    if caught_up and tries > 1:
        return timed(call, repeats, max(2 * head_start, 1.5 * host), lead_in, tries - 1)
    return Times(float(start.elapsed_time(end)) / repeats, host / repeats)


def side_by_side(
    calls: dict[Name, Call], wall: bool = False, rounds: int = 12, round_ms: float = ROUND_MS, repeats: int = 0
) -> dict[Name, Times]:
    """The means, without each call's fastest and slowest round. With `wall`, the host gets no head start.

    A rested GPU runs faster until it reaches its power limit, which would favour whoever goes first. So the first
    third of a second is thrown away, and the calls take turns in shuffled orders, each run forwards and backwards.
    With `repeats`, nothing follows the clock, so several processes make the same calls.
    """
    for call in calls.values():
        call()
    warm = 0.0 if repeats else time.perf_counter() + WARM_UP_SECONDS
    plans = {name: (repeats, 0.0, True) if repeats else _plan(call, wall, round_ms) for name, call in calls.items()}
    while time.perf_counter() < warm:
        for name, call in calls.items():
            timed(call, *plans[name])
    times: dict[Name, list[Times]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds // 2):
        order = shuffler.sample(list(calls), len(calls))
        for name in order + order[::-1]:
            times[name].append(timed(calls[name], *plans[name]))
    return {
        name: Times(*(statistics.mean(sorted(x)[1:-1]) for x in zip(*found, strict=True)))
        for name, found in times.items()
    }


def _plan(call: Call, wall: bool, round_ms: float) -> tuple[int, float, bool]:
    """The repeats in a round, the head start if the host might not keep up, and whether a call must lead in."""
    if timed(call, 1, lead_in=False).device > LONG_MS:
        return 1, 0.0, False
    first = timed(call, 2)
    repeats = max(1, int(round_ms / first.device))
    if wall or first.host < first.device / 2 or first.host > round_ms:
        return repeats, 0.0, True
    repeats = min(repeats, MOST_AHEAD)
    return repeats, 1.5 * (repeats + 1) * first.host, True
