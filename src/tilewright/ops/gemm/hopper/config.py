"""Fits a product to the Hopper kernel: operands that the loader can read, a tile shape, and the stages that fit."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.core.arguments import Constant, Descriptor, Size, strided, without_broadcast
from tilewright.core.plan import Plan
from tilewright.ops.gemm import schedule, stages, tiles
from tilewright.ops.gemm.epilogue import Outputs
from tilewright.ops.gemm.hopper.kernel import gemm_kernel
from tilewright.ops.gemm.hopper.loaders import Operand
from tilewright.ops.gemm.problem import Product, column_major
from tilewright.ops.gemm.schedule import Config
from tilewright.sm90 import descriptors, roles

DEPTH = 64  # one 128-byte swizzled row of shared memory
MOST_STAGES = 8
STAGING_BYTES = 16384  # for each consumer
GATHER_AHEAD_FROM = 4096  # uses of each element; the loader's gather slows a product by about a tenth
CONFIGS = (
    Config(128, 256, 700, 22),  # a band that divides the 132 programs keeps each on the same rows of A
    Config(256, 128, 680, 8),
    Config(128, 128, 600),
    Config(64, 128, 400),
    Config(64, 64, 290),
)


def built_in(dtype: torch.dtype) -> Sequence[Config]:
    return CONFIGS


def multiply(plan: Plan, product: Product, only: Config | None = None) -> Tensor | None:
    product = loadable(plan, product)
    configs = [only] if only else schedule.configs_for(plan.target, "hopper", product, CONFIGS)
    if product.blocks:
        configs = schedule.block_configs(product, (256, 128, 64), 600)
    config, split = schedule.choose(plan.target, product, [c for c in configs if suits(c, product)], DEPTH)
    consumers = min(config.rows // 64, 2)
    free = plan.target.shared_memory - consumers * STAGING_BYTES - 1024
    stage_count = min(free // (2 * DEPTH * (config.rows + config.columns)), MOST_STAGES)
    form = tiles.form_of(product, config, DEPTH, stage_count)
    space = tiles.space_of(plan, product, config, split, form)
    a = operand(product, product.a, product.a_gather, form.a_transposed, (form.rows, DEPTH))
    b = operand(product, product.b, product.b_gather, form.b_transposed, (DEPTH, form.width))
    element_bytes = 4 if split else product.out.element_size()
    chunk = min(128 // element_bytes, form.width)

    def describe(out: Tensor) -> Descriptor | None:
        if not descriptors.storable(out):
            return None
        if product.source == "ragged_rows":
            return descriptors.describe_bounded(out[0, 0], (form.rows // consumers, chunk))
        return descriptors.describe(out, (form.rows // consumers, chunk))

    pre = None
    if product.row_weights is not None and product.pre is not None:
        halves = product.pre[0, 0].chunk(form.halves, 1)
        if all(map(descriptors.describable, halves)):
            pre = tuple(descriptors.describe(half, (64, 64)) for half in halves)

    def main_loop(outputs: Outputs) -> None:
        buffers = STAGING_BYTES // (form.rows // consumers * chunk * element_bytes)
        programs = min(space.items, plan.target.multiprocessors)
        plan.launch(
            gemm_kernel, programs, a, b, pre, outputs, space, form, Constant(chunk), Constant(buffers), **roles.LAUNCH
        )

    return stages.around(plan, product, space, form, describe, main_loop)


def suits(config: Config, product: Product) -> bool:
    if product.gated and config.columns < 128:  # each half is at least one swizzled row wide
        return False
    if product.b_gather is not None:  # the loader has the registers to gather 128 columns
        return config.columns <= 128
    return config.rows <= 128 or (product.a_gather is None and product.row_weights is None)


def loadable(plan: Plan, product: Product) -> Product:
    """Copy the operands that the loaders cannot read as they are. Aligned ones, transposed or not, never need it."""
    by_depth = product.source == "ragged_depth"
    a_gather, b_gather = product.a_gather, product.b_gather
    a, b = without_broadcast(product.a, 2), without_broadcast(product.b, 2)
    a_transposed = by_depth or (column_major(a) and product.source != "ragged_rows")
    b_transposed = not by_depth and (column_major(b) or (product.gated and product.n % 8 != 0))
    a, a_gather = loadable_rows(plan, a.mT if a_transposed else a, a_gather, b.shape[3])
    b, b_gather = loadable_rows(plan, b.mT if b_transposed else b, b_gather, product.m)
    a, b = a.mT if a_transposed else a, b.mT if b_transposed else b
    return dataclasses.replace(product, a=a, b=b, a_gather=a_gather, b_gather=b_gather)


def loadable_rows(plan: Plan, stored: Tensor, gather: Tensor | None, uses: int) -> tuple[Tensor, Tensor | None]:
    whole_units = stored.shape[3] % 8 == 0 and stored.numel() > 0  # the loader gathers 16 bytes at a time
    if gather is not None and (not whole_units or uses >= GATHER_AHEAD_FROM):
        rows = plan.empty((gather.shape[0], stored.shape[3]), stored.dtype)
        plan.call(lambda x, index, out: torch.index_select(x, 0, index, out=out), stored[0, 0], gather, rows)
        stored, gather = rows[None, None], None
    stored = descriptors.made_describable(plan, stored)
    strides = [8 if size == 1 else step for size, step in zip(stored.shape[:3], stored.stride(), strict=False)]
    return stored.as_strided(stored.shape, (*strides, 1)), gather  # axes of size 1 must not confuse `column_major`


def operand(
    product: Product, matrix: Tensor, gather: Tensor | None, transposed: bool, block: tuple[int, int]
) -> Operand:
    stored, box = (matrix.mT, block[::-1]) if transposed else (matrix, block)
    if gather is not None:
        return Operand(None, stored, strided(stored).strides[2], Size(stored.shape[3]), gather)
    if product.source == "ragged_depth":
        return Operand(descriptors.describe_bounded(stored[0, 0], box), None, None, None, None)
    return Operand(descriptors.describe(stored, box), None, None, None, None)
