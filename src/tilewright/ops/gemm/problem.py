"""What the API hands to a backend, and the product that a main loop computes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "silu", "gelu", "gelu_tanh", "relu2", *GATES)


def width_after(activation: str, width: int) -> int:
    return width // 2 if activation in GATES else width


class Tensors(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    out: Tensor | None = None
    offsets: Tensor | None = None


class Options(NamedTuple):
    dtype: torch.dtype  # of the operands, which are cast if they differ
    out_dtype: torch.dtype
    activation: str = ""
    keep_pre: bool = False  # also return the pre-activation
    accumulate: bool = False
    split_k: int = 1  # 0 decides by shape
    tf32: bool = False


class Blocks(NamedTuple):
    """Where the blocks of a sparse matrix are. Its values are a `[batch, blocks, size, size]` tensor.

    For a sparse operand, each row of `work` is (head, the result's inner batch index, its row or column of blocks,
    first entry, entries), and each of `entries` is (index into the values, block along K).
    For a sparse result, each row of `entries` is (head, row, column).
    """

    size: int
    entries: Tensor
    work: Tensor | None = None


@dataclass(frozen=True)
class Product:
    """`out = epilogue(a @ b)`. Every matrix has two batch axes in front, which broadcast.

    `source` says how the product is divided into tiles:
    - "dense": as it stands.
    - "ragged_rows": `offsets` divide the rows of `a` and `out`, and group `g` uses `b[0, g]`.
    - "ragged_depth": `offsets` divide the summed axis, and group `g` makes `out[0, g]`.
    - "sparse_a", "sparse_b", "sparse_out": that matrix holds only the `blocks`.

    The axis that `offsets` divide may be gathered: its index `i` then stands for `a_gather[i]` or `b_gather[i]`.

    With `row_weights`, the epilogue runs the activation backwards: `a @ b * row_weights` is the gradient of
    `activation(pre)`, `out` gets the gradient of `pre`, and `weighted` gets `activation(pre) * row_weights`.
    """

    a: Tensor
    b: Tensor
    out: Tensor
    source: str = "dense"
    offsets: Tensor | None = None
    blocks: Blocks | None = None
    a_gather: Tensor | None = None
    b_gather: Tensor | None = None
    split_k: int = 1
    tf32: bool = False
    bias: Tensor | None = None
    activation: str = ""
    accumulate: bool = False
    pre: Tensor | None = None
    row_weights: Tensor | None = None
    weighted: Tensor | None = None

    @property
    def gated(self) -> bool:
        """Whether a tile multiplies by both halves of `b`'s columns."""
        return self.activation in GATES and self.row_weights is None

    @property
    def m(self) -> int:
        return self.out.shape[2]

    @property
    def n(self) -> int:
        return self.out.shape[3] if self.blocks else self.b.shape[3] // (1 + self.gated)

    @property
    def k(self) -> int:
        return self.a.shape[3] if self.a_gather is None or self.source != "ragged_depth" else self.a_gather.shape[0]

    @property
    def layout(self) -> str:
        """As in BLAS: "n" for a row-major operand, "t" for a transposed one."""
        return "".join("t" if column_major(x) else "n" for x in (self.a, self.b))


def column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def as_4d(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.ndim)]
