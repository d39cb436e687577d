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
from tilewright.ops.gemm.kernels import waves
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
HANDOVER_MICROSECONDS, DRIFT = 10.0, 1.02
MOST_STREAMED_STEPS = 2**23  # of all tiles, so that the shares' bounds take 32 bits
FIELDS = 7  # of a `_Candidate`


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


Way = Split | Stream | None


class Choice(NamedTuple):
    tiling: Tiling
    way: Way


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


def choose(target: Target, product: Product, tilings: Sequence[Tiling], block_k: int, streams: bool = False) -> Choice:
    """`streams` says whether the main loop can run this product with stream-K."""
    return choose_chain(target, [product], [tilings], block_k, streams)[0]


def choose_chain(
    target: Target, chain: Sequence[Product], tilings: Sequence[Sequence[Tiling]], block_k: int, streams: bool = False
) -> list[Choice]:
    """For products that each start on the SMs which the one before has left."""
    shapes = tuple(tuple((int(x.rows * x.columns), x.tflops) for x in each) for each in tilings)
    sizes = [
        (x.schedule.steps(x, block_k), x.schedule.split_k, *(x.schedule.tile_count(x, tiling) for tiling in each))
        for x, each in zip(chain, tilings, strict=True)
    ]
    found, choices = computed(fastest, _Options(target.sms, block_k, shapes, streams), *sizes), []
    for i, each in enumerate(tilings):
        index, spare, *split = found[FIELDS * i : FIELDS * (i + 1)]
        choices.append(Choice(each[index], Split(*split) if split[0] else Stream(target.sms, spare) if spare else None))
    return choices


class _Options(NamedTuple):
    sms: int
    block_k: int
    shapes: tuple[tuple[tuple[int, float], ...], ...]  # for each product: each tiling's elements, and its TFLOP/s
    streams: bool


class _Candidate(NamedTuple):
    """Times are in microseconds."""

    runs: list[waves.Run]
    overhead: float
    fields: tuple[int, ...]  # the tiling's index, its `Stream`'s spare tiles and its `Split`; zeros for what it lacks


class _Schedule(NamedTuple):
    sms: waves.Sms
    overhead: float = 0.0
    fields: tuple[int, ...] = ()

    def then(self, candidate: _Candidate) -> "_Schedule":
        sms = functools.reduce(waves.after, candidate.runs, self.sms)
        return _Schedule(sms, self.overhead + candidate.overhead, self.fields + candidate.fields)

    def cost(self, wasted: float) -> float:
        """If this share of the last wave's idle time stays unfilled."""
        return self.overhead + wasted * waves.end(self.sms) + (1 - wasted) * waves.mean(self.sms)


@functools.lru_cache(maxsize=4096)
def fastest(options: _Options, *sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The `fields` of each product. It runs for each new count of tiles or steps, so few schedules are carried on."""
    schedules = {_Schedule(((0.0, options.sms),))}
    for shapes, (steps, split_k, *counts) in zip(options.shapes, sizes, strict=True):
        found = list(candidates(options, shapes, steps, split_k, counts))
        longer = [schedule.then(candidate) for schedule in schedules for candidate in found]
        schedules = {min(longer, key=lambda x: x.cost(wasted)) for wasted in (0, 0.3, 1)}
    return min(longer, key=lambda x: x.cost(1)).fields


def candidates(
    options: _Options, shapes: Sequence[tuple[int, float]], steps: int, split_k: int, counts: Sequence[int]
) -> Iterator[_Candidate]:
    sms, surely_by = options.sms, math.inf
    for index, ((area, tflops), tiles) in enumerate(zip(shapes, counts, strict=True)):
        step = 2 * area * options.block_k * sms / (tflops * 1e6) * PREFERENCE**index
        if tiles * steps * step / sms > surely_by:  # no split can beat perfect balance
            continue
        surely_by = min(surely_by, (tiles / sms + 1) * (steps + 1) * step) if split_k <= 1 else surely_by
        ways: list[Way] = [*splits(split_k, steps, tiles, sms)]
        if options.streams and split_k <= 1 and tiles > sms and tiles % sms and 0 < tiles * steps < MOST_STREAMED_STEPS:
            ways.append(Stream(sms, tiles % sms))
        for way in ways if area.bit_count() == 1 else [None]:  # parts and shares take tiles in one piece
            runs = [waves.Run(count, (length + 1) * step) for count, length in work_tiles(way, tiles, steps) if count]
            fields = index, way.spare if isinstance(way, Stream) else 0, *(way if isinstance(way, Split) else (0,) * 5)
            yield _Candidate(runs, overhead(way, tiles, area), fields)


def work_tiles(way: Way, tiles: int, steps: int) -> list[tuple[int, float]]:
    """Their counts and steps, in the order in which they go out. Each costs about one step more than its own.

    Under stream-K the programs drift apart along K and share less in L2, which costs about the spare tiles over again,
    and a little on all the others.
    """
    if way is None:
        return [(tiles, steps)]
    if isinstance(way, Stream):
        return [(way.shares, (DRIFT * (tiles + way.spare) * steps + tiles) / way.shares)]
    last, pieces = steps - (way.parts - 1) * way.steps, (tiles - way.whole) * way.pieces
    return [(way.whole, last), ((way.parts - 1) * tiles, way.steps), (pieces, way.piece_steps)]


def overhead(way: Way, tiles: int, area: int) -> float:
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
