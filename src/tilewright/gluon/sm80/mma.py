"""Products on `mma.sync`, and how their accumulators lie in the registers."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

STEP = gl.constexpr(16)  # An operand's registers are loaded for this much of K at a time, which keeps them few.


@gluon.constexpr_function
def layout(down: int, across: int) -> Any:
    """An accumulator's layout, with this many warps each way.

    A thread holds pairs of neighbouring columns, from two of each 16 rows.
    """
    return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])


@gluon.constexpr_function
def squarest(rows: int, columns: int, warps: int) -> Any:
    """The layout whose warps read the least shared memory."""
    fits = [down for down in (1, 2, 4, 8) if down <= warps and rows >= 16 * down and columns >= 8 * warps // down]
    down = min(fits, key=lambda down: rows // down + columns * down // warps)
    return layout(down, warps // down)


@gluon.constexpr_function
def known_bits(accumulator: Any) -> int:
    """The bits of a column's index that follow from the register alone, and not from the thread."""
    return accumulator.shape[1] + 1 - 8 * accumulator.layout.warps_per_cta[1]


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, squarest(ROWS, COLUMNS, gl.num_warps()))


@gluon.jit
def rows_of(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))


@gluon.jit
def columns_of(like: gl.tensor, first: gl.tensor = 0) -> gl.tensor:
    """The columns from `first` on, as one number for each thread plus constants.

    Written plainly, they would take a register each.
    """
    KNOWN: gl.constexpr = known_bits(like.type)
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return (first + (columns & (-1 - KNOWN))) + (columns & KNOWN)


@gluon.jit
def operand(
    tile: gl.shared_memory_descriptor, SIDE: gl.constexpr, TRANSPOSE: gl.constexpr, AT: gl.constexpr, OF: gl.constexpr
) -> gl.tensor:
    step = tile.slice(AT, STEP, dim=1 if SIDE == TRANSPOSE else 0)
    return (step.permute((1, 0)) if TRANSPOSE else step).load(gl.DotOperandLayout(SIDE, OF, 2))


@gluon.jit
def add_product(
    total: gl.tensor,
    a: gl.shared_memory_descriptor,
    b: gl.shared_memory_descriptor,
    LAYOUT: gl.constexpr,
    K: gl.constexpr,
) -> gl.tensor:
    """`total + a @ b`, over the first `K`. `LAYOUT` has, as in BLAS, a "t" for each tile that is to be transposed."""
    OF: gl.constexpr = total.type.layout
    for at in gl.static_range(0, K, STEP):
        total = mma_v2(operand(a, 0, LAYOUT == "tn", at, OF), operand(b, 1, LAYOUT == "nt", at, OF), total)
    return total


@gluon.jit
def add_product_of_registers(total: gl.tensor, a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """`a` is an accumulator whose warps have whole rows, so no value leaves its thread."""
    OF: gl.constexpr = total.type.layout
    left = gl.convert_layout(a.to(b.dtype), gl.DotOperandLayout(0, OF, 2))
    return mma_v2(left, b.load(gl.DotOperandLayout(1, OF, 2)), total)


@gluon.jit
def column_chunks(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """An accumulator as a tuple of narrower ones, from left to right. No value leaves its thread."""
    if values.shape[1] <= WIDTH:
        return (values,)
    else:
        left, right = values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute(0, 2, 1).split()
        chunks = column_chunks(gl.convert_layout(left, values.type.layout, True), WIDTH)
        return chunks + column_chunks(gl.convert_layout(right, values.type.layout, True), WIDTH)
