"""What the API hands to a backend."""

from typing import Generic, NamedTuple

from torch import Tensor

from tilewright.core.extras import G

LARGEST_HEAD = 256
NORM_EPS = 1e-6  # `normalize` adds this to a sum of squares.


class Tensors(NamedTuple):
    q: Tensor  # [B, T, Hk, K]
    k: Tensor
    v: Tensor  # [B, T, H, V]
    log_decay: Tensor | None = None  # [B, T, H, 1], or with a column for each of the K channels
    beta: Tensor | None = None  # [B, T, H, 1]. Without it a token adds its value itself, and not the state's error.
    initial_state: Tensor | None = None  # [N, H, K, V]
    offsets: Tensor | None = None


class Backward(NamedTuple):
    grad: Tensor
    state_grad: Tensor | None
    prepared: Tensor | None  # The bytes that the forward pass kept, if any.
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    q: G
    k: G
    v: G
    log_decay: G
    beta: G
    initial_state: G


class Options(NamedTuple):
    backend: str
    scale: float
    normalize: bool
    return_state: bool
    needs_grad: Gradients[bool] = Gradients(False, False, False, False, False, False)
    keeps: bool = False  # Whether a kernel backend's forward pass returns what it has prepared for the chunks.


def state_shape(t: Tensors) -> tuple[int, int, int, int]:
    count = t.v.shape[0] if t.offsets is None else t.offsets.shape[0] - 1
    return count, t.v.shape[2], t.k.shape[3], t.v.shape[3]
