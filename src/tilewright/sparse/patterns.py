"""Layouts for sparse attention.

Each takes the length in tokens, which need not fill the last block, and counts everything else in blocks. With
`causal`, no block above the diagonal is kept; the diagonal blocks still need `causal=True` in the operation.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tilewright.core.layout import BLOCKS, BlockLayout
from tilewright.runtime.integers import cdiv

Device = torch.device | str | int | None
Places = Sequence[int | tuple[int, int]]  # blocks, or half-open ranges of them

P = ParamSpec("P")


def _with_plain_integers(pattern: Callable[P, BlockLayout]) -> Callable[P, BlockLayout]:
    """NumPy's and PyTorch's integers have a width, and would overflow."""

    def plain(x: Any) -> Any:
        if isinstance(x, (tuple, list)) or getattr(x, "ndim", 0) > 0:
            return tuple(map(plain, x))
        return operator.index(x) if hasattr(x, "__index__") and not isinstance(x, bool) else x

    @functools.wraps(pattern)
    def converting(*args: P.args, **kwargs: P.kwargs) -> BlockLayout:
        return pattern(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})

    return converting


def sliding_window(
    length: int, block: int, *, window: int = 3, heads: int = 1, causal: bool = False, device: Device = None
) -> BlockLayout:
    """The diagonal, and `window // 2` blocks on each side of it."""
    return longformer(length, block, window=window, global_at=(), heads=heads, causal=causal, device=device)


@_with_plain_integers
def fixed(
    length: int,
    block: int,
    *,
    local: int = 4,
    global_blocks: int = 1,
    global_rows: bool = False,
    distinct_patterns: int = 1,
    heads: int = 1,
    causal: bool = False,
    device: Device = None,
) -> BlockLayout:
    """The Sparse Transformer's: separate windows of `local` blocks, whose last `global_blocks` everyone sees.

    With `global_rows` those see everyone too. With `distinct_patterns`, successive heads take earlier blocks instead.
    The paper is https://arxiv.org/abs/1904.10509.
    """
    row, column = _grid(length, block, heads, device)
    _at_least(1, local=local, global_blocks=global_blocks, distinct_patterns=distinct_patterns)
    if local % global_blocks or distinct_patterns > local // global_blocks:
        raise ValueError(
            f"global_blocks must divide local, and distinct_patterns be at most their quotient, "
            f"got {global_blocks}, {local} and {distinct_patterns}"
        )
    count = len(column)
    start = local - (1 + torch.arange(heads, device=device)[:, None] % distinct_patterns) * global_blocks
    start = (column // local * local + start).clamp(max=count - global_blocks)
    last_start = start[:, -1:]  # a partial last window pulls its global blocks back, possibly into the one before
    is_global = ((start <= column) & (column < start + global_blocks)) | (
        (last_start <= column) & (column < last_start + global_blocks)
    )
    return _layout(_with_globals(row // local == column // local, is_global, global_rows), block, heads, causal)


@_with_plain_integers
def variable(
    length: int,
    block: int,
    *,
    local: Sequence[int] = (4,),
    global_at: Places = (0,),
    global_rows: bool = False,
    random: int = 0,
    generator: torch.Generator | None = None,
    heads: int = 1,
    causal: bool = False,
    device: Device = None,
) -> BlockLayout:
    """Windows of the sizes in `local`, the last size repeating; global columns; `random` blocks in each row."""
    row, column = _grid(length, block, heads, device)
    _at_least(1, local=min(local, default=0))
    ends = torch.tensor([*local, *[local[-1]] * len(column)], device=device).cumsum(0)
    window = torch.searchsorted(ends, column, right=True)
    keep = _with_globals(window[:, None] == window, _marked(column, global_at), global_rows)
    return _layout(keep | _random(row, column, heads, random, causal, generator), block, heads, causal)


@_with_plain_integers
def longformer(
    length: int,
    block: int,
    *,
    window: int = 3,
    global_at: Places = (0,),
    heads: int = 1,
    causal: bool = False,
    device: Device = None,
) -> BlockLayout:
    """A sliding window, and full rows and columns at `global_at` (https://arxiv.org/abs/2004.05150)."""
    row, column = _grid(length, block, heads, device)
    _at_least(1, window=window)
    return _layout(
        _with_globals((row - column).abs() <= window // 2, _marked(column, global_at), True), block, heads, causal
    )


@_with_plain_integers
def bigbird(
    length: int,
    block: int,
    *,
    window: int = 3,
    global_blocks: int = 1,
    random: int = 1,
    generator: torch.Generator | None = None,
    heads: int = 1,
    causal: bool = False,
    device: Device = None,
) -> BlockLayout:
    """A sliding window, the first `global_blocks` rows and columns, and `random` blocks in each row of each head.

    The paper is https://arxiv.org/abs/2007.14062.
    """
    row, column = _grid(length, block, heads, device)
    _at_least(1, window=window)
    _at_least(0, global_blocks=global_blocks)
    keep = _with_globals((row - column).abs() <= window // 2, column < global_blocks, True)
    return _layout(keep | _random(row, column, heads, random, causal, generator), block, heads, causal)


def _at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be an integer of at least {least}, got {count!r}")


def _grid(length: int, block: int, heads: int, device: Device) -> tuple[Tensor, Tensor]:
    if block not in BLOCKS:
        raise ValueError(f"block must be 16, 32, 64 or 128, got {block!r}")
    _at_least(0, length=length)
    _at_least(1, heads=heads)
    column = torch.arange(cdiv(length, block), device=device)
    return column[:, None], column


def _marked(column: Tensor, places: Places) -> Tensor:
    marked = torch.zeros_like(column, dtype=torch.bool)
    for place in places:
        start, end = (place, place + 1) if isinstance(place, int) else place
        if not 0 <= start < end:
            raise ValueError(f"global_at takes blocks from 0 up, or ranges (start, end) of them, got {place!r}")
        marked[start:end] = True
    return marked


def _with_globals(keep: Tensor, is_global: Tensor, rows: bool) -> Tensor:
    keep = keep | is_global[..., None, :]
    return keep | is_global[..., None] if rows else keep


def _random(
    row: Tensor, column: Tensor, heads: int, count: int, causal: bool, generator: torch.Generator | None
) -> Tensor:
    """`count` different blocks in each row, or all there are. Drawn on the generator's device, or else the CPU."""
    _at_least(0, random=count)
    if count == 0:
        return row < 0
    shape = (heads, len(row), len(column))
    device = "cpu" if generator is None else generator.device
    draws = torch.rand(shape, generator=generator, device=device).to(row.device) + 2 * ((column > row) & causal)
    chosen = draws.topk(min(count, len(column)), largest=False).indices
    return torch.zeros(shape, dtype=torch.bool, device=row.device).scatter_(2, chosen, True)


def _layout(keep: Tensor, block: int, heads: int, causal: bool) -> BlockLayout:
    return BlockLayout((keep.tril() if causal else keep).expand(heads, -1, -1), block)
