"""How tiles lie in the registers of a warpgroup."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def mma_layout(columns: int) -> Any:
    """An accumulator: every thread holds pairs of neighbouring columns, from two of each 64 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def wide_layout(columns: int, low: int = 3, high: int = 4) -> Any:
    """A thread has the rows that it has of an accumulator, but eight neighbouring columns at a time.

    `low` and `high` are the bits of the column that tell the four threads of a row apart.
    """
    along = [[0, 1 << bit] for bit in range(columns.bit_length() - 1) if bit not in (low, high)]
    lanes = [[0, 1 << low], [0, 1 << high], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*along, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.constexpr_function
def halvings(whole: int, part: int) -> int:
    return (whole // part).bit_length() - 1


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))


@gluon.jit
def row_indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """[ROWS, 1], to broadcast against an accumulator of this shape."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(COLUMNS)))[:, None]


@gluon.jit
def column_indices(COLUMNS: gl.constexpr) -> gl.tensor:
    """[1, COLUMNS], likewise."""
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, mma_layout(COLUMNS)))[None, :]


@gluon.jit
def columns_from(first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """`first + column_indices`, as one number for each thread plus constants.

    Written plainly, a thread's columns are worked out ahead of the loop that moves `first`, and take a register each.
    """
    columns = column_indices(COLUMNS)
    return (first + (columns & 6)) + (columns & (COLUMNS - 7))


@gluon.jit
def as_operand(values: gl.tensor, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr) -> gl.tensor:
    """Round an accumulator so that it can be the left side of a product. No value leaves its thread."""
    return gl.convert_layout(values.to(DTYPE), gl.DotOperandLayout(0, mma_layout(RESULT_COLUMNS), 2))


@gluon.jit
def column_chunks(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """An accumulator as a tuple of narrower ones, from left to right. No value leaves its thread."""
    chunks = (values,)
    for _ in gl.static_range(halvings(values.shape[1], WIDTH)):
        finer = ()
        for i in gl.static_range(len(chunks)):
            finer += halves(chunks[i])
        chunks = finer
    return chunks


@gluon.jit
def halves(values: gl.tensor) -> gl.tuple:
    HALF: gl.constexpr = values.shape[1] // 2
    left, right = values.reshape([values.shape[0], 2, HALF]).permute(0, 2, 1).split()
    return gl.convert_layout(left, mma_layout(HALF), True), gl.convert_layout(right, mma_layout(HALF), True)


@gluon.jit
def widened(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A narrower accumulator, with zeros on its right. No value leaves its thread."""
    if values.shape[1] >= WIDTH:
        return values
    else:
        TWICE: gl.constexpr = 2 * values.shape[1]
        both = gl.join(values, gl.zeros_like(values)).permute(0, 2, 1).reshape([values.shape[0], TWICE])
        return widened(gl.convert_layout(both, mma_layout(TWICE), True), WIDTH)


@gluon.jit
def packed(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds the values to `DTYPE`, in registers of their own.

    Carried round a loop as they are, they make ptxas serialize wgmma.
    """
    if DTYPE == gl.float32:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.float32, is_pure=False, pack=1)
    else:
        PACK: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
        even, odd = values.reshape([values.shape[0], values.shape[1] // 2, 2]).split()
        return gl.inline_asm_elementwise(PACK, "=r,r,r", [even, odd], gl.int32, is_pure=False, pack=1)


@gluon.jit
def unpacked(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE == gl.float32:
        return words
    else:
        COLUMNS: gl.constexpr = 2 * words.shape[1]
        even, odd = gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=False, pack=1
        )
        values = gl.join(even, odd).reshape([words.shape[0], COLUMNS]).to(DTYPE, bitcast=True)
        return gl.convert_layout(values, mma_layout(COLUMNS), True)
