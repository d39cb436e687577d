"""The layer as six grouped products, on any GEMM main loop and in any format.

    preact = x[token] @ up.T        activated = activation(preact)      out = combine(activated @ down.T, weights)

Only `preact` is kept, as in SonicMoE (https://arxiv.org/abs/2512.14080). The backward pass rebuilds `activated` beside
`grad[token] @ down`, which also gives the routing weights their gradient, since
<grad, activated @ down.T> = <grad @ down, activated>. `x` is kept as it is: gathered and quantized, it would take
`top_k / 2` times the memory.
"""

from dataclasses import dataclass

from torch import Tensor

from tilewright.ops.gemm.adapters import GivenAdapters
from tilewright.ops.gemm.formats import Forms
from tilewright.ops.gemm.planning.main_loop import MainLoop, Multiplier
from tilewright.ops.gemm.problem import FP8, Storage
from tilewright.ops.gemm.storage import Decoder
from tilewright.ops.gemm.weight import Weight, format_for
from tilewright.ops.moe.kernels import combine as combining
from tilewright.ops.moe.kernels import gate as gating
from tilewright.ops.moe.problem import Backward, CombineBackward, Combined, Gate, Gated, Gradients, Options, Tensors
from tilewright.runtime.plan import Plan


@dataclass(frozen=True)
class Layer:
    loop: MainLoop

    def why_not(self, tensors: tuple[Tensor, ...], options: object) -> str | None:
        return self.loop.why_not(FP8 if isinstance(options, Options) and options.fp8 else tensors[0].dtype)

    def forward(self, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
        up, down, _ = self._weights(plan, t, options)
        preact = up.empty_preact() if options.keep_preact else None
        activated = up.forward_to_next(up.project(up.format.tokens(t.x, Forms(rowwise=True), t.tokens)), preact)
        if options.only_preact:
            return plan.empty(t.x.shape, t.x.dtype), preact
        values = down.forward(down.project(activated), _empty_rows(plan, t))
        return combining.combine(plan, values, combining.slots_of(t.rows, t.weights, t.offsets)), preact

    def backward(self, plan: Plan, b: Backward, options: Options) -> Gradients[Tensor | None]:
        t, needs = b.inputs, options.needs_grad
        up, down, adapters = self._weights(plan, t, options)
        slots = combining.slots_of(t.rows, t.weights, t.offsets)
        row_weights = combining.weights_by_row(plan, slots, t.x.dtype)
        grad = down.format.tokens(b.grad, Forms(True, needs.down), t.tokens)
        forms = (
            Forms(needs.x, needs.up, needs.up_bias or bool(up.adapters)),
            Forms(down.adapters_read_input, needs.down),
        )
        down.project_backward([grad])
        (preact_grad,), weighted, row_dots = down.dgrad_through(grad, up.kept(b.preact), *forms, row_weights)
        down.adapter_grads(weighted)
        up.project_backward([preact_grad])
        up.adapter_grads(up.format.tokens(t.x, Forms(), t.tokens))

        def x_grad() -> Tensor:
            return combining.combine(plan, up.dgrad([preact_grad], _empty_rows(plan, t)), slots._replace(weights=None))

        def weights_grad() -> Tensor:
            return combining.weight_gradient(plan, slots, b.grad, values=t.down_bias, ids=t.ids, row_dots=row_dots)

        return Gradients(  # In this order, each gradient can reuse memory that the ones before it have freed.
            extras=adapters.gradients(),
            weights=weights_grad() if needs.weights else None,
            x=x_grad() if needs.x else None,
            down=down.wgrad(grad, weighted) if needs.down else None,
            up=up.wgrad(preact_grad, up.format.tokens(t.x, Forms(columnwise=True), t.tokens)) if needs.up else None,
            up_bias=up.bias_grad(preact_grad) if needs.up_bias else None,
            down_bias=down.bias_grad(grad, t.tokens, row_weights) if needs.down_bias else None,
        )

    def _weights(self, plan: Plan, t: Tensors, options: Options) -> tuple[Weight, Weight, GivenAdapters]:
        t = _decoded(plan, t, options)
        multiply = Multiplier(self.loop, plan, options.tf32)
        number_format = format_for(options.fp8)(plan, t.x.dtype, t.tokens.shape[0], t.offsets)
        of_up, of_down = (adapters := GivenAdapters(number_format, t, options)).beside(["up"], ["down"])
        up = Weight(multiply, number_format, [t.up], t.up_bias, options.activation, of_up)
        return up, Weight(multiply, number_format, [t.down], t.down_bias, adapters=of_down), adapters

    def combine(self, plan: Plan, t: Combined, options: Options) -> Tensor:
        return combining.combine(plan, t.values, combining.slots_of(t.rows, t.weights, t.offsets))

    def combine_backward(self, plan: Plan, b: CombineBackward, options: Options) -> tuple[Tensor, Tensor]:
        values_grad = plan.empty(b.values.shape, b.values.dtype)
        slots = combining.slots_of(b.rows, b.weights, b.offsets)
        return values_grad, combining.weight_gradient(plan, slots, b.grad, values=b.values, values_grad=values_grad)

    def clamped_gate(self, plan: Plan, t: Gated, gate: Gate) -> Tensor:
        return gating.clamped_gate(plan, t, gate)


def _decoded(plan: Plan, t: Tensors, options: Options) -> Tensors:
    """A stack of stored experts is decoded as one matrix. The copy lasts only as long as the pass."""

    def decoded(codes: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return codes
        stored = {"weight": codes.flatten(0, 1), "scales": scales.flatten(0, 1)}
        storage = Storage(
            "scaled_fp8", (codes.shape[0] * codes.shape[1], codes.shape[2]), (options.block[0], options.block[1])
        )
        return decoder(storage, stored, t.x.dtype).unflatten(0, codes.shape[:2])

    with (decoder := Decoder(plan)).together():
        return t._replace(up=decoded(t.up, t.up_scales), down=decoded(t.down, t.down_scales))


def _empty_rows(plan: Plan, t: Tensors) -> Tensor:
    return plan.empty([t.tokens.shape[0], t.x.shape[1]], t.x.dtype)
