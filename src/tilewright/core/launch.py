"""One kernel launch with everything settled except the tensors' addresses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.core import triton_compat
from tilewright.core.arguments import AlignedStride, Constant, Descriptor, Double, Size, Stride, misalignment
from tilewright.core.target import Target
from tilewright.core.triton_compat import Path

Locate = Callable[[torch.Tensor], tuple[int, int]]  # a stand-in's slot, and its distance in bytes from the slot's start


def same_kind(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


@dataclass
class Signature:
    """Sorts a launch's arguments into what the compiler is told and what is passed at run time."""

    locate: Locate
    constants: dict[Path, Any] = field(default_factory=dict)
    divisors: dict[Path, int] = field(default_factory=dict)
    flat_types: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    pointers: list[tuple[int, int, int]] = field(default_factory=list)  # position, slot, bytes
    descriptors: list[tuple[int, int, int, Descriptor]] = field(default_factory=list)

    def add(self, value: Any, path: Path = ()) -> Any:
        """Returns the value's type as Triton writes it."""
        if isinstance(value, tuple):
            return same_kind(value, [self.add(item, (*path, i)) for i, item in enumerate(value)])
        if isinstance(value, torch.Tensor):
            if not misalignment(value):
                self.divisors[path] = 16
            self.pointers.append((len(self.values), *self.locate(value)))
            return self._pass("*" + triton_compat.type_name(value.dtype), None)
        if isinstance(value, Descriptor):
            return self._add_descriptor(value)
        if isinstance(value, float):
            return self._pass("fp64" if isinstance(value, Double) else "fp32", float(value))
        if isinstance(value, int) and not isinstance(value, bool):
            if isinstance(value, AlignedStride):
                self.divisors[path] = value.elements_per_unit
            elif isinstance(value, Size) and value % 8 == 0:
                self.divisors[path] = 8
            narrow = not isinstance(value, Stride) and -(2**31) <= value < 2**31
            return self._pass("i32" if narrow else "i64", int(value))
        self.constants[path] = value.value if isinstance(value, Constant) else value
        return "constexpr"

    def _add_descriptor(self, descriptor: Descriptor) -> str:
        self.descriptors.append((len(self.values), *self.locate(descriptor.base), descriptor))
        self._pass("nvTmaDesc", None)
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


class OutOfSharedMemory(RuntimeError):
    pass


@dataclass
class Binary:
    compiled: Any
    loaded: triton_compat.Loaded | None = None


binaries: dict[Any, Binary] = {}  # everything compiled in this process; no key holds a length


class Launch:
    """Compiles when it is made, so that a plan fails before any of it has run."""

    def __init__(
        self,
        kernel: Any,
        programs: int,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        target: Target,
        locate: Locate,
    ) -> None:
        if programs >= 2**31:
            raise ValueError(f"the problem needs {programs} tiles, and a launch takes fewer than 2^31")
        self.programs, self.device = programs, target.device.index
        self.signature = signature = Signature(locate)
        types = signature.add(arguments)
        key = (
            id(kernel),
            target,
            types,
            *(tuple(d.items()) for d in (signature.constants, signature.divisors, options)),
        )
        if key not in binaries:
            binaries[key] = Binary(
                triton_compat.compile_kernel(kernel, target, types, signature.constants, signature.divisors, options)
            )
        self.binary = binaries[key]
        if (needed := self.binary.compiled.metadata.shared) > target.shared_memory:
            raise OutOfSharedMemory(
                f"{needed} bytes of shared memory are needed, and the limit is {target.shared_memory}"
            )
        self.descriptors = [
            (position, slot, offset, triton_compat.encoder(self.binary.compiled, i, found.shape, found.strides))
            for i, (position, slot, offset, found) in enumerate(signature.descriptors)
        ]

    def __call__(self, slots: list[Any]) -> None:
        binary = self.binary
        if binary.loaded is None:
            binary.loaded = triton_compat.load(binary.compiled, tuple(self.signature.flat_types))
        values = self.signature.values.copy()
        for position, slot, offset in self.signature.pointers:
            values[position] = slots[slot].data_ptr() + offset
        for position, slot, offset, encode in self.descriptors:
            values[position] = encode(slots[slot].data_ptr() + offset)
        binary.loaded.launch(self.programs, torch._C._cuda_getCurrentRawStream(self.device), values)
