"""Formats: how a layer's weight and its tokens become the operands of its three GEMMs. Each is one file.

Frozen weights that are only stored otherwise, such as in 4 bits, are decoded first: see `storage`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ops.gemm.epilogues import Epilogue
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.ops.gemm.problem import Quantized
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.runtime.plan import Plan


class Forms(NamedTuple):
    """The fields of `Tokens` that will be used. A format need not make the others."""

    rowwise: bool = False
    columnwise: bool = False
    unquantized: bool = False


class Tokens(NamedTuple):
    """A matrix with a row for each token, in the forms in which it enters products."""

    rowwise: Operand | None = None  # The forward GEMM and dgrad sum along its rows,
    columnwise: Operand | None = None  # and wgrad along its columns.
    unquantized: Tensor | None = None  # A bias's gradient is summed from this, and adapters read it.
    gather: Tensor | None = None  # These rows of `unquantized` are meant.


class Preact(NamedTuple):
    """What the backward pass has of a layer's activation."""

    values: Tensor  # `empty_preact` allocates this.
    activation: str
    width: int  # The width of the activation's result.
    parts: int  # The weight before it has this many, and each gets its own share of the gradient.
    is_spare: bool = False  # Whether nothing will read `values` again, so that their gradient may take their place.


class Backwards(NamedTuple):
    """What comes of running an activation backwards."""

    preact_grad: Sequence[Tokens]  # one for each part of the weight
    result: Tokens  # The activation's result, times the routing weights if there are any.
    row_dots: Tensor | None  # `[parts, rows]`, which add up to the gradient of each row's routing weight


class Dgrad(NamedTuple):
    """The product that gives the gradient of an activation's result."""

    launch: Callable[[Tensor, Chain], object]
    has_own_term: bool  # Whether it adds a term from memory, as adapters with dropout make it.


@dataclass(frozen=True)
class Format(ABC):
    """How a layer's operands are stored, in one pass over this many rows. `offsets` may divide those among experts."""

    plan: Plan
    dtype: torch.dtype  # The type of the tokens before any quantizing.
    rows: int
    offsets: Tensor | None = None

    @abstractmethod
    def forward_operands(self, weight: Tensor, halves: int) -> Sequence[Operand]:
        """Turns a weight `[..., N, K]` into an operand `[K, N / halves]` for each half of a gate."""

    @abstractmethod
    def dgrad_operand(self, weight: Tensor, halves: int) -> Operand:
        """`[N, K]`, to be summed along N."""

    @abstractmethod
    def tokens(self, x: Tensor, forms: Forms, gather: Tensor | None = None) -> Tokens:
        """Makes these forms of `x[gather]`, for an `x` with any leading axes."""

    @abstractmethod
    def layer_input(self, x: Tensor, quantized: Quantized) -> Tokens:
        """A format that quantizes has had that done beforehand, since several layers may share it."""

    @abstractmethod
    def for_adapters(self, x: Tokens) -> Operand:
        """The tokens' most accurate rowwise form, which the adapters read."""

    @abstractmethod
    def low_rank_segment(self, thin: Thin, a: Tensor, b: Sequence[Tensor]) -> Segment:
        """The segment for `a @ b.T`, with a `b` for each half of a gate, as accurately as in the tokens' own type."""

    @abstractmethod
    def empty_result(self, width: int) -> Operand:
        """Allocates an operand for one product to write, and the next to read."""

    @abstractmethod
    def empty_preact(self, width: int, activation: str) -> Tensor: ...

    @abstractmethod
    def epilogue(self, chain: Chain, width: int, activation: str, out: Operand) -> Epilogue:
        """Makes the chain write its pre-activation, and `out`, as this format keeps them."""

    @abstractmethod
    def wgrad_schedule(self) -> Dense:
        """The schedule of wgrad, which sums along the columnwise forms."""

    @abstractmethod
    def preact_grad(self, grad: Tensor, preact: Preact, forms: Forms) -> Sequence[Tokens]:
        """The pre-activation's gradient, from that of the activation's result."""

    @abstractmethod
    def through_activation(
        self, dgrad: Dgrad, preact: Preact, forms: Forms, result_forms: Forms, row_weights: Tensor | None
    ) -> Backwards:
        """Like `preact_grad`, where a product gives the result's gradient.

        The format may fuse this into that product.
        """
