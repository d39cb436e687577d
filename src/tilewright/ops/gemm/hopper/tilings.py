"""Which tile shapes and work decompositions the Hopper kernel has for a product."""

import dataclasses
from collections.abc import Sequence

import torch

from tilewright.gluon.sm90 import descriptors
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.hopper.formats import Format, fp8, plain
from tilewright.ops.gemm.matrices import Tiling
from tilewright.ops.gemm.planning import choice
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.problem import BLOCK, FP8
from tilewright.ops.gemm.schedulers.decompositions import Supported
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.runtime.integers import round_up
from tilewright.runtime.target import Target

STAYS_IN_L2 = 7 * 2**20  # A `b` with up to this many elements stays in L2.


def format_of(dtype: torch.dtype) -> Format:
    return fp8 if dtype == FP8 else plain


def built_in(target: Target, dtype: torch.dtype) -> Sequence[Tiling]:
    return format_of(dtype).TILINGS


def tilings_for(target: Target, product: Product) -> Sequence[Tiling]:
    if product.schedule.block:
        return [product.schedule.block_tiling(product, (256, 128, 64), 600)]
    tilings = choice.tilings_for(target, "hopper", product, built_in(target, product.dtype))
    if in_whole_rows(product):
        tilings = [dataclasses.replace(x, raster_group=1) for x in tilings]
    if type(product.schedule) is Dense:
        tilings = [dataclasses.replace(x, tflops=x.tflops / (1 + overhang(product, x))) for x in tilings]
    tilings = [x for x in tilings if (x.tile_n >= 64 or product.m <= 64) and suits(x, product)]
    return choice.with_same_bits(tilings, product, warps_own_rows=True)


def overhang(product: Product, tiling: Tiling) -> float:
    """The share of the tiles' columns that do not exist. TMA takes longer to fill those in than to copy them.

    It is rounded, so that one plan serves many widths.
    """
    columns = product.n * product.halves
    return int(-columns % tiling.tile_n * 50 // round_up(columns, tiling.tile_n)) / 50


def shared_tilings(target: Target, products: Sequence[Product]) -> list[list[Tiling]]:
    """Each product's tilings, in the shapes that suit them all."""
    found = [tilings_for(target, product) for product in products]
    shapes = set.intersection(*({(x.tile_m, x.tile_n) for x in each} for each in found))
    return [[x for x in each if (x.tile_m, x.tile_n) in shapes] for each in found]


def in_whole_rows(product: Product) -> bool:
    """Whether to take the tiles row by row. If `b` stays in L2, whole rows are best gathered, and written, together."""
    by_rows = type(product.schedule) is Dense or product.a.gathers(2)
    return by_rows and product.n * product.halves * product.k <= STAYS_IN_L2


def suits(tiling: Tiling, product: Product) -> bool:
    epilogue = product.epilogue
    width = tiling.tile_n // product.halves
    if product.a.scales is not None:  # A wave has one scale of the weight, and a quantized result one for each row.
        return width >= BLOCK
    ordinary = product.halves == 1 and not epilogue.heavy and product.b.gather is None
    if tiling.tile_n == 192:
        return ordinary and isinstance(epilogue, Chain) and len(product.segments) == 1 and product.schedule.split_k <= 1
    if tiling.tile_n < 64:
        return ordinary
    if width < 64:  # Each half is at least one swizzled row wide.
        return False
    if product.b.gather is not None:  # The producer has the registers to gather 128 columns.
        return tiling.tile_n <= 128
    # Direct loads and stores hold each row's address in registers, which a tall tile does not have.
    loads = isinstance(epilogue, Chain) and any(step.loads for step in epilogue.steps)
    through_tma = descriptors.storable(product.out) and not loads
    return tiling.tile_m <= 128 or (product.a.gather is None and not epilogue.heavy and through_tma)


def decompositions_for(products: Sequence[Product]) -> Supported:
    """The work decompositions that one launch may use.

    With any but a light epilogue and a single segment, stream-K's branches spill registers.
    """
    halves = all(x.is_plain and not x.epilogue.heavy for x in products)
    first, *others = products
    return Supported(streams=halves and first.epilogue.light and len(first.segments) == 1 and not others, halves=halves)
