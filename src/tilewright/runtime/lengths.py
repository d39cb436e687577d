"""Integers that remember how they follow from a call's sizes, so that one plan serves many lengths.

Planning is ordinary arithmetic on `Length`s. Each operation adds a line to a `Formula`, and each comparison a
condition. For other sizes the formula either gives every number that the launches need, or finds that planning would
have taken another branch. Options that are floats, such as a temperature, are followed in the same way.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class Formula:
    """The body of a Python function of `inputs`, which returns `None` as soon as a condition fails."""

    def __init__(self) -> None:
        self.inputs: list[str] = []
        self.lines: list[str] = []
        self.objects: dict[str, object] = {}  # These become the function's globals.
        self._derived: dict[str, Length] = {}
        self._conditions: set[str] = set()

    def given(self, value: Any) -> Any:
        """The next input. The integers 0 and 1 decide so many branches that they stay as they are."""
        self.inputs.append(name := f"n{len(self.inputs)}")
        if isinstance(value, float):
            return Length(value, name, self)
        self.require(f"{name} == {value}" if value in (0, 1) else f"not 0 <= {name} <= 1")
        return value if value in (0, 1) else Length(value, name, self)

    def derive(self, expression: str, value: Any) -> "Length":
        if expression not in self._derived:
            self._derived[expression] = Length(value, f"e{len(self._derived)}", self)
            self.lines.append(f"{self._derived[expression].name} = {expression}")
        return self._derived[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return None")

    def source(self, value: object) -> str:
        """An expression for a number, or for a tuple of them. Anything else is referred to as it is."""
        if isinstance(value, Length):
            return value.name
        if type(value) is tuple:
            return f"({''.join(f'{self.source(item)}, ' for item in value)})"
        if type(value) is int or value is None:
            return f"({value})"
        self.objects[name := f"c{len(self.objects)}"] = value
        return name


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, (int, float, Length)):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = function(value_of(left), value_of(right))
        formula = self.formula or getattr(other, "formula", None)
        if formula is None or (symbol == "*" and type(other) is int and other == 0):
            return value
        expression = f"{formula.source(left)} {symbol} {formula.source(right)}"
        if isinstance(value, bool):
            formula.require(expression if value else f"not {expression}")
            return value
        return formula.derive(expression, value)

    return method


class Length(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """Stands for an `int` but is not one, since C code would read an `int` without leaving a condition."""

    value: Any
    name: str
    formula: Formula | None

    def __init__(self, value: Any, name: str = "", formula: Formula | None = None) -> None:
        if isinstance(value, Length):
            value, name, formula = value.value, value.name, value.formula
        self.value = value
        self.name = name or f"({value})"
        self.formula = formula

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv), _arithmetic("/", operator.truediv, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __eq__, __ne__ = _arithmetic("==", operator.eq), _arithmetic("!=", operator.ne)
    __lt__, __le__ = _arithmetic("<", operator.lt), _arithmetic("<=", operator.le)
    __gt__, __ge__ = _arithmetic(">", operator.gt), _arithmetic(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """Holds the plan to this value."""
        if self.formula is not None:
            self.formula.require(f"{self.name} == {self.value}")
        return int(self.value)

    def __float__(self) -> float:
        raise TypeError("a plan passes a float to a kernel through `scalar`, so that it is not held to one value")

    def __hash__(self) -> int:
        return hash(self.__index__())

    def bit_length(self) -> int:
        return int(computed(int.bit_length, self))

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(number: Any) -> Any:
    """The number as it is in this call, without holding the plan to that value."""
    if type(number) is tuple:
        return tuple(map(value_of, number))
    return number.value if isinstance(number, Length) else number


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, called again for each new set of sizes, so that its own branches leave no conditions.

    It returns an integer, or a tuple of them of fixed length.
    """
    result = function(*value_of(arguments))
    leaves = [x for argument in arguments for x in (argument if type(argument) is tuple else [argument])]
    formula = next((x.formula for x in leaves if isinstance(x, Length) and x.formula), None)
    if formula is None:
        return result
    whole = formula.derive(formula.source(function) + formula.source(arguments), result)
    if not isinstance(result, tuple):
        return whole
    return tuple(formula.derive(f"{whole.name}[{i}]", item) for i, item in enumerate(result))


def smaller(a: int, b: int) -> int:
    """`min` without a condition, for numbers that are only passed to a kernel."""
    return computed(min, a, b)


def larger(a: int, b: int) -> int:
    return computed(max, a, b)
