"""Rotary embeddings. They are functions in a model's source module, and rebinding one would reach every model.

So an attention layer gets a `forward` that is its own code with other globals.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.functions import rebound
from tilewright.hf.origin import Code, code_of, why_not_stock
from tilewright.hf.parts import is_ordinary, probe
from tilewright.hf.switch import note, part_of
from tilewright.ops.block.problem import Rotation
from tilewright.ops.rowwise.api import rotate

NAME = "rotary embedding"
# A table has a column for each channel, or for each pair, or for each pair in its first half.
Table = Literal["channels", "pairs", "first half"]


@dataclass(frozen=True)
class Form:
    """The form of a rotation: a function of `(*tensors, cos, sin, unsqueeze_dim=1)`."""

    tensors: int
    interleaved: bool
    table: Table
    partial: bool = False  # whether the channels past the table's pass through
    axes: tuple[int, ...] = ()  # the values of `unsqueeze_dim` that may be given

    def call(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        axis = kwargs.get("unsqueeze_dim", 1)
        known = len(args) == self.tensors + 2 and len(kwargs) == (axis in self.axes and "unsqueeze_dim" in kwargs)
        if not known or not all([is_ordinary(x) for x in args]) or not self._fits(args, axis):
            return stock(*args, **kwargs)
        pairs = self._pairs(args[-1])
        cos, sin = [(x[..., :pairs] if self.table == "first half" else x).unsqueeze(axis) for x in args[-2:]]
        rotated = [rotate(x, cos, sin, pairs, self.interleaved) for x in args[:-2]]
        return rotated[0] if self.tensors == 1 else tuple(rotated)

    def for_block(self, x: Tensor, head_size: int, given: Any) -> Rotation | None:
        """The rotation for a block whose input is `x`, if these tables fit it."""
        if not isinstance(given, tuple) or len(given) != 2 or not (is_ordinary(given[0]) and is_ordinary(given[1])):
            return None
        if not self._fit(*given, x.shape[0], x.shape[1], head_size, x.device):
            return None
        pairs = self._pairs(given[0])
        cos, sin = [table[..., :pairs] for table in given] if self.table == "first half" else given
        return Rotation(cos, sin, pairs)

    def _pairs(self, table: Tensor) -> int:
        return table.shape[-1] if self.table == "pairs" else table.shape[-1] // 2

    def _fits(self, args: tuple[Tensor, ...], axis: int) -> bool:
        cos, sin = args[-2:]
        fits = [
            x.ndim == 4 and self._fit(cos, sin, x.shape[0], x.shape[3 - axis], x.shape[3], x.device) for x in args[:-2]
        ]
        return all(fits)

    def _fit(self, cos: Tensor, sin: Tensor, batch: int, length: int, head_size: int, device: torch.device) -> bool:
        if cos.ndim != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad or cos.device != device:
            return False
        width = 2 * self._pairs(cos)
        if length != cos.shape[1] or (cos.shape[0] != 1 and cos.shape[0] != batch) or not 0 < width <= head_size:
            return False
        return (width == head_size or self.partial) and (self.table == "pairs" or width == cos.shape[2])


class Rotary:
    relies_on = "code"

    def __init__(self, code: Code, forms: tuple[tuple[str, Form], ...]) -> None:
        self.kind = code.owner
        self.forms = forms
        stock = _functions(code.owner.forward)
        ours = {name: functools.partial(form.call, stock[name]) for name, form in forms if name in stock}
        self.forward = rebound(code.owner.forward, ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.kind, self.forms)

    def __deepcopy__(self, memo: object) -> "Rotary":
        return self

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(module, None)
        return self.forward(module, *args, **kwargs)

    def why_not(self, module: Any, /) -> str | None:
        return None

    def renewed(self, module: Any, /) -> "Rotary | str":
        with probe.probing():
            return recognise(module)


def _shared(kind: type[Module], forms: tuple[tuple[str, Form], ...], *_: object) -> Rotary:
    """Returns the one part for all the layers that run the same code, which `torch.compile` then compiles once.

    Pickles of format 1 pass more arguments.
    """
    return _for_code(code_of(kind, "forward"), forms)


_for_code = functools.lru_cache(maxsize=256)(Rotary)


def _parameters(function: Any) -> list[str]:
    """The names of a function's parameters.

    With the `kernels` package installed, Transformers makes modules of these functions.
    """
    function = function.forward if isinstance(function, Module) else function
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return list(inspect.signature(function).parameters) if is_python else []


def _functions(forward: Any) -> dict[str, Callable[..., Any]]:
    """The global functions that it names, and that take `cos` and `sin`."""
    forward = inspect.unwrap(forward)
    named = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    return {name: x for name, x in named.items() if {"cos", "sin"} <= set(_parameters(x))}


def is_candidate(module: Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    return isinstance(part_of(module), Rotary) or (inspect.isfunction(forward) and bool(_functions(forward)))


def recognise(module: Any) -> Rotary | str:
    if reason := why_not_stock(module):
        return reason
    code = code_of(type(module), "forward")
    forms = tuple((name, form) for name, x in _functions(type(module).forward).items() if (form := _form_of(x, code)))
    if not forms:
        return "it is not a rotation of pairs of channels in place"
    return _shared(type(module), forms)


@functools.lru_cache(maxsize=256)
def _form_of(function: Callable[..., Any], reached: Code) -> Form | None:
    """`reached` is a part of the cache's key, since the function's meaning depends on its helpers."""
    tensors = _parameters(function).index("cos")

    def agrees(form: Form, width: int, **options: int) -> bool:
        inputs = [probe.random(2, 3, 3, width) for _ in range(tensors)]
        tables = probe.random(2, 2, 3, 4 if form.table == "pairs" else 8)
        theirs = probe.outcome(lambda *x: function(*x, *tables, **options), *inputs)
        return probe.agree(theirs, probe.outcome(lambda *x: form.call(NotImplemented, *x, *tables, **options), *inputs))

    tables: tuple[Table, ...] = ("channels", "pairs", "first half")
    for interleaved, table in itertools.product((False, True), tables):
        if agrees(form := Form(tensors, interleaved, table, True, (1, 2)), 8):
            axes = tuple(axis for axis in form.axes if agrees(form, 8, unsqueeze_dim=axis))
            return Form(tensors, interleaved, table, agrees(form, 12), axes)
    return None
