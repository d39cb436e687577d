"""Descriptors for TMA, made on the host, and their coordinates in a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.runtime.arguments import Descriptor, misalignment
from tilewright.runtime.plan import Plan

TYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
    torch.float8_e4m3fn: gl.float8e4nv,
}
_FAR = 2**30
FAR = gl.constexpr(_FAR)


def describable(tensor: torch.Tensor) -> bool:
    """TMA needs contiguous rows that start on 16-byte boundaries."""
    if tensor.dtype not in TYPES or misalignment(tensor) or (tensor.stride(-1) != 1 and tensor.shape[-1] != 1):
        return False
    outer = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return all(size == 1 or (step > 0 and step * tensor.element_size() % 16 == 0) for size, step in outer)


def storable(tensor: torch.Tensor) -> bool:
    """Whether TMA can store to it.

    TMA writes whole 16-byte units, so a row that ends inside one would overwrite whatever follows it.
    """
    return describable(tensor) and tensor.shape[-1] * tensor.element_size() % 16 == 0


def made_describable(plan: Plan, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():  # nothing will read it, but its descriptor needs an address
        return plan.empty([8], tensor.dtype).as_strided(tensor.shape, (8,) * (tensor.ndim - 1) + (1,))
    return tensor if describable(tensor) else plan.copy(tensor)


@functools.cache
def _layout(block: tuple[int, ...], dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), TYPES[dtype])


def describe(tensor: torch.Tensor, block: Sequence[int]) -> Descriptor:
    """`block` covers the last axes; a tile takes one index of each axis before them."""
    box = (1,) * (tensor.ndim - len(block)) + tuple(map(int, block))
    any_stride = 16 // tensor.element_size()
    strides = [any_stride if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    shape = tuple(max(size, 1) for size in tensor.shape)
    return Descriptor(tensor, shape, (*strides[:-1], 1), box, _layout(box, tensor.dtype))


def describe_bounded(tensor: torch.Tensor, block: Sequence[int]) -> Descriptor:
    """Describes `[..., rows, columns]` such that each copy names the row at which the tensor should seem to end.

    Rows from there on load as zeros and are not stored. The row axis claims to have FAR rows, and a copy counts back
    from the end of that; one extra axis then moves forward to the true end, and another takes back FAR rows by
    wrapping around the 64-bit address space. `bounded` gives the coordinates.
    """
    plain = describe(tensor, block)
    step = plain.strides[-2]
    box = (1, 1, *plain.block)
    shape = (_FAR + 1, _FAR + 1, *plain.shape[:-2], _FAR, plain.shape[-1])
    return Descriptor(tensor, shape, (2**34 - step, step, *plain.strides), box, _layout(box, tensor.dtype))


@gluon.jit
def bounded(leading: gl.tuple, row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    return (gl.to_tensor(FAR), end) + leading + (FAR - end + row, gl.to_tensor(column))


@gluon.jit
def broadcasting(
    tiles: gl.base_value, outer: gl.tensor, inner: gl.tensor, row: gl.tensor, column: gl.tensor
) -> gl.tuple:
    """Coordinates in a 4-D tensor whose first two axes may have size 1."""
    return gl.where(outer < tiles.shape[0], outer, 0), gl.where(inner < tiles.shape[1], inner, 0), row, column
