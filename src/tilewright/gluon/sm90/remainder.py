"""`ops.common.remainder` in PTX, on whole 32-bit words, in a third of the instructions.

Hopper runs shifts and logic at half the rate of float arithmetic, and a short tile's start and end are bound by those.
So the shifts here are multiplications, which go to another pipe.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import layouts


def _trade(bit: int, low: str, high: str) -> str:
    """PTX for a trade between two lanes.

    Of two that differ in this bit, the first ends with both `low` words, and the second with both `high`.
    """
    return (
        f"and.b32 x0, lane, {bit}; setp.ne.b32 p, x0, 0; selp.b32 x0, {low}, {high}, p;"
        f"shfl.sync.bfly.b32 x0, x0, {bit}, 31, -1; selp.b32 {low}, x0, {low}, p; selp.b32 {high}, {high}, x0, p;"
    )


_TRANSPOSE = gl.constexpr(
    f"{_trade(1, 'x2', 'x3')} prmt.b32 $0, x2, x3, 0x5410; prmt.b32 $1, x2, x3, 0x7632; {_trade(2, '$0', '$1')}"
)


@gluon.constexpr_function
def _gathering(dtype: Any, transpose: str) -> str:
    """The multiplications round each value's byte, and bring it to bits 16 to 23. The factor's bit 24 does not reach
    those, and keeps ptxas from making a shift of it."""
    factor = 2**24 + 2**dtype.fp_mantissa_width
    code = "".join(f"mad.lo.s32 x{i}, ${i + 2}, {factor}, 32768;" for i in range(8))
    code += "".join(f"prmt.b32 x{i}, x{i}, x{i + 1}, 0x62;" for i in (0, 2, 4, 6))
    code += "prmt.b32 x3, x2, x6, 0x5410; prmt.b32 x2, x0, x4, 0x5410;"
    return f"{{ .reg .b32 lane, x<8>; .reg .pred p; mov.u32 lane, %laneid; {code} {transpose} }}"


@gluon.constexpr_function
def _restoring(dtype: Any) -> str:
    """A byte's top bit lines up with the last bit of its rounded value. Cancelling the two leaves a signed number of
    steps, which `dp2a` picks out, scales and adds."""
    code = "prmt.b32 x, $4, $5, 0x6420; mul.lo.s32 x, x, 128; lop3.b32 steps, x, 0x80808080, $6, 0x6a;"
    for i in range(4):
        word, step = f"${4 + i // 2}", 2 ** (16 - dtype.fp_mantissa_width + 16 * (i % 2))
        if dtype.is_bf16():
            code += f"and.b32 x, {word}, 0xffff0000;" if i % 2 else f"mul.lo.s32 x, {word}, 65536;"
        else:  # adding 2^-100 keeps a value that underflowed to 0 from stepping below it
            code += f"mov.b32 {{h0, h1}}, {word}; cvt.f32.f16 x, h{i % 2}; add.f32 x, x, 0f0d800000;"
        code += f"dp2a.{'hi' if i // 2 else 'lo'}.s32.s32 ${i}, {step}, steps, x;"
    return f"{{ .reg .b32 steps, x; .reg .b16 h<2>; {code} }}"


@gluon.jit
def of(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The remainder bytes of an accumulator.

    The four threads of a row trade their pairs of bytes, so that each can store eight at once.

    Triton's own change of layout would do that too, but keeps its selectors in registers for the whole kernel.
    """
    COLUMNS: gl.constexpr = values.shape[1]
    values = gl.convert_layout(values, layouts.wide_layout(COLUMNS, 1, 2), True)
    CODE: gl.constexpr = _gathering(DTYPE, _TRANSPOSE)
    traded = gl.inline_asm_elementwise(CODE, "=r,=r,r,r,r,r,r,r,r,r", [values], gl.int8, is_pure=False, pack=8)
    in_place = traded.reshape([64, COLUMNS // 32, 4, 4, 2]).permute(0, 1, 3, 2, 4).reshape([64, COLUMNS])
    return gl.convert_layout(in_place, layouts.wide_layout(COLUMNS), True)


@gluon.jit
def restore(rounded: gl.tensor, remainder: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Makes a matrix of float32 from words of two rounded values, and words of four remainder bytes."""
    first, second = rounded.reshape([remainder.shape[0], remainder.shape[1], 2]).split()
    words = [first, second, gl.convert_layout(remainder, first.type.layout, True)]
    a, b, c, d = gl.inline_asm_elementwise(
        _restoring(DTYPE), "=&r,=&r,=&r,=&r,r,r,r", words, (gl.float32, gl.float32, gl.float32, gl.float32), True, 1
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape([remainder.shape[0], 4 * remainder.shape[1]])
