"""`MoE`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.nn.linear import Device
from tilewright.ops.gemm.common import activation_name, width_before
from tilewright.ops.moe.api import moe


class MoE(torch.nn.Module):
    """A softmax router that sends each token to `top_k` of `experts` MLPs, dropping none.

    The router computes in float32 whatever the parameters' type, and also under autocast. With `normalize`, each
    token's chosen weights sum to 1.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        normalize: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to the number of experts, {experts}, got {top_k}")
        width = width_before(activation, intermediate)
        activation_name(activation, width)
        self.experts, self.top_k, self.activation, self.normalize = experts, top_k, activation, normalize
        self.router = torch.nn.Linear(hidden, experts, bias=False, device=device, dtype=dtype)
        self.up = torch.nn.Parameter(torch.empty(experts, width, hidden, device=device, dtype=dtype))
        self.down = torch.nn.Parameter(torch.empty(experts, hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as a pair of `torch.nn.Linear`s would."""
        for weight in (self.up, self.down):
            bound = max(weight.shape[2], 1) ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `[T, H]`: each token's experts, their weights, and the balance loss."""
        dtype, count = sum_type(tokens.dtype), max(tokens.shape[0], 1)
        with torch.autocast(tokens.device.type, enabled=False):
            probabilities = F.linear(tokens.to(dtype), self.router.weight.to(dtype)).softmax(1)
            weights, ids = probabilities.topk(self.top_k)
            load = torch.zeros_like(probabilities).scatter(1, ids, 1.0).sum(0) / (count * self.top_k)
            balance_loss = self.experts * (load * probabilities.sum(0) / count).sum()
            return ids, weights / weights.sum(1, keepdim=True) if self.normalize else weights, balance_loss

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the Switch Transformer's balance loss, which is 1 when the load is even."""
        if x.ndim == 0 or x.shape[-1] != self.router.in_features:
            raise ValueError(f"x must have shape [..., {self.router.in_features}], got {list(x.shape)}")
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        ids, weights, balance_loss = self.route(tokens)
        return moe(tokens, ids, weights, self.up, self.down, activation=self.activation).view(x.shape), balance_loss

    def extra_repr(self) -> str:
        settings = f"top_k={self.top_k}, activation={self.activation!r}, normalize={self.normalize}"
        return f"intermediate={self.down.shape[2]}, experts={self.experts}, {settings}"
