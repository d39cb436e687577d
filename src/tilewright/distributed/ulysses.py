"""Ulysses: an all-to-all gives each rank the whole sequence for some of the heads, and another undoes it.

A rank's heads go in a few rounds, so that one round computes while the later ones arrive and the earlier ones leave.
What a rank gathers has as many elements as what it gave, and is kept for the backward pass in a tensor of that shape.
The idea is that of Jacobs et al., https://arxiv.org/abs/2309.14509.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.distributed.groups import Group, Transfers
from tilewright.ops.attention import operation
from tilewright.ops.attention.problem import Backward, Options, Tensors, empty_like

MOST_ROUNDS = 4


class Rounds:
    """How the heads are dealt. A rank's only key head arrives once, and serves every round."""

    def __init__(self, group: Group, t: Tensors) -> None:
        self.group, self.ranks = group, group.size()
        if t.q.shape[1] % self.ranks:
            raise ValueError(
                f"the ulysses strategy cannot divide {t.q.shape[1]} query heads among {self.ranks} ranks: "
                'use strategy="ring"'
            )
        heads, key_heads = t.q.shape[1] // self.ranks, t.k.shape[1] // self.ranks
        dealt = heads if key_heads == 1 else key_heads
        self.count = max(count for count in range(1, MOST_ROUNDS + 1) if dealt % count == 0)
        self.key_count = 1 if key_heads == 1 else self.count
        self.arrivals = [Transfers() for _ in range(self.count)]
        self.departures = Transfers()
        self.deliveries = list[tuple[Tensor, Tensor]]()

    def _dealt(self, x: Tensor, count: int) -> Tensor:
        """A view of `[B, H, s, D]` as `[round, rank, s, B, h, D]`."""
        return x.unflatten(1, (self.ranks, count, x.shape[1] // self.ranks // count)).permute(2, 1, 4, 0, 3, 5)

    def _stored(self, gathered: Tensor, count: int) -> Tensor:
        return gathered.view(self._dealt(gathered, count).shape)

    def operand(self, gathered: Tensor, count: int, index: int) -> Tensor:
        """One round of what was gathered, as `[B, h, S, D]`."""
        return self._stored(gathered, count)[index % count].flatten(0, 1).permute(1, 2, 0, 3)

    def operands(self, t: Tensors, index: int) -> Tensors:
        q, k, v = (self.operand(x, n, index) for x, n in zip(t[:3], self.counts, strict=True))
        return Tensors(q, k, v, sinks=None if t.sinks is None else self.own(t.sinks, index))

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.count, self.key_count, self.key_count

    def own(self, by_head: Tensor, index: int) -> Tensor:
        size = by_head.shape[0] // self.ranks // self.count
        return by_head.narrow(0, (self.group.rank() * self.count + index) * size, size)

    def gather(self, *tensors: tuple[Tensor, int]) -> list[Tensor]:
        """Starts every round of each tensor, which comes with its number of rounds."""
        gathered = [x.new_empty(x.shape) for x, _ in tensors]
        for index, arrival in enumerate(self.arrivals):
            for (x, count), into in zip(tensors, gathered, strict=True):
                if index < count:
                    self._exchange(arrival, self._stored(into, count)[index], self._dealt(x, count)[index])
        return gathered

    def scatter(self, result: Tensor, into: Tensor, count: int, index: int) -> None:
        """Starts to send one round's `[B, h, S, D]` back to the ranks that hold its rows."""
        place = self._dealt(into, count)[index]
        self.deliveries.append((place, place.new_empty(place.shape)))
        self._exchange(self.departures, self.deliveries[-1][1], result.permute(2, 0, 1, 3).to(into.dtype))

    def _exchange(self, transfers: Transfers, received: Tensor, sent: Tensor) -> None:
        sent = sent.contiguous().view(received.shape)
        transfers.add([dist.all_to_all_single(received, sent, group=self.group, async_op=True)], sent)

    def __enter__(self) -> "Rounds":
        return self

    def __exit__(self, *_: object) -> None:
        for transfers in (*self.arrivals, self.departures):
            transfers.finish()
        for place, received in self.deliveries:
            place.copy_(received)


def forward(group: Group, t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, and then the statistics, the operands and the result as they were gathered."""
    out = empty_like(t.q, options.out_dtype, t.v.shape[3])
    kept = out.new_empty(out.shape, dtype=options.saved_dtype)
    stats = out.new_empty((2, *out.shape[:3]), dtype=sum_type(options.tile))
    with Rounds(group, t) as rounds:
        q, k, v = rounds.gather(*zip((t.q, t.k, t.v), rounds.counts, strict=True))
        gathered = t._replace(q=q, k=k, v=v)
        for index, arrival in enumerate(rounds.arrivals):
            arrival.finish()
            result, _, found, _ = operation.forward(rounds.operands(gathered, index), options)
            rounds.scatter(result, out, rounds.count, index)
            rounds.operand(kept, rounds.count, index).copy_(result)
            stats.view(rounds.count, *found.shape)[index] = found
    return out, stats, q, k, v, kept


def backward(group: Group, b: Backward, options: Options) -> list[Tensor]:
    t = b.inputs
    dq, dk, dv = (empty_like(x) for x in (t.q, t.k, t.v))
    dsinks = [] if t.sinks is None else [t.sinks.new_zeros(t.sinks.shape)]
    with Rounds(group, t) as rounds:
        (grad,) = rounds.gather((b.grad, rounds.count))
        sums = None
        for index, arrival in enumerate(rounds.arrivals):
            arrival.finish()
            out, incoming = (rounds.operand(x, rounds.count, index) for x in (b.out, grad))
            stats = b.stats.view(rounds.count, 2, *out.shape[:3])[index]
            part = Backward(incoming, None, out, None, stats, rounds.operands(t, index))
            found: Any = operation.backward(part, options)
            key_grads = [found.k, found.v]
            rounds.scatter(found.q, dq, rounds.count, index)
            if rounds.key_count < rounds.count:  # one key head serves every round
                wide = [x.to(sum_type(x.dtype)) for x in key_grads]
                key_grads = sums = wide if sums is None else [x.add_(y) for x, y in zip(sums, wide, strict=True)]
            if rounds.key_count == rounds.count or index == rounds.count - 1:
                for key_grad, into in zip(key_grads, (dk, dv), strict=True):
                    rounds.scatter(key_grad, into, rounds.key_count, index % rounds.key_count)
            for total in dsinks:
                rounds.own(total, index).copy_(found.sinks)
    return [dq, dk, dv, *dsinks]
