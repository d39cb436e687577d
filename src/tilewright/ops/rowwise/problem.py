"""What the API hands to a backend.

A row is added to its residual, normalised, gated and rotated; each step is optional.
"""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tilewright.core.extras import G

WIDEST = 32768  # The kernels take no wider row, since it stays in one program's registers.
GATE_ACTIVATIONS = ("silu", "sigmoid")


class Tensors(NamedTuple):
    x: Tensor  # [..., N] with at most four axes
    weight: Tensor | None = None  # [N]
    residual: Tensor | None = None
    cos: Tensor | None = None  # broadcasts to a 4-D x, with a column for each pair or for each rotated channel
    sin: Tensor | None = None
    bias: Tensor | None = None  # [N]
    gate: Tensor | None = None  # like x


class Backward(NamedTuple):
    grad: Tensor
    inputs: Tensors  # Its `x` is the norm's input, or `grad` if there is no norm. Its `residual` is the sum's gradient.


# The gradients of the norm's input, the weight, the bias and the gate.
Found = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Gradients(NamedTuple, Generic[G]):
    x: G
    weight: G
    residual: G
    bias: G
    gate: G


class Options(NamedTuple):
    backend: str
    out_dtype: torch.dtype
    normalise: bool = True
    eps: float = 0.0
    offset: float = 0.0
    pairs: int = 0  # This many pairs of channels are rotated.
    interleaved: bool = False
    weight_grad: bool = False  # Whether the weight needs a gradient.
    bias_grad: bool = False
    centred: bool = False  # Whether the norm removes the mean first.
    gate_activation: str = ""


def is_transposed(x: Tensor) -> bool:
    """Whether it is `[B, H, S, D]` and stored as `[B, S, H, D]`, as the heads of a projection's result are."""
    return x.ndim == 4 and x.shape[1] > 1 and x.shape[2] > 1 and x.stride(1) < x.stride(2)


def empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    if is_transposed(x):
        return x.new_empty(x.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
    return x.new_empty(x.shape, dtype=dtype)


def sum_dtype(t: Tensors) -> torch.dtype:
    return t.x.dtype if t.residual is None else torch.promote_types(t.x.dtype, t.residual.dtype)
