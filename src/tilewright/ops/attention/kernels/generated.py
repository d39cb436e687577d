"""Writes a program as a `triton.jit` function of `(state, block, scores, CONFIG)`, which Gluon kernels can call too.

The source is made of this file's templates and of integers alone.
"""

import functools
import hashlib
import linecache
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core.functions.program import REALS, Program, parsed
from tilewright.ops.attention.kernels.terms import softcap
from tilewright.ops.attention.problem import Options, Tensors, captured_by
from tilewright.ops.common.elements import exact_tanh
from tilewright.runtime.arguments import Constant, scalar, table
from tilewright.runtime.lengths import computed
from tilewright.runtime.types import Function

TYPES = {"bool": "tl.int1", "int": "tl.int32", "long": "tl.int64"}
TYPES |= {"float": "tl.float32", "wide": "scores.dtype", "double": "tl.float64"}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt")},
    **{name: f"tl.{name}({{0}})" for name in ("floor", "ceil")},
    **{name: f"{name}({{0}})" for name in ("expm1", "log1p")},
    **dict.fromkeys(("minimum", "clamp_max"), "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"),
    **dict.fromkeys(("maximum", "clamp_min"), "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"),
    "score": "scores",
    "batch": "block.sequence.index",
    "head": "block.heads",
    "query": "block.queries",
    "key": "block.keys",
    "cast": "{0}",
    "detach": "{0}",
    "half": "{0}.to(tl.float16)",
    "bfloat16": "{0}.to(tl.float32).to(tl.bfloat16)",
    "neg": "{0} * -1",
    "div": "quotient({0}, {1})",
    "floordiv": "floor_quotient({0}, {1})",
    "truncdiv": "{0} // tl.where({1} == 0, 1, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "sqrt": "root({0})",
    "tanh": "tanh({0}, CONFIG)",
    "sigmoid": "1 / (1 + tl.exp({0} * -1))",
}
UNBOUNDED = {"div", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "read"}


def state_of(text: str, t: Tensors, options: Options) -> tuple[Any, ...]:
    """An item for each tensor that is read and each number, in the order of the nodes."""
    tensors, numbers = captured_by(t, options)
    items: list[Any] = [0]  # a tuple cannot be empty
    for node in parsed(text).nodes:
        if node.operation == "read":
            x = tensors[node.slot]
            items.append((x.view(torch.uint8) if x.dtype == torch.bool else x, _strides(x), tuple(x.shape)))
        elif node.operation == "number":
            number = numbers[node.slot]
            dtype = torch.float64 if node.kind == "double" else options.tile
            items.append(scalar(number, dtype) if node.kind in REALS else computed(int, number))
    return tuple(items)


def _strides(x: torch.Tensor) -> tuple[Any, ...]:
    """A captured tensor's strides, in 32 bits where those suffice, since a block may read an element for each of its
    scores.
    """
    if sum(size * step for size, step in zip(x.shape, x.stride(), strict=True)) >= 2**31:
        return table(x).strides
    return tuple(Constant(1) if step == 1 else step for step in x.stride())


@functools.cache
def function(text: str, wanted: int, role: str = "value") -> Function:
    """Gives a node's value; or as a "derivative", with 0 where that is not finite; or the flat "place" that a read
    takes."""
    program = parsed(text)
    lines = [
        f"x{i} = tl.cast({_expression(program, i)}, {TYPES[program.nodes[i].kind]})" for i in program.needed_by(wanted)
    ]
    result = f"x{wanted}"
    if role == "place":
        result = "tl.cast(0, tl.int64)"
        for axis, index in enumerate(_indices(program, wanted)):
            result = f"({result}) * {_item(program, wanted)}[2][{axis}] + {index}"
    # A hidden key's infinite derivative must not reach the sums.
    elif role == "derivative" and program.operations_in(wanted) & UNBOUNDED:
        result = f"tl.where({result} - {result} == 0, {result}, 0.0)"
    if role != "derivative":
        result = f"tl.broadcast({result}, scores)[0]"
    body = "".join(f"    {line}\n" for line in (*lines, f"return {result}"))
    name = f"{role}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, path = f"def {name}(state, block, scores, CONFIG: tl.constexpr):\n{body}", f"<tilewright {name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # where Triton reads it from
    helpers = clamped, quotient, floor_quotient, root, expm1, log1p, exact_tanh, softcap.tanh
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl} | {x.__name__: x for x in helpers}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


def _item(program: Program, index: int) -> str:
    return f"state[{sum(node.operation in ('read', 'number') for node in program.nodes[: index + 1])}]"


def _indices(program: Program, read: int) -> list[str]:
    return [f"clamped(x{x}, {_item(program, read)}[2][{axis}])" for axis, x in enumerate(program.nodes[read].inputs)]


def _expression(program: Program, index: int) -> str:
    node = program.nodes[index]
    item = _item(program, index)
    if node.operation == "number":
        return item
    if node.operation == "read":
        offsets = "".join(f" + {x} * {item}[1][{axis}]" for axis, x in enumerate(_indices(program, index)))
        return f"tl.load({item}[0] + (0{offsets}))"
    if node.operation == "tanh" and (node.kind == "double" or "score" not in program.operations_in(index)):
        # A tanh that does not involve the score may decide what is hidden, so it is exact.
        return f"exact_tanh(x{node.inputs[0]})"
    if fused := _multiply_add(program, index):
        return fused
    if node.operation == "cast" and node.kind in REALS and (size := program.nodes[node.inputs[0]]).operation == "abs":
        # A float's absolute value is free, unlike an integer's.
        return f"tl.abs(tl.cast(x{size.inputs[0]}, {TYPES[node.kind]}))"
    return TEMPLATES[node.operation].format(*(f"x{x}" for x in node.inputs))


def _multiply_add(program: Program, index: int) -> str | None:
    """Writes a sum with a product as one fused multiply-add, if it depends on the score.

    What is worked out without the score may decide what is hidden, and rounds as in PyTorch.
    """
    node = program.nodes[index]
    if node.operation in ("add", "sub") and node.kind in REALS and "score" in program.operations_in(index):
        terms = [f"x{node.inputs[0]}", f"x{node.inputs[1]}"]
        signs = "", " * -1" if node.operation == "sub" else ""
        for side in (1, 0):
            if (product := program.nodes[node.inputs[side]]).operation == "mul":
                a, b = product.inputs
                return f"tl.fma(x{a}{signs[side]}, x{b}, {terms[1 - side]}{signs[1 - side]})"
    return None


@triton.jit
def clamped(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Tiles run past the sequences' ends, so even a right function asks for elements that do not exist."""
    return tl.minimum(tl.maximum(tl.where(index < 0, index + size, index), 0), size - 1)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def floor_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    b = tl.where(b == 0, 1, b)
    truncated = a // b
    return tl.where((truncated * b != a) & ((a ^ b) < 0), truncated - 1, truncated)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = exact_tanh(x * 0.5)
    return tl.where(tl.abs(x) < 1, 2 * half / (1 - half), tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    whole = 1 + x
    return tl.where(whole == 1, x, tl.log(whole) * tl.where(x < 1, x / (whole - 1), 1.0))
