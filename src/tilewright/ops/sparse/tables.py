"""A layout's lookup tables, built with tensor operations, once for each layout and device."""

import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PARTS = 128  # of all the long lines together: about one for each multiprocessor


class Lines(NamedTuple):
    """The block rows of every head, or the block columns. `Blocks` of the GEMM family describes `entries` and `work`.

    A line that is far longer than the average is left out of `work`. It is cut into `parts`, which are summed apart.
    """

    starts: Tensor  # [lines + 1] each line's first entry
    entries: Tensor
    work: Tensor  # longest first within a head
    parts: Tensor  # like `work`, but the i-th writes the i-th line of a workspace
    long: Tensor  # [long lines, 4] head, line, first part, parts


class Tables(NamedTuple):
    coordinates: Tensor  # [nnz, 3] head, row, column
    rows: Lines
    columns: Lines


_tables: weakref.WeakKeyDictionary[torch.UntypedStorage, Tables] = weakref.WeakKeyDictionary()


def tables_of(keep: Tensor, block: int, nnz: int) -> Tables:
    """`keep` is a layout's own `[H, R, C]`, which never changes."""
    storage = keep.untyped_storage()
    if storage not in _tables:
        if nnz * block >= 2**30:
            raise ValueError(f"the layout keeps {nnz} blocks of {block}, and their product must be below 2^30")
        with torch.inference_mode(False):
            coordinates = keep.nonzero()
            head, row, column = coordinates.unbind(1)
            by_column = (head * keep.shape[2] + column).argsort(stable=True)
            in_order = torch.arange(len(row), device=keep.device)
            rows, columns = _lines(keep.sum(2), in_order, column), _lines(keep.sum(1), by_column, row[by_column])
            _tables[storage] = Tables(_table(head, row, column), rows, columns)
    tables = _tables[storage]
    if tables.coordinates.shape[0] != nnz:
        raise ValueError(
            f"the layout keeps {len(tables.coordinates)} blocks, but this code was compiled for {nnz}: "
            "read layout.nnz before passing a new layout to a compiled function"
        )
    return tables


def _table(*columns: Tensor) -> Tensor:
    return torch.stack(columns, 1).int()


def _lines(counts: Tensor, indices: Tensor, others: Tensor) -> Lines:
    """`counts` is `[H, lines]`. `indices` and `others` give each entry's place in the values and along the line."""
    lines, average = max(counts.shape[1], 1), max(len(indices) / max(counts.numel(), 1), 2)
    order = (
        counts.argsort(dim=1, descending=True, stable=True)
        + lines * torch.arange(len(counts), device=counts.device)[:, None]
    ).flatten()
    counts = counts.flatten()
    starts = F.pad(counts.cumsum(0), (1, 0))
    is_long = counts[order] > 4 * average
    short, long = order[~is_long], order[is_long]
    work = _table(short // lines, short // lines, short % lines, starts[short], counts[short])
    part_counts = (counts[long] // (counts[long].sum() // PARTS).clamp(min=int(2 * average))).clamp(min=1)
    first_parts = part_counts.cumsum(0) - part_counts
    owner = torch.repeat_interleave(part_counts)
    part, line = torch.arange(len(owner), device=counts.device), long[owner]
    first, end = ((part - first_parts[owner] + i) * counts[line] // part_counts[owner] for i in (0, 1))
    parts = _table(line // lines, 0 * part, part, starts[line] + first, end - first)
    return Lines(
        starts.int(),
        _table(indices, others),
        work,
        parts,
        _table(long // lines, long % lines, first_parts, part_counts),
    )
