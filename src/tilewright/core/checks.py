"""Argument checks that every family shares. All of them can be traced by `torch.compile`."""

import contextlib
import functools
import operator
import os
from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import why_not_here
from tilewright.runtime.torch_compat import any_autocast, assert_on_device, is_exporting

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
HALVES = (torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
LONGEST = 2**29  # No axis may be longer, which leaves room for sums of coordinates in 32 bits.


def is_dtensor(value: object) -> bool:
    """Whether it is a DTensor. This goes by the name, because importing the class takes most of a second."""
    return type(value).__name__ == "DTensor"


def needs_gradient(*values: object) -> bool:
    """Whether autograd records a call with these arguments, of which only the tensors count."""
    return torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in values])


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    """`value` is a dense tensor of one of `dtypes`, on the same device as `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(f"{name} is a DTensor, which only linear, matmul and attention take: pass {name}.to_local()")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {beside.device}")


def check_shape(name: str, value: Tensor, meaning: str, shape: tuple[int | None, ...]) -> None:
    """`None` matches any size. `meaning` names the axes, as in "[T, K]"."""
    if value.ndim != len(shape) or any(
        want is not None and got != want for got, want in zip(value.shape, shape, strict=True)
    ):
        known = ", ".join(["*" if size is None else str(size) for size in shape])
        raise ValueError(f"{name} must have shape {meaning} = [{known}], got {list(value.shape)}")


def check_broadcast(name: str, value: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    """`value` has every axis of `shape`, each at its full size or at 1."""
    if value.ndim != len(shape) or any(got != want and got != 1 for got, want in zip(value.shape, shape, strict=True)):
        raise ValueError(
            f"{name} must be {len(shape)}-D and broadcast to {meaning} = {list(shape)}, got {list(value.shape)}"
        )


def integer(name: str, value: Any) -> int:
    """Anything that `operator.index` takes."""
    if isinstance(value, torch.SymInt) or type(value) is int:
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__} {value!r}") from None


def real(name: str, value: Any, dtype: torch.dtype) -> float:
    """A number that stays finite in the sums of `dtype`."""
    if isinstance(value, (Tensor, str)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    largest = 1e308 if dtype == torch.float64 else 1e38  # with room for a change to base 2
    if not -largest < value < largest:
        raise ValueError(f"{name} must be finite, and below {largest} in size for {dtype}, got {value}")
    return float(value)


def check_q_offset(q_offset: Any, batch: int, beside: Tensor) -> tuple[int | None, Tensor | None]:
    """The offset as a number or as a `[B]` tensor."""
    if isinstance(q_offset, Tensor):
        check_tensor("q_offset", q_offset, INDICES, beside)
        offsets = q_offset.expand(batch) if q_offset.ndim == 0 else q_offset
        check_shape("q_offset", offsets, "[B]", (batch,))
        return None, offsets
    if q_offset is None:
        return None, None
    q_offset = integer("q_offset", q_offset)
    if not -LONGEST <= q_offset <= LONGEST:
        raise ValueError(f"q_offset must be between -2^29 and 2^29, got {q_offset}")
    return q_offset, None


def check_packing(cu_seqlens: Tensor | None, x: Tensor) -> None:
    """Checks the type and shape of offsets into the tokens of a `[1, T, ...]` tensor.

    `check_offsets` looks at their values.
    """
    if cu_seqlens is None:
        return
    check_tensor("cu_seqlens", cu_seqlens, INDICES, x)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"with cu_seqlens the batch must be one row of packed sequences, got {x.shape[0]} rows")


def check_length(name: str, length: int) -> None:
    if length > LONGEST:
        raise ValueError(f"{name} is {length}, and the limit is 2^29")


def may_read(values: Tensor, backend: str = "") -> bool:
    """Whether the host checks these values. Where it does not, the kernels do. Ask inside an operation, where nothing
    traces."""
    if values.is_meta:
        return False
    if values.is_cpu or backend == "reference" or os.environ.get("TILEWRIGHT_CHECK") == "1":
        return True
    return _has_no_kernels(values.device)


@functools.cache
def _has_no_kernels(device: torch.device) -> bool:
    return why_not_here("portable", device) is not None


def is_checked_on_host(values: Tensor) -> bool:
    """`may_read`, for code outside an operation."""
    return not torch.compiler.is_compiling() and not values.is_meta and may_read(values)


def check_values(valid: Tensor, message: str) -> None:
    """Raises, or on a GPU asserts, unless all are `valid`.

    It is for values that only PyTorch's operations read, and may be called outside an operation.
    """
    if not is_checked_on_host(valid):
        assert_on_device(valid.all(), message)
    elif not valid.all():
        raise ValueError(message)


def check_offsets(name: str, offsets: Tensor, total: int, backend: str = "") -> None:
    if may_read(offsets, backend):
        values = offsets.tolist()
        if values[0] != 0:
            raise ValueError(f"{name} must start at 0, got {values[0]}")
        for i in range(1, len(values)):
            if values[i] < values[i - 1]:
                raise ValueError(f"{name} must not decrease, got {values[i - 1]} and then {values[i]} at index {i}")
        if values[-1] > total:
            raise ValueError(f"{name} ends at {values[-1]}, past the {total} rows that there are")


def may_be_differentiated(*tensors: Tensor | None) -> bool:
    """An exported program may be trained later, whatever its example inputs asked for."""
    for x in tensors:
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            return True
    return is_exporting()


def autocast_type(operand: Tensor) -> torch.dtype | None:
    """The type that autocast gives this operand, if it is on."""
    if not any_autocast() or operand.dtype == torch.float64:
        return None
    kind = operand.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    on = any_autocast() and device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if on else contextlib.nullcontext()


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def reference_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What a reference computes in: wide enough that only the last rounding counts, where the device has that."""
    return torch.float32 if dtype in HALVES or device.type == "mps" else torch.float64


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's matmul setting lets products of this type round their operands to TF32.

    Triton refuses TF32 for most of AMD's GPUs.
    """
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip
