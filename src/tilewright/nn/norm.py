"""`RMSNorm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.core.checks import check_shape, sum_type
from tilewright.nn.linear import Device
from tilewright.ops.rowwise.api import rms_norm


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
