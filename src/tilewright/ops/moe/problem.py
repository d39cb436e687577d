"""What the API hands to a backend."""

from typing import Generic, NamedTuple

from torch import Tensor

from tilewright.core.extras import G


class Tensors(NamedTuple):
    """A *slot* is one of a token's `top_k` choices, and a *row* is a slot's place once they are sorted by expert."""

    x: Tensor  # [T, H]
    ids: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k]
    offsets: Tensor  # [E + 1] each expert's first row; rows whose id is out of range come after the last
    tokens: Tensor  # [T * top_k] each row's token
    rows: Tensor  # [T, top_k] each slot's row
    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    up_scales: Tensor | None = None  # With these, `up` and `down` are the bytes of frozen FP8 weights.
    down_scales: Tensor | None = None
    extras: tuple[Tensor, ...] | None = None  # The adapters'.


class StoredExperts(NamedTuple):
    """Contiguous stacks in Transformers' fine-grained FP8. `Tensors` and `Options` describe these."""

    up: Tensor
    down: Tensor
    up_scales: Tensor
    down_scales: Tensor
    block: tuple[int, int]


class Backward(NamedTuple):
    grad: Tensor
    preact: Tensor  # [T * top_k, width], by row. For FP8, see `preact_bytes`.
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    x: G
    weights: G
    up: G
    down: G
    up_bias: G
    down_bias: G
    extras: tuple[G, ...] = ()


class Options(NamedTuple):
    backend: str
    activation: str = ""
    tf32: bool = False
    keep_preact: bool = False
    needs_grad: Gradients[bool] = Gradients(False, False, False, False, False, False)
    fp8: bool = False
    extra_names: str = ""
    extra_numbers: tuple[float, ...] = ()
    block: tuple[int, ...] = ()  # The rows and columns that share a scale. They divide the weights'.
    only_preact: bool = False  # Whether the result may be left unwritten.


class Choices(NamedTuple):
    """The tensors of the sort by expert."""

    ids: Tensor


class Count(NamedTuple):
    experts: int
    backend: str = ""


Routes = tuple[Tensor, Tensor, Tensor]  # `offsets`, `tokens` and `rows`


class Combined(NamedTuple):
    """The tensors of the combine, where it runs on its own."""

    values: Tensor  # [T * top_k, H] by row
    weights: Tensor | None
    rows: Tensor
    offsets: Tensor


class CombineBackward(NamedTuple):
    values: Tensor
    weights: Tensor
    rows: Tensor
    offsets: Tensor
    grad: Tensor


class Gated(NamedTuple):
    """The tensors of gpt-oss's gate. Both are contiguous."""

    preact: Tensor  # [rows, 2I] the gate's inputs in the even columns, and the linear ones in the odd
    grad: Tensor | None = None  # [rows, I]; with it, the result is the gradient of `preact`


class Gate(NamedTuple):
    alpha: float
    limit: float
    backend: str
