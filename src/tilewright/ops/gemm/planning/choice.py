"""Chooses a launch's tile shape and how its tiles are cut, from each shape's measured speed and the `cost` model.

Every tiling sums over K in the same order.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.core import tuning
from tilewright.ops.gemm.matrices import Tiling
from tilewright.ops.gemm.planning import cost
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.schedulers.decompositions import (
    ONLY_SPLIT_K,
    Decomposition,
    HalfTiles,
    SplitK,
    StreamK,
    Supported,
)
from tilewright.runtime.lengths import computed
from tilewright.runtime.plan import Plan
from tilewright.runtime.target import Target

RASTER_GROUPS = (1, 4, 8, 16, 22, 32)


class Choice(NamedTuple):
    tiling: Tiling
    decomposition: Decomposition


def table_key(backend: str, product: Product) -> str:
    return f"gemm/{backend}/{8 * product.dtype.itemsize}-bit/{product.layout}"


def tilings_for(target: Target, backend: str, product: Product, built_in: Sequence[Tiling]) -> Sequence[Tiling]:
    """The built-in tilings, with a tuning table's measurements in place of their defaults."""
    shapes = {(tiling.tile_m, tiling.tile_n) for tiling in built_in}

    def parse(record: dict[str, Any]) -> Tiling:
        tiling = Tiling(int(record["rows"]), int(record["columns"]), float(record["tflops"]), int(record["band"]))
        if (tiling.tile_m, tiling.tile_n) not in shapes or tiling.raster_group not in RASTER_GROUPS:
            raise ValueError(f"no kernel has {tiling}")
        return tiling

    measured = tuning.look_up(target.name, table_key(backend, product), parse) or []
    found = {(tiling.tile_m, tiling.tile_n): tiling for tiling in measured}
    unmeasured = 1e-3 if found else 1.0  # A shape that tuning left out serves only where no other is legal.
    return [found.get((x.tile_m, x.tile_n)) or dataclasses.replace(x, tflops=x.tflops * unmeasured) for x in built_in]


def with_same_bits(tilings: Sequence[Tiling], product: Product, warps_own_rows: bool = False) -> Sequence[Tiling]:
    """Narrows the tilings to those that give the same bits.

    Where the epilogue's sums along a row would depend on the tiling, only the first one that fits is left.

    A step's sums do not if each row lies in one warp, whose lanes then always add in the same order.
    """
    span = product.epilogue.row_sum_span(product.out)
    wide = [x for x in tilings if x.tile_n // product.halves >= span]
    return wide[:1] if product.epilogue.sums_by_tile or (span and not warps_own_rows) else wide


def choose(
    target: Target, product: Product, tilings: Sequence[Tiling], block_k: int, supported: Supported = ONLY_SPLIT_K
) -> Choice:
    return choose_together(target, [product], [tilings], block_k, supported)[0]


def choose_together(
    target: Target, products: Sequence[Product], tilings: Sequence[Sequence[Tiling]], block_k: int, supported: Supported
) -> list[Choice]:
    """Chooses a tiling and a decomposition for each of the products of one launch, whose `tilings` have the same
    shapes.
    """
    index, *found = computed(cost.fastest, *_described(target, products, tilings, block_k, supported))
    choices = []
    for i, each in enumerate(tilings):
        halved, spare, *split = found[cost.FIELDS * i : cost.FIELDS * (i + 1)]
        decomposition: Decomposition = SplitK(*split) if split[0] else StreamK(target.sms, spare) if spare else None
        if decomposition is None and supported.halves_of(each[index].tile_m):
            decomposition = HalfTiles(halved)
        choices.append(Choice(each[index], decomposition))
    return choices


def better_together(
    target: Target, products: Sequence[Product], tilings: Sequence[Sequence[Tiling]], block_k: int, supported: Supported
) -> bool:
    """Whether one launch, with one tile shape, beats one for each product."""
    return bool(computed(cost.better_together, *_described(target, products, tilings, block_k, supported)))


def as_planned(
    plan: Plan, product: Product, chosen: Choice, largest: Tiling, block_k: int, supported: Supported = ONLY_SPLIT_K
) -> Choice:
    """The choice itself, or for a standby one with the same bits in the `largest` tiles."""
    if not plan.is_standby:
        return chosen
    split = chosen.decomposition
    whole = Choice(largest, HalfTiles(0) if supported.halves_of(largest.tile_m) else None)

    def evenly(parts: int, steps: int) -> Choice:
        return Choice(largest, SplitK(parts, steps, product.schedule.tile_count(product, largest), 1, steps))

    own = whole if not isinstance(split, SplitK) else evenly(split.parts, split.steps) if split.pieces == 1 else chosen
    in_parts = [] if product.schedule.split_k == 1 else [evenly(2, product.schedule.steps(product, block_k))]
    return plan.pick(own, [whole, *in_parts])


def _described(
    target: Target, products: Sequence[Product], tilings: Sequence[Sequence[Tiling]], block_k: int, supported: Supported
) -> tuple[Any, ...]:
    """Describes a launch to the cost model: its options, and each product's sizes."""

    def counts(product: Product, tiling: Tiling) -> tuple[int, int, int]:
        tiles = product.schedule.tile_count(product, tiling)
        if not supported.halves_of(tiling.tile_m):
            return tiles, 0, 1
        halves = product.schedule.tile_count(product, dataclasses.replace(tiling, tile_m=tiling.tile_m // 2))
        return tiles, 2 * tiles - halves, (product.schedule.row_tiles(product, tiling) - 1) % tiling.raster_group + 1

    shapes = tuple((int(x.tile_m), int(x.tile_n)) for x in tilings[0])
    options = cost.Options(
        target.sms, block_k, supported, shapes, tuple(tuple(x.tflops for x in each) for each in tilings)
    )
    return options, *(
        (x.schedule.steps(x, block_k), x.schedule.split_k, *(n for tiling in each for n in counts(x, tiling)))
        for x, each in zip(products, tilings, strict=True)
    )
