"""What a backend gets in place of a tensor while it plans."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class StandIn:
    """A view of one of a plan's tensors, with the part of `torch.Tensor`'s interface that makes views.

    Its sizes may be `Length`s, which a meta tensor's could not.
    """

    slot: int  # which of the plan's tensors
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # in elements, from that tensor's first
    misalignment: int = 0  # That first element lies this many bytes past a 16-byte boundary.
    tells_alignment: bool = True  # whether the compiler may know if it starts on such a boundary

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def storage_offset(self) -> int:
        """The offset, as if the storage began on a 16-byte boundary."""
        return self.misalignment // self.dtype.itemsize + self.offset

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "StandIn":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def view(self, dtype: torch.dtype) -> "StandIn":
        """A wider type takes a vector."""
        if (ratio := dtype.itemsize // self.dtype.itemsize) == 1:
            return replace(self, dtype=dtype)
        assert self.strides == (1,)
        return replace(self, dtype=dtype, shape=(self.shape[0] // ratio,), offset=self.offset // ratio)

    @property
    def mT(self) -> "StandIn":
        return self._with_axes(self.ndim - 2, self.ndim, self.shape[:-3:-1], self.strides[:-3:-1])

    T = mT

    def narrow(self, axis: int, start: int, length: int) -> "StandIn":
        axis %= self.ndim
        narrowed = self._with_axes(axis, axis + 1, [length], [self.strides[axis]])
        return replace(narrowed, offset=self.offset + start * self.strides[axis])

    def chunk(self, count: int, axis: int) -> list["StandIn"]:
        """`count` divides the axis."""
        return [self.narrow(axis, i * (self.shape[axis] // count), self.shape[axis] // count) for i in range(count)]

    def expand(self, shape: Sequence[int]) -> "StandIn":
        padded = self[(None,) * (len(shape) - self.ndim)]
        axes = zip(padded.shape, padded.strides, shape, strict=True)
        return self.as_strided(shape, [0 if size == 1 and wanted != 1 else step for size, step, wanted in axes])

    def can_flatten(self, first: int, last: int) -> bool:
        axes = [(self.shape[i], self.strides[i]) for i in range(first, last + 1) if self.shape[i] != 1]
        return not self.numel() or all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(axes))

    def flatten(self, first: int, last: int) -> "StandIn":
        assert self.can_flatten(first, last)
        step = next((self.strides[i] for i in range(last, first, -1) if self.shape[i] != 1), self.strides[first])
        return self._with_axes(first, last + 1, [math.prod(self.shape[first : last + 1])], [step])

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "StandIn":
        return self._with_axes(axis, axis + 1, sizes, [step * self.strides[axis] for step in dense_strides(sizes)])

    def __getitem__(self, index: Any) -> "StandIn":
        """Takes integers, `None` and `:`."""
        view, axis = self, 0
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                following = view.shape[axis] * view.strides[axis] if axis < view.ndim else 1
                view = view._with_axes(axis, axis, [1], [following])
                axis = axis + 1
            elif isinstance(item, slice):
                assert item == slice(None)
                axis += 1
            else:
                view = view.narrow(axis, item, 1)._with_axes(axis, axis + 1, [], [])
        return view

    __iter__ = None  # Without this, Python would iterate by indexing it for ever.

    def _with_axes(self, start: int, end: int, shape: Sequence[int], strides: Sequence[int]) -> "StandIn":
        return self.as_strided(
            (*self.shape[:start], *shape, *self.shape[end:]), (*self.strides[:start], *strides, *self.strides[end:])
        )


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def can_flatten(tensor: Any, first: int, last: int) -> bool:
    """Whether these axes of a stand-in can be made one without a copy."""
    return tensor.can_flatten(first, last)
