"""An all-to-all of rows that is started in one place and awaited in another, in both passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.distributed.groups import Group, Transfers
from tilewright.runtime.integers import round_up

GRAIN = 256  # Arrivals are padded to a multiple of this, so that their sizes recur.


class Trip(NamedTuple):
    """Runs of the first rows go to the ranks in turn."""

    group: Group
    sent: list[int]
    received: list[int]

    def back(self) -> "Trip":
        return Trip(self.group, self.received, self.sent)

    def start(self, rows: Tensor, filler: int = 0, padded: bool = True) -> Callable[[], Tensor]:
        """Returns the function that waits for what arrives."""
        room = round_up(sum(self.received), GRAIN if padded else 1)
        transfers = Transfers()
        arriving = [self.send(rows.detach(), transfers, room, filler)]
        stand_in = _Started.apply(rows, transfers)
        return lambda: _Wait.apply(stand_in, arriving, self, transfers)

    def send(self, rows: Tensor, transfers: Transfers, room: int, filler: int = 0) -> Tensor:
        out = rows.new_empty(room, rows.shape[1])
        leaving = rows[: sum(self.sent)].contiguous()
        out[sum(self.received) :] = filler
        # `.data` has a version counter of its own, since a backend may write to it later.
        arriving = out[: sum(self.received)].data
        transfers.add(
            [dist.all_to_all_single(arriving, leaving, self.received, self.sent, self.group, async_op=True)], leaving
        )
        return out


class _Started(torch.autograd.Function):
    """Marks where the backward pass waits. Its result has only a shape."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfers: Transfers) -> Tensor:
        ctx.transfers = transfers
        return rows.new_empty(()).expand(rows.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfers.finish()
        return grad, None


class _Wait(torch.autograd.Function):
    """Waits for an exchange to arrive. In the backward pass, the exchange in the other direction starts here."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, arriving: list[Tensor], trip: Trip, transfers: Transfers) -> Tensor:
        ctx.trip, ctx.transfers, ctx.length = trip.back(), transfers, len(stand_in)
        transfers.finish()
        return arriving.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.trip.send(grad, ctx.transfers, ctx.length), None, None, None
