"""The three products, for the `multiply` of either GEMM backend."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Constant, Strided, strided
from tilewright.core.checks import sum_type
from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.ops.gemm.entries import Multiply
from tilewright.ops.gemm.problem import Blocks, Product
from tilewright.ops.sparse.problem import Factors, Mode, product_shape

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(64)


def product(multiply: Multiply, plan: Plan, t: Factors, mode: Mode) -> Tensor:
    out = plan.empty(product_shape(t.a, t.b, t.keep, t.entries.shape[0], mode), t.a.dtype)
    if not out.numel():
        return out
    if mode.name == "sdd":
        multiply(
            plan, Product(t.a, t.b, out, "sparse_out", blocks=Blocks(mode.block, t.entries), split_k=0, tf32=mode.tf32)
        )
        return out
    assert t.work is not None and t.parts is not None and t.long is not None
    on_left = mode.name == "dsd"
    a, b = t.a.mT if mode.transpose and on_left else t.a, t.b.mT if mode.transpose and not on_left else t.b

    def run(work: Tensor, into: Tensor) -> None:
        blocks = Blocks(mode.block, t.entries, work)
        multiply(plan, Product(a, b, into, "sparse_a" if on_left else "sparse_b", blocks=blocks, tf32=mode.tf32))

    run(t.work, out)
    if t.parts.shape[0]:
        length, width = t.parts.shape[0] * mode.block, out.shape[3 if on_left else 2]
        parts = plan.empty((out.shape[0], 1, *((length, width) if on_left else (width, length))), sum_type(out.dtype))
        run(t.parts, parts)
        sums = (
            strided(parts if on_left else parts.mT),
            strided(out if on_left else out.mT),
            t.long,
            t.long.shape[0],
            width,
        )
        programs = out.shape[0] * t.long.shape[0] * mode.block // ROWS.value * cdiv(width, COLUMNS.value)
        plan.launch(add_parts_kernel, programs, *sums, Constant(mode.block))
    return out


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
