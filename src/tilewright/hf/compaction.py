"""Turns a batch into one row of the tokens that have to be computed, and that row's results back into the batch's.

A token is left out if no result that is read depends on it, or if another row has the same prefix up to it. What is
left of each row is then its end. Those tokens are the queries, and their keys are copies of the whole row's. All this
is worked out on the host.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.common.copies import Copies, copied, copies_of
from tilewright.runtime.integers import round_up
from tilewright.runtime.torch_compat import tree_map_only

GRAIN = 64  # Counts of tokens are rounded up to a multiple of this, so that they recur and find their launches ready.
FEWEST_SHARED = 0.05  # Copying the keys in each layer pays if it saves this share of the tokens.


class CannotShare(Exception):
    """A model's mask or its attention raises this, and the model then runs again on the whole batch."""


class SharedKeys(NamedTuple):
    """The keys of a row of queries, where they are not simply the same tokens."""

    copies: Copies
    offsets: Tensor | None  # Each document's keys, if its queries are the last of those.
    before: Tensor  # [B * S + 1] how many of the keys lie before each place of the batch
    places: Tensor  # Each query's place in the flattened batch,
    columns: Tensor  # and in its row.

    def key_range(self, window: int | None) -> tuple[Tensor, Tensor]:
        behind = self.columns if window is None else self.columns.clamp(max=window)
        return self.before[self.places - behind], self.before[self.places + 1]


class Row(NamedTuple):
    shape: tuple[int, ...]  # The batch's.
    places: Tensor  # [1, N] each token's place in the flattened batch
    offsets: Tensor  # Where each document's tokens start. Those past the last offset only round the count up.
    longest: int
    results: Copies
    keys: SharedKeys | None

    def gathered(self, x: Tensor) -> Tensor:
        return x.expand(self.shape).flatten()[self.places]

    def scattered(self, results: Any) -> Any:
        """A router's logits have no axis for the batch."""

        def in_the_batch(x: Tensor) -> Tensor:
            if x.shape[:2] == self.places.shape and x.ndim > 2:
                return copied(x[0], self.results).unflatten(0, self.shape)
            return copied(x, self.results) if x.shape[:1] == self.places.shape[1:] else x

        return tree_map_only(Tensor, in_the_batch, results)


def compacted(real: Tensor, read: Tensor, identities: Tensor | None, device: torch.device) -> Row | None:
    """`None` if the batch had better stay as it is.

    Args:
        real: `[B, S]`, false for padding.
        read: `[B, S]`, whether anything reads the token's result.
        identities: `[B, S, ...]`, all that a token's result depends on beside its prefix, if prefixes may be shared.
        device: Where the batch is.
    """
    kept = read | (real & (read.flip(1).cumsum(1).flip(1) > 0))
    own = torch.arange(kept.numel()).view(kept.shape)
    owners = own if identities is None else _owners(torch.cat([identities, (real + 2 * kept)[..., None]], 2))
    is_new = kept & (owners == own)
    if not (is_shared := is_new.sum() < (1 - FEWEST_SHARED) * kept.sum()):
        owners, is_new = own, kept
    # Where each row is one run of real tokens, a document's queries are the last of its keys.
    is_plain = not (kept & ~real).any() and F.pad(kept.int(), (1, 1)).diff().abs().sum(1).max() <= 2
    places = own[is_new]
    count = min(round_up(len(places), GRAIN), kept.numel())
    if not count or not (is_shared or (is_plain and (count < kept.numel() or (~real).any()))):
        return None
    numbers = (is_new.flatten().cumsum(0) - 1)[owners]  # For each token, that of the row which stands for it.
    places = F.pad(places, (0, count - len(places)), value=int(places[0]))[None].to(device)
    is_document, keys = is_new.any(1), None
    if is_shared:
        is_key = kept & real & is_document[:, None]
        offsets, before = _offsets(is_key[is_document].sum(1)), _offsets(is_key.flatten())
        copies = copies_of(count, numbers[is_key]).to(device)
        keys = SharedKeys(
            copies, offsets.to(device) if is_plain else None, before.to(device), places, places % kept.shape[1]
        )
    lengths = is_new[is_document].sum(1)
    results = copies_of(count, numbers.masked_fill(~kept, -1).flatten())
    return Row(tuple(kept.shape), places, _offsets(lengths).to(device), int(lengths.max()), results.to(device), keys)


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def _owners(identities: Tensor) -> Tensor:
    """For each token, the place of the one that stands for all with its prefix. Sorting makes their rows neighbours."""
    batch, length = identities.shape[:2]
    order = torch.tensor(sorted(range(batch), key=lambda row: identities[row].numpy().tobytes()))
    ordered = identities[order]
    has_parted = F.pad((ordered[1:] != ordered[:-1]).any(2), (0, 0, 1, 0), value=True).cumsum(1) > 0
    firsts = (torch.arange(batch)[:, None] * has_parted).cummax(0).values
    return (order[firsts] * length + torch.arange(length))[order.argsort()]
