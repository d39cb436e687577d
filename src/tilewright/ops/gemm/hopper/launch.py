"""Fits a product to the Hopper kernel: operands that the producer can read, a tiling, and the stages that fit."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.gemm.hopper import deferred, handover
from tilewright.ops.gemm.hopper.kernel import gemm_kernel
from tilewright.ops.gemm.hopper.memory import ThroughTma
from tilewright.ops.gemm.hopper.operands import Source, gathered, paired, scaled, tiled
from tilewright.ops.gemm.kernels import assembly, choice, loadable
from tilewright.ops.gemm.kernels.choice import Split, Tiling
from tilewright.ops.gemm.kernels.epilogues import Epilogue
from tilewright.ops.gemm.kernels.epilogues.elementwise import Elementwise
from tilewright.ops.gemm.kernels.product import Config, Operand, Product
from tilewright.ops.gemm.kernels.schedulers import Scheduler
from tilewright.ops.gemm.kernels.schedulers.dense import Dense
from tilewright.ops.gemm.problem import BLOCK, FP8
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan
from tilewright.runtime.target import Target

ROW_BYTES = 128  # of a swizzled tile in shared memory: a step along K, or a chunk of the result
MOST_STAGES = 16
STAGING_BYTES = 16384  # for each consumer
BARRIER_BYTES = 512
GATHER_AHEAD_FROM = 4096  # uses of each element; the producer's gather slows a product by about a tenth
TILINGS = (
    Tiling(128, 256, 700, 22),  # a band that divides the 132 programs keeps each on the same rows of A
    Tiling(256, 128, 680, 8),
    Tiling(128, 128, 600),
    Tiling(64, 128, 400),
    Tiling(64, 64, 290),
    Tiling(64, 32, 185),  # for a few rows, which need all SMs to draw the memory's bandwidth
)
FP8_TILINGS = (Tiling(128, 256, 1150, 22), Tiling(128, 128, 950), Tiling(64, 128, 600))


@dataclass(frozen=True)
class HopperConfig(Config):
    dtype: object  # of the operands, as Gluon names it
    consumers: int
    chunk: int  # the columns that the epilogue works on at a time
    staging: int  # buffers for each consumer, through which its stores rotate
    producer_warps: int
    by_threads: bool = False  # whether either operand is
    epilogue_steps: int = 0  # of the pipeline, after each work tile's own
    held: int = 0  # chunks that are stored under the next work tile's products


def why_not(dtype: torch.dtype, block: int = 0) -> str | None:
    return None if dtype == FP8 else loadable.why_not(dtype, block)


def built_in(target: Target, dtype: torch.dtype) -> Sequence[Tiling]:
    return FP8_TILINGS if dtype == FP8 else TILINGS


def multiply(plan: Plan, product: Product, only: Tiling | None = None) -> Epilogue:
    product = loadable.loadable(plan, product, descriptors.made_describable, GATHER_AHEAD_FROM)
    dtype = product.a.matrix.dtype
    tilings = [only] if only else choice.tilings_for(plan.target, "hopper", product, built_in(plan.target, dtype))
    if not only and product.m > 64:
        tilings = [x for x in tilings if x.columns >= 64]
    if product.schedule.block:
        tilings = [product.schedule.block_tiling(product, (256, 128, 64), 600)]
    tilings = [x for x in tilings if suits(x, product)]
    tiling, split = choice.choose(plan.target, product, tilings, ROW_BYTES // dtype.itemsize, can_stream(product))
    element_bytes = 4 if isinstance(split, Split) else max(product.out.element_size(), 2)
    config = configure(plan.target, product, tiling, element_bytes)
    a = source(product.a, config.a_transposed, (rows_to_copy(product, config), config.block_k), 1, config)
    b = source(product.b, config.b_transposed, (config.block_k, config.width), product.finish.halves, config)
    box = config.rows // config.consumers, config.chunk * element_bytes

    def memory_for(out: Tensor) -> ThroughTma:
        return ThroughTma(box if descriptors.storable(out) else None, config.chunk, config.ragged == "m")

    def main_loop(work: Scheduler, epilogue: Epilogue) -> None:
        steps = config.columns // 64 if epilogue.prefetched and epilogue.prefetched.tiles else 0
        held = 0 if dtype == FP8 else deferred.chunks_to_hold(epilogue, box[0], config.width, config.chunk)
        whole = dataclasses.replace(config, by_threads=a.by_threads or b.by_threads, epilogue_steps=steps, held=held)
        programs, counter = smaller(work.items, plan.target.sms), plan.counter(needed=work.items > plan.target.sms)
        if work.stream:
            work = work._replace(state=handover.allocate(plan, work.stream.shares, config, counter))
        plan.launch(gemm_kernel, programs, a, b, epilogue, work, counter, whole, **roles.LAUNCH)

    return assembly.launch(plan, product, tiling, split, config, memory_for, main_loop)


def configure(target: Target, product: Product, tiling: Tiling, element_bytes: int) -> HopperConfig:
    dtype, consumers = product.a.matrix.dtype, min(tiling.rows // 64, 2)
    free = target.shared_memory - consumers * STAGING_BYTES - BARRIER_BYTES
    stages = min(free // (ROW_BYTES * (tiling.rows + tiling.columns)), MOST_STAGES)
    common = assembly.common_config(product, tiling, ROW_BYTES // dtype.itemsize, stages)
    scale_bytes = scaled.stage_bytes(tiling.rows, tiling.columns, common["scale_rows"])
    crowded = stages * (ROW_BYTES * (tiling.rows + tiling.columns) + scale_bytes) > free
    chunk = min(ROW_BYTES // element_bytes, common["width"])
    gathers = product.a.gather is not None or product.b.gather is not None
    return HopperConfig(
        **common,
        dtype=descriptors.TYPES[dtype],
        consumers=consumers,
        chunk=chunk,
        staging=STAGING_BYTES // (1 + crowded) // (tiling.rows // consumers * chunk * element_bytes),
        producer_warps=4 if gathers else 1,
    )


def rows_to_copy(product: Product, config: Config) -> int:
    """TMA is slow to fill in rows that do not exist, and their results are never stored."""
    few = config.columns < 64 and not config.a_transposed and not config.ragged
    return next((rows for rows in (8, 16, 32) if few and product.m <= rows), config.rows)


def can_stream(product: Product) -> bool:
    """With any other epilogue or operand, stream-K's branches spill registers."""
    light = isinstance(product.finish, Elementwise) and product.finish.light
    return light and type(product.schedule) is Dense and product.a.scales is None and product.b.second is None


def suits(tiling: Tiling, product: Product) -> bool:
    if product.a.scales is not None:  # a wave has one weight's scale, and a quantized result one scale for each row
        width = tiling.columns // product.finish.halves
        return width == BLOCK if product.out.dtype == FP8 else width >= BLOCK
    if tiling.columns < 64:
        return product.finish.halves == 1 and not product.finish.heavy and product.b.gather is None
    if tiling.columns // product.finish.halves < 64:  # each half is at least one swizzled row wide
        return False
    if product.b.gather is not None:  # the producer has the registers to gather 128 columns
        return tiling.columns <= 128
    return tiling.rows <= 128 or (product.a.gather is None and not product.finish.heavy)


def source(operand: Operand, transposed: bool, block: tuple[int, int], blocks: int, config: Config) -> Source:
    stored, box = (operand.matrix.mT, (block[1], block[0])) if transposed else (operand.matrix, block)
    if operand.gather is not None:
        return gathered.source(stored, operand.gather)
    if operand.second is not None:
        return paired.source(stored, operand.second.mT if transposed else operand.second, box, blocks, config)
    values = tiled.source(stored, box, blocks, config)
    return values if operand.scales is None else scaled.source(values, operand.scales)
