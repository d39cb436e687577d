"""What the API hands to a backend."""

from typing import NamedTuple

from torch import Tensor


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor  # [B, Hk or 1, Sq, n]
    sinks: Tensor | None = None
    # For the backward pass:
    out: Tensor | None = None
    stats: Tensor | None = None  # [2, B, H, Sq]: each row's largest score, and the logarithm of its sum after that
    grad: Tensor | None = None
    lse_grad: Tensor | None = None


class Options(NamedTuple):
    scale: float
    block: int
    causal: bool
    deterministic: bool | None
    backend: str
    shared: bool = False  # `v` is the first channels of `k`
