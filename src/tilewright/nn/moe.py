"""`MoE`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import distributed
from tilewright.core.checks import sum_type, without_autocast
from tilewright.distributed import groups, owners
from tilewright.distributed.whole import as_whole, own_part
from tilewright.nn.linear import Device
from tilewright.ops.gemm.checks import activation_name, width_before, with_axes
from tilewright.ops.moe.api import moe
from tilewright.runtime.torch_compat import never_compiled, process_group_named


class Router(torch.nn.Module):
    """Gives each expert's probability, computed in float32 whatever the weight's type, and also under autocast.

    It has a `torch.nn.Linear`'s attributes, but is not one: a tool that replaced it would drop the softmax.
    """

    in_features: int
    weight: Tensor
    reset_parameters, extra_repr = torch.nn.Linear.reset_parameters, torch.nn.Linear.extra_repr

    def __init__(self, hidden: int, experts: int, device: Device = None, dtype: torch.dtype | None = None) -> None:
        vars(self).update(vars(torch.nn.Linear(hidden, experts, False, device, dtype)))

    def forward(self, input: Tensor) -> Tensor:
        dtype = sum_type(input.dtype)
        with without_autocast(input.device):
            return F.linear(input.to(dtype), self.weight.to(dtype)).softmax(-1)


class MoE(torch.nn.Module):
    """A softmax router that sends each token to `top_k` of `experts` MLPs, dropping none.

    With `normalize`, each token's chosen weights sum to 1. With a process `group`, each of its ranks holds the whole
    router and an equal run of the experts, and tokens travel to their experts: see `tilewright.distributed.moe`.
    Its state dict then has `up` and `down` as DTensors of all the experts, so that a checkpoint saves them whole.
    With `fp8` the experts multiply in FP8, and the router does not.
    """

    fp8 = False
    _group_name: str | None = None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        normalize: bool = True,
        fp8: bool = False,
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
        self.fp8, self._compared = bool(fp8), False
        ranks = 1 if group is None else group.size()
        if experts % ranks:
            raise ValueError(f"{experts} experts do not divide among {ranks} ranks")
        self.router = Router(hidden, experts, device, dtype)
        self.up = torch.nn.Parameter(torch.empty(experts // ranks, width, hidden, device=device, dtype=dtype))
        self.down = torch.nn.Parameter(torch.empty(experts // ranks, hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()
        if group is not None:
            owners.track(self)

    @property
    def group(self) -> groups.Group | None:
        return None if self._group_name is None else process_group_named(self._group_name)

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
        """Routes tokens `[T, H]`. It returns each token's experts, their weights, and the balance loss."""
        probabilities = self.router(tokens)
        count = max(tokens.shape[0], 1)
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
            out = moe(tokens, ids, weights, self.up, self.down, activation=self.activation, fp8=self.fp8)
        else:
            out = self._on_every_rank(tokens, ids, weights)
        return with_axes(out, x.shape[:-1]), balance_loss

    @never_compiled
    def _on_every_rank(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        group = groups.resolve(self.group)
        owners.check_ddp([self.up, self.down], group)
        out = distributed.moe(
            tokens, ids, weights, self.up, self.down, group=group, activation=self.activation, fp8=self.fp8
        )
        if not self._compared:
            owners.check_values(self.up, group)
            self._compared = True
        return out

    def register_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer's state dict present its state for split experts as this module's presents the experts.

        An optimizer's first step does the same.
        """
        if self._group_name is not None:
            owners.adopt(optimizer)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("up", "down") and (group := self.group) is not None:
            owners.check_sharding(value, group)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._group_name is not None:
            owners.track(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (group := self.group) is not None and not keep_vars:  # `keep_vars` asks for the parameters themselves.
            for name in ("up", "down"):
                destination[prefix + name] = as_whole(destination[prefix + name], group)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("up", "down"):
            if (group := self.group) is not None and prefix + name in state_dict:
                state_dict[prefix + name] = own_part(state_dict[prefix + name], getattr(self, name), group)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        settings = f"top_k={self.top_k}, activation={self.activation!r}, normalize={self.normalize}"
        settings += ", fp8=True" * self.fp8
        return f"intermediate={self.down.shape[2]}, experts={self.experts}, {settings}"
