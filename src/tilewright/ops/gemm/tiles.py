"""Tile sources: which part of which product a work item is. Loaders and consumers both ask here."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import ragged
from tilewright.core.arguments import Size
from tilewright.core.integers import cdiv
from tilewright.core.order import in_bands
from tilewright.core.plan import Plan
from tilewright.ops.gemm.problem import GATES, Product
from tilewright.ops.gemm.schedule import Config, Split, tile_count


@dataclass(frozen=True)
class Form:
    """What a GEMM kernel is compiled for."""

    source: str
    rows: int
    columns: int  # of the accumulator
    width: int  # of the result: half of `columns` when gated
    depth: int
    a_transposed: bool
    b_transposed: bool
    function: str  # the activation, or a gate's activation
    halves: int  # 2 if the pre-activation has a gate and a linear half
    half_precision: bool
    accumulate: bool
    block: int  # of a sparse matrix, or 0
    stages: int
    precision: str


def form_of(product: Product, config: Config, depth: int, stages: int) -> Form:
    return Form(
        source=product.source,
        rows=config.rows,
        columns=config.columns,
        width=config.columns >> product.gated,
        depth=depth,
        a_transposed=product.layout[0] == "t",
        b_transposed=product.layout[1] == "t",
        function=GATES.get(product.activation, product.activation),
        halves=1 + (product.activation in GATES),
        half_precision=product.out.element_size() == 2,
        accumulate=product.accumulate,
        block=product.blocks.size if product.blocks else 0,
        stages=stages,
        precision="tf32" if product.tf32 else "ieee",
    )


class Space(NamedTuple):
    """All the work items of a launch."""

    m: Any
    n: Any
    k: Any
    inner_batches: Any
    band: Any
    tiles: Any  # for ragged rows, the most that there can be
    items: Any  # more than `tiles` when K is split
    groups: Any  # Ragged or None
    split: Any  # Split or None
    entries: Any  # of `Blocks`, or None
    work: Any
    work_count: Any


class Tile(NamedTuple):
    outer: Any
    inner: Any  # the batch's second index, or the group
    row: Any
    row_end: Any
    column: Any
    k: Any
    k_end: Any
    steps: Any
    head: Any  # the dense operands' `inner`
    live: Any  # false for the rows past the last offset


def space_of(plan: Plan, product: Product, config: Config, split: Split | None, form: Form) -> Space:
    tiles, groups = tile_count(product, config), None
    if product.offsets is not None:
        by_rows = product.source == "ragged_rows"
        groups = ragged.cut(plan, product.offsets, product.m if by_rows else product.k, form.rows if by_rows else 128)
        if by_rows:
            tiles = ragged.most_tiles(product.m, groups.groups, form.rows) * cdiv(product.n, form.width)
    plan.config |= {"tile": (form.rows, form.columns, form.depth), "stages": form.stages, "layout": product.layout}
    plan.config["split_k"] = split.parts - 1 + split.pieces if split else 1
    m = Size(product.m) if form.a_transposed else product.m
    k = Size(product.k) if not form.a_transposed or form.b_transposed else product.k
    items = split.items(tiles) if split else tiles
    if items >= 2**30:
        raise ValueError(f"this product has {items} tiles, and the limit is 2^30")
    entries, work = product.blocks[1:] if product.blocks else (None, None)
    lists = entries, work, None if work is None else work.shape[0]
    return Space(m, Size(product.n), k, product.out.shape[1], config.band, tiles, items, groups, split, *lists)


@triton.jit
def item_count(space: Space, F: tl.constexpr) -> tl.tensor:
    if F.source == "ragged_rows":
        return ragged.tile_count(space.groups) * tl.cdiv(space.n, F.width)
    else:
        return space.items


@triton.jit
def item_at(space: Space, index: tl.tensor, F: tl.constexpr) -> Tile:
    if F.source == "ragged_rows":
        return ragged_rows_tile(space, index, F)
    elif F.source == "ragged_depth":
        tile = dense_tile(space, index, F)
        start, end = ragged.extent(space.groups, tile.inner)
        return over(tile, start, end, F)
    elif space.work is not None:
        return block_list_tile(space, index, F)
    elif space.split is not None:
        return split_part(space, index, F)
    else:
        return dense_tile(space, index, F)


@triton.jit
def over(tile: Tile, k: tl.tensor, k_end: tl.tensor, F: tl.constexpr) -> Tile:
    steps = tl.cdiv(k_end - k, F.depth)
    return Tile(tile.outer, tile.inner, tile.row, tile.row_end, tile.column, k, k_end, steps, tile.head, tile.live)


@triton.jit
def dense_tile(space: Space, index: tl.tensor, F: tl.constexpr) -> Tile:
    row_tiles, column_tiles = tl.cdiv(space.m, F.rows), tl.cdiv(space.n, F.width)
    batch = index // (row_tiles * column_tiles)
    row, column = in_bands(index % (row_tiles * column_tiles), row_tiles, column_tiles, space.band)
    outer, inner = batch // space.inner_batches, batch % space.inner_batches
    k, live = 0, True
    return Tile(
        outer, inner, row * F.rows, space.m, column * F.width, k, space.k, tl.cdiv(space.k, F.depth), inner, live
    )


@triton.jit
def ragged_rows_tile(space: Space, index: tl.tensor, F: tl.constexpr) -> Tile:
    row, column = in_bands(index, ragged.tile_count(space.groups), tl.cdiv(space.n, F.width), space.band)
    group, place = ragged.owner_of(space.groups, row)
    start, end = ragged.extent(space.groups, group)
    live = group < space.groups.groups
    zero, k_end = 0, tl.where(live, space.k, 0)
    first_row, expert = start + place * F.rows, tl.where(live, group, 0)
    return Tile(zero, expert, first_row, end, column * F.width, zero, k_end, tl.cdiv(k_end, F.depth), expert, live)


@triton.jit
def block_list_tile(space: Space, index: tl.tensor, F: tl.constexpr) -> Tile:
    """K runs through the line's entries as if they lay side by side. A few dense panels at a time stay in L2."""
    panels = tl.cdiv(space.n, F.width) if F.source == "sparse_a" else tl.cdiv(space.m, F.rows)
    panel, number = in_bands(index, space.items // space.work_count, space.work_count, space.band)
    work = space.work + number * 5
    line, k, length = tl.load(work + 2) * F.block, tl.load(work + 3) * F.block, tl.load(work + 4) * F.block
    row, column = (line, panel % panels * F.width) if F.source == "sparse_a" else (panel % panels * F.rows, line)
    live = True
    return Tile(
        panel // panels,
        tl.load(work + 1),
        row,
        space.m,
        column,
        k,
        k + length,
        tl.cdiv(length, F.depth),
        tl.load(work),
        live,
    )


@triton.jit
def operand_at(
    space: Space, tile: Tile, k: tl.tensor, SIDE: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the operand "a" or "b" holds the tile's `k`, which may be a scalar or a tensor of them: its inner batch
    index, the tile's start on its other axis, and the index along K."""
    across = tile.row if SIDE == "a" else tile.column
    if F.source == "sparse_out":
        entry = space.entries + tile.inner.to(tl.int64) * 3
        return tl.load(entry), tl.load(entry + (1 if SIDE == "a" else 2)) * F.block + across, k
    elif space.work is None:
        return tile.head, across, k
    elif F.source == "sparse_" + SIDE:
        return tl.load(space.entries + k // F.block * 2, k < tile.k_end, other=0), 0 * across, k % F.block
    else:
        return (
            tile.head,
            across,
            tl.load(space.entries + k // F.block * 2 + 1, k < tile.k_end, other=0) * F.block + k % F.block,
        )


@triton.jit
def split_part(space: Space, index: tl.tensor, F: tl.constexpr) -> Tile:
    """Items come in three runs: the whole last parts, the full-length parts, and the pieces of the other last parts."""
    last = (space.split.parts - 1) * space.split.steps
    full = index - space.split.whole
    piece = full - (space.split.parts - 1) * space.tiles
    if full < 0:
        tile, first, steps = index, last, space.split.steps
    elif piece < 0:
        tile, first, steps = full % space.tiles, full // space.tiles * space.split.steps, space.split.steps
    else:
        cut = space.tiles - space.split.whole
        tile = space.split.whole + piece % cut
        first, steps = last + piece // cut * space.split.piece_steps, space.split.piece_steps
    return over(dense_tile(space, tile, F), first * F.depth, tl.minimum((first + steps) * F.depth, space.k), F)


@triton.jit
def parts_of(space: Space, tile: tl.tensor) -> tl.tensor:
    return space.split.parts - 1 + tl.where(tile < space.split.whole, 1, space.split.pieces)


@triton.jit
def item_of_part(space: Space, tile: tl.tensor, part: tl.tensor) -> tl.tensor:
    """The reverse of `split_part`, with a tile's parts numbered along K."""
    full = space.split.parts - 1
    piece = full * space.tiles + (part - full) * (space.tiles - space.split.whole) + tile
    last = tl.where(tile < space.split.whole, tile, piece)
    return tl.where(part < full, space.split.whole + part * space.tiles + tile, last)
