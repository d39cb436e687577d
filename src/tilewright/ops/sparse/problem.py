"""What the API hands to a backend. The reference reads `keep`, and the kernels read the `tables` made from it."""

from typing import NamedTuple

from torch import Tensor


class Factors(NamedTuple):
    a: Tensor
    b: Tensor
    keep: Tensor
    tables: Tensor | None = None


class Mode(NamedTuple):
    name: str  # which of the result, a and b are sparse: "sdd", "dsd" or "dds"
    block: int
    nnz: int
    transpose: bool
    backend: str
    cuts: tuple[int, ...] = ()  # The tables' `Cuts`.
    tf32: bool = False


class Logits(NamedTuple):
    values: Tensor
    keep: Tensor
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    third_bias: Tensor | None = None
    mask: Tensor | None = None
    key_mask: Tensor | None = None  # [B, 1, 1, N]
    q_offsets: Tensor | None = None
    tables: Tensor | None = None


class Probabilities(NamedTuple):
    """The tensors of the softmax's backward pass."""

    values: Tensor
    grad: Tensor
    keep: Tensor
    tables: Tensor


class Normalisation(NamedTuple):
    scale: float
    backend: str
    causal: bool = False
    q_offset: int = 0
    cuts: tuple[int, ...] = ()
    for_bias: bool = False  # the backward pass also returns the gradient of the scaled logits, unrounded


def product_shape(t: Factors, mode: Mode) -> tuple[int, int, int, int]:
    rows, columns = (t.keep.shape[2], t.keep.shape[1]) if mode.transpose else (t.keep.shape[1], t.keep.shape[2])
    if mode.name == "sdd":
        return t.a.shape[0], mode.nnz, mode.block, mode.block
    if mode.name == "dsd":
        return t.b.shape[0], t.b.shape[1], rows * mode.block, t.b.shape[3]
    return t.a.shape[0], t.a.shape[1], t.a.shape[2], columns * mode.block
