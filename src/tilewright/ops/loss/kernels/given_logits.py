"""Stands in for a main loop when the logits are given: it loads a tile of them, and runs the same epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.elements import widened
from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams, Memory, Place, finish_now
from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.arguments import Size, Strided, as_4d, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan

TILE, WARPS = 4096, 4


def run(plan: Plan, logits: Tensor, out: Tensor, epilogue: Epilogue) -> EpilogueParams:
    """`logits` is `[B, S, V]`, and `out` is `[B * S, V]`."""
    m, n = out.shape
    width = min(max(next_power_of_two(out.shape[1]), 64), TILE)
    config = Config(TILE // width, width, width)
    params = epilogue.params(plan, Matrices([], as_4d(out)), config, Memory())
    programs = cdiv(m, config.rows) * cdiv(n, width)
    plan.launch(tiles_kernel, programs, strided(logits), logits.shape[1], params, m, Size(n), config, num_warps=WARPS)
    return params


@triton.jit
def tiles_kernel(
    logits: Strided, length: tl.tensor, epilogue: EpilogueParams, m: tl.tensor, n: tl.tensor, CONFIG: tl.constexpr
) -> None:
    across, zero = tl.cdiv(n, CONFIG.width), 0
    row, column = tl.program_id(0) // across * CONFIG.rows, tl.program_id(0) % across * CONFIG.width
    rows, columns = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.width)[None, :]
    starts = logits.pointer + (row + rows).to(tl.int64) // length * logits.strides[0]
    starts += (row + rows) % length * logits.strides[1]
    inside = (row + rows < m) & (column + columns < n)
    values = widened(tl.load(starts + (column + columns) * logits.strides[2], inside, other=0.0))
    tile = WorkTile(zero, zero, row, m, column, zero, zero, zero, zero, zero)
    finish_now(epilogue, (values,), zero, Place(tile, zero, zero, rows, columns, n), None, CONFIG)
