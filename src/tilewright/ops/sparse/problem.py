"""What the API hands to a backend."""

from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """The reference reads only the first three. The others are the tables for the lines that the product walks."""

    a: Tensor
    b: Tensor
    keep: Tensor
    entries: Tensor
    work: Tensor | None = None
    parts: Tensor | None = None
    long: Tensor | None = None


class Mode(NamedTuple):
    name: str  # which of the result, a and b are sparse: "sdd", "dsd" or "dds"
    block: int
    transpose: bool
    tf32: bool = False


class Logits(NamedTuple):
    values: Tensor  # in the backward pass, the probabilities
    keep: Tensor
    starts: Tensor
    entries: Tensor
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    third_bias: Tensor | None = None
    mask: Tensor | None = None
    key_mask: Tensor | None = None  # [B, 1, 1, N]
    q_offsets: Tensor | None = None
    grad: Tensor | None = None


class Normalisation(NamedTuple):
    scale: float
    causal: bool = False
    q_offset: int = 0
    for_bias: bool = False  # the backward pass also returns the gradient of the scaled logits, unrounded


class Problem(NamedTuple):
    dtype: torch.dtype
    block: int


def product_shape(a: Tensor, b: Tensor, keep: Tensor, nnz: int, mode: Mode) -> tuple[int, int, int, int]:
    rows, columns = (keep.shape[2], keep.shape[1]) if mode.transpose else (keep.shape[1], keep.shape[2])
    if mode.name == "sdd":
        return a.shape[0], nnz, mode.block, mode.block
    if mode.name == "dsd":
        return b.shape[0], b.shape[1], rows * mode.block, b.shape[3]
    return a.shape[0], a.shape[1], a.shape[2], columns * mode.block
