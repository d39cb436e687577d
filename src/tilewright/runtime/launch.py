"""One kernel launch, compiled for the kinds of its arguments."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.runtime import interpreter, triton_compat
from tilewright.runtime.arguments import AlignedStride, Descriptor, Double, Single, Size, Stride, fixed, misalignment
from tilewright.runtime.binary import Binary
from tilewright.runtime.lengths import Length
from tilewright.runtime.stand_in import StandIn
from tilewright.runtime.target import Target
from tilewright.runtime.triton_compat import Path, Request


class Encoded(NamedTuple):
    """`encode(address, shape, strides)` gives a descriptor in the form that TMA reads."""

    descriptor: Descriptor
    encode: Callable[[int, tuple[int, ...], tuple[int, ...]], object]


@dataclass
class Signature:
    """Sorts a launch's arguments into what the compiler is told and what is passed at run time."""

    constants: dict[Path, Any] = field(default_factory=dict)
    divisors: dict[Path, int] = field(default_factory=dict)
    flat_types: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def add(self, value: Any, path: Path = ()) -> Any:
        """Returns the value's type as Triton writes it."""
        if isinstance(value, tuple):
            types = [self.add(item, (*path, i)) for i, item in enumerate(value)]
            return tuple(types) if type(value) is tuple else type(value)(*types)
        if isinstance(value, StandIn):
            if value.tells_alignment and not misalignment(value):
                self.divisors[path] = 16
            return self._pass("*" + triton_compat.type_name(value.dtype), value)
        if isinstance(value, Descriptor):
            return self._add_descriptor(value)
        if isinstance(value, (float, Single, Double)):
            return self._pass("fp64" if isinstance(value, Double) else "fp32", value)
        if isinstance(value, (int, Length)) and not isinstance(value, bool):
            if isinstance(value, AlignedStride):
                self.divisors[path] = value.elements_per_unit
            elif isinstance(value, Size) and value % 8 == 0:
                self.divisors[path] = 8
            narrow = not isinstance(value, Stride) and -(2**31) <= value < 2**31
            return self._pass("i32" if narrow else "i64", value)
        self.constants[path] = fixed(value)
        return "constexpr"

    def _add_descriptor(self, descriptor: Descriptor) -> str:
        self._pass("nvTmaDesc", descriptor)
        for size in descriptor.shape:
            self._pass("i32", size)
        for stride in descriptor.strides:
            self._pass("i64", stride)
        dtype = triton_compat.type_name(descriptor.base.dtype)
        return f"tensordesc<{dtype}{list(descriptor.block)},{descriptor.layout!r}>"

    def _pass(self, type_name: str, value: Any) -> str:
        self.flat_types.append(type_name)
        self.values.append(value)
        return type_name


binaries: dict[Any, Binary] = {}  # every variant that this process has asked for; no key holds a length


class Launch:
    """Making one compiles nothing: its plan builds all its `binary`s before any of it runs."""

    def __init__(self, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], target: Target) -> None:
        signature = Signature()
        options = {name: int(x) if isinstance(x, Length) else x for name, x in options.items()}
        types = signature.add(arguments)
        constants = signature.constants
        divisors = signature.divisors
        key = (id(kernel), target, types, *(tuple(d.items()) for d in (constants, divisors, options)))
        request = Request(kernel, target, types, constants, divisors, options)
        self.binary = binaries.setdefault(key, Binary(request, tuple(signature.flat_types)))
        encoders = map(self._encoder, itertools.count())
        self.values = [Encoded(x, next(encoders)) if isinstance(x, Descriptor) else x for x in signature.values]

    def _encoder(self, index: int) -> Callable[..., object]:
        """Encodes a TMA descriptor.

        It remembers its results, since PyTorch's allocator hands out the same addresses in each step.
        """
        binary = self.binary
        encoder = functools.cache(lambda: triton_compat.encoder(binary.build(), index))  # Nothing is compiled yet.
        return functools.lru_cache(1024)(lambda *described: encoder()(*described))

    def start(self, programs: int, stream: int, values: tuple[Any, ...]) -> None:
        """The first call loads the kernel onto the GPU, and puts its launcher in this method's place."""
        vars(self)["start"] = launch = self.binary.loaded.launch
        launch(programs, stream, values)


def interpret(kernel: Any, programs: int, *arguments: Any) -> None:
    interpreter.mend()
    kernel[(programs,)](*arguments)
