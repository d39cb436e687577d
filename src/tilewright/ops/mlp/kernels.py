"""The gated MLP, on any GEMM main loop and in any format.

    preact = x @ [gate, up].T          activated = activation(preact)         out = activated @ down.T

One product reads both weights, and its epilogue applies the gate. Only `preact` is kept: the backward pass rebuilds
`activated` while it runs the gate backwards.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from tilewright.ops.gemm.adapters import GivenAdapters
from tilewright.ops.gemm.formats import Forms
from tilewright.ops.gemm.kernels import rowwise
from tilewright.ops.gemm.planning.main_loop import MainLoop, Multiplier
from tilewright.ops.gemm.problem import FP8, quantized_input
from tilewright.ops.gemm.weight import Weight, format_for
from tilewright.ops.mlp.problem import Backward, GateAndUp, GateBackward, Gradients, Options, Tensors
from tilewright.runtime.plan import Plan


@dataclass(frozen=True)
class Layer:
    loop: MainLoop

    def why_not(self, tensors: tuple[Tensor, ...], options: Options) -> str | None:
        return self.loop.why_not(FP8 if options.fp8 else tensors[0].dtype)

    def forward(self, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
        up, down, _ = self._weights(plan, t, options)
        preact = up.empty_preact() if options.keep_preact else None
        activated = up.forward_to_next(up.project(up.format.layer_input(t.x, quantized_input(t))), preact)
        return down.forward(down.project(activated), plan.empty(t.x.shape, t.x.dtype)), preact

    def backward(self, plan: Plan, b: Backward, options: Options) -> Gradients[Tensor | None]:
        t, needs = b.inputs, options.needs_grad
        up, down, adapters = self._weights(plan, t, options)
        x = up.format.layer_input(t.x, quantized_input(t))
        grad = down.format.tokens(b.grad, Forms(True, needs.down))
        forms = Forms(needs.x, needs.gate or needs.up, bool(up.adapters)), Forms(down.adapters_read_input, needs.down)
        down.project_backward([grad])
        preact_grad, activated, _ = down.dgrad_through(grad, up.kept(b.preact), *forms)
        down.adapter_grads(activated)
        up.project_backward(preact_grad)
        with up.multiply.together():
            found = Gradients(
                down=down.wgrad(grad, activated) if needs.down else None,
                x=up.dgrad(preact_grad, plan.empty(t.x.shape, t.x.dtype)) if needs.x else None,
                gate=up.wgrad(preact_grad[0], x, part=0) if needs.gate else None,
                up=up.wgrad(preact_grad[1], x, part=1) if needs.up else None,
            )
        up.adapter_grads(x)
        return found._replace(extras=adapters.gradients())

    def _weights(self, plan: Plan, t: Tensors, options: Options) -> tuple[Weight, Weight, GivenAdapters]:
        multiply = Multiplier(self.loop, plan, options.tf32)
        number_format = format_for(options.fp8)(plan, t.x.dtype, math.prod(t.x.shape[:-1]))
        of_up, of_down = (adapters := GivenAdapters(number_format, t, options)).beside(["gate", "up"], ["down"])
        up = Weight(multiply, number_format, [t.gate, t.up], None, options.activation, of_up)
        return up, Weight(multiply, number_format, [t.down], adapters=of_down), adapters

    def gated(self, plan: Plan, t: GateAndUp, options: Options) -> Tensor:
        out = plan.empty(t.gate.shape, t.gate.dtype)
        rowwise.activate(plan, [plan.as_rows(x) for x in t], [plan.as_rows(out)], options.activation)
        return out

    def gated_backward(self, plan: Plan, b: GateBackward, options: Options) -> tuple[Tensor, Tensor]:
        grads = plan.empty(b.gate.shape, b.gate.dtype), plan.empty(b.up.shape, b.up.dtype)
        gate, up, grad, *out = (plan.as_rows(x) for x in (*b, *grads))
        rowwise.activate(plan, (gate, up), out, options.activation, grad)
        return grads
