"""Where a traced function's result depends on an element that its tensor does not have.

Kernels clamp every index, because tiles run past the sequences' ends. So a function may read out of range where it
then discards the value, by `where`, `&` or `|`. Anywhere else that is a fault, as it is in PyTorch.
"""

import functools
import operator
from typing import Any

from tilewright.core.functions.bounds import Bounds
from tilewright.core.functions.program import needed_by
from tilewright.core.functions.scalar import Scalar


def fault_of(result: Scalar) -> Scalar | None:
    """A boolean that is true there, or `None` if the bounds of the indices rule it out."""
    trace = result.trace
    faults = dict[int, Any]()
    for index in needed_by(trace.nodes, result.index) if trace.captured.tensors else ():
        node = trace.nodes[index]
        found = [faults.get(x) for x in node.inputs]
        if node.operation != "read" and all(x is None for x in found):
            continue
        inputs: list[Any] = [Scalar(trace, x) for x in node.inputs]
        if node.operation == "read":
            found += map(_outside, inputs, trace.captured.tensors[node.slot].shape)
        elif node.operation == "where":
            found[1:] = _both(found[1], inputs[0]), _both(found[2], ~inputs[0])
        elif node.operation in ("and", "or") and node.kind == "bool":
            # Where one input does not decide the result, the other's fault counts.
            undecided = inputs if node.operation == "and" else [~x for x in inputs]
            found = [_both(found[0], undecided[1]), _both(found[1], undecided[0]), _both(*found)]
        if found := [x for x in found if x is not None]:
            faults[index] = functools.reduce(operator.or_, found)
    return faults.get(result.index)


def _outside(index: Any, size: int) -> Any:
    """A negative index counts from the end."""
    return None if index.bounds.lie_within(Bounds(-size, size - 1)) else (index < -size) | (index >= size)


def _both(a: Any, b: Any) -> Any:
    return None if a is None or b is None else a & b
