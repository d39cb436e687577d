"""The registered norms and rotation, which are names for one pair of passes."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import check_length
from tilewright.core.operation import Operation, Saved
from tilewright.ops.rowwise import reference
from tilewright.ops.rowwise.problem import Backward, Found, Gradients, Options, Tensors, empty_like, sum_dtype
from tilewright.runtime.plan import Plan

Results = tuple[Tensor, Tensor | None]


class Backend(dispatch.Backend[Tensors, Options], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> Results: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> Found: ...


def _kernels() -> Backend:
    from tilewright.ops.rowwise.kernels import launch

    return launch


def _check_lengths(t: Tensors, options: Options) -> None:
    check_length("the number of rows", math.prod(t.x.shape[:-1]))


family = dispatch.Family("rowwise", hopper=_kernels, ampere=_kernels, portable=_kernels)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)


def _forward(t: Tensors, options: Options) -> Results:
    return _forward_pass(t, options)


def _forward_fake(t: Tensors, options: Options) -> Results:
    return empty_like(t.x, options.out_dtype), None if t.residual is None else empty_like(t.x, sum_dtype(t))


def _backward(b: Backward, options: Options) -> Found:
    return _backward_pass(b, options)


def _backward_fake(b: Backward, options: Options) -> Found:
    t = b.inputs
    weight, bias = (
        x.new_empty(x.shape) if needed and x is not None else None
        for x, needed in ((t.weight, options.weight_grad), (t.bias, options.bias_grad))
    )
    return empty_like(t.x, t.x.dtype), weight, bias, None if t.gate is None else empty_like(t.x, t.gate.dtype)


def _save(t: Tensors, options: Options, results: Any) -> Saved[Tensors]:
    x = t.x if t.residual is None else results[1]
    return t._replace(x=x if options.normalise else None, residual=None), ()  # type: ignore[arg-type]


def _register(name: str) -> Operation[Tensors, Options]:
    forward = Operation(name, _forward, _forward_fake)
    backward = Operation(f"{name}_backward", _backward, _backward_fake)

    def gradients(
        t: Tensors, options: Options, kept: object, grads: Sequence[Any], needs: Gradients[bool]
    ) -> Gradients[Tensor | None]:
        grad, sum_grad = grads
        weight_grad = bias_grad = gate_grad = None
        if sum_grad is not None and sum_grad.shape != (t.x if options.normalise else grad).shape:  # there was no sum
            sum_grad = None
        if grad is not None:
            t = t._replace(x=t.x if options.normalise else grad, residual=sum_grad)
            options = options._replace(weight_grad=needs.weight, bias_grad=needs.bias)
            sum_grad, weight_grad, bias_grad, gate_grad = backward(Backward(grad, t), options)
        found = sum_grad, weight_grad, sum_grad, bias_grad, gate_grad
        return Gradients(*[x if needed else None for x, needed in zip(found, needs, strict=True)])

    forward.differentiate(Gradients, gradients, _save, outputs=2)
    return forward


rms_norm, layer_norm, rope = map(_register, ("rms_norm", "layer_norm", "rope"))
