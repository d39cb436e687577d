"""Keeps data-parallel wrappers and optimizers from taking the ranks' different experts for copies of each other."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tilewright.core.checks import is_dtensor
from tilewright.distributed.groups import Group, gather
from tilewright.distributed.whole import as_whole, own_part
from tilewright.runtime.torch_compat import averaged_by_ddp, never_compiled

_layers: weakref.WeakSet[Any] = weakref.WeakSet()  # each has a `group`, and its experts in `up` and `down`
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _refuse(cause: str) -> None:
    raise ValueError(
        f"{cause}, but this MoE's experts are split over those ranks and are not replicas: exclude `up` and `down` "
        "from that wrapper, or wrap them only over the ranks that hold the same experts"
    )


def _mixes(ranks: list[int], group: Group) -> bool:
    return len(set(ranks) & set(dist.get_process_group_ranks(group))) > 1


def check_sharding(weight: Any, group: Group) -> None:
    """Refuses a parameter that is about to replace a rank's experts, if FSDP2 has sharded it over their group."""
    if is_dtensor(weight) and _mixes(weight.device_mesh.mesh.flatten().tolist(), group):
        _refuse("FSDP2 would shard one weight over several ranks of the group")


def check_ddp(weights: list[Tensor], group: Group) -> None:
    if (other := averaged_by_ddp(weights)) is not None and _mixes(dist.get_process_group_ranks(other), group):
        _refuse("DDP has copied one rank's weights to other ranks of the group, and would average their gradients")


def check_values(up: Tensor, group: Group) -> None:
    """Refuses ranks that all hold the same experts, as other data-parallel wrappers leave them.

    Experts that are all alike pass, since they may have been made from one dense layer.
    """
    samples = gather(group, up.detach()[:, :1].float())
    if group.size() > 1 and (samples == samples[0]).all() and (samples[0] != samples[0, :1]).any():
        _refuse("every rank of the group holds the same run of experts, as after a data-parallel wrapper")


def track(layer: Any) -> None:
    """Makes an optimizer of these experts present its state as the layer presents them, from its first step on."""
    _layers.add(layer)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: adopt(optimizer))


@never_compiled
def adopt(optimizer: Optimizer) -> None:
    if optimizer in _optimizers:
        return
    _optimizers.add(optimizer)
    for weight, layer in _owners().items():  # the state may have been loaded before this
        if weight in optimizer.state:
            optimizer.state[weight] = _converted(optimizer.state[weight], own_part, weight, layer.group)
    optimizer.register_state_dict_post_hook(functools.partial(_hook, lambda x, weight, group: as_whole(x, group)))
    optimizer.register_load_state_dict_pre_hook(functools.partial(_hook, own_part))


def _owners() -> dict[Tensor, Any]:
    return {weight: layer for layer in _layers for weight in (layer.up, layer.down)}


def _converted(state: dict[str, Any], convert: Callable[..., Tensor], weight: Tensor, group: Group) -> dict[str, Any]:
    return {name: convert(x, weight, group) if torch.is_tensor(x) and x.ndim == 3 else x for name, x in state.items()}


def _hook(convert: Callable[..., Tensor], optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state = dict(saved["state"])
    owners = _owners()
    for live, listed in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for weight, key in zip(live["params"], listed["params"], strict=False):
            if key in state and weight in owners:
                state[key] = _converted(state[key], convert, weight, owners[weight].group)
    return saved | {"state": state}
