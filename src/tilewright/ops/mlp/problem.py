"""What the API hands to a backend."""

from typing import Generic, NamedTuple

from torch import Tensor

from tilewright.core.extras import G


class Tensors(NamedTuple):
    x: Tensor  # [..., H], of T rows
    gate: Tensor  # [I, H]
    up: Tensor  # [I, H]
    down: Tensor  # [H, I]
    # In FP8 these take the place of x's elements: see `quantized_input`.
    values: Tensor | None = None
    scales: Tensor | None = None
    kept_values: Tensor | None = None
    kept_scales: Tensor | None = None
    extras: tuple[Tensor, ...] | None = None  # The adapters'.


class Backward(NamedTuple):
    grad: Tensor
    preact: Tensor  # [T, 2I], the gate's and then `up`'s. For FP8, see `preact_bytes`.
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    x: G
    gate: G
    up: G
    down: G
    extras: tuple[G, ...] = ()


class GateAndUp(NamedTuple):
    """The tensors of `gated`, which is the gate on its own."""

    gate: Tensor  # [..., I]
    up: Tensor


class GateBackward(NamedTuple):
    gate: Tensor
    up: Tensor
    grad: Tensor


class Options(NamedTuple):
    backend: str
    activation: str
    tf32: bool = False
    keep_preact: bool = False
    needs_grad: Gradients[bool] = Gradients(False, False, False, False)
    fp8: bool = False
    extra_names: str = ""
    extra_numbers: tuple[float, ...] = ()
