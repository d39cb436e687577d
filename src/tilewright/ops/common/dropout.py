"""Dropout's masks, as hashes of a seed and an element's place, so that every pass and every tiling sees the same."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.runtime.types import Int, Pointer


class Dropout(NamedTuple):
    """What a kernel needs to draw a matrix's dropout mask."""

    seed: Pointer
    stream: Int  # Masks that share a seed differ in this.
    drop_below: Int  # The rate, as a share of 2^31.


def dropout_of(rate: float, seed: Pointer, stream: int) -> Dropout | None:
    return Dropout(seed, stream, int(rate * 2**31)) if rate else None


@triton.jit
def scramble(x: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    x = (x.to(tl.uint32) + first_key) * 0x7FEB352D
    x = (x ^ (x >> 15) ^ second_key) * 0x5BD1E995
    return x ^ (x >> 16)


@triton.jit
def kept(dropout: Dropout, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The top bits of the product of an odd random word for the row and one for the column, as in attention."""
    seed = tl.load(dropout.seed)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first, second = scramble(dropout.stream, high, low + 2), scramble(dropout.stream, low + 3, high)
    words = (scramble(rows, first, second) | 1) * (scramble(columns, second, first + 1) | 1)
    return words >= dropout.drop_below.to(tl.uint32) * 2
