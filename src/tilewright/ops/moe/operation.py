"""The registered fused layer and its gradient, and the family's backends."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_length, sum_type
from tilewright.core.operation import Operation
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.problem import empty_like_weight, empty_preact, kept_input, recalled_input
from tilewright.ops.moe import reference
from tilewright.ops.moe.problem import Backward, CombineBackward, Combined, Gate, Gated, Gradients, Options, Tensors
from tilewright.runtime.plan import Plan


class Backend(dispatch.Backend[Any, Any], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Tensor, Tensor | None]: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> Gradients[Tensor | None]: ...
    def combine(self, plan: Plan, t: Combined, options: Options, /) -> Tensor: ...
    def combine_backward(self, plan: Plan, b: CombineBackward, options: Options, /) -> tuple[Tensor, Tensor]: ...
    def clamped_gate(self, plan: Plan, t: Gated, gate: Gate, /) -> Tensor: ...


def _hopper() -> Backend:
    from tilewright.ops.gemm.hopper import launch
    from tilewright.ops.moe.kernels.layer import Layer

    return Layer(launch)


def _ampere() -> Backend:
    from tilewright.ops.gemm.ampere import launch
    from tilewright.ops.moe.kernels.layer import Layer

    return Layer(launch)


def _portable() -> Backend:
    from tilewright.ops.gemm.portable import launch
    from tilewright.ops.moe.kernels.layer import Layer

    return Layer(launch)


def _check_lengths(t: Tensors, options: Options) -> None:
    check_length("an axis of up", max(t.up.shape))


family = dispatch.Family("moe", hopper=_hopper, ampere=_ampere, portable=_portable)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)


def _forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    return _forward_pass(t, options._replace(tf32=allows_tf32(t.x.dtype)))


def _forward_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    out = t.x.new_empty(t.x.shape)
    sizes = (t.tokens.shape[0], t.up.shape[1])
    return out, empty_preact(t.x, *sizes, options.activation, options.fp8) if options.keep_preact else None


def _backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return _backward_pass(b, options._replace(tf32=allows_tf32(b.inputs.x.dtype)))


def _backward_fake(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    biases = (x.new_empty(x.shape[:2], dtype=sum_type(t.x.dtype)) for x in (t.up, t.down))
    weights = map(empty_like_weight, (t.up, t.down))
    of_tokens = t.x.new_empty(t.x.shape), t.weights.new_empty(t.weights.shape)
    return Gradients._make((*of_tokens, *weights, *biases, lora.empty_gradients(t)))


def _flop(t: Tensors, ups: int, downs: int) -> int:
    """The FLOPs of this many products the size of each layer's.

    Like PyTorch's grouped count, it takes every row as used.
    """
    return 2 * t.tokens.shape[0] * t.x.shape[1] * (ups * t.up.shape[1] + downs * t.down.shape[2])


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    t = t._replace(x=recalled_input(t.x, grads[0].shape))
    return moe_backward(Backward(grads[0], kept[0], t), options._replace(needs_grad=needs))


moe = Operation("moe", _forward, _forward_fake, lambda t, options: _flop(t, 1, 1))
moe_backward = Operation(
    "moe_backward",
    _backward,
    _backward_fake,
    lambda b, options: _flop(b.inputs, options.needs_grad.x + options.needs_grad.up, 1 + options.needs_grad.down),
)
moe.differentiate(Gradients, _gradients, lambda t, _, results: (t._replace(x=kept_input(t, t.up)), results[1:]))
