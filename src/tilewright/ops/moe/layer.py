"""The layer as six grouped products, for the `multiply` of either kernel backend.

    pre = x[token] @ up.T           activated = activation(pre)         out = combine(activated @ down.T, weights)

Only `pre` is kept. The backward pass rebuilds `activated` in the epilogue of `grad[token] @ down`, whose result also
gives the routing weights their gradient: <grad, activated @ down.T> = <grad @ down, activated>.
"""

import functools

from torch import Tensor

from tilewright.core.plan import Plan
from tilewright.ops.gemm import rowwise
from tilewright.ops.gemm.entries import Multiply, cast
from tilewright.ops.gemm.problem import Product, as_4d, column_major
from tilewright.ops.moe import combine as combining
from tilewright.ops.moe.problem import Combined, Options, Tensors


def _weight(plan: Plan, weight: Tensor, like: Tensor) -> Tensor:
    return as_4d(cast(plan, weight, like.dtype).expand(weight.shape))


def _bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias[None, :, None]


def forward(multiply: Multiply, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    count, dtype = t.tokens.shape[0], t.x.dtype
    by_rows = functools.partial(Product, source="ragged_rows", offsets=t.offsets, tf32=options.tf32)
    pre = plan.empty([count, t.up.shape[1]], dtype) if options.keep_pre else None
    activated = as_4d(plan.empty([count, t.down.shape[2]], dtype))
    up = by_rows(
        as_4d(t.x),
        _weight(plan, t.up, t.x).mT,
        activated,
        a_gather=t.tokens,
        bias=_bias(t.up_bias),
        activation=options.activation,
        pre=None if pre is None else as_4d(pre),
    )
    multiply(plan, up)
    values = plan.empty([count, t.x.shape[1]], dtype)
    multiply(plan, by_rows(activated, _weight(plan, t.down, t.x).mT, as_4d(values), bias=_bias(t.down_bias)))
    return combining.combine(plan, values, combining.slots_of(t.rows, t.weights, t.offsets)), pre


def backward(multiply: Multiply, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor | None, ...]:
    assert t.pre is not None and t.grad is not None
    want_x, want_weights, want_up, want_down, want_up_bias, want_down_bias = options.wanted
    grads: list[Tensor | None] = [None] * 6
    count, dtype = t.tokens.shape[0], t.x.dtype
    by_rows = functools.partial(Product, source="ragged_rows", offsets=t.offsets, tf32=options.tf32)
    slots = combining.slots_of(t.rows, t.weights, t.offsets)
    row_weights = combining.weights_by_row(plan, slots, dtype)
    pre_grad, weighted = plan.empty(t.pre.shape, dtype), plan.empty([count, t.down.shape[2]], dtype)
    through_activation = by_rows(
        as_4d(t.grad),
        _weight(plan, t.down, t.x),
        as_4d(pre_grad),
        a_gather=t.tokens,
        activation=options.activation,
        pre=as_4d(t.pre),
        row_weights=row_weights,
        weighted=as_4d(weighted),
    )
    row_dots = multiply(plan, through_activation)
    if want_weights:
        grads[1] = combining.weight_gradient(plan, slots, t.grad, values=t.down_bias, ids=t.ids, row_dots=row_dots)
    if want_x:  # before the weights' gradients, which can then reuse this memory
        x_rows = plan.empty([count, t.x.shape[1]], dtype)
        multiply(plan, by_rows(as_4d(pre_grad), _weight(plan, t.up, t.x), as_4d(x_rows)))
        grads[0] = combining.combine(plan, x_rows, slots._replace(weights=None))

    def weight_grad(weight: Tensor, by_token: Tensor, by_row: Tensor, token_axis_first: bool) -> Tensor:
        """Each expert's `by_token[tokens].T @ by_row` or its transpose, laid out in memory like `weight`."""
        transposed = column_major(weight)
        out = plan.empty((weight.mT if transposed else weight).shape, weight.dtype)
        by_depth = functools.partial(
            Product, out=as_4d(out), source="ragged_depth", offsets=t.offsets, tf32=options.tf32
        )
        if token_axis_first != transposed:
            multiply(plan, by_depth(as_4d(by_token.T), as_4d(by_row), a_gather=t.tokens))
        else:
            multiply(plan, by_depth(as_4d(by_row.T), as_4d(by_token), b_gather=t.tokens))
        return out.mT if transposed else out

    if want_down:
        grads[3] = weight_grad(t.down, t.grad, weighted, token_axis_first=True)
    if want_up:
        grads[2] = weight_grad(t.up, t.x, pre_grad, token_axis_first=False)
    if want_up_bias and t.up_bias is not None:
        grads[4] = rowwise.group_sum(plan, pre_grad, t.offsets, t.up_bias.dtype)
    if want_down_bias and t.down_bias is not None:
        grads[5] = rowwise.group_sum(plan, t.grad, t.offsets, t.down_bias.dtype, t.tokens, row_weights)
    return tuple(grads)


def combine(plan: Plan, t: Combined, options: None) -> Tensor:
    return combining.combine(plan, t.values, combining.slots_of(t.rows, t.weights, t.offsets))


def combine_backward(plan: Plan, t: Combined, options: None) -> tuple[Tensor, Tensor]:
    assert t.grad is not None
    values_grad, slots = plan.empty(t.values.shape, t.values.dtype), combining.slots_of(t.rows, t.weights, t.offsets)
    return values_grad, combining.weight_gradient(plan, slots, t.grad, values=t.values, values_grad=values_grad)
