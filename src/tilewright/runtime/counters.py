"""The int32 from which a persistent kernel draws its work tiles. It is 0 between kernels: the last draw clears it.

A stream's kernels run in turn, so they share one, and no launch needs a fill. Flags for the programs follow it,
which a kernel must leave cleared too.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tilewright.runtime.torch_compat import is_capturing

SIZE = 512
_runs = itertools.count()


class Null:
    """In place of a tensor that a launch will not use."""

    data_ptr = int


def counter(device: torch.device, stream: int) -> Tensor:
    """A CUDA graph may be replayed on any stream and beside others, so it gets its own."""
    if device.type != "cuda" or is_capturing():
        return torch.zeros(SIZE, dtype=torch.int32, device=device)
    return _of_stream(device, stream)


@functools.cache
def _of_stream(device: torch.device, handle: int) -> Tensor:
    """Made on another thread: `torch.compile` warms a graph up in a memory pool, in which nothing may stay."""

    def allocate(stream: torch.cuda.Stream) -> Tensor:
        with torch.cuda.stream(stream):
            return torch.zeros(SIZE, dtype=torch.int32, device=device)

    with ThreadPoolExecutor(1) as other:
        return other.submit(allocate, torch.cuda.current_stream(device)).result()


def stamp() -> int:
    """An int32 that differs from run to run."""
    return 2**30 + next(_runs) % 2**30
