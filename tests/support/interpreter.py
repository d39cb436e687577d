"""Mends Triton's CPU interpreter, which computes on bfloat16's raw bits and truncates where a GPU rounds."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder as Builder
from triton.runtime.interpreter import TensorHandle

from tilewright.core.arguments import Double, Stride
from tilewright.core.plan import Plan


def widened(value):
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(array):
    array = np.ascontiguousarray(array, np.float32)
    bits = array.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def mend():
    cast, binary, convert = Builder.cast_impl, Builder.binary_op, Builder.create_fp_to_fp
    patch_tensor = interpreter._patch_lang_tensor

    def mended_cast(self, value, to):
        return rounded(widened(value).data) if to.scalar == tl.bfloat16 else cast(self, widened(value), to)

    def mended_convert(self, value, to, rounding):
        if to.scalar == tl.bfloat16 and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            return rounded(widened(value).data)
        return convert(self, value, to, rounding)

    def mended_binary(self, left, right, operation):
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, operation)
        result = operation(widened(left).data, widened(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else rounded(result)

    def mended_dot(self, a, b, total, *_):  # in float64, because NumPy's order of summation follows the shapes
        product = widened(a).data.astype(np.float64) @ widened(b).data.astype(np.float64)
        return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    def mended_patch_tensor(tensor, scope):  # in 3.6, a loop with a run-time bound fails under recent NumPy
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    Builder.cast_impl, Builder.create_fp_to_fp, Builder.binary_op = mended_cast, mended_convert, mended_binary
    Builder.create_dot = mended_dot
    Builder.get_bf16 = lambda self, value: rounded(np.array([value]))
    interpreter._patch_lang_tensor = mended_patch_tensor
    patch_once_a_launch()
    skip_idle_work()
    remember_shapes()
    pass_wide_scalars_whole()
    check_bounds()
    np.seterr(all="ignore")  # a GPU does not warn about the infinities that the kernels count on


def patch_once_a_launch():
    """The interpreter patches the whole language again for every call of a helper, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def remembering_patch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def forgetting_launch(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = remembering_patch, forgetting_launch


def skip_idle_work():
    """It computes overflow checks that it never reads, rebuilds a table for each cast, and scans element by element."""
    builder, numpy_type = interpreter.interpreter_builder, functools.cache(interpreter._get_np_dtype)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = lambda dtype: np.dtype(np.uint64) if dtype.scalar.is_ptr() else numpy_type(dtype.scalar)

    def doubling_scan(self, inputs):
        ((data, dtype),) = [(np.moveaxis(x.handle.data, self.axis, 0).copy(), x.dtype) for x in inputs]
        for power in range(len(data).bit_length() - 1):
            earlier, own = (self.to_tensor(x, dtype) for x in (np.roll(data, 2**power, 0), data.copy()))
            data[2**power :] = self.combine_fn.fn(earlier, own).handle.data[2**power :]
        return [self.to_tensor(np.moveaxis(data, 0, self.axis), dtype)]

    interpreter.ScanOps.generic_scan = doubling_scan


def remember_shapes():
    """Every value validates and wraps its shape anew, though a kernel has only a few."""
    make_type, make_tensor, known = tl.block_type.__init__, tl.tensor.__init__, {}

    def typed(self, element, shape):
        if (key := (element.name, *shape)) not in known:
            make_type(self, element, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key], element_ty=element)

    def made(self, handle, type):
        if type.name not in known:
            make_tensor(self, handle, type)
            known[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = typed, made


def pass_wide_scalars_whole():
    """The interpreter types a scalar by its value. Compiled, a `Double` and a `Stride` always have 64 bits."""
    convert, resolver = interpreter._implicit_cvt, Plan._resolver

    def converted(argument, *rest, **more):
        if isinstance(argument, (Double, Stride)):
            numpy_type, dtype = (np.float64, tl.float64) if isinstance(argument, Double) else (np.int64, tl.int64)
            return tl.tensor(TensorHandle(np.array([argument], numpy_type), dtype), dtype)
        return convert(argument, *rest, **more)

    interpreter._implicit_cvt = converted
    Plan._resolver = lambda self, value: (lambda slots: value) if isinstance(value, Stride) else resolver(self, value)


def check_bounds():
    """Every element that a kernel reads or writes must lie within one of the tensors that it was given."""
    launch, spans = interpreter.GridExecutor.__call__, []

    def noting_launch(self, *args, **kwargs):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor) and x.numel()]
        lasts = [sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) for x in tensors]
        spans[:] = [(x.data_ptr(), x.data_ptr() + i * x.element_size()) for x, i in zip(tensors, lasts, strict=True)]
        return launch(self, *args, **kwargs)

    def checking(access, mask_at):
        def checked(*args):
            used = args[1].data[args[mask_at].data.astype(bool)]
            while used.size:  # one access may reach several tensors
                low = int(used.min())
                ends = [last for first, last in spans if first <= low <= last]
                assert ends, "an access is out of bounds"
                used = used[used > max(ends)]
            return access(*args)

        return checked

    interpreter.GridExecutor.__call__ = noting_launch
    Builder.create_masked_load = checking(Builder.create_masked_load, 2)
    Builder.create_masked_store = checking(Builder.create_masked_store, 3)
