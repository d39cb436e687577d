"""Which part of a sequence each rank holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.distributed import groups
from tilewright.distributed.groups import Group
from tilewright.runtime.torch_compat import never_compiled


def chunks_of(strategy: str, rank: int, ranks: int) -> tuple[int, ...]:
    """The chunks of a sequence that this rank holds.

    In a ring, an early chunk goes with a late one, so that causal attention is the same work on every rank.
    """
    if strategy not in ("ring", "ulysses"):
        raise ValueError(f'strategy must be "ring" or "ulysses", got {strategy!r}')
    return (rank, 2 * ranks - 1 - rank) if strategy == "ring" else (rank,)


def check_halves(name: str, length: int, ranks: int) -> None:
    if length % 2:
        raise ValueError(
            f"the ring strategy cuts a sequence into {2 * ranks} equal chunks, two for each of {ranks} ranks, "
            f"but {name} has an odd length of {length} on each"
        )


def _check_axis(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim}, but x has shape {list(x.shape)}")


def shard(x: Tensor, dim: int, *, group: Group | None = None, strategy: str = "ring") -> Tensor:
    """A copy of this rank's part of a sequence that every rank holds whole along `dim`. Nothing is communicated.

    With `"ring"`, rank `r` holds chunks `r` and `2n - 1 - r` of `2n`. With `"ulysses"`, it holds chunk `r` of `n`.
    """
    group = groups.resolve(group)
    _check_axis(x, dim)
    own = chunks_of(strategy, group.rank(), group.size())
    count = len(own) * group.size()
    if x.shape[dim] % count:
        raise ValueError(
            f"a length of {x.shape[dim]} does not divide into the {count} equal chunks that the {strategy} strategy "
            f"needs for {group.size()} ranks: pad it to a multiple of {count}"
        )
    size = x.shape[dim] // count
    return torch.cat([x.narrow(dim, chunk * size, size) for chunk in own], dim)


@never_compiled
def unshard(x: Tensor, dim: int, *, group: Group | None = None, strategy: str = "ring") -> Tensor:
    """The whole sequence, on every rank. A part's gradient is the sum of what the ranks' copies of it get."""
    group = groups.resolve(group)
    _check_axis(x, dim)
    held = [chunks_of(strategy, rank, group.size()) for rank in range(group.size())]
    groups.agree("unshard", group, x.device, groups.describe(x=x, dim=dim % x.ndim, strategy=strategy))
    if strategy == "ring":
        check_halves("x", x.shape[dim], group.size())
    chunks: dict[int, Tensor] = {}
    for numbers, part in zip(held, _Gather.apply(x, group), strict=True):
        chunks.update(zip(numbers, part.tensor_split(len(numbers), dim), strict=True))
    return torch.cat([chunks[number] for number in sorted(chunks)], dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return groups.gather(group, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        shares = grad.new_empty(grad.shape)
        dist.all_to_all_single(shares, grad.contiguous(), group=ctx.group)
        return shares.sum(0), None
