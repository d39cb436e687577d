"""`Linear` and `GatedMLP`."""

import torch
from torch import Tensor

from tilewright.ops.gemm.api import linear
from tilewright.ops.gemm.common import activation_name, width_before

Device = torch.device | str | int | None


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with its arguments, initialisation and state dict, and a fused activation.

    `out_features` counts the weight's rows, so a gated activation returns half as many.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        activation_name(activation, out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")


class GatedMLP(torch.nn.Module):
    """`down(activation(up(x)))`. The first half of `up`'s rows is the gate."""

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.up = Linear(hidden, width_before(activation, intermediate), bias, device, dtype, activation=activation)
        self.down = Linear(intermediate, hidden, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.up(x))
        return out
