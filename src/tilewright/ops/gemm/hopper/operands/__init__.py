"""Operands: the ways in which the producer brings a step of A or B into shared memory.

Each file has a host half, `source`, and a device half, the functions that it puts into a `Source`.
"""

from typing import NamedTuple

from tilewright.runtime.types import Function, Int, State


class Source(NamedTuple):
    state: State
    look_ahead: Function  # takes `(state, tile, k, CONFIG)`, and loads what `fetch` will need for the step at `k`
    fetch: Function  # takes `(state, ahead, tile, place, work, stages, slot, SIDE, CONFIG)`; A's side is 0
    tma_bytes: Int  # of a step, which the stage's barrier must expect
    by_threads: bool = False  # whether the producer's threads copy some of it, and each arrives on that barrier
    halved: bool = False  # whether a tile that is not `halved.is_whole` takes half of `tma_bytes`
