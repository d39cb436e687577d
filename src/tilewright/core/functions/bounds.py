"""Interval arithmetic on a program's integers.

Indices mean what they would in 64 bits, but 32 bits are several times as fast on a GPU. The intervals show where 32
bits give the same value, and which reads cannot leave their tensors.
"""

from collections.abc import Callable
from typing import NamedTuple


class Bounds(NamedTuple):
    """The range of an integer's values. Both ends are included."""

    low: int
    high: int

    def lie_within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high


OF_KIND = {"bool": Bounds(0, 1), "int": Bounds(-(2**31), 2**31 - 1), "long": Bounds(-(2**63), 2**63 - 1)}
CAN_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "lshift")


def _around(*values: int) -> Bounds:
    return Bounds(min(values), max(values))


def _magnitude(a: Bounds) -> int:
    return max(-a.low, a.high)


def _bitwise(a: Bounds, b: Bounds) -> Bounds:
    power = 1 << max(x.bit_length() for x in (*a, *b))
    return Bounds(0 if min(a.low, b.low) >= 0 else -power, power - 1)


def _and(a: Bounds, b: Bounds) -> Bounds:
    highs = [x.high for x in (a, b) if x.low >= 0]
    return Bounds(0, min(highs)) if highs else _bitwise(a, b)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(0, a.high // max(b.low, 1)) if min(a.low, b.low) >= 0 else Bounds(-_magnitude(a), _magnitude(a))


def _counts(b: Bounds) -> list[int]:
    """The extreme counts of a shift. A negative one shifts everything out, as a large one does."""
    return [min(max(b.low, 0), 64), min(b.high, 64) if b.low >= 0 else 64]


# From the bounds of an operation's inputs to those of its exact result.
RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("cast", "detach"), lambda a: a),
    **dict.fromkeys(("minimum", "clamp_max"), lambda a, b: Bounds(*map(min, a, b))),
    **dict.fromkeys(("maximum", "clamp_min"), lambda a, b: Bounds(*map(max, a, b))),
    **dict.fromkeys(("floordiv", "truncdiv"), _quotient),
    **dict.fromkeys(("or", "xor"), _bitwise),
    "and": _and,
    "add": lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    "mul": lambda a, b: _around(*(x * y for x in a for y in b)),
    "neg": lambda a: Bounds(-a.high, -a.low),
    "abs": lambda a: Bounds(0, _magnitude(a)),
    "where": lambda _, a, b: _around(*a, *b),
    "lshift": lambda a, b: _around(*(x << count for x in a for count in _counts(b))),
    "rshift": lambda a, b: _around(*(x >> count for x in a for count in _counts(b))),
}
