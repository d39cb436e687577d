"""gpt-oss's gate as one operation: `(clamp(y) + 1) * x * sigmoid(alpha * x)`, with `x` capped, on interleaved pairs.

A value right at a limit still gets its gradient.
"""

from typing import Any

from torch import Tensor

from tilewright.core.operation import Operation
from tilewright.ops.moe.problem import Gate, Gated
from tilewright.ops.moe.unfused import family


@Operation
def clamped_gate(pre: Tensor, alpha: float, limit: float, backend: str) -> Tensor:
    result: Tensor = family.run("clamped_gate", backend, Gated(pre.contiguous()), Gate(alpha, limit))
    return result


@Operation
def _clamped_gate_backward(pre: Tensor, grad: Tensor, alpha: float, limit: float, backend: str) -> Tensor:
    result: Tensor = family.run("clamped_gate", backend, Gated(pre.contiguous(), grad.contiguous()), Gate(alpha, limit))
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:]


clamped_gate.fake(lambda pre, *_: pre.new_empty(pre.shape[0], pre.shape[1] // 2))
_clamped_gate_backward.fake(lambda pre, *_: pre.new_empty(pre.shape))
clamped_gate.differentiate(
    _remember, lambda ctx, grad: (_clamped_gate_backward(*ctx.saved_tensors, grad, *ctx.options), None, None, None)
)
_clamped_gate_backward.refuse_gradients()
