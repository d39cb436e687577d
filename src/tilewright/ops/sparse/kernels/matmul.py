"""The block-sparse operations on either GEMM main loop. The softmax is bound by memory, and the same on both."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.gemm.matrices import Segment
from tilewright.ops.gemm.planning.main_loop import MainLoop
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.ops.gemm.schedulers.sparse_operand import SparseOperand
from tilewright.ops.gemm.schedulers.sparse_result import SparseResult
from tilewright.ops.sparse import tables
from tilewright.ops.sparse.kernels import softmax
from tilewright.ops.sparse.problem import Factors, Logits, Mode, Normalisation, Probabilities, product_shape
from tilewright.runtime.arguments import Constant, Strided, strided
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(64)


@dataclass(frozen=True)
class BlockSparse:
    loop: MainLoop

    def why_not(self, t: Factors | Logits | Probabilities, options: Mode | Normalisation) -> str | None:
        return self.loop.why_not(t[0].dtype, options.block if isinstance(options, Mode) else t[0].shape[2])

    def softmax(self, plan: Plan, t: Logits, options: Normalisation) -> Tensor:
        return softmax.softmax(plan, t, options)

    def softmax_backward(self, plan: Plan, t: Probabilities, options: Normalisation) -> tuple[Tensor, Tensor | None]:
        return softmax.softmax_backward(plan, t, options)

    def product(self, plan: Plan, t: Factors, mode: Mode) -> Tensor:
        assert t.tables is not None
        out = plan.empty(product_shape(t, mode), t.a.dtype)
        found = tables.unpacked(t.tables, t.keep, mode.nnz, mode.cuts)
        if not out.numel():
            return out
        on_left = mode.name == "dsd"
        block = int(mode.block)
        a, b = t.a.mT if mode.transpose and on_left else t.a, t.b.mT if mode.transpose and not on_left else t.b

        def multiply(into: Tensor, schedule: Dense) -> None:
            self.loop.multiply(plan, Product([Segment.of(a, b)], into, schedule, tf32=mode.tf32))

        if mode.name == "sdd":
            multiply(out, SparseResult(block, found.coordinates, split_k=0))
            return out
        lines = found.columns if mode.transpose == on_left else found.rows
        multiply(out, SparseOperand(block, on_left, lines.entries, lines.work))
        if lines.parts.shape[0]:
            length = lines.parts.shape[0] * block
            width = out.shape[3 if on_left else 2]
            parts = plan.empty(
                (out.shape[0], 1, *((length, width) if on_left else (width, length))), sum_type(out.dtype)
            )
            multiply(parts, SparseOperand(block, on_left, lines.entries, lines.parts))
            add_parts(plan, parts if on_left else parts.mT, out if on_left else out.mT, lines.long, block)
        return out


def add_parts(plan: Plan, parts: Tensor, out: Tensor, long: Tensor, block: int) -> None:
    programs = out.shape[0] * long.shape[0] * block // ROWS.value * cdiv(out.shape[3], COLUMNS.value)
    plan.launch(
        add_parts_kernel, programs, strided(parts), strided(out), long, long.shape[0], out.shape[3], Constant(block)
    )


@triton.jit
def add_parts_kernel(
    parts: Strided, out: Strided, long: tl.tensor, count: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Adds up a few rows of a long line's parts, in their order."""
    index, panel = tl.program_id(0) // tl.cdiv(width, COLUMNS), tl.program_id(0) % tl.cdiv(width, COLUMNS)
    rows, columns = (
        index % (BLOCK // ROWS) * ROWS + tl.arange(0, ROWS)[:, None],
        panel * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    batch, found = index // (BLOCK // ROWS) // count, long + index // (BLOCK // ROWS) % count * 4
    head, line, first = tl.load(found), tl.load(found + 1), tl.load(found + 2)
    start = parts.pointer + batch * parts.strides[0] + columns * parts.strides[3]
    total = tl.zeros([ROWS, COLUMNS], parts.pointer.dtype.element_ty)
    for part in tl.range(first, first + tl.load(found + 3), num_stages=4):
        total += tl.load(start + (part * BLOCK + rows) * parts.strides[2], columns < width, other=0.0)
    at = (
        batch * out.strides[0]
        + head * out.strides[1]
        + (line * BLOCK + rows) * out.strides[2]
        + columns * out.strides[3]
    )
    tl.store(out.pointer + at, total.to(out.pointer.dtype.element_ty), columns < width)
