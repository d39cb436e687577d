"""The gated MLP in plain PyTorch."""

import torch
from torch import Tensor

from tilewright.ops.gemm.problem import empty_like_weight, quantized_input
from tilewright.ops.gemm.reference import activate, differentiate
from tilewright.ops.gemm.reference_adapters import Adapters
from tilewright.ops.gemm.reference_formats import as_rows, format_for, operand
from tilewright.ops.mlp.problem import Backward, GateAndUp, GateBackward, Gradients, Options, Tensors


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    seen = format_for(options.fp8, t.x)
    adapters = Adapters(t, options)
    preact = seen.input_rowwise(t.x, quantized_input(t)) @ seen.weight([t.gate, t.up]).T
    for name, half in zip(("gate", "up"), preact.tensor_split(2, 1), strict=True):
        half += adapters.term(name, as_rows(t.x))
    activated = seen.rowwise(activate(preact, options.activation))
    out = activated @ seen.weight([t.down]).T + adapters.term("down", activated)
    return out.view(t.x.shape).to(t.x.dtype), seen.kept(preact, options.activation) if options.keep_preact else None


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    needs = options.needs_grad
    grad = as_rows(b.grad)
    seen = format_for(options.fp8, t.x)
    adapters = Adapters(t, options)
    preact = seen.recalled(b.preact, len(grad), 2 * len(t.up), options.activation)
    activated = activate(preact, options.activation)
    through_down = seen.rowwise(grad) @ seen.weight([t.down]) + adapters.backward("down", grad, seen.rowwise(activated))
    preact_grad = differentiate(through_down, preact, options.activation)
    x_grad = seen.rowwise(preact_grad, 2) @ seen.weight([t.gate, t.up])
    gate_grad, up_grad = preact_grad.tensor_split(2, 1)
    x_grad += adapters.backward("gate", gate_grad, as_rows(t.x)) + adapters.backward("up", up_grad, as_rows(t.x))

    def weight_grad(weight: Tensor, grad: Tensor, x: Tensor) -> Tensor:
        return empty_like_weight(weight).copy_(seen.columnwise(grad).T @ x)

    return Gradients(
        x_grad.view(t.x.shape).to(t.x.dtype) if needs.x else None,
        weight_grad(t.gate, gate_grad, seen.input_columnwise(t.x, quantized_input(t))) if needs.gate else None,
        weight_grad(t.up, up_grad, seen.input_columnwise(t.x, quantized_input(t))) if needs.up else None,
        weight_grad(t.down, grad, seen.columnwise(activated)) if needs.down else None,
        adapters.gradients(),
    )


def _joined(t: GateAndUp | GateBackward) -> Tensor:
    return operand(torch.cat([t.gate, t.up], -1), t.gate.dtype).contiguous()


def gated(t: GateAndUp, options: Options) -> Tensor:
    return activate(_joined(t), options.activation).to(t.gate.dtype).contiguous()


def gated_backward(b: GateBackward, options: Options) -> tuple[Tensor, Tensor]:
    both = differentiate(operand(b.grad, b.gate.dtype), _joined(b), options.activation)
    gate, up = (b.gate.new_empty(half.shape).copy_(half) for half in both.tensor_split(2, -1))
    return gate, up
