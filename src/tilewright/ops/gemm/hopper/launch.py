"""Fits a product to the Hopper kernel: operands that the producer can read, a tiling, and the stages that fit."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.gemm.hopper import deferred
from tilewright.ops.gemm.hopper.kernel import gemm_kernel
from tilewright.ops.gemm.hopper.memory import ThroughTma
from tilewright.ops.gemm.hopper.operands import Source, gathered, paired, tiled
from tilewright.ops.gemm.kernels import assembly, choice
from tilewright.ops.gemm.kernels.choice import Tiling
from tilewright.ops.gemm.kernels.epilogues import Epilogue
from tilewright.ops.gemm.kernels.product import Config, Operand, Product
from tilewright.ops.gemm.kernels.schedulers import Scheduler
from tilewright.ops.gemm.problem import column_major
from tilewright.runtime.arguments import without_broadcast
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan

ROW_BYTES = 128  # of a swizzled tile in shared memory: a step along K, or a chunk of the result
MOST_STAGES = 8
STAGING_BYTES = 16384  # for each consumer
GATHER_AHEAD_FROM = 4096  # uses of each element; the producer's gather slows a product by about a tenth
TILINGS = (
    Tiling(128, 256, 700, 22),  # a band that divides the 132 programs keeps each on the same rows of A
    Tiling(256, 128, 680, 8),
    Tiling(128, 128, 600),
    Tiling(64, 128, 400),
    Tiling(64, 64, 290),
)


@dataclass(frozen=True)
class HopperConfig(Config):
    dtype: object  # of the operands, as Gluon names it
    consumers: int
    chunk: int  # the columns that the epilogue works on at a time
    staging: int  # buffers for each consumer, through which its stores rotate
    by_threads: bool = False  # whether either operand is
    epilogue_steps: int = 0  # of the pipeline, after each work tile's own
    held: int = 0  # chunks that are stored under the next work tile's products


def why_not(dtype: torch.dtype, block: int = 0) -> str | None:
    if 0 < block < 64:
        return f"it takes blocks of 64 and 128, not {block}"
    return None if dtype in HALVES else f"it multiplies float16 and bfloat16, not {dtype}"


def built_in(dtype: torch.dtype) -> Sequence[Tiling]:
    return TILINGS


def multiply(plan: Plan, product: Product, only: Tiling | None = None) -> Epilogue:
    product, dtype = loadable(plan, product), product.a.matrix.dtype
    tilings = [only] if only else choice.tilings_for(plan.target, "hopper", product, TILINGS)
    if product.schedule.block:
        tilings = [product.schedule.block_tiling(product, (256, 128, 64), 600)]
    block_k = ROW_BYTES // dtype.itemsize
    tiling, split = choice.choose(plan.target, product, [x for x in tilings if suits(x, product)], block_k)
    consumers = min(tiling.rows // 64, 2)
    free = plan.target.shared_memory - consumers * STAGING_BYTES - 1024
    stages = min(free // (ROW_BYTES * (tiling.rows + tiling.columns)), MOST_STAGES)
    common, element_bytes = (
        assembly.common_config(product, tiling, block_k, stages),
        4 if split else product.out.element_size(),
    )
    box = tiling.rows // consumers, min(ROW_BYTES // element_bytes, common["width"])
    staging = STAGING_BYTES // (box[0] * box[1] * element_bytes)
    config = HopperConfig(**common, dtype=descriptors.TYPES[dtype], consumers=consumers, chunk=box[1], staging=staging)
    a = source(product.a, config.a_transposed, (config.rows, block_k), 1, config)
    b = source(product.b, config.b_transposed, (block_k, config.width), product.finish.halves, config)

    def memory_for(out: Tensor) -> ThroughTma:
        return ThroughTma(box if descriptors.storable(out) else None, config.ragged == "m")

    def main_loop(work: Scheduler, epilogue: Epilogue) -> None:
        steps = config.columns // 64 if epilogue.prefetched and epilogue.prefetched.tiles else 0
        held = deferred.chunks_to_hold(epilogue, box[0], config.width, config.chunk)
        whole = dataclasses.replace(config, by_threads=a.by_threads or b.by_threads, epilogue_steps=steps, held=held)
        plan.launch(gemm_kernel, smaller(work.items, plan.target.sms), a, b, epilogue, work, whole, **roles.LAUNCH)

    return assembly.launch(plan, product, tiling, split, config, memory_for, main_loop)


def suits(tiling: Tiling, product: Product) -> bool:
    if tiling.columns // product.finish.halves < 64:  # each half is at least one swizzled row wide
        return False
    if product.b.gather is not None:  # the producer has the registers to gather 128 columns
        return tiling.columns <= 128
    return tiling.rows <= 128 or (product.a.gather is None and not product.finish.heavy)


def loadable(plan: Plan, product: Product) -> Product:
    """Copy the operands that the producer cannot read as they are. Aligned ones, transposed or not, never need it."""
    a, b, ragged = (
        without_broadcast(product.a.matrix, 2),
        without_broadcast(product.b.matrix, 2),
        product.schedule.ragged,
    )
    a_transposed = ragged == "k" or (not ragged and column_major(a))
    b_transposed = ragged != "k" and (column_major(b) or (product.finish.halves == 2 and product.n % 8 != 0))
    right = loadable_operand(plan, Operand(b, product.b.gather), b_transposed, product.m)
    if product.b.second is not None:
        right = right._replace(second=loadable_operand(plan, Operand(product.b.second), b_transposed, 0).matrix)
    return dataclasses.replace(
        product, a=loadable_operand(plan, Operand(a, product.a.gather), a_transposed, b.shape[3]), b=right
    )


def loadable_operand(plan: Plan, operand: Operand, transposed: bool, uses: int) -> Operand:
    stored, gather = operand.matrix.mT if transposed else operand.matrix, operand.gather
    if gather is not None and (stored.shape[3] % 8 or not stored.numel() or uses >= GATHER_AHEAD_FROM):
        rows = plan.empty((gather.shape[0], stored.shape[3]), stored.dtype)  # the producer gathers 16 bytes at a time
        plan.call(lambda x, index, out: torch.index_select(x, 0, index, out=out), stored[0, 0], gather, rows)
        stored, gather = rows[None, None], None
    stored = descriptors.made_describable(plan, stored)
    strides = [8 if size == 1 else step for size, step in zip(stored.shape[:3], stored.stride(), strict=False)]
    stored = stored.as_strided(stored.shape, (*strides, 1))  # axes of size 1 must not confuse `column_major`
    return Operand(stored.mT if transposed else stored, gather)


def source(operand: Operand, transposed: bool, block: tuple[int, int], blocks: int, config: Config) -> Source:
    stored, box = (operand.matrix.mT, (block[1], block[0])) if transposed else (operand.matrix, block)
    if operand.gather is not None:
        return gathered.source(stored, operand.gather)
    if operand.second is not None:
        return paired.source(stored, operand.second.mT if transposed else operand.second, box, blocks, config)
    return tiled.source(stored, box, blocks, config)
