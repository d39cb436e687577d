"""Mends Triton's CPU interpreter, which computes on bfloat16's raw bits, and rounds to it and to FP8 unlike a GPU."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import torch
import triton.language as tl

from tilewright.runtime.arguments import Double, Single, Stride


def _widened(value: Any) -> Any:
    if value.dtype.scalar == tl.float8e4nv:
        return type(value)(torch.tensor(value.data).view(torch.float8_e4m3fn).float().numpy(), tl.float32)
    if value.dtype.scalar != tl.bfloat16:
        return value
    return type(value)((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@functools.cache
def mend() -> None:
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, convert = builder.cast_impl, builder.binary_op, builder.create_fp_to_fp
    patch_tensor, to_argument = interpreter._patch_lang_tensor, interpreter._implicit_cvt
    run = interpreter.GridExecutor.__call__

    def rounded(array: Any) -> Any:
        array = np.ascontiguousarray(array, np.float32)
        bits = array.view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return handle(np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)

    def mended_cast(self: Any, value: Any, to: Any) -> Any:
        return rounded(_widened(value).data) if to.scalar == tl.bfloat16 else cast(self, _widened(value), to)

    def mended_convert(self: Any, value: Any, to: Any, rounding: Any) -> Any:
        if to.scalar == tl.float8e4nv:
            return handle(torch.tensor(value.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), to.scalar)
        if to.scalar == tl.bfloat16 and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            return rounded(_widened(value).data)
        return convert(self, value, to, rounding)

    def mended_binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        """Mends arithmetic in bfloat16.

        Triton also types a comparison like its operands, which makes a scalar one an integer when it is broadcast.
        """
        result = binary(self, _widened(left), _widened(right), operation)
        if result.data.dtype == bool:
            return handle(result.data, tl.int1)
        return rounded(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def mended_dot(self: Any, a: Any, b: Any, total: Any, *_: Any) -> Any:
        """Multiplies in float64, because NumPy's order of summation follows the shapes."""
        product = _widened(a).data.astype(np.float64) @ _widened(b).data.astype(np.float64)
        return handle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    def mended_patch_tensor(tensor: Any, scope: Any) -> None:
        """In Triton 3.6, a loop with a run-time bound fails under recent NumPy."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def mended_argument(argument: Any, *rest: Any, **more: Any) -> Any:
        """The interpreter types a scalar by its value. Compiled, these kinds have the widths that they say."""
        if isinstance(argument, bool):  # A boolean is compiled in.
            return tl.constexpr(argument)
        for kind, name in ((Single, "float32"), (Double, "float64"), (Stride, "int64")):
            if isinstance(argument, kind):
                return tl.tensor(handle(np.array([argument.value], name), getattr(tl, name)), getattr(tl, name))
        return to_argument(argument, *rest, **more)

    settings = interpreter.interpreter_builder.options  # it leaves assertions out unless it is debugging
    interpreter.interpreter_builder.options = dataclasses.replace(settings, debug=True, sanitize_overflow=False)
    builder.cast_impl, builder.create_fp_to_fp, builder.binary_op = mended_cast, mended_convert, mended_binary
    builder.create_dot, builder.get_bf16 = mended_dot, lambda self, value: rounded(np.array([value]))
    interpreter._patch_lang_tensor, interpreter._implicit_cvt = mended_patch_tensor, mended_argument
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(run)  # the kernels count on infinities
    warnings.filterwarnings("ignore", "All-NaN slice", RuntimeWarning, interpreter.__name__)
