"""Fits a product to the Ampere kernel: a tiling, its warps, and the stages that fit the chip."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.gluon.sm80 import copies
from tilewright.ops.gemm.ampere import kernel, operands
from tilewright.ops.gemm.epilogues import EpilogueParams, Memory, Output
from tilewright.ops.gemm.matrices import Config, Tiling
from tilewright.ops.gemm.planning import assembly, choice
from tilewright.ops.gemm.planning.loadable import loadable, why_not
from tilewright.ops.gemm.planning.product import Product
from tilewright.runtime.plan import Plan
from tilewright.runtime.target import Target

__all__ = ["built_in", "multiply", "multiply_all", "why_not"]

BLOCK_K, MOST_STAGES = 64, 4
RESERVED_BYTES = 1024  # The driver reserves these for each program.
GATHER_AHEAD_FROM = 4096  # Rows are gathered by a kernel of their own once each element is used this often.
TILINGS = (Tiling(128, 128, 440, 8), Tiling(128, 256, 435, 8), Tiling(64, 128, 380, 8), Tiling(64, 64, 285, 8))


@dataclass(frozen=True)
class Coalesced(Memory):
    def output(self, tensor: Tensor) -> Output:
        return super().output(tensor)._replace(store=kernel.store)


def built_in(target: Target, dtype: torch.dtype) -> Sequence[Tiling]:
    return TILINGS


def multiply(plan: Plan, product: Product, only: Tiling | None = None) -> EpilogueParams:
    product, heavy = loadable(plan, product, copies.made_copyable, GATHER_AHEAD_FROM), product.epilogue.heavy
    tilings = [only] if only else choice.tilings_for(plan.target, "ampere", product, TILINGS)
    if product.schedule.block:
        tilings = [product.schedule.block_tiling(product, (128, 64), TILINGS[0].tflops)]
    resident = 2 if plan.target.shared_memory > 2**17 else 1
    slots = dataclasses.replace(plan.target, sms=resident * plan.target.sms)
    tilings = choice.with_same_bits([x for x in tilings if not heavy or x.tile_n <= 128], product)
    chosen = choice.choose(slots, product, tilings, BLOCK_K)
    tiling, split = choice.as_planned(plan, product, chosen, tilings[0], BLOCK_K)
    warps = 8 if tiling.tile_m * tiling.tile_n >= (2**14 if heavy else 2**15) else 4
    stages = stages_that_fit(plan.target, 2 * BLOCK_K * (tiling.tile_m + tiling.tile_n), 8 // warps)
    config = Config(**assembly.common_config(product, tiling, BLOCK_K, stages))
    source = functools.partial(operands.source, ragged_k=product.schedule.ragged_k)
    segments = tuple(
        operands.Sources(source(a, config.a_transposed), tuple(source(x, config.b_transposed) for x in b), span)
        for (a, b), span in zip(product.segments, product.spans(), strict=True)
    )
    built = assembly.assemble(plan, product, tiling, split, config, lambda out: Coalesced())
    plan.launch(kernel.gemm_kernel, built.work.items, segments, built.epilogue, built.work, config, num_warps=warps)
    return built.conclude(plan)


def multiply_all(plan: Plan, products: Sequence[Product]) -> None:
    for product in products:
        multiply(plan, product)


def stages_that_fit(target: Target, stage_bytes: int, programs: int) -> int:
    """The pipeline stages that fit with this many programs on an SM, or with one if those could not have two each."""
    each = (target.shared_memory + RESERVED_BYTES) // programs - RESERVED_BYTES
    if each < 2 * stage_bytes and programs > 1:
        return stages_that_fit(target, stage_bytes, 1)
    return min(each // stage_bytes, MOST_STAGES)
