"""Tokens to rows and back as operations of their own, for an activation that cannot be fused."""

from typing import Any

from torch import Tensor

from tilewright.core.backends import Family
from tilewright.core.operation import Operation
from tilewright.ops.moe.problem import Combined

family = Family("tilewright.ops.moe", lambda tensors, options: tensors.values.dtype)


@Operation
def spread(x: Tensor, tokens: Tensor, rows: Tensor, offsets: Tensor, backend: str) -> Tensor:
    return x.index_select(0, tokens).contiguous()


@Operation
def combine(values: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor, backend: str) -> Tensor:
    result: Tensor = family.run("combine", backend, Combined(values, weights, rows, offsets), None)
    return result


@Operation
def _spread_backward(grad: Tensor, rows: Tensor, offsets: Tensor, backend: str) -> Tensor:
    result: Tensor = family.run("combine", backend, Combined(grad, None, rows, offsets), None)
    return result


@Operation
def _combine_backward(
    values: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor, grad: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    values_grad, weights_grad = family.run(
        "combine_backward", backend, Combined(values, weights, rows, offsets, grad), None
    )
    return values_grad, weights_grad


spread.fake(lambda x, tokens, *_: x.new_empty(tokens.shape[0], x.shape[1]))
combine.fake(lambda values, weights, *_: values.new_empty(weights.shape[0], values.shape[1]))
_spread_backward.fake(lambda grad, rows, *_: grad.new_empty(rows.shape[0], grad.shape[1]))
_combine_backward.fake(lambda values, weights, *_: (values.new_empty(values.shape), weights.new_empty(weights.shape)))


def _remember_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.backend = inputs[4]


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.backend = inputs[4]


spread.differentiate(
    _remember_spread, lambda ctx, grad: (_spread_backward(grad, *ctx.saved_tensors, ctx.backend), *[None] * 4)
)
combine.differentiate(
    _remember_combine, lambda ctx, grad: (*_combine_backward(*ctx.saved_tensors, grad, ctx.backend), *[None] * 3)
)
_spread_backward.refuse_gradients()
_combine_backward.refuse_gradients()
