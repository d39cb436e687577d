"""Ring attention: queries stay where they are, and meet each rank's keys and values in turn.

In step `s`, rank `r` works on the keys of rank `r - s`, while the next step's arrive. They come straight from their
owner, so a pair of ranks that a window keeps apart exchanges nothing. The backward pass does the same, and sends each
share of dK and dV home during the following step. Every sum is in float32 and in a fixed order. The idea is that of Liu
et al., https://arxiv.org/abs/2310.01889.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.distributed import parts
from tilewright.distributed.groups import Group, Transfers
from tilewright.distributed.sharding import check_halves, chunks_of
from tilewright.ops.attention.problem import Backward, Options, Tensors, empty_like

ALL = slice(None)


class Piece(NamedTuple):
    """One call of a kernel: some of a rank's queries, some of another's keys, and the band between them."""

    rows: slice = ALL
    keys: slice = ALL
    left: int | None = None
    right: int | None = None
    q_offset: int = 0

    def applied_to(self, options: Options) -> Options:
        return options._replace(left=self.left, right=self.right, q_offset=self.q_offset)


def pieces_of(
    rank: int, source: int, ranks: int, q_len: int, k_len: int, left: int | None, right: int | None
) -> list[Piece]:
    """What the queries of `rank` see of the keys of `source`. The lengths are those on one rank."""
    if not q_len or not k_len:
        return []
    # The rank's own two chunks are in order, which is all that causality needs.
    if (source, left, right, k_len) == (rank, None, 0, q_len):
        return [Piece(right=0)]
    height = q_len // 2
    width = k_len // 2
    found = []
    halves = (enumerate(chunks_of("ring", owner, ranks)) for owner in (rank, source))
    for (i, q_chunk), (j, k_chunk) in itertools.product(*halves):
        offset = q_chunk * height - k_chunk * width + ranks * (k_len - q_len)
        behind, ahead = offset + height - 1, width - 1 - offset  # the furthest that a key is from a query
        if (left is None or -ahead <= left) and (right is None or -behind <= right):
            sides = [None if side is None or side >= far else side for side, far in ((left, behind), (right, ahead))]
            rows, keys = slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
            found.append(Piece(rows, keys, sides[0], sides[1], 0 if sides == [None, None] else offset))
    return _joined(found)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Unmasked pieces that make a rectangle run as one."""
    if any(piece.left is not None or piece.right is not None for piece in pieces):
        return pieces
    if len(pieces) == 2 and pieces[0].rows == pieces[1].rows:
        return [Piece(rows=pieces[0].rows)]
    if len(pieces) == 2 and pieces[0].keys == pieces[1].keys:
        return [Piece(keys=pieces[0].keys)]
    return [Piece()] if len(pieces) == 4 else pieces


class Step(NamedTuple):
    source: int  # The rank whose keys this one works on.
    pieces: list[Piece]
    borrower: int | None  # The rank that works on this one's keys, if any does.


def _steps(group: Group, t: Tensors, options: Options) -> list[Step]:
    rank, ranks = group.rank(), group.size()
    sizes = (ranks, t.q.shape[2], t.k.shape[2] if t.q.numel() else 0, options.left, options.right)
    pairs = [((rank - step) % ranks, (rank + step) % ranks) for step in range(ranks)]
    return [
        Step(source, pieces_of(rank, source, *sizes), borrower if pieces_of(borrower, rank, *sizes) else None)
        for source, borrower in pairs
    ]


def _swap(
    group: Group, transfers: Transfers, sent: Sequence[Tensor], to: int | None, like: Sequence[Tensor], by: int | None
) -> list[Tensor]:
    """Starts to send `to` one rank, and to receive what is sent `by` another."""
    received = [] if by is None else [x.new_empty(x.shape) for x in like]
    operations = [dist.P2POp(dist.irecv, x, group=group, group_peer=by) for x in received]
    operations += [] if to is None else [dist.P2POp(dist.isend, x, group=group, group_peer=to) for x in sent]
    if operations:
        transfers.add(dist.batch_isend_irecv(operations), *sent)
    return received


def _visit(group: Group, t: Tensors, options: Options, transfers: Transfers) -> Iterator[tuple[Step, list[Tensor]]]:
    """Yields each step of the ring with its keys and values. It finishes the `transfers` after each."""
    steps = _steps(group, t, options)
    current = [t.k, t.v]
    own = [x.contiguous() for x in current] if len(steps) > 1 else current
    for step, following in itertools.pairwise([*steps, Step(0, [], None)]):
        coming = _swap(group, transfers, own, following.borrower, own, following.source if following.pieces else None)
        yield step, current
        transfers.finish()
        current = coming


@contextlib.contextmanager
def _finishing() -> Iterator[Transfers]:
    """Leaves nothing in flight, even if a kernel is refused."""
    transfers = Transfers()
    try:
        yield transfers
    finally:
        transfers.finish()


def forward(group: Group, t: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The unrounded result, and the statistics."""
    check_halves("q", t.q.shape[2], group.size())
    check_halves("k", t.k.shape[2], group.size())
    total = parts.Total(t, options)
    with _finishing() as transfers:
        for step, operands in _visit(group, t, options, transfers):
            for piece in step.pieces:
                k, v = (x[:, :, piece.keys] for x in operands)
                total.add(piece.rows, Tensors(t.q[:, :, piece.rows], k, v), piece.applied_to(options))
    return total.out, total.stats()


def backward(group: Group, b: Backward, options: Options) -> list[Tensor]:
    t, wide = b.inputs, sum_type(options.tile)
    dq, *own = (empty_like(x, wide).zero_() for x in (t.q, t.k, t.v))
    arriving: list[Tensor] = []
    with _finishing() as transfers, _finishing() as homeward:

        def collect() -> None:
            homeward.finish()
            for total, share in zip(own, arriving, strict=False):
                total += share

        for step, operands in _visit(group, t, options, transfers):
            at_home = step.source == group.rank()
            # A step without pieces leaves these as zeros.
            shares = own if at_home else [x.new_zeros(x.shape, dtype=wide) for x in operands]
            for piece in step.pieces:
                k, v = (x[:, :, piece.keys] for x in operands)
                found = parts.gradients(b, piece.rows, k, v, piece.applied_to(options))
                for total, where, share in zip((dq, *shares), (piece.rows, piece.keys, piece.keys), found, strict=True):
                    total[:, :, where].add_(share)
            collect()
            if not at_home:
                sent = [share.to(x.dtype) for share, x in zip(shares, operands, strict=True)]
                arriving = _swap(group, homeward, sent, step.source if step.pieces else None, (t.k, t.v), step.borrower)
        collect()
    grads = [grad.to(x.dtype) for grad, x in zip((dq, *own), (t.q, t.k, t.v), strict=True)]
    return grads if t.sinks is None else [*grads, parts.sink_gradient(b, t.sinks, options)]
