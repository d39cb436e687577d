"""The PyTorch functions that a user's function may call, each in terms of a program's few operations."""

import functools
import math
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch

from tilewright.core.functions.program import INPUTS
from tilewright.core.functions.scalar import COMPARISONS, KIND_OF, ROUNDINGS, Row, Scalar, Trace, kind_of_number

REAL_FUNCTIONS = (
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "sqrt", "rsqrt",
)  # fmt: skip
PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _primitive(name: str, least: str = "bool", result: str = "", count: int = 2) -> Callable[..., Scalar]:
    def apply(trace: Trace, *args: Any) -> Scalar:
        operands = trace.promoted(args, least)
        if len(args) != count or (operands[0].is_real and name in ("and", "or", "xor", "lshift", "rshift")):
            raise TypeError
        return trace.add(name, result or operands[0].kind, *operands)

    return apply


def _arithmetic(name: str, on_booleans: str) -> Callable[..., Scalar]:
    def apply(trace: Trace, a: Any, b: Any) -> Scalar:
        a, b = trace.promoted((a, b))
        return trace.add(on_booleans if a.kind == "bool" else name, a.kind, a, b)

    return apply


_multiply = _arithmetic("mul", "and")


def _floor_quotient(trace: Trace, a: Any, divisor: int) -> Any:
    """Divides by a constant with Granlund and Montgomery's multiplication.

    A GPU takes thirty instructions to divide by a variable.
    """
    if (key := (a.index, divisor)) not in trace.quotients:
        shift = 31 + (divisor - 1).bit_length()

        def of_natural(x: Any) -> Any:
            return (x.cast("long") * -(-(2**shift) // divisor) >> shift).cast("int")

        if trace.nodes[a.index].operation in INPUTS:
            quotient = of_natural(a)
        else:
            sign = a >> 31
            quotient = of_natural(a ^ sign) ^ sign
        quotient = quotient.within(a.bounds.low // divisor, a.bounds.high // divisor)
        trace.quotients[key] = quotient.wrapping(a.index in trace.wrapping)
    return trace.quotients[key]


def _divide(trace: Trace, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None and isinstance(a, Scalar) and a.kind == "wide" and kind_of_number(b) and b:
        # PyTorch does the same on a GPU. What may become an index is divided exactly.
        return _multiply(trace, a, 1 / b)
    if rounding_mode == "floor" and isinstance(a, Scalar) and a.kind == kind_of_number(b) == "int" and b > 0:
        return _floor_quotient(trace, a, int(b))
    a, b = trace.promoted((a, b), "int" if rounding_mode else "float")
    if not a.is_real:
        return trace.add("floordiv" if rounding_mode == "floor" else "truncdiv", a.kind, a, b)
    quotient = trace.add("div", a.kind, a, b)
    return trace.call(rounding_mode, quotient) if rounding_mode else quotient


def _remainder(trace: Trace, a: Any, b: Any, rounding_mode: str = "floor") -> Any:
    a = trace.scalar(a, "int")
    rest = trace.call("sub", a, _multiply(trace, _divide(trace, a, b, rounding_mode), b))
    by_natural = rounding_mode == "floor" and not rest.is_real and kind_of_number(b) and b > 0
    return rest.within(0, b - 1) if by_natural else rest


def _power(trace: Trace, base: Any, exponent: Any) -> Any:
    if kind_of_number(exponent) and float(exponent).is_integer() and abs(exponent) <= 64:
        x = trace.promoted((base, exponent), "int")[0]
        product = functools.reduce(operator.mul, [x] * abs(int(exponent)) or [trace.scalar(1, x.kind)])
        return _divide(trace, 1, product) if exponent < 0 else product
    x, y = trace.promoted((base, exponent), "int")
    if not x.is_real:
        return _integer_power(x, y)
    if kind_of_number(base) and base > 0:
        return _multiply(trace, y, math.log2(base)).exp2()
    if kind_of_number(exponent) and not float(exponent).is_integer():
        return _multiply(trace, y, x.log2()).exp2()
    return _signed_power(x, y)


def _integer_power(x: Any, y: Any) -> Any:
    """Raises `x` to the power `y` by squaring.

    Six bits of the exponent are enough, for past them an odd base other than 1 or -1 has overflowed.
    """
    vanishes = ((y < 0) & (x.abs() != 1)) | ((y >= 64) & (x & 1 == 0))
    power = torch.where(vanishes, 0, 1)
    square = x
    for bit in range(6):
        power = torch.where(y & (1 << bit) != 0, power * square, power)
        square = square * square
    return power


def _signed_power(x: Any, y: Any) -> Any:
    """A negative base needs a whole exponent. No logarithm of 0 is taken, for its gradient would be NaN."""
    size = (y * torch.where(x == 0, 1, x.abs()).log2()).exp2()
    sign = torch.where(y.floor() == y, 1 - 2 * (y % 2).detach(), math.nan)
    of_zero = torch.where(y == 1, x, torch.where(y < 0, math.inf, y == 0))
    return torch.where(x == 0, of_zero, size * torch.where(x < 0, sign, 1))


def _round(trace: Trace, x: Any) -> Any:
    if not x.is_real:
        return x
    below = x.floor()
    return below + ((x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1)))


def _gelu(trace: Trace, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _where(trace: Trace, condition: Any, input: Any, other: Any) -> Scalar:
    a, b = trace.promoted((input, other))
    return trace.add("where", a.kind, trace.scalar(condition).cast("bool"), a, b)


def _masked_fill(trace: Trace, input: Any, mask: Any, value: Any) -> Scalar:
    x = trace.scalar(input)
    return _where(trace, mask, value if x.is_real else trace.scalar(value).cast(x.kind), x)


def _clamp(trace: Trace, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else trace.call("clamp_min", x, min)
    return x if max is None else trace.call("clamp_max", x, max)


def _converted(trace: Trace, x: Scalar, *targets: Any, dtype: Any = None, **_: Any) -> Scalar:
    types = (PYTHON_TYPES.get(x, x) if isinstance(x, type) else getattr(x, "dtype", x) for x in (dtype, *targets))
    if (to := next((x for x in types if not isinstance(x, (torch.device, str, int, NoneType))), None)) is None:
        return x
    if to in ROUNDINGS:
        return trace.add(ROUNDINGS[to], "wide", x.cast("wide"))
    if to not in KIND_OF or (KIND_OF[to] == "int" and to != torch.int32):
        trace.refuse(f"a cast to {to}")
    if to == torch.int32:
        return trace.add("cast", "int", x).wrapping(True)
    # A wide value stays wide, so that its gradient does too.
    return x.cast("wide" if to == torch.float32 and x.kind in ("wide", "double") else KIND_OF[to])


def _filled(trace: Trace, like: Scalar, value: Any, dtype: Any = None, **_: Any) -> Scalar:
    return _converted(trace, trace.scalar(value, like.kind), dtype or like.dtype)


def _indexed(trace: Trace, source: Any, index: Any) -> Any:
    indices = index if isinstance(index, tuple) else (index,)
    if isinstance(source, Scalar) or any(x is None or x is ... or isinstance(x, slice) for x in indices):
        trace.refuse("`getitem` with a slice, or on a scalar")
    if isinstance(source, Row):
        return trace.read(source.tensor, source.indices + indices)
    return trace.read(source, indices)


def _embedding(trace: Trace, index: Any, weight: Any, norm_type: float = 2.0, **options: Any) -> Any:
    if used := [name for name, value in options.items() if value is not None and value is not False]:
        trace.refuse(f"`embedding` with {', '.join(used)}")
    return trace.read(weight, (index,))


def _logical(name: str) -> Callable[..., Scalar]:
    return lambda trace, a, b: trace.add(name, "bool", trace.scalar(a).cast("bool"), trace.scalar(b).cast("bool"))


def _to_integer(name: str) -> Callable[..., Scalar]:
    return lambda trace, x: trace.add(name, x.kind, x) if x.is_real else x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in ("and", "or", "xor")},
    **{name: _primitive(name, "int") for name in ("sub", "clamp_min", "clamp_max", "lshift", "rshift")},
    **{name: _primitive(name, "int", "bool") for name in COMPARISONS},
    **{name: _primitive(name, "int", count=1) for name in ("neg", "abs")},
    **{name: _primitive(name, "float", count=1) for name in REAL_FUNCTIONS},
    **{name: _to_integer(name) for name in ("floor", "ceil")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    **{
        name: functools.partial(_converted, dtype=getattr(torch, name))
        for name in ("bool", "int", "long", "float", "double", "half", "bfloat16")
    },
    "add": _arithmetic("add", "or"),
    "mul": _multiply,
    "minimum": _arithmetic("minimum", "and"),
    "maximum": _arithmetic("maximum", "or"),
    "div": _divide,
    "floordiv": functools.partial(_divide, rounding_mode="floor"),
    "mod": _remainder,
    "fmod": functools.partial(_remainder, rounding_mode="trunc"),
    "pow": _power,
    "where": _where,
    "clamp": _clamp,
    "to": _converted,
    "getitem": _indexed,
    "embedding": _embedding,
    "full_like": _filled,
    "zeros_like": functools.partial(_filled, value=0),
    "ones_like": functools.partial(_filled, value=1),
    "new_full": lambda trace, x, size, value, **types: _filled(trace, x, value, **types),
    "new_zeros": lambda trace, x, size, **types: _filled(trace, x, 0, **types),
    "new_ones": lambda trace, x, size, **types: _filled(trace, x, 1, **types),
    "detach": lambda trace, x: trace.add("detach", x.kind, x),
    "invert": lambda trace, x: x ^ (True if x.kind == "bool" else -1),
    "logical_not": lambda trace, x: x.cast("bool") ^ True,
    "masked_fill": _masked_fill,
    "round": _round,
    "isnan": lambda trace, x: x != x,
    "isinf": lambda trace, x: x.abs() == math.inf,
    "isfinite": lambda trace, x: x.abs() < math.inf,
    "trunc": lambda trace, x: _where(trace, x < 0, x.ceil(), x.floor()),
    "sign": lambda trace, x: (x > 0).cast(x.kind) - (x < 0).cast(x.kind),
    "pos": lambda trace, x: x,
    "square": lambda trace, x: x * x,
    "reciprocal": lambda trace, x: 1 / x,
    "log10": lambda trace, x: x.log2() * math.log10(2),
    "tan": lambda trace, x: x.sin() / x.cos(),
    "sinh": lambda trace, x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda trace, x: (x.exp() + (-x).exp()) * 0.5,
    "relu": lambda trace, x, inplace=False: _where(trace, x <= 0, 0, x),
    "leaky_relu": lambda trace, x, negative_slope=0.01, inplace=False: _where(trace, x > 0, x, x * negative_slope),
    "gelu": _gelu,
    "silu": lambda trace, x, inplace=False: x * x.sigmoid(),
    "softplus": lambda trace, x: x.maximum(0) + (-x.abs()).exp().log1p(),
    "log_sigmoid": lambda trace, x: -(-x).softplus(),
}
ALIASES = {
    "truediv": "div", "true_divide": "div", "divide": "div", "floor_divide": "floordiv", "remainder": "mod",
    "subtract": "sub", "multiply": "mul", "negative": "neg", "absolute": "abs", "clip": "clamp", "type_as": "to",
    "as_tensor": "to", "clone": "pos", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor",
    "bitwise_not": "invert", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "not_equal": "ne", "min": "minimum", "max": "maximum",
}  # fmt: skip
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in ALIASES.items()}
