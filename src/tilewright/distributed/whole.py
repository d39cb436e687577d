"""Presents each rank's run of experts as its shard of one tensor, which is what a distributed checkpoint saves."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.core.checks import is_dtensor
from tilewright.distributed.groups import Group


def as_whole(own: Any, group: Group) -> Tensor:
    """A DTensor that shares `own`'s memory. If FSDP2 has sharded that further, the mesh gets FSDP2's axes too."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    groups = [group]
    placements = [Shard(0)]
    local = own
    if is_dtensor(own):
        groups = groups + own.device_mesh.get_all_groups()
        placements = placements + list(own.placements)
        local = own.to_local()
    ranks = torch.tensor(dist.get_rank(), device="cpu")
    for axis in groups:
        ranks = ranks[..., None] + torch.tensor(dist.get_process_group_ranks(axis), device="cpu") - dist.get_rank()
    if ranks.unique().numel() < ranks.numel():
        raise ValueError(
            "FSDP2 has sharded these experts among ranks that hold different ones, so they cannot be saved"
        )
    kind = "cpu" if local.is_meta else local.device.type
    names = tuple(f"axis{i}" for i in range(len(groups)))
    mesh = DeviceMesh.from_group(groups, kind, ranks.int(), mesh_dim_names=names)
    shape = torch.Size([own.shape[0] * group.size(), *own.shape[1:]])
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=own.stride())


def own_part(saved: Any, like: Any, group: Group) -> Tensor:
    """The reverse, in the form of `like`. It also takes an ordinary tensor of all the experts, or of this rank's."""
    from torch.distributed.tensor import DTensor

    if saved.shape[:1] != (like.shape[0] * group.size(),):
        return saved
    if not is_dtensor(saved):
        return saved.chunk(group.size())[group.rank()]
    expected: Any = as_whole(like.detach(), group)
    if (
        saved.placements != expected.placements
        or saved.device_mesh.get_coordinate() != expected.device_mesh.get_coordinate()
    ):
        raise ValueError(
            "these experts were saved by another rank, or split in another way: "
            "load them with torch.distributed.checkpoint, which moves them"
        )
    if not is_dtensor(like):
        return saved.to_local()
    shape = torch.Size([like.shape[0], *saved.shape[1:]])
    return DTensor.from_local(saved.to_local(), like.device_mesh, like.placements, shape=shape, stride=saved.stride())
