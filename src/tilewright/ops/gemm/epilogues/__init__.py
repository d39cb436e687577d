"""Epilogues: what happens to a finished accumulator, on every backend.

It arrives as a tuple of column chunks, so that a heavy epilogue works on a few registers at a time. Each epilogue has a
host half, an `Epilogue`, and a device half, the function that it puts into an `EpilogueParams`. Most products use
a `chain` of the small `steps`.

An epilogue may return the chunks of some outputs, the *late* ones, instead of storing them. A main loop may then
store those under the next work tile's products.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.arguments import Constant, Strided, strided
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Function, Int, Pointer, State, TensorMap


class Output(NamedTuple):
    """A 4-D tensor that an epilogue writes, with `store(output, place, values, context, NTH, CONFIG)`.

    `context` is the backend's own, and `NTH` counts the work tile's stores.
    """

    pointer: Pointer
    strides: tuple[Int, ...]
    store: Function
    tiles: TensorMap = None  # This is None unless TMA stores the output.
    adds: Int = False  # Whether `store` adds the rounded values to what is there. A number decides that at run time.


Outputs: TypeAlias = Any  # A tuple of `Output`s, or None.


class Prefetched(NamedTuple):
    """Matrices that an epilogue reads. `load(prefetched, place, context, CHUNK, CONFIG)` gives a chunk of each."""

    parts: tuple[Strided, ...] | None
    load: Function
    tiles: TensorMap = None  # Each tensor has a descriptor, where they come through the pipeline.


class EpilogueParams(NamedTuple):
    out: Output
    state: State
    finish: Function  # takes `(epilogue, chunks, item, within, context, CONFIG)`; `within` is relative to the tile
    prefetched: Prefetched | None = None
    whole_tiles: bool = False  # whether it must run even where a tile has no rows
    late: Outputs = None  # `finish` returns a chunk of each of these in turn.
    early_stores: Int = Constant(1)  # For each chunk, `finish` itself makes this many stores, or none.


class Place(NamedTuple):
    """Where a chunk lies. `rows` and `columns` are its indices, shaped to broadcast against it."""

    tile: WorkTile
    row: Int
    column: Int
    rows: Int
    columns: Int
    column_end: Int


@dataclass(frozen=True)
class Memory:
    """How a backend's epilogues reach global memory. This one goes straight from and to registers."""

    def output(self, tensor: Tensor) -> Output:
        return Output(*strided(tensor), store_directly)

    def reduce_add(self, tensor: Tensor) -> Output | None:
        """An output that adds to the tensor without reading it, if there can be one."""
        return None

    def prefetched(self, parts: tuple[Tensor, ...]) -> Prefetched:
        return Prefetched(tuple(map(strided, parts)), load_directly)


class Epilogue(ABC):
    @property
    def heavy(self) -> bool:
        """Whether it holds so many tiles that it needs small ones."""
        return False

    @property
    def light(self) -> bool:
        """Whether it is known to need hardly a register beside the sums."""
        return False

    @property
    def sums_by_tile(self) -> bool:
        """Whether its bits depend on the tiles' width."""
        return False

    def row_sum_span(self, out: Tensor) -> int:
        """The columns in each part of its steps' row sums, or 0 if it has none."""
        return 0

    @abstractmethod
    def params(self, plan: Plan, matrices: Matrices, config: Config, memory: Memory) -> EpilogueParams: ...


@triton.jit
def batch_start(matrix: Strided, tile: WorkTile) -> tl.tensor:
    return matrix.pointer + tile.outer * matrix.strides[0] + tile.inner * matrix.strides[1]


@triton.jit
def addresses(matrix: Strided, place: Place) -> tuple[tl.tensor, tl.tensor]:
    pointers = batch_start(matrix, place.tile) + place.rows * matrix.strides[2] + place.columns * matrix.strides[3]
    return pointers, (place.rows < place.tile.row_end) & (place.columns < place.column_end)


@triton.jit
def load(matrix: Strided, place: Place) -> tl.tensor:
    pointers, inside = addresses(matrix, place)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_directly(
    output: Output, place: Place, values: tl.tensor, context: tl.tuple, NTH: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    pointers, inside = addresses(output, place)
    rounded = values.to(output.pointer.dtype.element_ty)
    if output.adds:
        rounded = (tl.load(pointers, inside).to(values.dtype) + rounded.to(values.dtype)).to(rounded.dtype)
    tl.store(pointers, rounded, inside)


@triton.jit
def load_directly(
    prefetched: Prefetched, place: Place, context: tl.tuple, CHUNK: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    return [load(part, place) for part in prefetched.parts]


@triton.jit
def absolute(within: Place) -> Place:
    tile = within.tile
    row, column = tile.row + within.row, tile.column + within.column
    return Place(tile, row, column, tile.row + within.rows, tile.column + within.columns, within.column_end)


@triton.jit
def chunk_place(first: Place, CHUNK: tl.constexpr) -> Place:
    SHIFT: tl.constexpr = CHUNK * first.columns.shape[1]
    return Place(first.tile, first.row, first.column + SHIFT, first.rows, first.columns + SHIFT, first.column_end)


@triton.jit
def row_vector(place: Place) -> tl.tensor:
    """`place.rows` with one axis. An access through those is repeated for each column that a thread holds."""
    return tl.max(place.rows, 1)


@triton.jit
def store_late(
    epilogue: EpilogueParams,
    values: tl.tensor,
    first: Place,
    context: tl.tuple,
    INDEX: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the `INDEX`-th of the chunks that `finish` returned."""
    WHICH: tl.constexpr = INDEX % count_of(epilogue.late)
    NTH: tl.constexpr = CONFIG.width // first.columns.shape[1] * epilogue.early_stores + INDEX
    place = chunk_place(first, INDEX // count_of(epilogue.late))
    epilogue.late[WHICH].store(epilogue.late[WHICH], place, values, context, NTH, CONFIG)


@triton.jit
def finish_now(
    epilogue: EpilogueParams, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """The whole epilogue, with its late stores."""
    if given(epilogue.late):
        late = epilogue.finish(epilogue, chunks, item, within, context, CONFIG)
        for i in tl.static_range(len(late)):
            store_late(epilogue, late[i], absolute(within), context, i, CONFIG)
    else:
        epilogue.finish(epilogue, chunks, item, within, context, CONFIG)
