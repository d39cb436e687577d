"""The registered operations, and their gradients."""

from typing import Any

from torch import Tensor

from tilewright.core.backends import Family
from tilewright.core.checks import allows_tf32, check_length
from tilewright.core.operation import Operation
from tilewright.ops.sparse.problem import Factors, Logits, Mode, Normalisation, Problem, product_shape
from tilewright.ops.sparse.tables import tables_of

products = Family("tilewright.ops.sparse", lambda t, mode: Problem(t.a.dtype, mode.block))
softmaxes = Family("tilewright.ops.sparse", lambda t, options: Problem(t.values.dtype, t.values.shape[2]))


def _product(
    a: Tensor, b: Tensor, keep: Tensor, block: int, nnz: int, name: str, transpose: bool, backend: str
) -> Tensor:
    check_length("an axis of a block-sparse operand", max(*a.shape, *b.shape))
    tables = tables_of(keep, block, nnz)
    lines = tables.rows if transpose == (name == "dds") else tables.columns
    factors = Factors(a, b, keep, tables.coordinates) if name == "sdd" else Factors(a, b, keep, *lines[1:])
    result: Tensor = products.run("product", backend, factors, Mode(name, block, transpose, allows_tf32(a.dtype)))
    return result


def _product_fake(
    a: Tensor, b: Tensor, keep: Tensor, block: int, nnz: int, name: str, transpose: bool, backend: str
) -> Tensor:
    return a.new_empty(product_shape(a, b, keep, nnz, Mode(name, block, transpose)))


product = Operation(_product, "sparse_product")
_product_step = Operation(_product, "gradient_sparse_product")
product.fake(_product_step.fake(_product_fake))
_product_step.refuse_gradients()


def _remember_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, keep), (block, nnz, name, transpose, backend) = ctx.saved_tensors, ctx.settings
    if name == "sdd":
        steps = (grad, b.mT, "dsd", False), (a.mT, grad, "dds", False)
    elif name == "dsd":
        steps = (b, grad.mT, "sdd", False) if transpose else (grad, b.mT, "sdd", False), (a, grad, "dsd", not transpose)
    else:
        steps = (grad, b, "dds", not transpose), (grad.mT, a, "sdd", False) if transpose else (a.mT, grad, "sdd", False)
    grads = [
        _product_step(left, right, keep, block, nnz, kind, flipped, backend) if wanted else None
        for (left, right, kind, flipped), wanted in zip(steps, ctx.needs_input_grad, strict=False)
    ]
    return *grads, *[None] * 6


product.differentiate(_remember_product, _product_backward)


def _logits(values: Tensor, keep: Tensor) -> Logits:
    rows = tables_of(keep, values.shape[2], values.shape[1]).rows
    return Logits(values, keep, rows.starts, rows.entries)


@Operation
def sparse_softmax(
    values: Tensor,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    third_bias: Tensor | None,
    keep: Tensor,
    mask: Tensor | None,
    key_mask: Tensor | None,
    q_offsets: Tensor | None,
    scale: float,
    causal: bool,
    q_offset: int,
    backend: str,
) -> Tensor:
    t = Logits._make((*_logits(values, keep)[:4], first_bias, second_bias, third_bias, mask, key_mask, q_offsets, None))
    result: Tensor = softmaxes.run("softmax", backend, t, Normalisation(scale, causal, q_offset))
    return result


@Operation
def _sparse_softmax_backward(tensors: list[Tensor | None], scale: float, backend: str) -> list[Tensor]:
    """From the probabilities, their gradient, `keep` and the biases that want a gradient, to the gradients."""
    out, grad, keep, *biases = [x for x in tensors if x is not None]
    options = Normalisation(scale, for_bias=bool(biases))
    result, unscaled = softmaxes.run("softmax_backward", backend, _logits(out, keep)._replace(grad=grad), options)
    coordinates = tables_of(keep, out.shape[2], out.shape[1]).coordinates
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


sparse_softmax.fake(lambda values, *_: values.new_empty(values.shape))
_sparse_softmax_backward.fake(
    lambda tensors, *_: [x.new_empty(x.shape) for x in (tensors[0], *tensors[3:]) if x is not None]
)
_sparse_softmax_backward.refuse_gradients()


def _remember_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    biases = [bias if bias is not None and bias.requires_grad else None for bias in inputs[1:4]]
    ctx.save_for_backward(output, inputs[4], *biases)
    ctx.scale, ctx.backend = inputs[8], inputs[11]


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    out, keep, *biases = ctx.saved_tensors
    found = iter(_sparse_softmax_backward([out, grad, keep, *biases], ctx.scale, ctx.backend))
    return next(found), *[None if bias is None else next(found) for bias in biases], *[None] * 8


sparse_softmax.differentiate(_remember_softmax, _softmax_backward)
