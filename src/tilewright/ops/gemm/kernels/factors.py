"""What is done to the thin matrices of adapters between their GEMMs. A third stride leads to the next expert's."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common.elements import at
from tilewright.ops.common.ragged import Ragged
from tilewright.ops.gemm import problem
from tilewright.ops.gemm.kernels.scales import BLOCK, rounded, scale_and_inverse
from tilewright.ops.gemm.kernels.thin import Config
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Function, Int, Pointer

SPLIT_RANKS = problem.BLOCK // 4


class Parts(NamedTuple):
    run: Function
    config: Config
    parts: Pointer  # [number, m, config.columns]
    number: Int
    groups: Ragged | None  # With these, each expert adds up the parts of its own tiles.
    out: Strided  # [m, n]
    m: Int
    n: Int
    scale: Float
    adds: Int  # Whether the rounded sum is added to what `out` holds.


class Placed(NamedTuple):
    """A matrix that is copied into a larger one of zeros, from a column on."""

    run: Function
    config: Config
    source: Strided | None
    source_shape: tuple[Int, Int]
    first: Int
    out: Strided
    m: Int
    n: Int


@dataclass(frozen=True)
class Side:
    is_b: bool
    ranks: int = SPLIT_RANKS


class Split(NamedTuple):
    run: Function
    config: Side
    source: Strided  # [m, n]
    m: Int
    n: Int
    codes: Pointer  # These two are contiguous, and laid out as `Scaled` says.
    scales: Pointer


@triton.jit
def tile_of(program: tl.tensor, m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's expert, and its tile's index down and across that one's matrix."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    return (program // across // down).to(tl.int64), program // across % down, program % across


@triton.jit
def add_parts(p: Parts, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    expert, down, _ = tile_of(program, p.m, 1, CONFIG.rows, 1)
    rows, columns = down * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.columns)[None, :]
    start, end, total = 0, p.number, tl.zeros([CONFIG.rows, CONFIG.columns], p.parts.dtype.element_ty)
    if given(p.groups):
        start, end = tl.load(p.groups.first_tiles + expert), tl.load(p.groups.first_tiles + expert + 1)
    for first in range(start, end, 8):
        for i in tl.static_range(8):  # This keeps eight loads in flight.
            places = p.parts + ((first + i) * p.m.to(tl.int64) + rows) * CONFIG.columns + columns
            total += tl.load(places, (first + i < end) & (rows < p.m), other=0.0)
    places, inside = at(p.out, rows, columns) + expert * p.out.strides[2], (rows < p.m) & (columns < p.n)
    before = tl.load(places, inside & (p.adds != 0), other=0.0)
    own = (total * p.scale).to(before.dtype)
    tl.store(places, (before.to(total.dtype) + own.to(total.dtype)).to(before.dtype), inside)


@triton.jit
def place(p: Placed, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    expert, down, across = tile_of(program, p.m, p.n, CONFIG.rows, CONFIG.columns)
    rows = down * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
    columns = across * CONFIG.columns + tl.arange(0, CONFIG.columns)[None, :]
    values = tl.zeros([CONFIG.rows, CONFIG.columns], p.out.pointer.dtype.element_ty)
    if given(p.source):
        inside = (rows < p.source_shape[0]) & (columns >= p.first) & (columns - p.first < p.source_shape[1])
        places = at(p.source, rows, columns - p.first) + expert * p.source.strides[2]
        values = tl.load(places, inside, other=0.0).to(values.dtype)
    tl.store(at(p.out, rows, columns) + expert * p.out.strides[2], values, (rows < p.m) & (columns < p.n))


@triton.jit
def split(p: Split, program: tl.tensor, programs: tl.tensor, SIDE: tl.constexpr) -> None:
    """Lets an FP8 main loop multiply thin operands as accurately as bfloat16 would.

    Each element is the sum of a high E4M3 and a low one. A block holds 32 ranks four times over, as high, low, high,
    low in A and as high, high, low, low in B, so that one step sums all four products.
    """
    expert, down, block = tile_of(program, p.m, p.n, BLOCK, SIDE.ranks)
    rows, columns = down * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK)[None, :]
    ranks, blocks = block * SIDE.ranks + columns % SIDE.ranks, tl.cdiv(p.n, SIDE.ranks)
    places = at(p.source, rows[:, None], ranks) + expert * p.source.strides[2]
    values = tl.load(places, (rows[:, None] < p.m) & (ranks < p.n), other=0.0).to(tl.float32)
    amax = tl.max(tl.abs(values), 1)
    if SIDE.is_b:  # Like a weight, it has one scale for the tile.
        amax = tl.zeros_like(amax) + tl.max(amax, 0)
    scale, inverse = scale_and_inverse(amax)
    values *= inverse[:, None]
    is_low = columns // (SIDE.ranks * (2 if SIDE.is_b else 1)) % 2 == 1
    codes = rounded(tl.where(is_low, values - rounded(values).to(tl.float32), values))
    tl.store(p.codes + ((expert * p.m + rows[:, None]) * blocks + block) * BLOCK + columns, codes, rows[:, None] < p.m)
    tl.store(p.scales + (expert * blocks + block) * p.m + rows, scale, rows < p.m)
