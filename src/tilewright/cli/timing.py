"""Times several GPU callables fairly."""

import random
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name")
WARM_UP_SECONDS = 0.33


def device_milliseconds(call: Call, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # gives the GPU work while the host runs ahead
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def host_milliseconds(call: Call, repeats: int) -> float:
    repeats = min(repeats, 500)  # more could fill the launch queue, and so time the GPU
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) * 1e3 / repeats


def side_by_side(
    calls: dict[Name, Call],
    clock: Callable[[Call, int], float] = device_milliseconds,
    rounds: int = 12,
    round_ms: float = 10.0,
) -> dict[Name, float]:
    """Mean milliseconds per call, leaving out each one's fastest and slowest round.

    A rested GPU runs faster until it reaches its power limit, which would favour whoever goes first. So the first
    third of a second is thrown away, and the calls take turns in shuffled orders, each run forwards and backwards.
    """
    for call in calls.values():
        call()
    repeats = {name: max(1, int(round_ms / clock(call, 2))) for name, call in calls.items()}
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        for name, call in calls.items():
            clock(call, repeats[name])
    times: dict[Name, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds // 2):
        order = shuffler.sample(list(calls), len(calls))
        for name in order + order[::-1]:
            times[name].append(clock(calls[name], repeats[name]))
    return {name: statistics.mean(sorted(values)[1:-1]) for name, values in times.items()}
