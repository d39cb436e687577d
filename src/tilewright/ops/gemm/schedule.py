"""Chooses a product's tile shape and its split of K, from each shape's measured speed and the waves of tiles.

Every configuration sums over K in the same order, so only a split can change a result's bits.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core import tuning
from tilewright.core.integers import cdiv
from tilewright.core.target import Target
from tilewright.ops.gemm.problem import Product

BANDS = (1, 4, 8, 16, 22, 32)
PANELS = 8  # of a sparse product's dense operand, walked side by side
PREFERENCE = 1.03  # for each earlier, larger shape: its lighter traffic pays more on long runs than tuning can see
LEAST_STEPS = 4  # in a part, when the split is ours to choose
PART_BYTES_PER_MICROSECOND = 2.5e6
REDUCTION_MICROSECONDS = 3.0


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    tflops: float  # on a large product; only the ratios matter much
    band: int = 16  # tile rows that are walked together, so that concurrent tiles share operands in L2


class Split(NamedTuple):
    """K in `parts` parts of `steps` main-loop steps, the last of which may be shorter.

    One part per tile seldom fills the GPU evenly. So only the first `whole` tiles keep their last part in one piece;
    for the others it is cut into `pieces`, which go to the programs that had a short part.
    """

    parts: Any
    steps: Any
    whole: Any
    pieces: Any
    piece_steps: Any

    def items(self, tiles: int) -> int:
        return int((self.parts - 1) * tiles + self.whole + (tiles - self.whole) * self.pieces)


def table_key(backend: str, product: Product) -> str:
    return f"gemm/{backend}/{8 * product.a.element_size()}-bit/{product.layout}"


def configs_for(target: Target, backend: str, product: Product, built_in: Sequence[Config]) -> Sequence[Config]:
    """The built-in configurations, with a tuning table's measurements in place of their defaults."""
    shapes = {(config.rows, config.columns) for config in built_in}

    def parse(record: dict[str, Any]) -> Config:
        config = Config(int(record["rows"]), int(record["columns"]), float(record["tflops"]), int(record["band"]))
        if (config.rows, config.columns) not in shapes or config.band not in BANDS:
            raise ValueError(f"no kernel has {config}")
        return config

    measured = tuning.look_up(target.name, table_key(backend, product), parse) or []
    found = {(config.rows, config.columns): config for config in measured}
    unmeasured = 1e-3 if found else 1.0  # a shape that tuning left out serves only where no other is legal
    return [found.get((c.rows, c.columns)) or dataclasses.replace(c, tflops=c.tflops * unmeasured) for c in built_in]


def block_configs(product: Product, widths: Sequence[int], tflops: float) -> list[Config]:
    """For a sparse product: one block on the sparse side, and the widest of `widths` that the dense side fills."""
    assert product.blocks is not None
    size, dense = product.blocks.size, product.m if product.source == "sparse_b" else product.n
    width = next((width for width in widths if width <= dense), widths[-1])
    rows, columns = {"sparse_a": (size, width), "sparse_b": (width, size), "sparse_out": (size, size)}[product.source]
    return [
        Config(
            rows,
            columns,
            tflops * min(rows, columns) / 128,
            16 if product.source == "sparse_out" else min(PANELS, cdiv(dense, width)),
        )
    ]


def tile_count(product: Product, config: Config) -> int:
    """For ragged rows this is an estimate: on average, each group ends in half a tile."""
    row_tiles = cdiv(product.m, config.rows)
    if product.blocks and product.blocks.work is not None:
        across = row_tiles if product.source == "sparse_b" else cdiv(product.n, config.columns)
        return product.out.shape[0] * product.blocks.work.shape[0] * across
    if product.source == "ragged_rows":
        row_tiles = min(row_tiles + product.b.shape[1] // 2, product.m)
    return product.out.shape[0] * product.out.shape[1] * row_tiles * cdiv(product.n << product.gated, config.columns)


def choose(target: Target, product: Product, configs: Sequence[Config], depth: int) -> tuple[Config, Split | None]:
    steps = cdiv(product.k, depth)
    if product.source == "ragged_depth":
        steps = cdiv(steps, product.out.shape[1])

    def microseconds(choice: tuple[Config, Split | None]) -> float:
        config, split = choice
        tiles, area = tile_count(product, config), config.rows * config.columns
        step = 2 * area * depth * target.multiprocessors / (config.tflops * 1e6)
        if tiles > target.multiprocessors:
            step *= PREFERENCE ** configs.index(config)
        if split is None:
            return cdiv(tiles, target.multiprocessors) * (steps + 1) * step
        longest = cdiv(split.items(tiles), target.multiprocessors) * (split.steps + 1)
        if split.whole < tiles:
            longest = split.steps + 1 if split.parts > 1 else longest - split.steps + split.piece_steps
        moved = 2 * 4 * area * split.items(tiles)
        return float(longest * step + moved / PART_BYTES_PER_MICROSECOND + REDUCTION_MICROSECONDS)

    choices = [
        (config, split)
        for config in configs
        for split in splits(product.split_k, steps, tile_count(product, config), target.multiprocessors)
    ]
    return min(choices, key=microseconds)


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
