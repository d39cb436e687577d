"""A traced function. It travels as text through an operation's schema, and holds no name or value of the user's.

Its tensors and numbers travel beside it, so new values give the same program, and so the same kernel.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

# In the order of promotion. "float" has 32 bits, "wide" is the type of the scores, and "double" has 64 bits.
KINDS = ("bool", "int", "long", "float", "wide", "double")
REALS = KINDS[3:]
INPUTS = ("score", "batch", "head", "query", "key")


class Node(NamedTuple):
    operation: str
    kind: str
    inputs: tuple[int, ...] = ()  # earlier nodes
    slot: int = 0  # which captured tensor a "read" takes, or which number a "number" is


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    value: int
    derivative: int | None = None  # The node of the function's derivative by the score, or None if that is 1.
    # Each read that needs a gradient, with the node of the derivative by it.
    partials: tuple[tuple[int, int], ...] = ()
    fault: int | None = None  # true where the value depends on a read out of range, unless that cannot happen

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def needed_by(self, node: int) -> list[int]:
        return needed_by(self.nodes, node)

    def operations_in(self, node: int) -> set[str]:
        return {self.nodes[index].operation for index in self.needed_by(node)}


def needed_by(nodes: Sequence[Node], node: int) -> list[int]:
    """The nodes that `node` depends on, in their order. The last is `node` itself."""
    needed = {node}
    for index in range(node, -1, -1):
        needed.update(nodes[index].inputs if index in needed else ())
    return sorted(needed)


def out_of_range(function: str) -> ValueError:
    return ValueError(f"{function} reads a tensor out of range, and neither torch.where nor a mask discards that value")


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> Program:
    nodes, value, derivative, partials, fault = Program(*json.loads(text))
    nodes = tuple(Node(name, kind, tuple(map(int, inputs)), int(slot)) for name, kind, inputs, slot in nodes)
    derivative, fault = (x if x is None else int(x) for x in (derivative, fault))
    return Program(nodes, int(value), derivative, tuple((int(a), int(b)) for a, b in partials), fault)
