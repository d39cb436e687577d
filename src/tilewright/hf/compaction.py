"""Turns a batch into one row of the tokens that have to be computed, and that row's results back into the batch's.

A token is left out if no result that is read depends on it, or if another row has the same prefix up to it. What is
left of each row is then its end. Those tokens are the queries, and their keys are copies of the whole row's. All this
is worked out on the host, while the GPU waits, so it is left to NumPy, whose operations start far sooner.
"""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tilewright.ops.common.copies import Copies, copied
from tilewright.runtime.integers import round_up
from tilewright.runtime.torch_compat import tree_map_only

Array: TypeAlias = np.ndarray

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

    def gathered(self, x: Tensor, axis: int = 0) -> Tensor:
        """The row's part of a tensor that has the batch's two axes from `axis` on. It may broadcast along the first."""
        whole = x.expand(*x.shape[:axis], *self.shape, *x.shape[axis + 2 :]).flatten(axis, axis + 1)
        return whole.index_select(axis, self.places[0]).unsqueeze(axis)

    def is_token(self) -> Tensor:
        """`[N]`, false for those that only round the count up."""
        return torch.arange(self.places.shape[1], device=self.places.device) < self.offsets[-1]

    def scattered(self, results: Any) -> Any:
        """A router's logits have no axis for the batch."""

        def in_the_batch(x: Tensor) -> Tensor:
            if x.shape[:2] == self.places.shape and x.ndim > 2:
                return copied(x[0], self.results).unflatten(0, self.shape)
            return copied(x, self.results) if x.shape[:1] == self.places.shape[1:] else x

        return tree_map_only(Tensor, in_the_batch, results)


def compacted(real: Array, read: Array, identities: Array | None, device: torch.device) -> Row | None:
    """`None` if the batch had better stay as it is.

    Args:
        real: `[B, S]`, false for padding.
        read: `[B, S]`, whether anything reads the token's result.
        identities: `[B, S, ...]`, all that a token's result depends on beside its prefix, if prefixes may be shared.
        device: Where the batch is.
    """
    kept = read | (real & np.logical_or.accumulate(read[:, ::-1], 1)[:, ::-1])
    own = np.arange(kept.size).reshape(kept.shape)
    owners = own if identities is None else _owners(np.dstack([identities, real + 2 * kept]))
    is_new = kept & (owners == own)
    if not (is_shared := is_new.sum() < (1 - FEWEST_SHARED) * kept.sum()):
        owners, is_new = own, kept
    # Where each row is one run of real tokens, a document's queries are the last of its keys.
    is_plain = not (kept & ~real).any() and np.diff(kept, prepend=False, append=False).sum(1).max() <= 2
    places = own[is_new]
    count = min(round_up(len(places), GRAIN), kept.size)
    if not count or not (is_shared or (is_plain and (count < kept.size or not real.all()))):
        return None
    numbers = (is_new.cumsum() - 1)[owners]  # For each token, that of the row which stands for it.
    places = np.append(places, np.full(count - len(places), places[0]))
    is_document = is_new.any(1)
    lengths = is_new[is_document].sum(1)
    indices, offsets = [places, *_copies(count, np.where(kept, numbers, -1).ravel())], [_offsets(lengths)]
    if is_shared:
        is_key = kept & real & is_document[:, None]
        indices += [*_copies(count, numbers[is_key]), places % kept.shape[1]]
        offsets += [_offsets(is_key[is_document].sum(1)), _offsets(is_key)]
    (in_batch, *lists), (starts, *of_keys) = _uploaded(indices, device), _uploaded(offsets, device)
    keys = None
    if is_shared:
        key_starts = of_keys[0] if is_plain else None
        keys = SharedKeys(Copies(*lists[3:6]), key_starts, of_keys[1], in_batch[None], lists[6][None])
    return Row(kept.shape, in_batch[None], starts, int(lengths.max()), Copies(*lists[:3]), keys)


def _offsets(lengths: Array) -> Array:
    return np.append(0, lengths.cumsum()).astype(np.int32)


def _owners(identities: Array) -> Array:
    """For each token, the place of the one that stands for all with its prefix. Sorting makes their rows neighbours."""
    batch, length = identities.shape[:2]
    order = sorted(range(batch), key=lambda row: identities[row].tobytes())
    owners = np.arange(batch * length).reshape(batch, length)
    for before, row in itertools.pairwise(order):
        differs = np.append(identities[row] != identities[before], True)
        common = differs.argmax() // identities.shape[2]
        owners[row, :common] = owners[before, :common]
    return owners


def _copies(rows: int, sources: Array) -> list[Array]:
    """The fields of `Copies`. A negative source stands for a copy that nobody reads: it gets the first row, and gives
    no gradient."""
    firsts = np.bincount(sources + 1, minlength=rows + 1).cumsum()[:-1]
    return [sources.clip(min=0), sources.argsort(kind="stable")[firsts[0] :], firsts - firsts[0]]


def _uploaded(vectors: list[Array], device: torch.device) -> list[Tensor]:
    """Sends the vectors to the device in one copy, in which each starts on a boundary of 16 bytes."""
    starts = list(itertools.accumulate((round_up(len(x), 4) for x in vectors), initial=0))
    whole = np.zeros(starts.pop(), vectors[0].dtype)
    for start, x in zip(starts, vectors, strict=True):
        whole[start : start + len(x)] = x
    there = torch.from_numpy(whole).to(device)
    return [there[start : start + len(x)] for start, x in zip(starts, vectors, strict=True)]
