"""Steps as a kernel gets them. This does the loads, the stores and the row sums that they declare."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.gemm.epilogues import Memory, Outputs, Place, Prefetched, load, row_vector
from tilewright.ops.gemm.epilogues.steps import Step, row_sum_span
from tilewright.ops.gemm.matrices import Matrices
from tilewright.runtime.arguments import Strided, as_4d, strided
from tilewright.runtime.triton_compat import at_compile_time, count_of, given
from tilewright.runtime.types import Function, Int, Pointer, State


@dataclass(frozen=True)
class Summing:
    span: int
    masks: bool  # whether what lies outside the result may be other than 0


class RowSums(NamedTuple):
    pointer: Pointer
    rows: Int
    how: Summing


class Link(NamedTuple):
    apply: Function
    state: State
    row_load: Pointer
    loads: tuple[Strided, ...] | None
    prefetches: bool  # whether its loads are the epilogue's `prefetched` instead
    stores: Outputs
    row_sums: RowSums | None


Links = tuple[Link, ...]


def link(steps: Sequence[Step], matrices: Matrices, memory: Memory) -> list[Link]:
    def one(step: Step, keeps_zeros: bool) -> Link:
        loads = tuple(strided(as_4d(x)) for x in step.loads if not step.heavy)
        stores = tuple(memory.output(as_4d(x)) for x in step.stores)
        how = Summing(row_sum_span(matrices.out.dtype), masks=not keeps_zeros)
        sums = None if step.row_sums is None else RowSums(step.row_sums, matrices.m, how)
        return Link(step.apply, step.state, step.row_load, loads or None, step.heavy, stores or None, sums)

    return list(map(one, steps, itertools.accumulate((step.keeps_zeros for step in steps), min)))


def joined(links: Sequence[Link]) -> Links | None:
    return tuple(links) or None


@at_compile_time
def store_count(links: Any, end: Any = None) -> int:
    """The number of stores that all the links make for each chunk, or the first few of them."""
    return sum(len(x.stores) for x in list(links)[:end] if given(x.stores)) if given(links) else 0


@triton.jit
def follow(
    links: tl.tuple,
    values: tl.tuple,
    place: Place,
    prefetched: Prefetched | None,
    context: tl.tuple,
    CHUNK: tl.constexpr,
    NTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Takes one chunk through the links. `NTH` is the number of their first store among the work tile's."""
    for i in tl.static_range(count_of(links)):
        if given(links[i].row_load):
            rows = row_vector(place)
            factors = tl.load(links[i].row_load + rows, rows < place.tile.row_end, other=0.0)
            values += (factors.to(values[0].dtype)[:, None],)
        if given(links[i].loads):
            for j in tl.static_range(count_of(links[i].loads)):
                values += (load(links[i].loads[j], place).to(values[0].dtype),)
        if links[i].prefetches:
            loaded = prefetched.load(prefetched, place, context, CHUNK, CONFIG)
            for j in tl.static_range(len(loaded)):
                values += (loaded[j].to(values[0].dtype),)
        values = links[i].apply(links[i].state, values, place)
        if given(links[i].row_sums):
            add_up_rows(links[i].row_sums, values[len(values) - 1], place)
            values = values[: len(values) - 1]
        if given(links[i].stores):
            values = store_last(links[i].stores, values, place, context, NTH + store_count(links, i), CONFIG)
    return values


@triton.jit
def store_last(
    outputs: tl.tuple, values: tl.tuple, place: Place, context: tl.tuple, NTH: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Returns the values that come before those."""
    KEPT: tl.constexpr = len(values) - count_of(outputs)
    for i in tl.static_range(count_of(outputs)):
        outputs[i].store(outputs[i], place, values[KEPT + i], context, NTH + i, CONFIG)
    return values[:KEPT]


@triton.jit
def add_up_rows(sums: RowSums, terms: tl.tensor, place: Place) -> None:
    SPAN: tl.constexpr = sums.how.span
    PARTS: tl.constexpr = terms.shape[1] // SPAN
    rows = row_vector(place)
    # Adding a 0 that the compiler cannot see rounds each term. Otherwise it fuses some of the terms' multiplications
    # with the sum, and which ones depends on the tiling.
    terms += (place.tile.row_end.to(tl.int32) >> 31).to(terms.dtype)
    if sums.how.masks:
        terms = tl.where((place.columns < place.column_end) & place.tile.live, terms, 0.0)
    for i in tl.static_range(PARTS):
        start = place.column + i * SPAN
        own = terms if PARTS == 1 else tl.where(place.columns // SPAN == start // SPAN, terms, 0.0)
        places = sums.pointer + (start.to(tl.uint32) // SPAN).to(tl.int64) * sums.rows + rows
        tl.store(places, tl.sum(own, 1), (rows < place.tile.row_end) & (start < place.column_end))
