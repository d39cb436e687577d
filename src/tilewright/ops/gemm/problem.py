"""What the API hands to a backend."""

from typing import NamedTuple

import torch
from torch import Tensor

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "silu", "gelu", "gelu_tanh", "relu2", *GATES)


class Tensors(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    out: Tensor | None = None
    pre: Tensor | None = None  # for the backward pass: the pre-activation
    extras: tuple[Tensor, ...] | None = None  # each broadcasts to the result


class Grouped(NamedTuple):
    x: Tensor  # [T, K]
    offsets: Tensor
    weight: Tensor | None = None  # [E, N, K]
    bias: Tensor | None = None
    grad_output: Tensor | None = None  # [T, N]
    out: Tensor | None = None
    pre: Tensor | None = None


class Activated(NamedTuple):
    grad: Tensor  # of the activation's result
    pre: Tensor


class Options(NamedTuple):
    dtype: torch.dtype = torch.float32  # of the operands, which are cast if they differ
    out_dtype: torch.dtype = torch.float32
    backend: str = ""
    split_k: int = 0  # 0 decides by shape
    transposed: bool = False  # `b` is `[N, K]`, as a linear layer keeps it
    activation: str = ""
    keep_pre: bool = False  # also return the pre-activation
    accumulate: bool = False
    tf32: bool = False
    extra_names: str = ""  # of the epilogue's steps after the activation
    extra_numbers: tuple[float, ...] = ()


def width_after(activation: str, width: int) -> int:
    return width // 2 if activation in GATES else width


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
