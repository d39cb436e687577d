"""How train.py spreads over the processes that `torchrun` starts.

FSDP2 shards every parameter. `context` neighbouring ranks share the same rows of the batch and split their sequence.
`experts` neighbouring ranks split the experts, which FSDP2 then shards only among the ranks that hold the same ones.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tilewright as tw


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_available() and dist.is_torchelastic_launched() else 1


class Alone:
    """One process. `Ranks` has the same methods."""

    rank, size, replicas = 0, 1, 1
    context_group = expert_group = None

    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def shard_model(self, model: nn.Module) -> list[dict]:
        """Returns the optimizer's parameter groups."""
        return [{"params": list(model.parameters())}]

    def own_rows(self, batch: Tensor) -> Tensor:
        return batch

    def own_positions(self, positions: Tensor) -> Tensor:
        return positions

    def clip_gradients(self, model: nn.Module, limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

    def mean(self, x: Tensor) -> Tensor:
        return x

    def barrier(self) -> None:
        pass

    def close(self) -> None:
        pass

    def exit(self) -> None:
        pass


class Ranks(Alone):
    def __init__(self, context: int, experts: int) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        super().__init__()
        if self.device.type == "cuda":
            if (local := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
                raise SystemExit(
                    f"error: {local} processes need as many GPUs, and there are {torch.cuda.device_count()}"
                )
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.context, self.experts, self.replicas = context, experts, self.size // context

        def runs_of(size: int):
            return init_device_mesh(self.device.type, (self.size // size, size), mesh_dim_names=("across", "within"))

        self.everyone = runs_of(1)["across"]
        self.expert_mesh = runs_of(experts)
        self.context_group = runs_of(context).get_group("within") if context > 1 else None
        self.expert_group = self.expert_mesh.get_group("within") if experts > 1 else None
        self.expert_weights: list[nn.Parameter] = []

    def shard_model(self, model: nn.Module) -> list[dict]:
        from torch.distributed.fsdp import fully_shard

        for block in model.blocks:
            if self.expert_group is not None:
                fully_shard(block.mlp.router, mesh=self.everyone)
                fully_shard(block.mlp, mesh=self.expert_mesh["across"])
                self.expert_weights += [block.mlp.up, block.mlp.down]
            fully_shard(block, mesh=self.everyone)
        fully_shard(model, mesh=self.everyone)
        others = [x for x in model.parameters() if not any(x is weight for weight in self.expert_weights)]
        return [{"params": weights} for weights in (others, self.expert_weights) if weights]  # one group for each mesh

    def own_rows(self, batch: Tensor) -> Tensor:
        return batch.chunk(self.replicas)[self.rank // self.context]

    def own_positions(self, positions: Tensor) -> Tensor:
        return positions if self.context == 1 else tw.distributed.shard(positions, 0, group=self.context_group)

    def clip_gradients(self, model: nn.Module, limit: float) -> None:
        """Each element of a gradient lives on exactly one rank."""
        for weight in self.expert_weights:  # summed over the expert group, where the rest is a mean over all ranks
            weight.grad.to_local().div_(self.experts)
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        squares = torch.stack([torch.linalg.vector_norm(shard) for shard in shards]).square().sum()
        factor = (limit / ((self.mean(squares) * self.size).sqrt() + 1e-6)).clamp(max=1)
        for shard in shards:
            shard.mul_(factor)

    def mean(self, x: Tensor) -> Tensor:
        share = x / self.size
        dist.all_reduce(share)
        return share

    def barrier(self) -> None:
        dist.barrier()

    def close(self) -> None:
        dist.destroy_process_group()

    def exit(self) -> None:
        """Ends a finished run on gloo without shutting the interpreter down.

        A device mesh keeps gloo's threads alive after `close`, and one that frees its last tensor during the shutdown
        aborts the process. A barrier makes that rarer but does not prevent it.
        See https://github.com/pytorch/pytorch/issues/190489.
        """
        if self.device.type == "cpu":
            sys.stdout.flush()
            os._exit(0)


def start(context: int, experts: int) -> Alone:
    return Ranks(context, experts) if dist.is_available() and dist.is_torchelastic_launched() else Alone()
