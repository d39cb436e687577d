"""Chooses a product's tile shape and its split of K, from each shape's measured speed and the waves of tiles.

Every tiling sums over K in the same order, and so does stream-K. So only a split can change a result's bits.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core import tuning
from tilewright.ops.gemm.kernels.product import Product
from tilewright.runtime.integers import cdiv
from tilewright.runtime.lengths import computed
from tilewright.runtime.target import Target
from tilewright.runtime.types import Int

BANDS = (1, 4, 8, 16, 22, 32)
PREFERENCE = 1.04  # for each earlier, larger shape: its lighter traffic pays more on real products than tuning can see
LEAST_STEPS = 4  # in a part, when the split is ours to choose
PART_BYTES_PER_MICROSECOND = 2.5e6
REDUCTION_MICROSECONDS = 5.0
TAIL = 0.75  # of a work tile: how long the last program outlasts the mean, when they start at different times
HANDOVER_MICROSECONDS, DRIFT = 10.0, 1.02
MOST_STREAMED_STEPS = 2**23  # of all tiles, so that the shares' bounds take 32 bits


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    tflops: float  # on a large product; only the ratios matter much
    band: int = 16  # tile rows that are walked together, so that concurrent tiles share operands in L2


class Split(NamedTuple):
    """K in `parts` parts of `steps` main-loop steps, the last of which may be shorter.

    One part per tile seldom fills the GPU evenly. So only the first `whole` tiles keep their last part in one piece;
    for the others it is cut into `pieces`, which go to the programs that had a short part.
    """

    parts: Int
    steps: Int
    whole: Int
    pieces: Int
    piece_steps: Int

    def items(self, tiles: int) -> int:
        return (self.parts - 1) * tiles + self.whole + (tiles - self.whole) * self.pieces


class Stream(NamedTuple):
    """See `schedulers.stream_k`."""

    shares: Int  # one for each program
    spare: Int  # the tiles of the last wave


class Overlap(NamedTuple):
    """A product's place among independent ones that fill each other's last waves."""

    follows: bool  # another
    later: Int  # the multiplications of those after it


ALONE = Overlap(False, 0)


def table_key(backend: str, product: Product) -> str:
    return f"gemm/{backend}/{8 * product.a.matrix.element_size()}-bit/{product.layout}"


def tilings_for(target: Target, backend: str, product: Product, built_in: Sequence[Tiling]) -> Sequence[Tiling]:
    """The built-in tilings, with a tuning table's measurements in place of their defaults."""
    shapes = {(tiling.rows, tiling.columns) for tiling in built_in}

    def parse(record: dict[str, Any]) -> Tiling:
        tiling = Tiling(int(record["rows"]), int(record["columns"]), float(record["tflops"]), int(record["band"]))
        if (tiling.rows, tiling.columns) not in shapes or tiling.band not in BANDS:
            raise ValueError(f"no kernel has {tiling}")
        return tiling

    measured = tuning.look_up(target.name, table_key(backend, product), parse) or []
    found = {(tiling.rows, tiling.columns): tiling for tiling in measured}
    unmeasured = 1e-3 if found else 1.0  # a shape that tuning left out serves only where no other is legal
    return [found.get((c.rows, c.columns)) or dataclasses.replace(c, tflops=c.tflops * unmeasured) for c in built_in]


def choose(
    target: Target,
    product: Product,
    tilings: Sequence[Tiling],
    block_k: int,
    streams: bool = False,
    overlap: Overlap = ALONE,
) -> tuple[Tiling, Split | Stream | None]:
    """`streams` says whether the main loop can run this product with stream-K."""
    counts = tuple(product.schedule.tile_count(product, tiling) for tiling in tilings)
    shapes = tuple((int(tiling.rows * tiling.columns), tiling.tflops) for tiling in tilings)
    options = _Options(target.sms, block_k, shapes, streams, overlap.follows)
    sizes = counts, product.schedule.steps(product, block_k), product.schedule.split_k, overlap.later
    index, spare, *split = computed(fastest, options, *sizes)
    return tilings[index], Split(*split) if split[0] else Stream(target.sms, spare) if spare else None


class _Options(NamedTuple):
    sms: int
    block_k: int
    shapes: tuple[tuple[int, float], ...]  # each tiling's elements, and its TFLOP/s
    streams: bool
    follows: bool


@functools.lru_cache(maxsize=4096)
def fastest(options: _Options, counts: tuple[int, ...], steps: int, split_k: int, later: int) -> tuple[int, ...]:
    """The tiling's index, its `Stream`'s spare tiles and the fields of its `Split`, with zeros for what it lacks.

    It runs for each new count of tiles or steps.
    """
    sms, filler = options.sms, 2 * later / (max(tflops for _, tflops in options.shapes) * 1e6)
    best: tuple[float, int, Split | Stream | None] = math.inf, 0, None
    for index, ((area, tflops), tiles) in enumerate(zip(options.shapes, counts, strict=True)):
        step = 2 * area * options.block_k * sms / (tflops * 1e6) * PREFERENCE**index
        if tiles * steps * step / sms > best[0]:  # no split can beat perfect balance
            continue
        ways: list[Split | Stream | None] = [*splits(split_k, steps, tiles, sms)]
        if options.streams and split_k <= 1 and tiles > sms and tiles % sms and 0 < tiles * steps < MOST_STREAMED_STEPS:
            ways.append(Stream(sms, tiles % sms))
        for way in ways if area.bit_count() == 1 else [None]:  # parts and shares take tiles in one piece
            items, length = (way.items(tiles), way.steps) if isinstance(way, Split) else (tiles, steps)
            balanced, time = (tiles * steps + items) / sms * step, makespan(way, tiles, steps, sms) * step
            if options.follows:
                time = max(balanced + TAIL * length * step, length * step)
            if (time := max(time, balanced + filler) + overhead(way, tiles, area)) < best[0]:
                best = time, index, way
    _, index, way = best
    return index, way.spare if isinstance(way, Stream) else 0, *(way if isinstance(way, Split) else (0,) * 5)


def makespan(way: Split | Stream | None, tiles: int, steps: int, sms: int) -> float:
    """In steps. Each work tile costs about one more than its own.

    Under stream-K the programs drift apart along K and share less in L2, which costs about the spare tiles over again,
    and a little on all the others.
    """
    if way is None:
        return cdiv(tiles, sms) * (steps + 1)
    if isinstance(way, Stream):
        return DRIFT * (tiles + way.spare) * steps / sms + cdiv(tiles, sms)
    longest = cdiv(way.items(tiles), sms) * (way.steps + 1)
    if way.whole < tiles:
        return way.steps + 1 if way.parts > 1 else longest - way.steps + way.piece_steps
    return longest


def overhead(way: Split | Stream | None, tiles: int, area: int) -> float:
    """In microseconds."""
    if isinstance(way, Split):
        return 2 * 4 * area * way.items(tiles) / PART_BYTES_PER_MICROSECOND + REDUCTION_MICROSECONDS
    return 0 if way is None else HANDOVER_MICROSECONDS


def splits(split_k: int, steps: int, tiles: int, programs: int) -> Iterator[Split | None]:
    def even(parts: int) -> Split | None:
        length = max(cdiv(steps, parts), 1)
        return Split(cdiv(steps, length), length, tiles, 1, length) if length < steps else None

    if split_k:
        yield even(split_k)
        return
    yield None
    for parts in {2, 3, 4, 5, 6, 7, 8, programs // tiles}:
        if 1 < parts <= steps // LEAST_STEPS and tiles < 2 * programs:
            yield even(parts)
    spare = tiles % programs  # in a last wave that is mostly idle
    if tiles > programs and 0 < spare <= programs // 2 and steps >= 2 * LEAST_STEPS:
        piece_steps = max(cdiv(steps, programs // spare), LEAST_STEPS)
        yield Split(1, steps, tiles - spare, cdiv(steps, piece_steps), piece_steps)
    parts = cdiv(programs, tiles)
    spare = parts * tiles - programs  # last parts that have no program of their own
    if parts > 1 and 0 < spare <= tiles // 2:
        pieces = (tiles - spare) // spare
        length = cdiv(steps * (pieces + 1), parts * (pieces + 1) - 1)
        last = steps - (parts - 1) * length
        if last >= LEAST_STEPS * pieces:
            piece_steps = cdiv(last, pieces)
            yield Split(parts, length, tiles - spare, cdiv(last, piece_steps), piece_steps)
