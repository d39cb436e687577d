"""The int32 from which a persistent kernel draws its work tiles. It is 0 between kernels: the last draw clears it.

A stream's kernels run in turn, so they share one, and no launch needs a fill. Flags for the programs follow it,
which a kernel must leave cleared too. A kernel that overlaps the one before it takes the next of some *spare* ones.
"""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tilewright.runtime.torch_compat import is_capturing

SIZE, SPARES = 512, 63
_runs = itertools.count()


class Null:
    """In place of a tensor that a launch will not use."""

    data_ptr = int


def counter(device: torch.device, stream: int, spare: bool) -> Tensor:
    """A CUDA graph may be replayed on any stream and beside others, so it gets its own."""
    if device.type != "cuda" or is_capturing():
        return torch.zeros(SIZE, dtype=torch.int32, device=device)
    shared, spares = _of_stream(device, stream)
    return next(spares) if spare else shared


@functools.cache
def _of_stream(device: torch.device, handle: int) -> tuple[Tensor, Iterator[Tensor]]:
    """Made on another thread: `torch.compile` warms a graph up in a memory pool, in which nothing may stay."""

    def allocate(stream: torch.cuda.Stream) -> tuple[Tensor, Iterator[Tensor]]:
        with torch.cuda.stream(stream):
            shared, *spares = torch.zeros(1 + SPARES, SIZE, dtype=torch.int32, device=device)
        return shared, itertools.cycle(spares)

    with ThreadPoolExecutor(1) as other:
        return other.submit(allocate, torch.cuda.current_stream(device)).result()


def stamp() -> int:
    """An int32 that differs from run to run."""
    return 2**30 + next(_runs) % 2**30
