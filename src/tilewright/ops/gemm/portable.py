"""The GEMM main loop in plain Triton: one program for each work item."""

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
from tilewright.ops.gemm.tiles import Space

CONFIGS = {  # by the operands' size in bytes
    2: (Config(128, 128, 520, 8), Config(64, 128, 400, 8), Config(64, 64, 280, 8)),
    4: (Config(128, 64, 40, 8), Config(64, 64, 35, 8)),
    8: (Config(64, 64, 25, 8),),
}
DEPTH = {2: 64, 4: 16, 8: 16}


class Operand(NamedTuple):
    pointer: Any
    strides: Any
    gather: Any


def why_not(target: Target, dtype: torch.dtype) -> str | None:
    return None


def built_in(dtype: torch.dtype) -> Sequence[Config]:
    return CONFIGS[dtype.itemsize]


def multiply(plan: Plan, product: Product, only: Config | None = None) -> Tensor | None:
    size = product.a.element_size()
    configs = [only] if only else schedule.configs_for(plan.target, "portable", product, CONFIGS[size])
    heavy = product.row_weights is not None  # this epilogue holds five tiles at once
    config, split = schedule.choose(
        plan.target, product, [c for c in configs if not heavy or c.rows == 64], DEPTH[size]
    )
    stage_bytes = (config.rows + config.columns) * DEPTH[size] * size
    form = tiles.form_of(product, config, DEPTH[size], min(4, (plan.target.shared_memory - 2048) // stage_bytes))
    space = tiles.space_of(plan, product, config, split, form)
    a, b = Operand(*strided(product.a), product.a_gather), Operand(*strided(product.b), product.b_gather)
    warps = 8 if heavy or config.rows * config.columns * size >= 32768 else 4

    def main_loop(outputs: Outputs) -> None:
        plan.launch(gemm_kernel, space.items, a, b, outputs, space, form, num_warps=warps, num_stages=form.stages)

    return stages.around(plan, product, space, form, None, main_loop)


matmul = functools.partial(entries.matmul, multiply)
grouped_linear = functools.partial(entries.grouped_linear, multiply)
grouped_weight_grad = functools.partial(entries.grouped_weight_grad, multiply)
activation_backward = entries.activation_backward
group_sum = entries.group_sum


@triton.jit
def gathered(operand: Operand, index: tl.tensor, end: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    if RAGGED and operand.gather is not None:
        index = tl.load(operand.gather + index, index < end, other=0)
    return index


@triton.jit
def gemm_kernel(a: Operand, b: Operand, outputs: Outputs, space: Space, F: tl.constexpr) -> None:
    item = tl.program_id(0)
    if item < tiles.item_count(space, F):
        tile = tiles.item_at(space, item, F)
        SUM: tl.constexpr = tl.float64 if a.pointer.dtype.element_ty == tl.float64 else tl.float32
        BY_DEPTH: tl.constexpr = F.source == "ragged_depth"
        rows, columns = tile.row + tl.arange(0, F.rows), tile.column + tl.arange(0, F.width)
        a_rows = gathered(a, rows, tile.row_end, not BY_DEPTH)
        a_start = epilogue.batch_start(a, tile) + a_rows[:, None] * a.strides[2]
        b_start = epilogue.batch_start(b, tile) + columns[None, :] * b.strides[3]
        first = tl.zeros([F.rows, F.width], SUM)
        second = tl.zeros([F.rows, F.width], SUM)
        for step in range(tl.maximum(tile.steps, 1)):  # a loop that may be skipped makes ptxas serialize wgmma
            ks = tile.k + step * F.depth + tl.arange(0, F.depth)
            a_inside = (rows < tile.row_end)[:, None] & (ks < tile.k_end)[None, :]
            b_inside = (ks < tile.k_end)[:, None] & (columns < space.n)[None, :]
            left = tl.load(a_start + gathered(a, ks, tile.k_end, BY_DEPTH)[None, :] * a.strides[3], a_inside, other=0.0)
            right = b_start + gathered(b, ks, tile.k_end, BY_DEPTH)[:, None] * b.strides[2]
            first = tl.dot(left, tl.load(right, b_inside, other=0.0), first, F.precision, out_dtype=SUM)
            if F.width < F.columns:
                right += space.n * b.strides[3]
                second = tl.dot(left, tl.load(right, b_inside, other=0.0), second, F.precision, out_dtype=SUM)
        chunks = (first,)
        if F.width < F.columns:
            chunks = (first, second)
        zero = 0
        within = Place(tile, zero, zero, tl.arange(0, F.rows)[:, None], tl.arange(0, F.width)[None, :], space.n)
        epilogue.conclude(chunks, item, within, outputs, space, epilogue.store_directly, None, F)
