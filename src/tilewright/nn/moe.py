"""`MoE`."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import distributed
from tilewright.core.checks import sum_type
from tilewright.distributed import groups
from tilewright.nn.linear import Device
from tilewright.ops.gemm.common import activation_name, width_before, with_axes
from tilewright.ops.moe.api import moe


class Router(torch.nn.Linear):
    """Gives each expert's probability, computed in float32 whatever the weight's type, and also under autocast."""

    def forward(self, input: Tensor) -> Tensor:
        dtype = sum_type(input.dtype)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.to(dtype), self.weight.to(dtype)).softmax(-1)


class MoE(torch.nn.Module):
    """A softmax router that sends each token to `top_k` of `experts` MLPs, dropping none.

    With `normalize`, each token's chosen weights sum to 1. With a process `group`, each of its ranks holds the whole
    router and an equal run of the experts, and tokens travel to their experts: see `tilewright.distributed.moe`.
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
        group: groups.Group | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to the number of experts, {experts}, got {top_k}")
        width = width_before(activation, intermediate)
        activation_name(activation, width)
        self.experts, self.top_k, self.activation, self.normalize = experts, top_k, activation, normalize
        # By name, because a module that held the group itself could not be copied.
        self._group_name = None if group is None else groups.resolve(group).group_name
        self._compared = False
        ranks = 1 if group is None else group.size()
        if experts % ranks:
            raise ValueError(f"{experts} experts do not divide among {ranks} ranks")
        self.router = Router(hidden, experts, bias=False, device=device, dtype=dtype)
        self.up = torch.nn.Parameter(torch.empty(experts // ranks, width, hidden, device=device, dtype=dtype))
        self.down = torch.nn.Parameter(torch.empty(experts // ranks, hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def group(self) -> groups.Group | None:
        return None if self._group_name is None else groups.named(self._group_name)

    def reset_parameters(self) -> None:
        """Each expert starts as a pair of `torch.nn.Linear`s would.

        Every rank draws all the ranks' experts and keeps its own, so that one seed gives them different experts and
        leaves their generators in step.
        """
        own, ranks = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        for weight in (self.up, self.down):
            bound = max(weight.shape[2], 1) ** -0.5
            for rank in range(ranks):
                torch.nn.init.uniform_(weight if rank == own else torch.empty_like(weight), -bound, bound)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `[T, H]`: each token's experts, their weights, and the balance loss."""
        probabilities, count = self.router(tokens), max(tokens.shape[0], 1)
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
        if self._group_name is None:
            out = moe(tokens, ids, weights, self.up, self.down, activation=self.activation)
        else:
            out = self._on_every_rank(tokens, ids, weights)
        return with_axes(out, x.shape[:-1]), balance_loss

    @groups.never_compiled
    def _on_every_rank(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        group = groups.resolve(self.group)
        out = distributed.moe(tokens, ids, weights, self.up, self.down, group=group, activation=self.activation)
        if not self._compared:
            self._compared = True
            _warn_of_replicas(self.up, group)
        return out

    def extra_repr(self) -> str:
        settings = f"top_k={self.top_k}, activation={self.activation!r}, normalize={self.normalize}"
        return f"intermediate={self.down.shape[2]}, experts={self.experts}, {settings}"


def _warn_of_replicas(up: Tensor, group: groups.Group) -> None:
    """Experts that are all alike may have been copied from one dense layer on purpose."""
    samples = groups.gather(group, up.detach()[:, :1].float())
    if group.size() > 1 and (samples == samples[0]).all() and (samples[0] != samples[0, :1]).any():
        warnings.warn(
            "every rank of this MoE's group holds the same experts. If DDP or FSDP2 over that group has taken them "
            "for replicas, the others are lost: exclude `up` and `down` from it",
            RuntimeWarning,
            stacklevel=2,
        )
