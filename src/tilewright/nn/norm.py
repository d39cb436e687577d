"""`RMSNorm` and `LayerNorm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.core.checks import check_shape, sum_type
from tilewright.nn.linear import Device
from tilewright.ops.rowwise.api import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and state dict, for one axis."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        if len(self.normalized_shape) != 1:
            raise ValueError(f"normalized_shape must have one axis, got {list(self.normalized_shape)}")

    def forward(self, x: Tensor) -> Tensor:
        check_shape("x", x, "[..., N]", (*x.shape[:-1], *self.normalized_shape))
        return rms_norm(x, self.weight, eps=torch.finfo(sum_type(x.dtype)).eps if self.eps is None else self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and state dict. The result has its input's type, also under autocast."""

    def forward(self, input: Tensor) -> Tensor:
        axes = len(self.normalized_shape)
        check_shape("input", input, "[..., *normalized_shape]", (*input.shape[:-axes], *self.normalized_shape))
        if axes == 1:
            return layer_norm(input, self.weight, self.bias, eps=self.eps)
        weight, bias = (None if x is None else x.flatten() for x in (self.weight, self.bias))
        return layer_norm(input.flatten(-axes), weight, bias, eps=self.eps).view(input.shape)
