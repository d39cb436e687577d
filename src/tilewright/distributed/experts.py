"""Expert parallelism: each of a token's choices travels to the rank that holds its expert, and its result back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, check_tensor
from tilewright.distributed import groups
from tilewright.distributed.groups import Group
from tilewright.ops.gemm.checks import needs_gradient
from tilewright.ops.moe import api, unfused
from tilewright.ops.moe.problem import Combined, Options
from tilewright.ops.moe.routing import route
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled

GRAIN = 256  # arrivals are padded to a multiple of it, so that their sizes recur


@never_compiled
def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    group: Group | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: api.Activation = "swiglu",
) -> Tensor:
    """`tilewright.moe` on this rank's tokens, with the experts spread over the ranks of `group`, by default all.

    `up`, `down` and the biases are this rank's experts: rank `r` holds the `r`-th equal run. The ids count through
    all ranks' experts. The ranks may have different numbers of tokens, or none. An expert's gradient is the sum over
    every rank's tokens.

    The numbers of rows to send are read on the host, so this breaks a compiled graph and cannot be in a CUDA graph.
    """
    group = groups.resolve(group)
    check_tensor("x", x, FLOATS)
    rank, ranks, options = group.rank(), group.size(), Options(forced_backend())
    try:
        dtype, name = api.check_arguments(x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation)
    except (TypeError, ValueError) as error:  # the other ranks must hear of it, or they would wait for this one
        groups.agree_and_share("moe", group, str(error), x.new_zeros(ranks, dtype=torch.int32))
        raise
    held = up.shape[0]
    owners = expert_ids.div(held, rounding_mode="floor") if held else torch.full_like(expert_ids, ranks)
    offsets, tokens, rows = route(owners, ranks)
    # A rank takes part in an exchange of the backward pass only if it needs a gradient from it.
    gradients = {"x": needs_gradient(x), "the experts": needs_gradient(up, down, up_bias, down_bias)}
    wanted = " and ".join(whose for whose, needed in gradients.items() if needed) or "nothing"
    description = groups.describe(up=up, down=down, type=dtype, activation=name, gradients=f"of {wanted}")
    counts = groups.agree_and_share("moe", group, description, offsets.diff())
    sent, received = counts[rank], [by_rank[rank] for by_rank in counts]
    room = cdiv(sum(received), GRAIN) * GRAIN
    ids = torch.empty_like(tokens).scatter_(0, rows.flatten().long(), expert_ids.flatten().int())
    ids = _exchange(ids[:, None], sent, received, room, group, -1) - rank * held
    leaving = unfused.spread(unfused.Spread(rows, offsets, x.to(dtype), tokens), options)
    arrived = _Exchange.apply(leaving, sent, received, room, group)
    whole = torch.ones_like(ids, dtype=torch.float32)
    values = api.moe(arrived, ids, whole, up, down, up_bias=up_bias, down_bias=down_bias, activation=activation)
    values = _Exchange.apply(values, received, sent, tokens.shape[0], group)
    return unfused.combine(Combined(values, expert_weights, rows, offsets), options)


def _exchange(rows: Tensor, sent: list[int], received: list[int], room: int, group: Group, filler: int = 0) -> Tensor:
    """Sends runs of the first rows to the ranks in turn. What arrives is filled up to `room` rows."""
    out = rows.new_empty(room, rows.shape[1])
    out[sum(received) :] = filler
    dist.all_to_all_single(out[: sum(received)], rows[: sum(sent)].contiguous(), received, sent, group)
    return out


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], room: int, group: Group) -> Tensor:
        ctx.reverse = (received, sent, rows.shape[0], group)
        return _exchange(rows, sent, received, room, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.reverse), None, None, None, None
