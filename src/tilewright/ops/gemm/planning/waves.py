"""When work tiles end, if each SM takes the next as soon as it is free."""

import heapq
from typing import NamedTuple

Sms = tuple[tuple[float, int], ...]  # Each entry is a time, and the number of SMs that become free then.


class Run(NamedTuple):
    """Work tiles that take equally long."""

    tiles: int
    time: float


def after(sms: Sms, run: Run) -> Sms:
    rounds = max(int(run.tiles / total(sms) - (end(sms) - mean(sms)) / run.time), 0)
    waiting = sorted((free + rounds * run.time, count) for free, count in sms)
    left = run.tiles - rounds * total(sms)
    while left:  # This places only the tiles that even out the SMs, and the last wave.
        free, count = waiting[0]
        taken = min(count, left)
        heapq.heapreplace(waiting, (free + run.time, taken))
        if taken < count:
            heapq.heappush(waiting, (free, count - taken))
        left -= taken
    return tuple(waiting)


def total(sms: Sms) -> int:
    return sum(count for _, count in sms)


def end(sms: Sms) -> float:
    return max(sms)[0]


def mean(sms: Sms) -> float:
    return sum(free * count for free, count in sms) / total(sms)
