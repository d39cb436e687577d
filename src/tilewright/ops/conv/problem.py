"""What the API hands to a backend."""

from typing import Generic, NamedTuple

from torch import Tensor

from tilewright.core.extras import G

MOST_TAPS = 8


class Tensors(NamedTuple):
    x: Tensor  # [B, T, C]
    weight: Tensor  # [C, W]
    bias: Tensor | None = None
    initial_state: Tensor | None = None  # [N, W - 1, C]
    offsets: Tensor | None = None


class Backward(NamedTuple):
    grad: Tensor
    state_grad: Tensor | None
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    x: G
    weight: G
    bias: G
    initial_state: G


class Options(NamedTuple):
    backend: str
    silu: bool
    return_state: bool
    needs_grad: Gradients[bool] = Gradients(False, False, False, False)


def state_shape(t: Tensors) -> tuple[int, int, int]:
    return t.x.shape[0] if t.offsets is None else t.offsets.shape[0] - 1, t.weight.shape[1] - 1, t.x.shape[2]
