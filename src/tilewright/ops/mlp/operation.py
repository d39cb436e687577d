"""The registered MLP, its gate, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_length
from tilewright.core.operation import Operation, Saved
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.problem import empty_like_weight, empty_preact, kept_input, recalled_input
from tilewright.ops.mlp import reference
from tilewright.ops.mlp.problem import Backward, GateAndUp, GateBackward, Gradients, Options, Tensors
from tilewright.runtime.plan import Plan


class Backend(dispatch.Backend[Any, Options], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Tensor, Tensor | None]: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> Gradients[Tensor | None]: ...
    def gated(self, plan: Plan, t: GateAndUp, options: Options, /) -> Tensor: ...
    def gated_backward(self, plan: Plan, b: GateBackward, options: Options, /) -> tuple[Tensor, Tensor]: ...


def _hopper() -> Backend:
    from tilewright.ops.gemm.hopper import launch
    from tilewright.ops.mlp.kernels import Layer

    return Layer(launch)


def _ampere() -> Backend:
    from tilewright.ops.gemm.ampere import launch
    from tilewright.ops.mlp.kernels import Layer

    return Layer(launch)


def _portable() -> Backend:
    from tilewright.ops.gemm.portable import launch
    from tilewright.ops.mlp.kernels import Layer

    return Layer(launch)


def _rows(t: Tensors | GateAndUp) -> int:
    return math.prod(t[0].shape[:-1])


def _check_lengths(t: Tensors | GateAndUp, options: Options) -> None:
    check_length("the number of tokens, or a width", max(_rows(t), *t.up.shape))


family = dispatch.Family("mlp", hopper=_hopper, ampere=_ampere, portable=_portable)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)
_gate_pass = family.entry(reference.gated, lambda backend: backend.gated, _check_lengths)
_gate_backward_pass = family.entry(reference.gated_backward, lambda backend: backend.gated_backward)


def _forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    return _forward_pass(t, options._replace(tf32=allows_tf32(t.x.dtype)))


def _forward_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    preact = (
        empty_preact(t.x, _rows(t), 2 * t.up.shape[0], options.activation, options.fp8) if options.keep_preact else None
    )
    return t.x.new_empty(t.x.shape), preact


def _backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return _backward_pass(b, options._replace(tf32=allows_tf32(b.inputs.x.dtype)))


def _backward_fake(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    gate, up, down = map(empty_like_weight, (t.gate, t.up, t.down))
    return Gradients(t.x.new_empty(t.x.shape), gate, up, down, lora.empty_gradients(t))


def _flop(t: Tensors, products: int) -> int:
    return 2 * t.x.numel() * t.up.shape[0] * products


def _gated(t: GateAndUp, options: Options) -> Tensor:
    return _gate_pass(t, options)


def _gated_backward(b: GateBackward, options: Options) -> tuple[Tensor, Tensor]:
    return _gate_backward_pass(b, options)


def _save(t: Tensors, options: Options, results: Any) -> Saved[Tensors]:
    return t._replace(x=kept_input(t, t.gate, t.up, fp8=options.fp8), values=None, scales=None), results[1:]


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    t = t._replace(x=recalled_input(t.x, grads[0].shape))
    return gated_mlp_backward(Backward(grads[0], kept[0], t), options._replace(needs_grad=needs))


gated_mlp = Operation("gated_mlp", _forward, _forward_fake, lambda t, _: _flop(t, 3))
gated_mlp_backward = Operation(
    "gated_mlp_backward",
    _backward,
    _backward_fake,
    lambda b, options: _flop(b.inputs, 1 + options.needs_grad.x + sum(options.needs_grad[:4])),
)
gated = Operation("gated", _gated, lambda t, _: t.gate.new_empty(t.gate.shape))
gated_backward = Operation(
    "gated_backward", _gated_backward, lambda b, _: (b.gate.new_empty(b.gate.shape), b.up.new_empty(b.up.shape))
)
gated_mlp.differentiate(Gradients, _gradients, _save)
gated.differentiate(GateAndUp, lambda t, options, _, grads, needs: gated_backward(GateBackward(*t, *grads), options))
