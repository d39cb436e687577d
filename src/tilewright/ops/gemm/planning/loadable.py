"""What the Gluon main loops can read. Other operands are copied; aligned ones, transposed or not, never are."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.problem import column_major
from tilewright.runtime.arguments import without_broadcast
from tilewright.runtime.plan import Plan


def why_not(dtype: torch.dtype, block: int = 0) -> str | None:
    if 0 < block < 64:
        return f"it takes blocks of 64 and 128, not {block}"
    return None if dtype in HALVES else f"it multiplies float16 and bfloat16, not {dtype}"


def loadable(plan: Plan, product: Product, fixed: Callable[[Plan, Tensor], Tensor], ahead_from: int) -> Product:
    """`fixed` gives a matrix whose rows the kernel can read. Rows with `ahead_from` uses each are gathered ahead."""

    def readable(x: Operand, transposed: bool, uses: int) -> Operand:
        if x.scales is not None:  # The quantizer has laid it out.
            return x
        stored = without_broadcast(x.matrix.mT if transposed else x.matrix, 2)
        gather = x.gather
        if gather is not None and (stored.shape[3] % 8 or not stored.numel() or uses >= ahead_from):
            rows = plan.empty((gather.shape[0], stored.shape[3]), stored.dtype)  # A thread gathers 16 bytes at a time.
            plan.call(lambda x, index, out: torch.index_select(x, 0, index, out=out), stored[0, 0], gather, rows)
            stored, gather = rows[None, None], None
        stored = fixed(plan, stored)
        strides = [8 if size == 1 else step for size, step in zip(stored.shape[:3], stored.stride(), strict=False)]
        stored = stored.as_strided(stored.shape, (*strides, 1))  # An axis of size 1 must not confuse `column_major`.
        return x._replace(matrix=stored.mT if transposed else stored, gather=gather)

    # An axis that offsets divide has to be the rows in memory, since only those can be cut off at a group's end.
    schedule = product.schedule
    a_transposed = schedule.ragged_k or (not schedule.ragged_m and column_major(product.a.matrix))
    b_transposed = not schedule.ragged_k and column_major(product.b.matrix)
    segments = [
        Segment(
            readable(a, a_transposed, product.n * product.halves),
            tuple(readable(half, b_transposed, product.m) for half in b),
        )
        for a, b in product.segments
    ]
    return dataclasses.replace(product, segments=segments)
