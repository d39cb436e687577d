"""The GEMM main loop in plain Triton: one program for each work item."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import strided
from tilewright.core.plan import Plan
from tilewright.core.target import Target
from tilewright.ops.gemm import entries, epilogue, schedule, stages, tiles
from tilewright.ops.gemm.epilogue import Outputs, Place
from tilewright.ops.gemm.problem import Product
from tilewright.ops.gemm.schedule import Config
from tilewright.ops.gemm.tiles import Space, Tile

CONFIGS = {  # by the operands' size in bytes
    2: (Config(128, 128, 520, 8), Config(64, 128, 400, 8), Config(64, 64, 280, 8)),
    4: (Config(128, 64, 40, 8), Config(64, 64, 35, 8)),
    8: (Config(64, 64, 25, 8),),
}
BLOCK_WIDTHS = {2: (256, 128, 64), 4: (128, 64), 8: (64, 32)}  # the first only for blocks up to 32
DEPTH = {2: 64, 4: 32, 8: 16}


class Operand(NamedTuple):
    pointer: Any
    strides: Any
    gather: Any


def why_not(target: Target, dtype: torch.dtype) -> str | None:
    return None


def built_in(dtype: torch.dtype) -> Sequence[Config]:
    return CONFIGS[dtype.itemsize]


def multiply(plan: Plan, product: Product, only: Config | None = None) -> Tensor | None:
    size, small = product.a.element_size(), product.blocks is not None and product.blocks.size <= 32
    depth, most_stages, heavy = DEPTH[size], 4, product.row_weights is not None  # that epilogue holds five tiles
    if product.blocks:
        configs = schedule.block_configs(product, BLOCK_WIDTHS[size][not small :], CONFIGS[size][0].tflops)
        if small and size == 2:  # these wait for L2, and do best with many programs on a multiprocessor
            depth, most_stages = (128, 3) if product.source == "sparse_out" else (64, 2)
    else:
        tuned = [only] if only else schedule.configs_for(plan.target, "portable", product, CONFIGS[size])
        configs = [config for config in tuned if not heavy or config.rows == 64]
    config, split = schedule.choose(plan.target, product, configs, depth)
    stage_bytes = (config.rows + config.columns) * depth * size
    form = tiles.form_of(product, config, depth, min(most_stages, plan.target.shared_memory // 5 * 4 // stage_bytes))
    if size == 4 and not product.tf32 and not plan.target.interpreted:
        form = dataclasses.replace(form, precision="bf16x6")  # as accurate as float32 arithmetic, on the matrix units
    space = tiles.space_of(plan, product, config, split, form)
    a, b = Operand(*strided(product.a), product.a_gather), Operand(*strided(product.b), product.b_gather)
    warps = (
        8 if heavy or config.rows * config.columns * size >= 32768 else 4 if config.rows * config.columns > 1024 else 2
    )

    def main_loop(outputs: Outputs) -> None:
        plan.launch(gemm_kernel, space.items, a, b, outputs, space, form, num_warps=warps, num_stages=form.stages)

    return stages.around(plan, product, space, form, None, main_loop)


matmul = functools.partial(entries.matmul, multiply)
grouped_linear = functools.partial(entries.grouped_linear, multiply)
grouped_weight_grad = functools.partial(entries.grouped_weight_grad, multiply)
activation_backward = entries.activation_backward
group_sum = entries.group_sum


@triton.jit
def addresses(
    operand: Operand, space: Space, tile: Tile, within: tl.tensor, ks: tl.tensor, SIDE: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """`within` counts the tile's rows of "a" or columns of "b", and is shaped to broadcast against `ks`."""
    inner, across, along = tiles.operand_at(space, tile, ks, SIDE, F)
    across += within
    if operand.gather is not None:
        if F.source == "ragged_depth":
            along = tl.load(operand.gather + ks, ks < tile.k_end, other=0)
        else:
            across = tl.load(operand.gather + across, across < tile.row_end, other=0)
    rows, columns = (across, along) if SIDE == "a" else (along, across)
    start = operand.pointer + tile.outer * operand.strides[0] + inner * operand.strides[1]
    return start + rows * operand.strides[2] + columns * operand.strides[3]


@triton.jit
def gemm_kernel(a: Operand, b: Operand, outputs: Outputs, space: Space, F: tl.constexpr) -> None:
    SUM: tl.constexpr = tl.float64 if a.pointer.dtype.element_ty == tl.float64 else tl.float32
    item = tl.program_id(0)
    if item < tiles.item_count(space, F):
        tile = tiles.item_at(space, item, F)
        rows, columns = tl.arange(0, F.rows)[:, None], tl.arange(0, F.width)[None, :]
        first, second = tl.zeros([F.rows, F.width], SUM), tl.zeros([F.rows, F.width], SUM)
        for step in range(tl.maximum(tile.steps, 1)):  # a loop that may be skipped makes ptxas serialize wgmma
            ks = tile.k + step * F.depth + tl.arange(0, F.depth)
            a_inside = (tile.row + rows < tile.row_end) & (ks[None, :] < tile.k_end)
            b_inside = (ks[:, None] < tile.k_end) & (tile.column + columns < space.n)
            left = tl.load(addresses(a, space, tile, rows, ks[None, :], "a", F), a_inside, other=0.0)
            right = addresses(b, space, tile, columns, ks[:, None], "b", F)
            first = tl.dot(left, tl.load(right, b_inside, other=0.0), first, F.precision, out_dtype=SUM)
            if F.width < F.columns:
                right += space.n * b.strides[3]
                second = tl.dot(left, tl.load(right, b_inside, other=0.0), second, F.precision, out_dtype=SUM)
        zero, chunks = 0, (first, second) if F.width < F.columns else (first,)
        within = Place(tile, zero, zero, rows, columns, space.n)
        epilogue.conclude(
            chunks, item, within, outputs, space, epilogue.store_directly, epilogue.recall_directly, None, F
        )
