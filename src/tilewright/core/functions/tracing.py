"""Runs a user's function on `Scalar`s, and differentiates what it did."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright.core.functions.bounds import Bounds
from tilewright.core.functions.faults import fault_of
from tilewright.core.functions.program import INPUTS, Program
from tilewright.core.functions.scalar import Captured, Scalar, Trace
from tilewright.core.functions.vocabulary import FUNCTIONS


def _chosen(where: Any, grad: Any) -> Any:
    return torch.where(where, grad, 0.0)


def _extreme(first_wins: Any, tie: Any, grad: Any) -> tuple[Any, Any]:
    first = torch.where(tie, grad * 0.5, _chosen(first_wins, grad))
    return first, grad - first


# From the gradient of a node's result, that result and its inputs, to the gradient of each input.
GRADIENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("cast", "half", "bfloat16"), lambda grad, y, x: (grad,)),
    "add": lambda grad, y, a, b: (grad, grad),
    "sub": lambda grad, y, a, b: (grad, -grad),
    "mul": lambda grad, y, a, b: (grad * b, grad * a),
    "div": lambda grad, y, a, b: (grad / b, -grad * y / b),
    "neg": lambda grad, y, x: (-grad,),
    "abs": lambda grad, y, x: (grad * x.sign(),),
    "minimum": lambda grad, y, a, b: _extreme(a < b, a == b, grad),
    "maximum": lambda grad, y, a, b: _extreme(a > b, a == b, grad),
    "clamp_min": lambda grad, y, x, low: (_chosen(x >= low, grad), _chosen(x < low, grad)),
    "clamp_max": lambda grad, y, x, high: (_chosen(x <= high, grad), _chosen(x > high, grad)),
    "where": lambda grad, y, condition, a, b: (None, _chosen(condition, grad), torch.where(condition, 0.0, grad)),
    "exp": lambda grad, y, x: (grad * y,),
    "exp2": lambda grad, y, x: (grad * math.log(2) * y,),
    "expm1": lambda grad, y, x: (grad * x.exp(),),
    "log": lambda grad, y, x: (grad / x,),
    "log2": lambda grad, y, x: (grad / math.log(2) / x,),
    "log1p": lambda grad, y, x: (grad / (1 + x),),
    "sin": lambda grad, y, x: (grad * x.cos(),),
    "cos": lambda grad, y, x: (-grad * x.sin(),),
    "tanh": lambda grad, y, x: (grad * (1 - y * y),),
    "sigmoid": lambda grad, y, x: (grad * y * (-x).sigmoid(),),
    "erf": lambda grad, y, x: (grad * (2 / math.sqrt(math.pi)) * (-x * x).exp(),),
    "sqrt": lambda grad, y, x: (grad * 0.5 / y,),
    "rsqrt": lambda grad, y, x: (grad * -0.5 * y * y * y,),
}


def check_function(name: str, function: Any) -> tuple[str, ...]:
    """Returns the names of its inputs."""
    inputs = INPUTS if name == "score_mod" else INPUTS[1:]
    if not callable(function):
        raise TypeError(f"{name} must be a function of ({', '.join(inputs)}), got {type(function).__name__}")
    return inputs


def inputs_of(name: str, captured: Captured) -> list[Scalar]:
    """Begins a new trace, and returns the function's arguments in it."""
    trace = Trace(name, captured, FUNCTIONS)
    inputs = [trace.add("score", "wide")] if name == "score_mod" else []
    for index, size in zip(INPUTS[1:], captured.sizes, strict=True):
        inputs.append(trace.add(index, "int", bounds=Bounds(0, max(size - 1, 0))))
    return inputs


def _run(name: str, function: Any, captured: Captured) -> Scalar:
    check_function(name, function)
    inputs = inputs_of(name, captured)
    return inputs[0].trace.scalar(function(*inputs))


def traced_mask(function: Any, captured: Captured) -> Program:
    result = _run("mask_mod", function, captured)
    if result.kind != "bool":
        raise TypeError(f"mask_mod must return a boolean, got {result.dtype}")
    fault = fault_of(result)
    return Program(tuple(result.trace.nodes), result.index, fault=None if fault is None else fault.index)


def traced_score(function: Any, captured: Captured) -> Program:
    result = _run("score_mod", function, captured)
    if result.kind == "bool":
        raise TypeError("score_mod must return a score, got a boolean: pass a condition as mask_mod")
    result, trace = result.cast("wide"), result.trace
    if (fault := fault_of(result)) is not None:
        result = result + torch.where(fault, math.nan, trace.scalar(0.0, "wide"))  # type: ignore[call-overload]
    nodes = trace.nodes[: result.index + 1]
    reads = [i for i, x in enumerate(nodes) if x.operation == "read" and captured.tensors[x.slot].requires_grad]
    varying = {0, *reads}
    for index, node in enumerate(nodes):
        if node.operation in GRADIENTS and node.kind in ("wide", "double") and varying.intersection(node.inputs):
            varying.add(index)
    one = trace.scalar(1.0, "wide")
    grads: dict[int, Any] = {result.index: one}
    for index in sorted(varying, reverse=True):
        if index in grads and (node := nodes[index]).operation in GRADIENTS:
            found = GRADIENTS[node.operation](grads[index], *(Scalar(trace, i) for i in (index, *node.inputs)))
            for source, grad in zip(node.inputs, found, strict=True):
                if source in varying:
                    grads[source] = grads[source] + grad if source in grads else grad
    derivative = grads[0].cast("wide") if 0 in grads else trace.scalar(0.0, "wide")
    partials = tuple((read, grads[read].cast("wide").index) for read in reads if read in grads)
    derivative_node = None if derivative is one else derivative.index
    fault_node = None if fault is None else fault.index
    return Program(tuple(trace.nodes), result.index, derivative_node, partials, fault_node)
