"""What a user's function gets in place of its 0-d tensors. Each PyTorch function on one adds nodes to a program."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from tilewright.core.functions.bounds import CAN_OVERFLOW, OF_KIND, RULES, Bounds
from tilewright.core.functions.evaluation import TYPES
from tilewright.core.functions.program import KINDS, REALS, Node
from tilewright.runtime.torch_compat import tree_leaves

KIND_OF = {torch.bool: "bool", torch.int64: "long", torch.float32: "float", torch.float64: "double"}
KIND_OF |= dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), "int")
ROUNDINGS = {torch.float16: "half", torch.bfloat16: "bfloat16"}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass
class Captured:
    """The tensors and numbers that the functions of one call have captured."""

    device: torch.device
    sizes: Sequence[int]  # The numbers of sequences, heads, queries and keys.
    tensors: list[Tensor] = field(default_factory=list)
    # The captured tensors as they were before they were reshaped or moved.
    sources: list[Tensor] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)


@dataclass
class Trace:
    name: str  # The name of the argument that the function was passed as.
    captured: Captured
    functions: dict[str, Callable[..., Any]]  # by PyTorch's names; each takes the trace first
    nodes: list[Node] = field(default_factory=list)
    quotients: dict[tuple[int, int], "Scalar"] = field(default_factory=dict)  # `//` and `%` share one
    bounds: dict[int, Bounds] = field(default_factory=dict)  # The range of each node that is an integer or a boolean.
    wrapping: set[int] = field(default_factory=set)  # the nodes that the user has made int32, which wrap as in PyTorch

    def add(
        self, operation: str, kind: str, *inputs: "Scalar", slot: int = 0, bounds: Bounds | None = None
    ) -> "Scalar":
        """Arithmetic that could overflow 32 bits is done in 64."""
        index = len(self.nodes)
        sources = tuple([x.index for x in inputs])
        if kind in OF_KIND:
            if bounds is None and kind != "bool" and operation in RULES and all([x in self.bounds for x in sources]):
                bounds = RULES[operation](*[self.bounds[x] for x in sources])
            if kind == "int" and self._wraps(sources):
                self.wrapping.add(index)
            if bounds is None or not bounds.lie_within(OF_KIND[kind]):
                if kind == "int" and operation in CAN_OVERFLOW and index not in self.wrapping:
                    return self.add(operation, "long", *[x.cast("long") for x in inputs])
                bounds = OF_KIND[kind]
            self.bounds[index] = bounds
        self.nodes.append(Node(operation, kind, sources, slot))
        return Scalar(self, index)

    def _wraps(self, sources: tuple[int, ...]) -> bool:
        others = [self.nodes[x] for x in sources if x not in self.wrapping]
        return len(others) < len(sources) and all(x.operation == "number" or x.kind == "bool" for x in others)

    def refuse(self, what: str) -> NoReturn:
        refuse(self.name, what)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        bare = name.strip("_")
        if bare not in self.functions and name.startswith("__r") and bare[1:] in self.functions:
            bare, args = bare[1:], args[::-1]
        if bare not in self.functions or (name.endswith("_") and not name.endswith("__")):
            self.refuse(f"`{name}`")
        if bare != "getitem" and args and isinstance(args[0], Row):
            self.refuse(f"`{name}` on several elements of a tensor at once, where it may only index one")
        try:
            return self.functions[bare](self, *args, **kwargs)
        except TypeError:
            self.refuse(f"`{name}` with these arguments")

    def read(self, tensor: Tensor, indices: tuple[Any, ...], source: Tensor | None = None) -> "Scalar | Row":
        if len(indices) < tensor.ndim:
            return Row(self, tensor, indices)
        if len(indices) > tensor.ndim or not tensor.numel():
            raise IndexError(f"{self.name} takes {len(indices)} indices into a tensor of shape {list(tensor.shape)}")
        kind = "wide" if tensor.dtype in (*ROUNDINGS, torch.float32) else KIND_OF.get(tensor.dtype)
        # A model that is spread over several GPUs needs this.
        between_gpus = tensor.is_cuda and self.captured.device.type == "cuda"
        if kind is None or (tensor.ndim and tensor.device != self.captured.device and not between_gpus):
            self.refuse(f"a tensor of {tensor.dtype} on {tensor.device}, beside queries on {self.captured.device}")
        positions = [self.scalar(x) for x in indices]
        if any(x.kind not in ("int", "long") for x in positions):
            self.refuse("an index that is not an integer")
        tensors = self.captured.tensors
        if (slot := next((i for i, x in enumerate(tensors) if x is tensor), None)) is None:
            slot = len(tensors)
            tensors.append((tensor if tensor.ndim else tensor[None]).to(self.captured.device))
            self.captured.sources.append(tensor if source is None else source)
        limits = torch.iinfo(tensor.dtype) if kind == "int" else None
        element = self.add(
            "read", kind, *positions, slot=slot, bounds=Bounds(limits.min, limits.max) if limits else None
        )
        return element.wrapping(tensor.dtype == torch.int32)

    def scalar(self, x: Any, kind: str = "bool") -> "Scalar":
        """Promoted to at least this kind."""
        if isinstance(x, Tensor) and x.numel() == 1:
            x = self.read(x.reshape(()), (), x)
        if isinstance(x, Scalar):
            return x.cast(max(x.kind, kind, key=KINDS.index))
        if isinstance(x, (Tensor, Row)):
            self.refuse("several elements of a tensor at once, where it may only index one")
        if (own := kind_of_number(x)) is None or (own == "long" and abs(x) > 2**53):
            self.refuse(f"{x!r}, which is no number that it can hold")
        self.captured.numbers.append(float(x))
        slot = len(self.captured.numbers) - 1
        bounds = None if own == "float" else Bounds(int(x), int(x))
        return self.add("number", max(own, kind, key=KINDS.index), slot=slot, bounds=bounds)

    def promoted(self, operands: tuple[Any, ...], least: str = "bool") -> list["Scalar"]:
        known = [x if kind_of_number(x) else self.scalar(x) for x in operands]
        kind = max(least, *(kind_of_number(x) or x.kind for x in known), key=KINDS.index)
        return [self.scalar(x, kind) for x in known]


def refuse(name: str, what: str) -> NoReturn:
    raise ValueError(f"{name} cannot be translated into a kernel: it uses {what}")


def kind_of_number(x: Any) -> str | None:
    if isinstance(x, (Scalar, Row, Tensor)) or not isinstance(x, (bool, Real)):
        return None
    if isinstance(x, Integral):
        return "bool" if isinstance(x, bool) else "int" if abs(int(x)) < 2**31 else "long"
    return "float"


class Tracer(Protocol):
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def refuse(self, what: str) -> NoReturn: ...


def _arguments(args: Any, kwargs: Any) -> Iterator[Any]:
    """The likely places come first, since walking them all is slow."""
    yield from args
    yield from args[-1] if args and type(args[-1]) is tuple else ()
    yield from tree_leaves((args, kwargs))


class Traced:
    __array_ufunc__ = None  # so that a NumPy number leaves its operators to ours
    trace: Tracer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.where:
            return Traced.where(*args, **(kwargs or {}))
        trace = next(x.trace for x in _arguments(args, kwargs) if isinstance(x, Traced))
        return trace.call(function.__name__, *args, **(kwargs or {}))

    def where(self: Any, condition: Any, other: Any) -> Any:
        """The one method whose arguments are not in its function's order."""
        return torch.where(condition, self, other)

    def __getitem__(self, index: Any) -> Any:
        return self.trace.call("getitem", self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name, callable)):  # a property, which the method below would stand for wrongly
            self.trace.refuse(f"`{name}`")
        return functools.partial(self.trace.call, name, self)

    def _in_python(self, *_: Any) -> NoReturn:
        self.trace.refuse(
            "a value in Python: in `if`, `and`, `or`, `min`, `max` or `math`, as a list's index, in a set, as a "
            "dictionary's key or in a string. Write it with torch.where, &, | and tensors"
        )

    __bool__ = __index__ = __float__ = __iter__ = __hash__ = __str__ = __format__ = _in_python


class Row(Traced):
    """A captured tensor with some of its indices."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices


class Scalar(Traced):
    trace: Trace
    shape, ndim = torch.Size(), 0

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self.index, self.kind = trace, index, trace.nodes[index].kind

    @property
    def is_real(self) -> bool:
        return self.kind in REALS

    @property
    def device(self) -> torch.device:
        return self.trace.captured.device

    @property
    def dtype(self) -> torch.dtype:
        return TYPES.get(self.kind, torch.float32)

    @property
    def bounds(self) -> Bounds:
        return self.trace.bounds[self.index]

    def within(self, low: int, high: int) -> "Scalar":
        """Notes tighter bounds than interval arithmetic finds."""
        self.trace.bounds[self.index] = Bounds(low, high)
        return self

    def wrapping(self, wraps: bool) -> "Scalar":
        """Notes whether it is an int32 of the user's."""
        (self.trace.wrapping.add if wraps else self.trace.wrapping.discard)(self.index)
        return self

    def cast(self, kind: str) -> "Scalar":
        return self if kind == self.kind else self.trace.add("cast", kind, self)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.trace.call(name, self, *others)


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift", "matmul")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))
