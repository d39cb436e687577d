"""`Linear` and `GatedMLP`."""

from typing import Any

import torch
from torch import Tensor

from tilewright.ops.gemm.api import linear
from tilewright.ops.gemm.checks import activation_name, width_before

Device = torch.device | str | int | None


class _Layer(torch.nn.Module):
    """Tools such as PEFT and torchao take any `torch.nn.Linear` for `x @ weight.T + bias`. So a layer that is one
    cannot have an activation."""

    weight: Tensor
    activation: str | None
    fp8 = False

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, fp8=self.fp8)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return sizes + (f", activation={self.activation!r}" if self.activation else "") + ", fp8=True" * self.fp8


class Linear(_Layer, torch.nn.Linear):
    """`torch.nn.Linear`, with its arguments, initialisation and state dict, and a fused activation.

    With an activation, the result is an `ActivatedLinear`.
    `out_features` counts the weight's rows, so a gated activation returns half as many. `fp8` is `linear`'s.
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
        fp8: bool = False,
    ) -> None:
        activation_name(activation, out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._give_way(activation)
        self.activation = activation
        self.fp8 = bool(fp8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._give_way(self.activation)  # pickles of format 1 name this class for both

    def _give_way(self, activation: str | None) -> None:
        if activation and type(self) is Linear:
            self.__class__ = ActivatedLinear  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation" and value:
            raise TypeError(
                f"{type(self).__name__} is a torch.nn.Linear, whose activation tools such as PEFT and torchao would "
                "drop: use tilewright.nn.ActivatedLinear, or derive from that"
            )
        super().__setattr__(name, value)


class ActivatedLinear(_Layer):
    """A `Linear` with an activation. It has the same attributes, but is no `torch.nn.Linear`."""

    reset_parameters = torch.nn.Linear.reset_parameters

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str,
        fp8: bool = False,
    ) -> None:
        activation_name(activation, out_features)
        vars(self).update(vars(torch.nn.Linear(in_features, out_features, bias, device, dtype)))
        self.activation = activation
        self.fp8 = bool(fp8)


class GatedMLP(torch.nn.Module):
    """`down(activation(up(x)))`. The first half of `up`'s rows is the gate."""

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        fp8: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.up = Linear(
            hidden, width_before(activation, intermediate), bias, device, dtype, activation=activation, fp8=fp8
        )
        self.down = Linear(intermediate, hidden, bias, device, dtype, fp8=fp8)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.up(x))
        return out
