"""Fits products to the Hopper kernel: operands that the producer can read, and the stages that fit."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.gemm.epilogues import EpilogueParams
from tilewright.ops.gemm.hopper import deferred, fixup
from tilewright.ops.gemm.hopper.formats import ROW_BYTES, HopperConfig
from tilewright.ops.gemm.hopper.kernel import gemm_kernel
from tilewright.ops.gemm.hopper.memory import ThroughTma
from tilewright.ops.gemm.hopper.operands import Destination, Loads, LookAhead, Source, gathered, halved, tiled
from tilewright.ops.gemm.hopper.problems import Problem
from tilewright.ops.gemm.hopper.tilings import built_in, decompositions_for, format_of, shared_tilings, tilings_for
from tilewright.ops.gemm.matrices import Operand, Segment, Span, Tiling
from tilewright.ops.gemm.planning import assembly, choice, loadable
from tilewright.ops.gemm.planning.assembly import Assembly
from tilewright.ops.gemm.planning.choice import Choice
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.problem import FP8
from tilewright.ops.gemm.schedulers.decompositions import Decomposition, HalfTiles, SplitK, StreamK
from tilewright.runtime.arguments import Constant
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan
from tilewright.runtime.target import Target

__all__ = ["built_in", "multiply", "multiply_all", "why_not"]

MOST_STAGES, MOST_PAIRED_STAGES = 16, 8
MOST_PROBLEMS = 4  # This many products may share a launch.
STAGING_BYTES = 16384  # Each consumer stages its stores in this much shared memory.
BOOKKEEPING_BYTES = 896  # The barriers and the broadcasts take these.
# The producer's gather slows a product by about a tenth. So rows are gathered ahead once each element is used this
# often.
GATHER_AHEAD_FROM = 4096


def why_not(dtype: torch.dtype, block: int = 0) -> str | None:
    return None if dtype == FP8 else loadable.why_not(dtype, block)


def multiply(plan: Plan, product: Product, only: Tiling | None = None) -> EpilogueParams:
    product = made_loadable(plan, product)
    tilings = [only] if only and not product.schedule.block else tilings_for(plan.target, product)
    chosen = choice.choose(plan.target, product, tilings, step_of(product), decompositions_for([product]))
    return launch_alone(plan, product, chosen)


def launch_alone(plan: Plan, product: Product, chosen: Choice) -> EpilogueParams:
    if plan.is_standby:
        largest = tilings_for(plan.target, product)[0]
        supported = decompositions_for([product])
        chosen = choice.as_planned(plan, product, chosen, largest, step_of(product), supported)
    return launch(plan, [product], [chosen])[0]


def multiply_all(plan: Plan, products: Sequence[Product]) -> None:
    """Plans several products in as few launches as pay.

    Within one, each fills the last wave of the one before, so those with long tiles go first.
    """
    for first in range(0, len(products), MOST_PROBLEMS):
        some = [made_loadable(plan, x) for x in products[first : first + MOST_PROBLEMS]]
        some.sort(key=lambda x: -x.schedule.steps(x, 1))
        given = plan.target, some, shared_tilings(plan.target, some), step_of(some[0]), decompositions_for(some)
        if len(some) == 1 or not choice.better_together(*given):
            for product in some:
                multiply(plan, product)
        elif plan.is_standby:
            for product, chosen in zip(some, choice.choose_together(*given), strict=True):
                launch_alone(plan, product, chosen)
        else:
            launch(plan, some, choice.choose_together(*given))


def made_loadable(plan: Plan, product: Product) -> Product:
    return loadable.loadable(plan, product, descriptors.made_describable, GATHER_AHEAD_FROM)


def step_of(product: Product) -> int:
    return ROW_BYTES // product.dtype.itemsize


def launch(plan: Plan, products: Sequence[Product], choices: Sequence[Choice]) -> list[EpilogueParams]:
    assembled = [assemble(plan, product, *chosen) for product, chosen in zip(products, choices, strict=True)]
    items = sum(x.work.items for x in assembled)
    split = choices[0].decomposition
    one_wave = items <= plan.target.sms
    evened_out = isinstance(split, SplitK) and split.parts > 1 and split.whole < assembled[0].work.tiles
    counter = plan.counter(needed=not (one_wave or (len(products) == 1 and evened_out)))
    defers = len(products) > 1 or plan.is_standby or not one_wave
    each = zip(products, (x.decomposition for x in choices), assembled, strict=True)
    problems = tuple(problem_of(plan, *x, counter, defers) for x in each)
    plan.launch(gemm_kernel, smaller(items, plan.target.sms), problems, counter, **roles.LAUNCH)
    return [built.conclude(plan) for built in assembled]


def assemble(plan: Plan, product: Product, tiling: Tiling, decomposition: Decomposition) -> Assembly:
    element_bytes = 4 if isinstance(decomposition, SplitK) else max(product.out.element_size(), 2)
    config = configure(plan.target, product, tiling, element_bytes)
    box = config.rows // config.consumers, config.chunk * element_bytes

    def memory_for(out: Tensor) -> ThroughTma:
        return ThroughTma(box if descriptors.storable(out) else None, config.chunk, product.schedule.ragged_m)

    return assembly.assemble(plan, product, tiling, decomposition, config, memory_for)


def configure(target: Target, product: Product, tiling: Tiling, element_bytes: int) -> HopperConfig:
    consumers = min(tiling.tile_m // 64, 2)
    paired_steps = product.schedule.paired_steps
    free = target.shared_memory - consumers * STAGING_BYTES - BOOKKEEPING_BYTES
    stage_bytes = ROW_BYTES * (tiling.tile_m + tiling.tile_n)
    stages = min(free // stage_bytes, MOST_PAIRED_STAGES if paired_steps else MOST_STAGES)
    common = assembly.common_config(product, tiling, step_of(product), stages)
    config = HopperConfig(
        **common,
        dtype=descriptors.TYPES[product.dtype],
        consumers=consumers,
        chunk=min(ROW_BYTES // element_bytes, common["width"]),
        staging_bytes=STAGING_BYTES,
        producer_warps=1 if product.a.gather is None and product.b.gather is None else 4,
        paired_steps=paired_steps,
    )
    return format_of(product.dtype).configured(config, product, free - stages * stage_bytes)


def problem_of(
    plan: Plan, product: Product, decomposition: Decomposition, built: Assembly, counter: Tensor, defers: bool
) -> Problem:
    config = cast(HopperConfig, built.config)
    number_format = format_of(product.dtype)
    halves = isinstance(decomposition, HalfTiles)
    loads = tuple(loads_of(*x, product, config, halves) for x in zip(product.segments, product.spans(), strict=True))
    work = fixup.added_to(built.work, plan, config, counter) if isinstance(decomposition, StreamK) else built.work
    prefetched = built.epilogue.prefetched
    config = dataclasses.replace(
        config,
        by_threads=any(source.by_threads for source in loads[0].sources),
        epilogue_steps=config.columns // 64 if prefetched and prefetched.tiles else 0,
        held=deferred.chunks_to_hold(built.epilogue, config) if defers and number_format.DEFERS else 0,
    )
    return Problem(loads, look_ahead_of(product), number_format.MMA, built.epilogue, work, config)


def loads_of(segment: Segment, span: Span, product: Product, config: HopperConfig, halves: bool) -> Loads:
    def source(operand: Operand, across: int, to: Destination) -> Source:
        stored = operand.matrix if to.k_is_rows == bool(to.side) else operand.matrix.mT
        box = (config.block_k, across) if to.k_is_rows else (across, config.block_k)
        if operand.gather is not None:
            return gathered.source(stored, to)
        if halves and to.side == 0:
            return halved.source(stored, box, to)
        return format_of(product.dtype).completed(tiled.source(stored, box, to, product.schedule.ragged_k), operand)

    rows = rows_to_copy(product, config)
    # A single segment gets one kernel whether it has batches or not. With more, checking for those would spill.
    batched = len(product.segments) == 1 or any(x > 1 for x in (*product.out.shape[:2], *product.b.matrix.shape[:2]))
    a = source(segment.a, rows, Destination(0, config.a_transposed, 0, batched))
    pieces = zip(config.pieces, itertools.accumulate(config.pieces, initial=0), strict=False)
    b = [
        source(half, width // config.halves, Destination(1, not config.b_transposed, 1 + piece, batched, block, shift))
        for piece, (width, shift) in enumerate(pieces)
        for block, half in enumerate(segment.b)
    ]
    by_tma = rows * (segment.a.gather is None) + config.columns * (segment.b[0].gather is None)
    sources = (*b, a) if a.by_threads else (a, *b)  # TMA is started first.
    return Loads(sources, span, Constant(by_tma * ROW_BYTES), halved.expect if halves else tiled.expect)


def look_ahead_of(product: Product) -> LookAhead:
    gather = product.a.gather if product.b.gather is None else product.b.gather
    return tiled.NO_LOOK_AHEAD if gather is None else gathered.look_ahead(gather, product.schedule.ragged_k)


def rows_to_copy(product: Product, config: HopperConfig) -> int:
    """TMA is slow to fill in rows that do not exist, and their results are never stored."""
    few = config.columns < 64 and not config.a_transposed and not product.schedule.ragged_m
    return next((rows for rows in (8, 16, 32) if few and product.m <= rows), config.rows)
