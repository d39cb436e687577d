"""Expert parallelism: each of a token's choices travels to the rank that holds its expert, and its result back.

They travel in chunks, so that one chunk's products run while the others are under way. Autograd takes the steps in
the reverse order, which overlaps the backward pass in the same way.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, check_tensor, needs_gradient
from tilewright.distributed import groups
from tilewright.distributed.exchange import Trip
from tilewright.distributed.groups import Group
from tilewright.ops.gemm.checks import check_fp8
from tilewright.ops.moe import api, unfused
from tilewright.ops.moe.problem import Combined, Options
from tilewright.ops.moe.routing import route
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled

MOST_CHUNKS = 4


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
    fp8: bool = False,
) -> Tensor:
    """`tilewright.moe` on this rank's tokens, with the experts spread over the ranks of `group`, by default all.

    `up`, `down` and the biases are this rank's experts: rank `r` holds the `r`-th equal run. The ids count through
    all ranks' experts. The ranks may have different numbers of tokens, or none. An expert's gradient is the sum over
    every rank's tokens.

    The numbers of rows to send are read on the host, so this breaks a compiled graph and cannot be in a CUDA graph.
    """
    group = groups.resolve(group)
    check_tensor("x", x, FLOATS)
    rank = group.rank()
    ranks = group.size()
    options = Options(forced_backend())
    try:
        dtype, name = api.check_arguments(x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation)
        if fp8:
            check_fp8(x.device)
    except (TypeError, ValueError) as error:  # the other ranks must hear of it, or they would wait for this one
        groups.agree_and_share("moe", group, str(error), x.new_zeros(MOST_CHUNKS * ranks, dtype=torch.int32))
        raise
    held = up.shape[0]
    chunks = 1 if ranks == 1 else min(max(held, 2), MOST_CHUNKS)
    offsets, tokens, rows = route(_parcels(expert_ids, held, ranks, chunks), chunks * ranks)
    # A rank takes part in an exchange of the backward pass only if it needs a gradient from it.
    gradients = {"x": needs_gradient(x), "the experts": needs_gradient(up, down, up_bias, down_bias)}
    wanted = " and ".join(whose for whose, needed in gradients.items() if needed) or "nothing"
    description = groups.describe(up=up, down=down, type=dtype, activation=name, gradients=f"of {wanted}")
    counts = groups.agree_and_share(
        "moe", group, description, F.pad(offsets.diff(), (0, (MOST_CHUNKS - chunks) * ranks))
    )
    trips = [
        Trip(group, counts[rank][first : first + ranks], [by_rank[first + rank] for by_rank in counts])
        for first in range(0, chunks * ranks, ranks)
    ]
    sizes = [sum(trip.sent) for trip in trips]
    sizes.append(len(tokens) - sum(sizes))  # the choices of no expert
    ids = torch.empty_like(tokens).scatter_(0, rows.flatten().long(), expert_ids.flatten().int())[:, None]
    *leaving, unused = unfused.spread(unfused.Spread(x.to(dtype), tokens, rows, offsets), options).split(sizes)
    outward = [
        (trip.start(own, filler=-1), trip.start(part))
        for trip, own, part in zip(trips, ids.split(sizes), leaving, strict=False)
    ]
    runs = [
        [w] * chunks if w is None or held < 2 else w.split(_runs(held, chunks)) for w in (up, down, up_bias, down_bias)
    ]
    first, homeward = rank * held, []
    for trip, (ids_arrive, rows_arrive), own_up, own_down, own_up_bias, own_down_bias in zip(
        trips, outward, *runs, strict=True
    ):
        own = ids_arrive() - first
        weights = torch.ones_like(own, dtype=torch.float32)
        values = api.moe(
            rows_arrive(),
            own,
            weights,
            own_up,
            own_down,
            up_bias=own_up_bias,
            down_bias=own_down_bias,
            activation=activation,
            fp8=fp8,
        )
        homeward.append(trip.back().start(values, padded=False))
        first += len(own_up) if held > 1 else 0
    values = torch.cat([*(arrive() for arrive in homeward), torch.zeros_like(unused)])
    return unfused.combine(Combined(values, expert_weights, rows, offsets), options)


def _runs(held: int, chunks: int) -> list[int]:
    """How many of a rank's experts each chunk has."""
    return [cdiv((i + 1) * held, chunks) - cdiv(i * held, chunks) for i in range(chunks)]


def _parcels(ids: Tensor, held: int, ranks: int, chunks: int) -> Tensor:
    """Each choice's `chunk * ranks + rank`, or -1. A chunk is a run of every rank's experts, so that each expert still
    takes all its rows at once. With one expert on a rank, it is a share of the tokens."""
    if held > 1:
        chunk = ids.remainder(held) * chunks // held
    else:
        chunk = torch.arange(len(ids), device=ids.device)[:, None] % chunks
    return torch.where((ids >= 0) & (ids < held * ranks), chunk * ranks + ids // max(held, 1), -1)
