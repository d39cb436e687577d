"""The kinds of value that a kernel takes, and how much of each is compiled into it.

A tensor is a pointer, an `int` or `float` a run-time scalar, a tuple a tuple, and anything else, a function too, a
compile-time constant. A plain integer never causes a recompilation; the classes here say when the compiler may know
more.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.runtime.lengths import Length
from tilewright.runtime.types import Int, Pointer


class Size(Length):
    """A bound along a contiguous axis. Whether 8 divides it is compiled in, which allows 16-byte accesses."""


class Stride(Length):
    """A 64-bit stride, so that no offset made from it overflows."""


class AlignedStride(Stride):
    """A stride of a whole number of 16-byte units, or of 8 elements if that is less."""

    elements_per_unit: int


class Single(Length):
    """A float32 scalar."""


class Double(Length):
    """A float64 scalar."""


@dataclass(frozen=True)
class Constant:
    """A number that is compiled in."""

    value: int


@dataclass(frozen=True, eq=False)
class Descriptor:
    """Lets TMA move `block`-shaped tiles of a tensor, with bounds checked in hardware."""

    base: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: object  # How its blocks are laid out in shared memory.


class Strided(NamedTuple):
    """A tensor that a kernel indexes itself. An axis of size 1 has stride 0, so it broadcasts."""

    pointer: Pointer
    strides: tuple[Int, ...]


def fixed(constant: Any) -> Any:
    """A compile-time argument with plain integers, to which the plan is then held."""
    if isinstance(constant, Constant):
        return int(constant.value)
    if dataclasses.is_dataclass(constant) and not isinstance(constant, type):
        return dataclasses.replace(constant, **{k: int(x) for k, x in vars(constant).items() if isinstance(x, Length)})
    return constant


def misalignment(tensor: Any) -> int:
    """The bytes by which a plan's stand-in starts past a 16-byte boundary."""
    return tensor.storage_offset() * tensor.element_size() % 16


def strided(tensor: torch.Tensor, *, vectors: bool = False) -> Strided:
    """The tensor and its strides as a kernel's argument.

    With `vectors`, a broadcast axis among the last two has the stride `None`, so that kernels can skip it.
    """
    unit = min(16 // tensor.element_size(), 8)
    steps = [0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    inner = range(max(tensor.ndim - 2, 0), tensor.ndim)
    contiguous = next((axis for axis in reversed(inner) if steps[axis] == 1), None)
    aligned = all(step % unit == 0 for axis, step in enumerate(steps) if axis != contiguous)

    def describe(axis: int) -> Constant | Stride | None:
        if axis == contiguous:
            return Constant(1)
        if vectors and axis in inner and steps[axis] == 0:
            return None
        if not aligned:
            return Stride(steps[axis])
        stride = AlignedStride(steps[axis])
        stride.elements_per_unit = unit
        return stride

    return Strided(tensor, tuple(map(describe, range(tensor.ndim))))


def table(tensor: torch.Tensor) -> Strided:
    """Like `strided`, but nothing about the strides is compiled in: they follow the lengths."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return Strided(tensor, tuple(Stride(0 if size == 1 else step) for size, step in steps))


def anywhere(tensor: Any) -> torch.Tensor:
    """Marks a view whose start follows the lengths, so that its alignment is not compiled in."""
    return dataclasses.replace(tensor, tells_alignment=False)


def optional(tensor: torch.Tensor | None, *, vectors: bool = False) -> Strided | None:
    return None if tensor is None else strided(tensor, vectors=vectors)


def without_broadcast(tensor: torch.Tensor, axes: int | None = None) -> torch.Tensor:
    """Undo `expand` on the first `axes` axes, or on all."""
    for axis in range(tensor.ndim if axes is None else axes):
        if tensor.stride(axis) == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def scalar(value: float, dtype: torch.dtype) -> float:
    """The number as a kernel's argument that is as wide as the sums of `dtype`."""
    return Double(value) if dtype == torch.float64 else Single(value)


def as_4d(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(None,) * (4 - tensor.ndim)]
