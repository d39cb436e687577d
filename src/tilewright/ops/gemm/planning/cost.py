"""The cost model of a launch: it plays out the waves of each tile shape and work decomposition.

Times are in microseconds.

It runs for each new count of tiles or steps, on plain integers: a product's *sizes* are its steps, its `split_k`, and
for each shape the first three fields of `Tiles`.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ops.gemm.planning import waves
from tilewright.ops.gemm.schedulers.decompositions import Decomposition, HalfTiles, SplitK, StreamK, Supported, splits
from tilewright.runtime.integers import cdiv

# Each earlier, larger shape is preferred by this much. Its lighter traffic pays more on real products than tuning can
# see.
PREFERENCE = 1.01
PART_BYTES_PER_MICROSECOND = 2.5e6
REDUCTION_MICROSECONDS = 5.0
FIXUP_MICROSECONDS, DRIFT = 8.0, 1.02
MOST_STREAMED_STEPS = 2**23  # All tiles together may have this many steps, so that the shares' bounds fit 32 bits.
HALF_TIME = 0.56  # A half tile takes at least this share of a whole tile's time.
LAUNCH_MICROSECONDS = 4.0  # This much passes between a kernel's last product and the next kernel's first.
LONGEST_SHARED_MICROSECONDS = 1500
FIELDS = 7  # A decomposition is `HalfTiles.tiles`, `StreamK.spare` and a `SplitK`, with zeros for what it is not.


class Options(NamedTuple):
    sms: int
    block_k: int
    supported: Supported
    shapes: tuple[tuple[int, int], ...]
    tflops: tuple[tuple[float, ...], ...]  # The rate of each product with each shape.


class Tiles(NamedTuple):
    """A product in one tile shape."""

    total: int
    short: int  # This many of the tiles lie at the result's edge, and have rows in only one half.
    last_group: int  # The last raster group's height. One tile in this many there is short, if any is.
    rows: int
    columns: int
    steps: int
    step_time: float
    split_k: int


class Schedule(NamedTuple):
    sms: waves.Sms
    fields: tuple[int, ...]  # the shape's index, and then each product's `FIELDS`
    overhead: float = 0.0

    def then(self, tiles: Tiles, decomposition: Decomposition) -> "Schedule":
        found = work_tiles(decomposition, tiles, waves.total(self.sms))
        runs = [waves.Run(count, (steps + 1) * tiles.step_time) for count, steps in found if count]
        halved = decomposition.tiles if isinstance(decomposition, HalfTiles) else 0
        spare = decomposition.spare if isinstance(decomposition, StreamK) else 0
        fields = *self.fields, halved, spare, *(decomposition if isinstance(decomposition, SplitK) else (0,) * 5)
        return Schedule(
            functools.reduce(waves.after, runs, self.sms), fields, self.overhead + overhead(decomposition, tiles)
        )

    def cost(self, wasted: float = 1) -> float:
        """The schedule's time, if this share of the last wave's idle time stays unfilled."""
        return self.overhead + wasted * waves.end(self.sms) + (1 - wasted) * waves.mean(self.sms)


def fastest(options: Options, *sizes: tuple[int, ...]) -> tuple[int, ...]:
    return best_schedule(options, *sizes).fields


def better_together(options: Options, *sizes: tuple[int, ...]) -> int:
    """Long products run in turn: programs that drift apart share less in L2, which costs more than a last wave."""
    together = best_schedule(options, *sizes).cost()
    each = (best_schedule(options._replace(tflops=(x,)), y) for x, y in zip(options.tflops, sizes, strict=True))
    apart = sum(x.cost() + LAUNCH_MICROSECONDS for x in each) - LAUNCH_MICROSECONDS
    return together < min(apart, LONGEST_SHARED_MICROSECONDS)


@functools.lru_cache(maxsize=4096)
def best_schedule(options: Options, *sizes: tuple[int, ...]) -> Schedule:
    """Finds the cheapest schedule. To be quick, it carries only a few schedules on from product to product."""
    best = Schedule(((0.0, options.sms),), (), overhead=math.inf)
    for index in range(len(options.shapes)):
        products = [tiles_of(options, index, x[index], y) for x, y in zip(options.tflops, sizes, strict=True)]
        if sum((x.total - x.short / 2) * x.steps * x.step_time for x in products) / options.sms > best.cost():
            continue  # nothing beats perfect balance
        supported = options.supported._replace(halves=options.supported.halves_of(options.shapes[index][0]))
        schedules = {Schedule(((0.0, options.sms),), (index,))}
        for tiles in products:
            longer = [x for start in schedules for x in continued(start, tiles, options.sms, supported, index == 0)]
            schedules = {min(longer, key=lambda x: x.cost(wasted)) for wasted in (0, 0.3, 1)}
        best = min(best, *longer, key=Schedule.cost)
    return best


def tiles_of(options: Options, index: int, tflops: float, sizes: tuple[int, ...]) -> Tiles:
    (steps, split_k, *counts), (rows, columns) = sizes, options.shapes[index]
    count, short, last_group = counts[3 * index : 3 * index + 3]
    step_time = 2 * rows * columns * options.block_k * options.sms / (tflops * 1e6) * PREFERENCE**index
    return Tiles(count, short, last_group, rows, columns, steps, step_time, split_k)


def continued(start: Schedule, tiles: Tiles, sms: int, supported: Supported, largest: bool) -> Iterator[Schedule]:
    """Tries each work decomposition of a product.

    An uneven split's bits depend on its tiles. Only the `largest` get one, so that a standby has the kernel for it.
    """
    in_one_piece = tiles.columns.bit_count() == 1  # Parts and shares take a single accumulator.
    for split in splits(tiles.split_k, tiles.steps, tiles.total, sms) if in_one_piece else [None]:
        if split is not None and split.pieces > 1 and not largest:
            continue
        yield (schedule := start.then(tiles, split))
        if split is None and supported.halves:
            lag = waves.mean(schedule.sms) + (1 - HALF_TIME) * tiles.steps * tiles.step_time
            if late := sum(count for free, count in schedule.sms if free > lag):
                between = tiles.short if tiles.last_group == 1 else min(cdiv(late, tiles.last_group - 1), tiles.short)
                yield start.then(tiles, HalfTiles(min(late + between, tiles.total)))
    partial = tiles.total > sms and tiles.total % sms and 0 < tiles.total * tiles.steps < MOST_STREAMED_STEPS
    if supported.streams and in_one_piece and tiles.split_k <= 1 and partial:
        yield start.then(tiles, StreamK(sms, tiles.total % sms))


def work_tiles(decomposition: Decomposition, tiles: Tiles, sms: int) -> list[tuple[int, float]]:
    """The counts and steps of the work tiles, in the order in which they go out.

    Each costs about one step more than its own.

    Under stream-K the programs drift apart along K and share less in L2, which costs about the spare tiles over again,
    and a little on all the others. A half still reads all of B's tile, so many at once are bound by L2.
    """
    count, steps = tiles.total, tiles.steps
    if isinstance(decomposition, StreamK):
        return [(decomposition.shares, (DRIFT * (count + decomposition.spare) * steps + count) / decomposition.shares)]
    if isinstance(decomposition, SplitK):
        last = steps - (decomposition.parts - 1) * decomposition.steps
        pieces = (count - decomposition.whole) * decomposition.pieces
        return [
            (decomposition.whole, last),
            ((decomposition.parts - 1) * count, decomposition.steps),
            (pieces, decomposition.piece_steps),
        ]
    cut = 0 if decomposition is None else decomposition.tiles
    short = tiles.short - min(cdiv(cut, tiles.last_group), tiles.short)  # These are the short tiles that are not cut.
    whole, halves = count - cut - short, 2 * cut - (tiles.short - short)
    traffic = (tiles.rows / 2 + tiles.columns) / (tiles.rows + tiles.columns) * min(halves / sms, 1)
    half = max(HALF_TIME, traffic) * steps
    if tiles.last_group == 1:
        return [(whole, steps), (short + halves, half)]
    return [(short, half), (whole, steps), (halves, half)]


def overhead(decomposition: Decomposition, tiles: Tiles) -> float:
    if isinstance(decomposition, SplitK):
        moved = 2 * 4 * tiles.rows * tiles.columns * decomposition.items(tiles.total)
        return moved / PART_BYTES_PER_MICROSECOND + REDUCTION_MICROSECONDS
    return FIXUP_MICROSECONDS if isinstance(decomposition, StreamK) else 0
