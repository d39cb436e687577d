"""The registered operations and their gradients, and the family's backends."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_length
from tilewright.core.extras import G
from tilewright.core.operation import Operation, Saved
from tilewright.ops.sparse import reference, tables
from tilewright.ops.sparse.problem import Factors, Logits, Mode, Normalisation, Probabilities, product_shape
from tilewright.runtime.plan import Plan


class Backend(dispatch.Backend[Any, Any], Protocol):
    def product(self, plan: Plan, t: Factors, mode: Mode, /) -> Tensor: ...
    def softmax(self, plan: Plan, t: Logits, options: Normalisation, /) -> Tensor: ...
    def softmax_backward(
        self, plan: Plan, t: Probabilities, options: Normalisation, /
    ) -> tuple[Tensor, Tensor | None]: ...


def _hopper() -> Backend:
    from tilewright.ops.gemm.hopper import launch
    from tilewright.ops.sparse.kernels.matmul import BlockSparse

    return BlockSparse(launch)


def _ampere() -> Backend:
    from tilewright.ops.gemm.ampere import launch
    from tilewright.ops.sparse.kernels.matmul import BlockSparse

    return BlockSparse(launch)


def _portable() -> Backend:
    from tilewright.ops.gemm.portable import launch
    from tilewright.ops.sparse.kernels.matmul import BlockSparse

    return BlockSparse(launch)


def _check_lengths(t: Factors, mode: Mode) -> None:
    check_length("an axis of a block-sparse operand", max(*t.a.shape, *t.b.shape))


family = dispatch.Family("sparse", hopper=_hopper, ampere=_ampere, portable=_portable)
_multiply = family.entry(reference.product, lambda backend: backend.product, _check_lengths)
_normalise = family.entry(reference.softmax, lambda backend: backend.softmax)
_through_softmax = family.entry(reference.softmax_backward, lambda backend: backend.softmax_backward)


class Kept(NamedTuple):
    keep: Tensor


class Counts(NamedTuple):
    block: int
    nnz: int


def _tables(t: Kept, counts: Counts) -> Tensor:
    return tables.build(t.keep, counts.block, counts.nnz, may_read=False)[0]


def _tables_fake(t: Kept, counts: Counts) -> Tensor:
    return t.keep.new_empty(sum(map(tables.room_for, tables.shapes_of(t.keep, counts.nnz, ()))), dtype=torch.int32)


def _given_or_new(packed: Tensor | None, keep: Tensor, block: int, nnz: int) -> Tensor:
    return _tables(Kept(keep), Counts(block, nnz)) if packed is None else packed


def _product(t: Factors, mode: Mode) -> Tensor:
    t = t._replace(tables=_given_or_new(t.tables, t.keep, mode.block, mode.nnz))
    return _multiply(t, mode._replace(tf32=allows_tf32(t.a.dtype)))


def _product_fake(t: Factors, mode: Mode) -> Tensor:
    return t.a.new_empty(product_shape(t, mode))


def _product_flop(t: Factors, mode: Mode) -> int:
    free = {"sdd": t.a.shape[3], "dsd": t.b.shape[3], "dds": t.a.shape[2]}[mode.name]
    return 2 * math.prod((product_shape(t, mode)[0], mode.nnz, mode.block, mode.block, free))


class ProductGradients(NamedTuple, Generic[G]):
    a: G
    b: G


def _product_gradients(
    t: Factors, mode: Mode, kept: object, grads: Sequence[Tensor], needs: ProductGradients[bool]
) -> ProductGradients[Tensor | None]:
    (grad,), a, b, transpose = grads, t.a, t.b, mode.transpose
    if mode.name == "sdd":
        steps = (grad, b.mT, "dsd", False), (a.mT, grad, "dds", False)
    elif mode.name == "dsd":
        steps = (b, grad.mT, "sdd", False) if transpose else (grad, b.mT, "sdd", False), (a, grad, "dsd", not transpose)
    else:
        steps = (grad, b, "dds", not transpose), (grad.mT, a, "sdd", False) if transpose else (a.mT, grad, "sdd", False)

    def gradient(of: Tensor, left: Tensor, right: Tensor, name: str, flipped: bool) -> Any:
        if of.shape[0] != grad.shape[0]:  # values that the batch shares: it joins the summed axis
            left, right = left.permute(1, 2, 0, 3).flatten(2)[None], right.transpose(0, 1).flatten(1, 2)[None]
        return _product_step(t._replace(a=left, b=right), mode._replace(name=name, transpose=flipped))

    return ProductGradients(gradient(a, *steps[0]) if needs.a else None, gradient(b, *steps[1]) if needs.b else None)


def _softmax(t: Logits, options: Normalisation) -> Tensor:
    return _normalise(t._replace(tables=_given_or_new(t.tables, t.keep, t.values.shape[2], t.values.shape[1])), options)


class SoftmaxGradients(NamedTuple, Generic[G]):
    values: G
    first_bias: G
    second_bias: G
    third_bias: G


class SoftmaxBackward(NamedTuple):
    grad: Tensor
    inputs: Logits  # It has the result in place of `values`, and only those biases that need a gradient.


def _biases(t: Logits) -> list[Tensor]:
    return [x for x in (t.first_bias, t.second_bias, t.third_bias) if x is not None]


def _softmax_backward(b: SoftmaxBackward, options: Normalisation) -> list[Tensor]:
    t = b.inputs
    biases = _biases(b.inputs)
    nnz = b.inputs.values.shape[1]
    packed = _given_or_new(t.tables, t.keep, t.values.shape[2], nnz)
    probabilities = Probabilities(t.values, b.grad, t.keep, packed)
    result, unscaled = _through_softmax(probabilities, options._replace(for_bias=bool(biases)))
    if unscaled is None:
        return [result]
    coordinates = tables.unpacked(packed, t.keep, nnz, options.cuts).coordinates
    return [result, *(_bias_gradient(bias, unscaled, coordinates) for bias in biases)]


def _bias_gradient(bias: Tensor, values: Tensor, coordinates: Tensor) -> Tensor:
    """Adds each block into its place in the bias. `index_put_` sorts rather than race, so the sum is repeatable."""
    batch, heads, rows, columns = bias.shape
    height, width = min(rows, values.shape[2]), min(columns, values.shape[3])
    values = values.sum_to_size(batch, values.shape[1], height, width)
    total = values.new_zeros(heads, rows // max(height, 1), columns // max(width, 1), batch, height, width)
    indices = [index.long() * (size > 1) for index, size in zip(coordinates.unbind(1), total.shape, strict=False)]
    total.index_put_(tuple(indices), values.transpose(0, 1), accumulate=True)
    return bias.new_empty(bias.shape).copy_(total.permute(3, 0, 1, 4, 2, 5).reshape(bias.shape))


def _save_softmax(t: Logits, options: Normalisation, out: Tensor) -> Saved[Logits]:
    first, second, third = (x if x is not None and x.requires_grad else None for x in t[2:5])
    return Logits(out, t.keep, first, second, third, tables=t.tables), ()


def _softmax_gradients(
    t: Logits, options: Normalisation, kept: object, grads: Sequence[Tensor], needs: SoftmaxGradients[bool]
) -> SoftmaxGradients[Tensor | None]:
    found = iter(_softmax_step(SoftmaxBackward(grads[0], t), options._replace(causal=False, q_offset=0)))
    sources = t.values, t.first_bias, t.second_bias, t.third_bias
    return SoftmaxGradients._make(None if x is None else next(found) for x in sources)


new_tables = Operation("sparse_tables", _tables, _tables_fake)
product, _product_step = (
    Operation(name, _product, _product_fake, _product_flop) for name in ("sparse_product", "gradient_sparse_product")
)
softmax = Operation("sparse_softmax", _softmax, lambda t, options: t.values.new_empty(t.values.shape))
_softmax_step = Operation(
    "sparse_softmax_backward",
    _softmax_backward,
    lambda b, options: [x.new_empty(x.shape) for x in (b.inputs.values, *_biases(b.inputs))],
)
product.differentiate(ProductGradients, _product_gradients)
softmax.differentiate(SoftmaxGradients, _softmax_gradients, _save_softmax)
