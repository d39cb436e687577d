"""Argument checks that every family shares. All of them can be traced by `torch.compile`."""

import os

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
HALVES = (torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
LONGEST = 2**29  # of any one axis; leaves room for sums of coordinates in 32 bits


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    """`value` is a dense tensor of one of `dtypes`, on the same device as `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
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


def check_length(name: str, length: int) -> None:
    if length > LONGEST:
        raise ValueError(f"{name} is {length}, and the limit is 2^29")


def check_offsets(name: str, offsets: Tensor, total: int) -> None:
    """Reads the values, and so only on the CPU or when asked to. Call it inside an operation, where nothing traces."""
    if offsets.is_cpu or os.environ.get("TILEWRIGHT_CHECK") == "1":
        values = offsets.tolist()
        if values[0] != 0:
            raise ValueError(f"{name} must start at 0, got {values[0]}")
        for i in range(1, len(values)):
            if values[i] < values[i - 1]:
                raise ValueError(f"{name} must not decrease, got {values[i - 1]} and then {values[i]} at index {i}")
        if values[-1] > total:
            raise ValueError(f"{name} ends at {values[-1]}, past the {total} rows that there are")


def autocast_type(operand: Tensor) -> torch.dtype | None:
    """The type that autocast gives this operand, if it is on."""
    if not torch._C._is_any_autocast_enabled() or operand.dtype == torch.float64:
        return None
    kind = operand.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's matmul setting lets products of this type round their operands to TF32."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
