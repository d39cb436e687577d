"""DeepSpeed's sparsity configurations. Counts are in blocks, and random blocks come from Python's `random`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.sparse import patterns


@dataclass(eq=False)
class SparsityConfig:
    """The base class. A subclass implements `make_layout`, usually starting from `setup_layout`."""

    num_heads: int
    block: int = 16
    different_layout_per_head: bool = False

    @property
    def num_layout_heads(self) -> int:
        return self.num_heads if self.different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        if seq_len % self.block:
            raise ValueError(f"the length must be a multiple of the block size {self.block}, got {seq_len}")
        return torch.zeros(self.num_heads, seq_len // self.block, seq_len // self.block, dtype=torch.int64)

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        """int64 `[num_heads, n, n]`."""
        raise NotImplementedError("SparsityConfig has no pattern of its own: use one of its subclasses")

    def _with_random_blocks(self, layout: Tensor, count: int, causal: bool) -> Tensor:
        """Drawn head by head and row by row, so that a seed gives the layout that it gave in DeepSpeed."""
        side = layout.shape[1]
        for head in range(self.num_layout_heads):
            for row in range(side):
                columns = range(row + 1 if causal else side)
                layout[head, row, random.sample(columns, min(count, len(columns)))] = 1
        return self.check_and_propagate_first_head_layout(layout)

    def _at_least(self, seq_len: int, **counts: int) -> None:
        for name, count in counts.items():
            if seq_len // self.block < count:
                raise ValueError(
                    f"{name} is {count}, but a length of {seq_len} has only {seq_len // self.block} blocks"
                )


def _is_causal(attention: str, horizontal: bool = False) -> bool:
    if attention not in ("unidirectional", "bidirectional"):
        raise NotImplementedError(f"attention must be 'unidirectional' or 'bidirectional', got {attention!r}")
    if horizontal and attention == "unidirectional":
        raise ValueError("horizontal_global_attention needs bidirectional attention")
    return attention == "unidirectional"


def _places(starts: Sequence[int], ends: Sequence[int] | None) -> patterns.Places:
    if ends is not None and (len(starts) != len(ends) or any(i >= j for i, j in zip(starts, ends, strict=True))):
        raise ValueError(f"each global block index needs a larger end index, got {list(starts)} and {list(ends)}")
    return starts if ends is None else list(zip(starts, ends, strict=True))


class DenseSparsityConfig(SparsityConfig):
    def make_layout(self, seq_len: int) -> Tensor:
        return self.setup_layout(seq_len) + 1


@dataclass(eq=False)
class FixedSparsityConfig(SparsityConfig):
    num_local_blocks: int = 4
    num_global_blocks: int = 1
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False
    num_different_global_patterns: int = 1

    def __post_init__(self) -> None:
        if self.num_different_global_patterns > 1 and not self.different_layout_per_head:
            raise ValueError("num_different_global_patterns above 1 needs different_layout_per_head=True")
        self.make_layout(self.block)  # checks the other settings

    def make_layout(self, seq_len: int) -> Tensor:
        pattern = patterns.fixed(
            seq_len,
            self.block,
            local=self.num_local_blocks,
            global_blocks=self.num_global_blocks,
            global_rows=self.horizontal_global_attention,
            distinct_patterns=self.num_different_global_patterns,
            heads=self.num_heads,
            causal=_is_causal(self.attention, self.horizontal_global_attention),
        )
        return self.setup_layout(seq_len) + pattern.keep


@dataclass(eq=False)
class VariableSparsityConfig(SparsityConfig):
    num_random_blocks: int = 0
    local_window_blocks: Sequence[int] = (4,)
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False

    def __post_init__(self) -> None:
        _is_causal(self.attention, self.horizontal_global_attention)
        _places(self.global_block_indices, self.global_block_end_indices)

    def make_layout(self, seq_len: int) -> Tensor:
        """Random blocks may lie above the diagonal even when unidirectional."""
        self._at_least(seq_len, num_random_blocks=self.num_random_blocks)
        pattern = patterns.variable(
            seq_len,
            self.block,
            local=self.local_window_blocks,
            global_at=_places(self.global_block_indices, self.global_block_end_indices),
            global_rows=self.horizontal_global_attention,
            causal=_is_causal(self.attention),
        )
        return self._with_random_blocks(self.setup_layout(seq_len) + pattern.keep, self.num_random_blocks, False)


@dataclass(eq=False)
class BigBirdSparsityConfig(SparsityConfig):
    num_random_blocks: int = 1
    num_sliding_window_blocks: int = 3
    num_global_blocks: int = 1
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        _is_causal(self.attention)

    def make_layout(self, seq_len: int) -> Tensor:
        window = self.num_sliding_window_blocks
        first = self.num_global_blocks
        causal = _is_causal(self.attention)
        self._at_least(
            seq_len, num_random_blocks=self.num_random_blocks, num_sliding_window_blocks=window, num_global_blocks=first
        )
        pattern = patterns.bigbird(seq_len, self.block, window=window, global_blocks=first, random=0, causal=causal)
        return self._with_random_blocks(self.setup_layout(seq_len) + pattern.keep, self.num_random_blocks, causal)


@dataclass(eq=False)
class BSLongformerSparsityConfig(SparsityConfig):
    num_sliding_window_blocks: int = 3
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        _is_causal(self.attention)
        _places(self.global_block_indices, self.global_block_end_indices)

    def make_layout(self, seq_len: int) -> Tensor:
        window = self.num_sliding_window_blocks
        places = _places(self.global_block_indices, self.global_block_end_indices)
        self._at_least(seq_len, num_sliding_window_blocks=window)
        pattern = patterns.longformer(
            seq_len, self.block, window=window, global_at=places, causal=_is_causal(self.attention)
        )
        return self.setup_layout(seq_len) + pattern.keep


class LocalSlidingWindowSparsityConfig(BSLongformerSparsityConfig):
    def __init__(
        self, num_heads: int, block: int = 16, num_sliding_window_blocks: int = 3, attention: str = "unidirectional"
    ) -> None:
        super().__init__(num_heads, block, False, num_sliding_window_blocks, (), None, attention)
