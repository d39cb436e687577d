"""What the API hands to a backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.core.extras import G

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
FP8, BLOCK = torch.float8_e4m3fn, 128  # A scale serves this many elements along the summed axis.
LARGEST_FP8 = 448.0
LEAST_AMAX = 2.0**-116  # A smaller amax counts as this, so that a scale and its inverse are normal numbers.
ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "silu", "gelu", "gelu_tanh", "relu2", *GATES)


class Tensors(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    out: Tensor | None = None
    extras: tuple[Tensor, ...] | None = None  # each broadcasts to the result


class Factors(NamedTuple):
    """The tensors of a product's backward pass. If `b` is one matrix, the others' rows can be seen as one axis."""

    a: Tensor
    b: Tensor
    grad: Tensor


class Gradients(NamedTuple, Generic[G]):
    a: G
    b: G
    bias: G
    extras: tuple[G, ...] = ()


class Activated(NamedTuple):
    grad: Tensor  # The gradient of the activation's result.
    preact: Tensor


class Grouped(NamedTuple):
    """The tensors of `grouped_weight_grad`."""

    x: Tensor  # [T, K]
    offsets: Tensor
    grad_output: Tensor  # [T, N]
    out: Tensor | None = None


class Scaled(NamedTuple):
    """An FP8 operand. Its summed axis comes last, and is filled up with zeros to whole blocks."""

    values: Tensor  # [..., rows, blocks * BLOCK]
    scales: Tensor  # [..., blocks, rows] float32; the rows of a weight's block all have the same


class Quantized(NamedTuple):
    """A matrix quantized for each of the products that it enters."""

    rowwise: Scaled | None = None
    columnwise: Scaled | None = None  # The quantized transpose. With offsets, each group of rows starts a block.


class Unquantized(NamedTuple):
    x: Tensor  # [T, K]
    offsets: Tensor | None = None
    row_factors: Tensor | None = None  # [T] and [K], by which a norm multiplies it first
    column_factors: Tensor | None = None


class QuantizerOptions(NamedTuple):
    backend: str
    needs_grad: tuple[bool, ...]  # Whether `x` needs a gradient, and whether a weight that it meets does.
    dtype: torch.dtype = FP8

    @property
    def columnwise(self) -> bool:
        return self.needs_grad[-1]


class Storage(NamedTuple):
    """How a frozen weight is stored."""

    kind: str  # The name of a file in `storage`.
    shape: tuple[int, int]
    block: tuple[int, int]  # The sizes of the blocks that share a scale, as that file takes them.
    dtype: torch.dtype = torch.float32  # Its library decodes it to this type.


class Linear(NamedTuple):
    """The tensors of a linear layer. With `offsets`, there is a weight and a bias for each group of rows."""

    weight: Tensor
    x: Tensor  # [..., K]
    bias: Tensor | None = None
    offsets: Tensor | None = None
    # In FP8 these take the place of x's elements: see `quantized_input`.
    values: Tensor | None = None
    scales: Tensor | None = None
    kept_values: Tensor | None = None
    kept_scales: Tensor | None = None
    extras: tuple[Tensor, ...] | None = None  # An adapter's, and then the steps', which broadcast to the result.


class LinearBackward(NamedTuple):
    grad: Tensor
    preact: Tensor | None
    inputs: Linear


class LinearGradients(NamedTuple, Generic[G]):
    x: G
    weight: G
    bias: G
    extras: tuple[G, ...] = ()


class LinearOptions(NamedTuple):
    dtype: torch.dtype = torch.float32  # The type of the products' operands.
    out_dtype: torch.dtype = torch.float32
    backend: str = ""
    activation: str = ""
    keep_preact: bool = False
    tf32: bool = False
    extra_names: str = ""  # The names of the epilogue's steps after the activation.
    extra_numbers: tuple[float, ...] = ()
    needs_grad: LinearGradients[bool] = LinearGradients(False, False, False)

    @property
    def fp8(self) -> bool:
        return self.dtype == FP8


class Options(NamedTuple):
    dtype: torch.dtype = torch.float32  # The operands are cast to this type if they have another.
    out_dtype: torch.dtype = torch.float32
    backend: str = ""
    split_k: int = 0  # 0 decides by shape
    transposed: bool = False  # `b` is `[N, K]`, as a linear layer keeps it
    activation: str = ""
    keep_preact: bool = False  # Whether to return the pre-activation too.
    accumulate: bool = False
    tf32: bool = False
    extra_names: str = ""  # The names of the epilogue's steps after the activation.
    extra_numbers: tuple[float, ...] = ()
    needs_grad: Gradients[bool] = Gradients(False, False, False)


def halves_of(activation: str) -> int:
    return 2 if activation in GATES else 1


def width_after(activation: str, width: int) -> int:
    return width // 2 if activation in GATES else width


def blocks_of(length: int, offsets: Tensor | None = None) -> int:
    """The blocks along an FP8 operand's summed axis: at least one, and with offsets the most that there can be."""
    if offsets is not None:
        return length // BLOCK + offsets.shape[0]
    return 1 if length == 0 else (length + BLOCK - 1) // BLOCK


def quantized_input(t: Any) -> Quantized:
    """A schema takes only tensors, so a layer gets its quantized `x` as four. The backward pass keeps the last two."""
    rowwise = None if t.scales is None else Scaled(t.values, t.scales)
    return Quantized(rowwise, None if t.kept_scales is None else Scaled(t.kept_values, t.kept_scales))


def kept_input(t: Any, *weights: Tensor, fp8: bool = False) -> Tensor:
    """A layer's `x` if its backward pass reads the elements, which only adapters and a plain wgrad do."""
    is_read = t.extras or (not fp8 and any([weight.requires_grad for weight in weights]))
    x: Tensor = t.x if is_read else t.x.new_empty(0)
    return x


def recalled_input(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The input for the backward pass. If `kept_input` kept no elements, it has only the shape and the type."""
    return x if x.numel() else x.new_empty(()).expand(shape)


def preact_bytes(rows: int, width: int, activation: str) -> int:
    """An FP8 layer keeps its pre-activation by row, as one vector of bytes: the values, and then the scales."""
    return rows * halves_of(activation) * blocks_of(width_after(activation, width)) * (BLOCK + 4)


def empty_preact(x: Tensor, rows: int, width: int, activation: str, fp8: bool) -> Tensor:
    return x.new_empty(preact_bytes(rows, width, activation), dtype=torch.uint8) if fp8 else x.new_empty(rows, width)


def preact_halves(preact: Tensor, rows: int, width: int, activation: str) -> list[Scaled]:
    """Views of those bytes, for each half of a gate."""
    halves = halves_of(activation)
    blocks = blocks_of(width_after(activation, width))
    count = halves * blocks * rows
    values = preact.narrow(0, 0, count * BLOCK).view(FP8).unflatten(0, (halves, rows, blocks * BLOCK))
    scales = preact.narrow(0, count * BLOCK, count * 4).view(torch.float32).unflatten(0, (halves, blocks, rows))
    return [Scaled(values[half], scales[half]) for half in range(halves)]


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    axes = max(a.ndim, b.ndim) - 2
    left, right = ((1,) * (axes + 2 - x.ndim) + tuple(x.shape[:-2]) for x in (a, b))
    for x, y in zip(left, right, strict=True):
        if x != 1 and y != 1 and x != y:
            raise ValueError(f"the batch axes of a and b do not broadcast: {list(a.shape)} and {list(b.shape)}")
    return (*[y if x == 1 else x for x, y in zip(left, right, strict=True)], a.shape[-2], b.shape[-1])


def right_factor(t: Tensors, options: Options) -> Tensor:
    return t.b.mT if options.transposed else t.b


def column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def empty_like_weight(weight: Tensor) -> Tensor:
    """Memory for its gradient: transposed if the weight is, so that `.grad` needs no copy."""
    return weight.new_empty(weight.mT.shape).mT if column_major(weight) else weight.new_empty(weight.shape)


def as_one_axis(x: Tensor) -> Tensor:
    """`x`, or a copy if its rows could not be seen as one axis."""
    return x if x.ndim <= 2 or x.is_contiguous() else x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).view(x.shape)


def gradients(
    multiply: Callable[[Tensors, Options], tuple[Tensor, Tensor | None]], t: Factors, options: Options
) -> Gradients[Tensor | None]:
    """The needed gradients of `a` and `b`, each laid out like its factor: a weight's needs no copy to become `.grad`.

    One that is still to be summed over a batch is not rounded.
    """

    def gradient(of: Tensor, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        summed = any(x.ndim > 2 and x.shape[:-2] != of.shape[:-2] for x in (left, right))
        given = Options(options.dtype, sum_type(options.dtype) if summed else of.dtype, tf32=options.tf32)
        if column_major(of):
            return multiply(Tensors(right if transposed else right.mT, left), given._replace(transposed=True))[0].mT
        return multiply(Tensors(left, right), given._replace(transposed=transposed))[0]

    a, b, grad = t
    a_grad = gradient(a, grad, b, not options.transposed) if options.needs_grad.a else None
    if b.ndim == 2:
        a, grad = a.flatten(0, a.ndim - 2), grad.flatten(0, grad.ndim - 2)
    left, right = (grad.mT, a) if options.transposed else (a.mT, grad)
    return Gradients(a_grad, gradient(b, left, right, False) if options.needs_grad.b else None, None)
