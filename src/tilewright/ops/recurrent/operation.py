"""The registered recurrence and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import check_length, check_offsets, sum_type
from tilewright.core.operation import Operation
from tilewright.ops.recurrent import reference
from tilewright.ops.recurrent.problem import Backward, Gradients, Options, Tensors, state_shape

Results = tuple[Tensor, Tensor | None, Tensor | None]


class _LeftToPortable:
    def why_not(self, t: Tensors, options: Options) -> dispatch.ServedBy:
        return dispatch.ServedBy("portable", "it has no kernel of its own for a recurrence")


def _hopper() -> Any:
    from tilewright.ops.recurrent.hopper.launch import Passes

    return Passes


def _portable() -> Any:
    from tilewright.ops.recurrent.kernels.launch import Passes

    return Passes


def _check_lengths(t: Tensors, options: Options) -> None:
    check_length("the number of tokens", math.prod(t.v.shape[:2]))


family = dispatch.Family[Any]("recurrent", hopper=_hopper, ampere=_LeftToPortable, portable=_portable)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)


def _forward(t: Tensors, options: Options) -> Results:
    if t.offsets is not None:
        check_offsets("cu_seqlens", t.offsets, t.v.shape[1], options.backend)
    return _forward_pass(t, options)


def _forward_fake(t: Tensors, options: Options) -> Results:
    state = t.v.new_empty(state_shape(t), dtype=sum_type(t.v.dtype)) if options.return_state else None
    return t.v.new_empty(t.v.shape), state, None


def _backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return _backward_pass(b, options)


def _backward_fake(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return Gradients(*[None if x is None else x.new_empty(x.shape) for x in b.inputs[:6]])


def _flop(t: Tensors) -> int:
    """Token by token, the state is written once, and read by the query and perhaps by the key."""
    return 2 * t.v.numel() * t.k.shape[3] * (2 if t.beta is None else 3)


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Any], grads: Sequence[Any], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    grad = torch.zeros_like(t.v) if grads[0] is None else grads[0]
    state_grad = grads[1]
    b = Backward(grad, state_grad if options.return_state else None, kept[0], t)
    found = recurrence_backward(b, options._replace(needs_grad=needs))
    return Gradients(*[x if needed else None for x, needed in zip(found, needs, strict=True)])


recurrence = Operation("recurrence", _forward, _forward_fake, lambda t, _: _flop(t))
recurrence_backward = Operation("recurrence_backward", _backward, _backward_fake, lambda b, _: 2 * _flop(b.inputs))
recurrence.differentiate(Gradients, _gradients, lambda t, _, results: (t, results[2:]), outputs=2)
