"""The checks that the dense, grouped and MoE interfaces share."""

import math

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, HALVES, autocast_type, check_tensor, needs_gradient
from tilewright.ops.gemm.problem import ACTIVATIONS, GATES
from tilewright.runtime import target as targets
from tilewright.runtime.torch_compat import constant_when_compiled, unaliased_view


def operand_type(x_name: str, x: Tensor, weight_name: str, weight: Tensor, master_weight: bool) -> torch.dtype:
    """The type to multiply in. With `master_weight`, a float32 weight may meet a half-precision `x`."""
    check_tensor(x_name, x, FLOATS)
    check_tensor(weight_name, weight, FLOATS, x)
    dtype = autocast_type(x)
    if dtype is not None and weight.dtype != torch.float64:
        return dtype
    dtype = x.dtype
    if dtype != weight.dtype and not (master_weight and dtype in HALVES and weight.dtype == torch.float32):
        raise TypeError(f"{x_name} is {dtype} and {weight_name} is {weight.dtype}; they must have one type")
    return dtype


def check_fp8(device: torch.device) -> None:
    if forced_backend() != "reference" and (reason := why_no_fp8(device)):
        raise ValueError(reason)


@constant_when_compiled
def why_no_fp8(device: torch.device) -> str | None:
    """The reference serves whatever is no GPU."""
    target = targets.target_of(device)
    if target is None or target.interpreted or (target.arch >= 89 and not torch.version.hip):
        return None
    return f"fp8=True needs an NVIDIA GPU of compute capability 8.9 or later, and {target.name} has {target.arch / 10}"


def activation_name(activation: str | None, width: int) -> str:
    """Operations write "no activation" as the empty string."""
    if activation is None:
        return ""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    if activation in GATES and width % 2:
        raise ValueError(f"activation {activation!r} needs an even number of columns to halve, got {width}")
    return activation


def width_before(activation: str | None, width: int) -> int:
    return 2 * width if activation in GATES else width


def as_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are the last axis."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_axes(rows: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A result's rows with their axes back, and not as a view: FSDP2 loses its hook on a view that is added to."""
    return unaliased_view(rows, (*leading, rows.shape[1]))


def check_out_dtype(out_dtype: torch.dtype | None, out: Tensor | None = None) -> None:
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be a float type of 16 to 64 bits, got {out_dtype}")
    if out_dtype is not None and isinstance(out, Tensor) and out_dtype != out.dtype:
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")


def check_out(out: Tensor, shape: tuple[int, ...], inputs: tuple[Tensor | None, ...]) -> None:
    check_tensor("out", out, FLOATS, inputs[0])
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, got {list(out.shape)}")
    if any([step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)]) and out.numel():
        raise ValueError(f"out has elements that share memory: shape {list(out.shape)}, strides {list(out.stride())}")
    if needs_gradient(out, *inputs):
        raise ValueError("out cannot be used with a tensor that requires a gradient; call this under torch.no_grad()")
