"""Rotary embeddings. They are functions in a model's source module, and rebinding one would reach every model.

So an attention layer gets a `forward` that is its own code with other globals.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.nn import Module

from tilewright.hf.parts import Stock, is_ordinary, probe, stock_class, stock_forward
from tilewright.hf.parts.deferred import Normed, ask, real
from tilewright.hf.parts.norm import is_candidate as is_norm
from tilewright.hf.source import asks_for_attention
from tilewright.ops.rowwise.api import rotate
from tilewright.runtime.torch_compat import has_hooks

NAME = "rotary embedding"
Table = Literal["channels", "pairs", "first half"]  # what has a column; or the first half has one for each pair


@dataclass(frozen=True)
class Form:
    """Of a function of `(*tensors, cos, sin, unsqueeze_dim=1)`."""

    tensors: int
    interleaved: bool
    table: Table
    partial: bool = False  # whether the channels past the table's pass through
    axes: tuple[int, ...] = ()  # the values of `unsqueeze_dim` that may be given

    def call(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        axis = kwargs.get("unsqueeze_dim", 1)
        known = len(args) == self.tensors + 2 and len(kwargs) == (axis in self.axes and "unsqueeze_dim" in kwargs)
        norms = [x.norm if isinstance(x, Normed) and x.value is None else () for x in args]
        inputs = [x.x if norm else real(x) for x, norm in zip(args, norms, strict=True)]
        if not known or not all([is_ordinary(x) for x in inputs]) or not self._fits(inputs, axis):  # noqa: C419
            return stock(*[real(x) for x in args], **kwargs)
        pairs = self._pairs(args[-1])
        cos, sin = [(x[..., :pairs] if self.table == "first half" else x).unsqueeze(axis) for x in args[-2:]]
        rotated = [rotate(inputs[i], cos, sin, pairs, self.interleaved, *norms[i]) for i in range(self.tensors)]
        return rotated[0] if self.tensors == 1 else tuple(rotated)

    def _pairs(self, table: Tensor) -> int:
        return table.shape[-1] if self.table == "pairs" else table.shape[-1] // 2

    def _fits(self, args: list[Tensor], axis: int) -> bool:
        cos, sin = args[-2:]
        if cos.ndim != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
            return False
        width = 2 * self._pairs(cos)
        for x in args[:-2]:
            if x.ndim != 4 or x.device != cos.device or x.shape[3 - axis] != cos.shape[1]:
                return False
            if (cos.shape[0] != 1 and cos.shape[0] != x.shape[0]) or not 0 < width <= x.shape[3]:
                return False
            if width < x.shape[3] and not self.partial:
                return False
        return self.table == "pairs" or width == cos.shape[2]


class Rotary:
    def __init__(self, kind: type[Module], forms: tuple[tuple[str, Form], ...], norms: tuple[str, ...]) -> None:
        self.kind, self.forms, self.norms, stock = kind, forms, norms, _functions(kind.forward)
        self.forward = _rebound(kind.forward, {name: functools.partial(form.call, stock[name]) for name, form in forms})

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.kind, self.forms, self.norms)

    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """The norms of the heads wait for the rotation. Our attention function would finish one that meets none."""
        fuses = module.training and self.norms and str(module.config._attn_implementation).startswith("tilewright")
        norms = [getattr(module, name) for name in self.norms] if fuses else []
        for norm in norms:
            ask(norm, not has_hooks(norm))
        try:
            return self.forward(module, *args, **kwargs)
        finally:
            for norm in norms:
                ask(norm, False)

    def why_not(self, module: Any, /) -> str | None:
        return None


@functools.cache
def _shared(kind: type[Module], forms: tuple[tuple[str, Form], ...], norms: tuple[str, ...]) -> Rotary:
    """One for all the layers, which `torch.compile` then compiles once."""
    return Rotary(kind, forms, norms)


def _rebound(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy that sees other values for these globals. A decorator's wrapper gets a copy of what it wraps."""
    scope, cells = function.__globals__ | names, function.__closure__
    del scope["__name__"]  # or PyTorch 2.11's compiler would look the names up in the module of that name
    if inner := getattr(function, "__wrapped__", None):
        stock, ours = types.CellType(inner), types.CellType(_rebound(inner, names))
        scope, cells = function.__globals__, tuple(ours if cell == stock else cell for cell in cells or ())
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _parameters(function: Any) -> list[str]:
    """With the `kernels` package installed, Transformers makes modules of these functions."""
    function = function.forward if isinstance(function, Module) else function
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return list(inspect.signature(function).parameters) if is_python else []


def _functions(forward: Any) -> dict[str, Callable[..., Any]]:
    """The global functions that it names, and that take `cos` and `sin`."""
    forward = inspect.unwrap(forward)
    named = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    return {name: x for name, x in named.items() if {"cos", "sin"} <= set(_parameters(x))}


def is_candidate(module: Module) -> bool:
    return inspect.isfunction(stock_forward(module)) and bool(_functions(stock_forward(module)))


def recognise(module: Any) -> Rotary | str:
    forms = tuple((name, form) for name, x in _functions(stock_forward(module)).items() if (form := _form_of(x)))
    if not forms:
        return "it is not a rotation of pairs of channels in place"
    children = module.named_children() if hasattr(module, "config") and asks_for_attention(type(module)) else ()
    return _shared(stock_class(module), forms, tuple(name for name, child in children if is_norm(child)))


@functools.cache
def _form_of(function: Callable[..., Any]) -> Form | None:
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
