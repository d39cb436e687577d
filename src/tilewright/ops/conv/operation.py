"""The registered convolution and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import check_length, check_offsets
from tilewright.core.operation import Operation
from tilewright.ops.conv import reference
from tilewright.ops.conv.problem import Backward, Gradients, Options, Tensors, state_shape

Results = tuple[Tensor, Tensor | None]


def _kernels() -> Any:
    from tilewright.ops.conv import kernels

    return kernels


def _check_lengths(t: Tensors, options: Options) -> None:
    check_length("the number of tokens, or of channels", max(math.prod(t.x.shape[:2]), t.x.shape[2]))


family = dispatch.Family[Any]("conv", hopper=_kernels, ampere=_kernels, portable=_kernels)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)


def _forward(t: Tensors, options: Options) -> Results:
    if t.offsets is not None:
        check_offsets("cu_seqlens", t.offsets, t.x.shape[1], options.backend)
    return _forward_pass(t, options)


def _forward_fake(t: Tensors, options: Options) -> Results:
    return t.x.new_empty(t.x.shape), t.x.new_empty(state_shape(t)) if options.return_state else None


def _backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return _backward_pass(b, options)


def _backward_fake(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return Gradients(*[None if x is None else x.new_empty(x.shape) for x in b.inputs[:4]])


def _gradients(
    t: Tensors, options: Options, kept: object, grads: Sequence[Any], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    grad = torch.zeros_like(t.x) if grads[0] is None else grads[0]
    state_grad = grads[1]
    b = Backward(grad, state_grad if options.return_state else None, t)
    found = causal_conv_backward(b, options._replace(needs_grad=needs))
    return Gradients(*[x if needed else None for x, needed in zip(found, needs, strict=True)])


causal_conv = Operation("causal_conv", _forward, _forward_fake)
causal_conv_backward = Operation("causal_conv_backward", _backward, _backward_fake)
causal_conv.differentiate(Gradients, _gradients, outputs=2)
