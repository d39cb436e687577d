"""The registered dense products and their gradients, and the family's backends."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewright.core import dispatch, extras
from tilewright.core.checks import allows_tf32, check_length, sum_type
from tilewright.core.operation import Operation, Saved
from tilewright.ops.gemm import reference, step_gradients
from tilewright.ops.gemm.problem import (
    Activated,
    Factors,
    Gradients,
    Grouped,
    Linear,
    LinearBackward,
    LinearGradients,
    LinearOptions,
    Options,
    QuantizerOptions,
    Tensors,
    Unquantized,
    as_one_axis,
    gradients,
    product_shape,
    right_factor,
    width_after,
)
from tilewright.runtime.plan import Plan

Maybe = Tensor | None


class Backend(dispatch.Backend[Any, Any], Protocol):
    def linear(self, plan: Plan, t: Linear, options: LinearOptions, /) -> tuple[Tensor, Maybe]: ...
    def linear_backward(self, plan: Plan, b: LinearBackward, options: LinearOptions, /) -> LinearGradients[Maybe]: ...
    def quantize(self, plan: Plan, t: Unquantized, options: QuantizerOptions, /) -> tuple[Maybe, ...]: ...
    def matmul(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Tensor, Maybe]: ...
    def matmul_backward(self, plan: Plan, t: Factors, options: Options, /) -> Gradients[Maybe]: ...
    def activation_backward(self, plan: Plan, t: Activated, options: Options, /) -> Tensor: ...
    def grouped_weight_grad(self, plan: Plan, t: Grouped, options: Options, /) -> Tensor: ...


def _hopper() -> Backend:
    from tilewright.ops.gemm import hopper

    return hopper.backend


def _ampere() -> Backend:
    from tilewright.ops.gemm import ampere

    return ampere.backend


def _portable() -> Backend:
    from tilewright.ops.gemm import portable

    return portable.backend


def _check_lengths(t: Tensors, options: Options) -> None:
    # Contiguous leading axes become one axis of rows.
    rows = math.prod(t.a.shape[:-1]) if t.b.ndim == 2 and t.a.is_contiguous() else 0
    check_length("an axis of an operand", max(rows, *t.a.shape, *t.b.shape))


family = dispatch.Family("gemm", hopper=_hopper, ampere=_ampere, portable=_portable)
_multiply = family.entry(reference.matmul, lambda backend: backend.matmul, _check_lengths)
_both_gradients = family.entry(reference.matmul_backward, lambda backend: backend.matmul_backward)
_through_activation = family.entry(reference.activation_backward, lambda backend: backend.activation_backward)


def with_global_settings(options: Options) -> Options:
    """Read when a product runs, and not when it is compiled."""
    return options._replace(tf32=True) if allows_tf32(options.dtype) else options


def apart_from(out: Tensor, x: Tensor) -> Tensor:
    """`x`, or a copy of it if writing `out` could change it."""
    if x.untyped_storage().data_ptr() != out.untyped_storage().data_ptr():
        return x
    (x_start, x_end), (out_start, out_end) = _span(x), _span(out)
    return x.clone() if x_start < out_end and out_start < x_end else x


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _activated(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    return _multiply(t, with_global_settings(options))


def _activated_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    shape = product_shape(t.a, right_factor(t, options))
    out = t.a.new_empty((*shape[:-1], width_after(options.activation, shape[-1])), dtype=options.out_dtype)
    return out, out.new_empty(shape) if options.keep_preact else None


def _plain(t: Tensors, options: Options) -> Tensor:
    return _multiply(t, with_global_settings(options))[0]


def _plain_fake(t: Tensors, options: Options) -> Tensor:
    return _activated_fake(t, options)[0]


def _into(t: Tensors, options: Options) -> None:
    assert t.out is not None
    read = [None if x is None else apart_from(t.out, x) for x in extras.leaves(t._replace(out=None))]
    _activated(extras.from_leaves(Tensors, read)._replace(out=t.out), options._replace(out_dtype=t.out.dtype))
    torch.autograd.graph.increment_version(t.out)


def _flop(t: Tensors, options: Options) -> int:
    return 2 * math.prod(product_shape(t.a, right_factor(t, options))) * t.a.shape[-1]


def _backward(t: Factors, options: Options) -> Gradients[Maybe]:
    return _both_gradients(t, with_global_settings(options))


def _activation_backward(t: Activated, options: Options) -> Tensor:
    result = _through_activation(Activated(t.grad.flatten(0, -2), t.preact.flatten(0, -2)), options)
    return result.view(t.preact.shape) if t.preact.ndim > 2 else result


matmul = Operation("matmul", _plain, _plain_fake, _flop)
activated_matmul = Operation("activated_matmul", _activated, _activated_fake, _flop)
matmul_into = Operation("matmul_into", _into, lambda *_: None, _flop)
matmul_backward = Operation(
    "matmul_backward",
    _backward,
    lambda t, options: gradients(_activated_fake, t, options),
    lambda t, options: 2 * t.grad.numel() * t.a.shape[-1] * (options.needs_grad.a + options.needs_grad.b),
)
activation_backward = Operation(
    "activation_backward",
    _activation_backward,
    lambda t, options: t.preact.new_empty(t.preact.shape, dtype=options.dtype),
)


def _save(t: Tensors, options: Options, results: Any) -> Saved[Tensors]:
    return t if step_gradients.need_values(options) else Tensors(t.a, t.b), [results[1]] if options.keep_preact else []


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], needs: Gradients[bool]
) -> Gradients[Maybe]:
    """Autograd gives each gradient its input's type, and sums it over the axes along which that was broadcast."""
    grad, of_steps = step_gradients.through_steps(activated_matmul, t, options, grads[0])
    if options.activation:
        grad = activation_backward(Activated(grad, *kept), options)
    bias_grad = grad.sum(tuple(range(grad.ndim - 1)), dtype=sum_type(grad.dtype)) if needs.bias else None
    if not needs.a and not needs.b:
        return Gradients(None, None, bias_grad, of_steps)
    a = t.a
    grad = grad if grad.dtype == options.dtype else grad.to(options.dtype)
    if t.b.ndim == 2:
        a, grad = as_one_axis(a), as_one_axis(grad)
    of_factors = Gradients(needs.a, needs.b, False)
    settings = Options(options.dtype, backend=options.backend, transposed=options.transposed, needs_grad=of_factors)
    found = matmul_backward(Factors(a, t.b, grad), settings)
    return Gradients(found.a, found.b, bias_grad, of_steps)


matmul.differentiate(Gradients, _gradients, _save)
activated_matmul.differentiate(Gradients, _gradients, _save)
