"""Number formats on Hopper. Each file owns its part of a stage, what it adds to the loads, and its MMA step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.ops.gemm.hopper.operands import Source
from tilewright.ops.gemm.matrices import Config, Matrices, Operand, Tiling
from tilewright.runtime.types import Function

ROW_BYTES = 128  # A row of a swizzled tile in shared memory: a step along K, or a chunk of the result.


@dataclass(frozen=True)
class HopperConfig(Config):
    dtype: object = None  # The operands' type, as Gluon names it.
    consumers: int = 2
    chunk: int = 64  # The epilogue works on this many columns at a time.
    staging_bytes: int = 0  # Each consumer's stores rotate through this much shared memory.
    producer_warps: int = 1
    paired_steps: bool = False  # whether the producer asks for two steps at once
    by_threads: bool = False  # whether threads copy any of a step, in place of TMA
    epilogue_steps: int = 0  # Each work tile takes this many more steps of the pipeline, for its epilogue's loads.
    held: int = 0  # This many chunks are stored under the next work tile's products.

    @property
    def pieces(self) -> tuple[int, ...]:
        """The columns of each accumulator. Their sides are powers of two, so 192 columns take two."""
        return (128, 64) if self.columns == 192 else (self.columns,)

    @property
    def piece_count(self) -> int:
        return len(self.pieces)


class Mma(NamedTuple):
    """A format's device half. The sums are a tuple of accumulators, and every function takes `CONFIG` last."""

    buffers: Function  # From `None` it allocates the stages. From another product's it gives them in its own layout.
    zeros: Function
    begin: Function  # takes the sums to start from, and gives what the loop along K carries
    step: Function  # takes `(carried, stages, step, first_step, WARPGROUP)`; it waits for the stage, and frees it
    end: Function  # takes `(carried, stages, first_step, steps)`, and gives the sums in `layouts.mma_layout`


class Format(Protocol):
    """A file here."""

    MMA: Mma
    TILINGS: Sequence[Tiling]
    DEFERS: bool  # whether the consumers have the registers to hold a finished tile

    def configured(self, config: HopperConfig, matrices: Matrices, spare_bytes: int, /) -> HopperConfig:
        """`spare_bytes` of shared memory are left beside the operands' tiles."""

    def completed(self, values: Source, operand: Operand, /) -> Source:
        """Extends the source of an operand's values to one of all that a step needs of it."""
