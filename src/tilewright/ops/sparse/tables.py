"""A layout's lookup tables, made with tensor operations and kept side by side in one int32 tensor.

A layout keeps its own. Where it cannot, in compiled code or a CUDA graph, they are made anew from `keep`: an address
says nothing about what lies there.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.runtime.integers import round_up
from tilewright.runtime.torch_compat import assert_on_device

PARTS = 128  # All the long lines together are cut into this many parts, which is about one for each SM.

Cuts = tuple[int, ...]  # the number of parts and of long lines, among the rows and then among the columns; or empty


class Lines(NamedTuple):
    """The block rows of every head, or the block columns. GEMM's `SparseOperand` describes `entries` and `work`.

    A line that is far longer than the average is left out of `work`. It is cut into `parts`, which are summed apart.
    """

    starts: Tensor  # [lines + 1, 1] each line's first entry
    entries: Tensor
    work: Tensor  # The lines, longest first within each head.
    parts: Tensor  # like `work`, but the i-th writes the i-th line of a workspace
    long: Tensor  # [long lines, 4] head, line, first part, parts


class Tables(NamedTuple):
    coordinates: Tensor  # [nnz, 3] head, row, column
    rows: Lines
    columns: Lines


def shapes_of(keep: Tensor, nnz: int, cuts: Cuts) -> list[tuple[int, int]]:
    shapes, cuts = [(nnz, 3)], cuts or (0,) * 4
    for each, parts, long in ((keep.shape[1], *cuts[:2]), (keep.shape[2], *cuts[2:])):
        lines = keep.shape[0] * each
        shapes += [(lines + 1, 1), (nnz, 2), (lines - long, 5), (parts, 5), (long, 4)]
    return shapes


def room_for(shape: tuple[int, ...]) -> int:
    """The entries to reserve for a table, so that the next starts on a 16-byte boundary."""
    return round_up(math.prod(shape), 4)


def unpacked(packed: Tensor, keep: Tensor, nnz: int, cuts: Cuts) -> Tables:
    found, start = [], 0
    for shape in shapes_of(keep, nnz, cuts):
        found.append(packed.narrow(0, start, math.prod(shape)).unflatten(0, shape))
        start += room_for(shape)
    return Tables(found[0], Lines(*found[1:6]), Lines(*found[6:]))


def build(keep: Tensor, block: int, nnz: int, *, may_read: bool) -> tuple[Tensor, Cuts]:
    """Builds the kernels' tables from a layout `[H, R, C]`.

    Finding the long lines takes a read on the host, so without `may_read` none is cut.
    """
    if nnz * block >= 2**30:
        raise ValueError(f"the layout keeps {nnz} blocks of {block}, and their product must be below 2^30")
    _check_count(keep, nnz)
    head, row, column = torch.nonzero_static(keep, size=nnz).unbind(1)
    column_lines, by_column = (head * keep.shape[2] + column).sort(stable=True)
    in_order = torch.arange(nnz, device=keep.device)
    rows = _lines(head * keep.shape[1] + row, keep.shape[0], keep.shape[1], _table(in_order, column), may_read)
    columns = _lines(column_lines, keep.shape[0], keep.shape[2], _table(by_column, row[by_column]), may_read)
    tables = (_table(head, row, column), *rows, *columns)
    packed = torch.cat([F.pad(x.flatten(), (0, room_for(x.shape) - x.numel())) for x in tables])
    return packed, tuple(len(x) for lines in (rows, columns) for x in (lines.parts, lines.long))


def _check_count(keep: Tensor, nnz: int) -> None:
    message = (
        f"this code was compiled for a layout of {nnz} blocks, and got another: "
        "read layout.nnz before passing a new or changed layout to a compiled function"
    )
    if not keep.is_cpu:
        assert_on_device(keep.count_nonzero() == nnz, message)
    elif keep.count_nonzero() != nnz:
        raise ValueError(message)


def _table(*columns: Tensor) -> Tensor:
    return torch.stack(columns, 1).int()


def _lines(owners: Tensor, heads: int, each: int, entries: Tensor, may_read: bool) -> Lines:
    """`owners` has each entry's line, in order."""
    device, lines = owners.device, max(each, 1)
    starts = torch.searchsorted(owners, torch.arange(heads * each + 1, device=device))
    counts = starts.diff()
    average = max(len(entries) / max(heads * each, 1), 2)
    order = counts.view(heads, each).argsort(dim=1, descending=True, stable=True)
    short = (order + lines * torch.arange(heads, device=device)[:, None]).flatten()
    parts, long = entries.new_empty(0, 5), entries.new_empty(0, 4)
    if may_read:
        is_long = counts[short] > 4 * average
        short, (parts, long) = short[~is_long], _cut(short[is_long], starts, lines, int(2 * average))
    work = _table(short // lines, short // lines, short % lines, starts[short], counts[short])
    return Lines(_table(starts), entries, work, parts, long)


def _cut(long: Tensor, starts: Tensor, lines: int, shortest: int) -> tuple[Tensor, Tensor]:
    counts = starts.diff()
    part_counts = (counts[long] // (counts[long].sum() // PARTS).clamp(min=shortest)).clamp(min=1)
    first_parts = part_counts.cumsum(0) - part_counts
    owner = torch.repeat_interleave(part_counts)
    part = torch.arange(len(owner), device=counts.device)
    line = long[owner]
    first, end = ((part - first_parts[owner] + i) * counts[line] // part_counts[owner] for i in (0, 1))
    parts = _table(line // lines, 0 * part, part, starts[line] + first, end - first)
    return parts, _table(long // lines, long % lines, first_parts, part_counts)
