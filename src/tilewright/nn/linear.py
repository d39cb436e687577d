"""`Linear` and `GatedMLP`."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import warn_once
from tilewright.ops.gemm.api import linear
from tilewright.ops.gemm.checks import activation_name, width_before

Device = torch.device | str | int | None


class _Layer(torch.nn.Module):
    """Tools such as PEFT and torchao take any `torch.nn.Linear` for `x @ weight.T + bias`. So a layer is one exactly
    while it has no activation, and changes its class when it is given one, or is unpickled with one."""

    weight: Tensor
    activation: str | None
    fp8 = False

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, fp8=self.fp8)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return sizes + (f", activation={self.activation!r}" if self.activation else "") + ", fp8=True" * self.fp8

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "activation":
            self._claim_what_it_is()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_what_it_is()

    def _claim_what_it_is(self) -> None:
        if type(self) in (Linear, ActivatedLinear):
            self.__class__ = ActivatedLinear if self.activation else Linear
        elif self.activation and isinstance(self, torch.nn.Linear):
            warn_once(
                f"{type(self).__name__} is a torch.nn.Linear with an activation, which tools such as PEFT and torchao "
                "would drop: derive it from tilewright.nn.ActivatedLinear"
            )


class _EitherLinear(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or (cls is Linear and isinstance(instance, ActivatedLinear))


class Linear(_Layer, torch.nn.Linear, metaclass=_EitherLinear):
    """`torch.nn.Linear`, with its arguments, initialisation and state dict, and a fused activation.

    With an activation it becomes an `ActivatedLinear`, which still counts as an instance of this class.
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
        self.activation, self.fp8 = activation, bool(fp8)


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
        self.activation, self.fp8 = activation, bool(fp8)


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
