"""The gradients of q, k and the gates, in one persistent kernel that reads what the two loops have kept once.

A program takes a key head of a chunk at a time, and goes through its value heads. Each of two consumers has half of the
keys' channels, and the pairs of tokens of one reader. They exchange the pairs' gradients, and their halves of each
token's sums, through shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline, roles
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores, store_staged
from tilewright.gluon.warp import uniform
from tilewright.ops.common import sequences
from tilewright.ops.common.sequences import Sequence, Sequences
from tilewright.ops.recurrent.hopper import terms, tiles
from tilewright.ops.recurrent.hopper.tiles import (
    SIDE,
    row_sums,
    start,
    transposed,
)
from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import FACTORS, KEY, QUERY, Chunk
from tilewright.runtime.arguments import Strided
from tilewright.runtime.types import SharedTile, TensorMap

STAGES, PRODUCER_REGISTERS = gl.constexpr(2), gl.constexpr(24)
ERRORS, READ_GRADS = gl.constexpr(4), gl.constexpr(5)  # Their places in a stage, after the states' four halves.


class Sources(NamedTuple):
    readers: tuple[TensorMap, ...]  # q and k, by halves.
    factors: TensorMap
    blocks: tuple[TensorMap, ...]  # E, and then the gradient of what each reader has read.
    states: tuple[TensorMap, ...]  # The states and their gradients, by halves.


class Targets(NamedTuple):
    readers: tuple[TensorMap, ...]
    log_decay: Strided | None
    beta: Strided | None


class Shared(NamedTuple):
    readers: Pipeline  # It takes a step for each key head,
    factors: Pipeline  # this one for each value head,
    blocks: Pipeline  # and this one for each block of its channels.
    pairs: SharedTile
    sums: SharedTile
    staging: tuple[SharedTile, ...]


@gluon.jit
def gradients_kernel(
    batch: Sequences, sources: Sources, through: gl.tensor, targets: Targets, CONFIG: gl.constexpr
) -> None:
    shared = Shared(
        pipeline.allocate(by_halves(sources.readers), STAGES, 2),
        pipeline.allocate(each_factor(sources.factors), STAGES, 2),
        pipeline.allocate(by_halves(sources.states) + sources.blocks, STAGES, 2),
        gl.allocate_shared_memory(sources.blocks[0].dtype, [CONFIG.readers, SIDE, SIDE], tiles.SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2 * terms.SUMS, SIDE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        (pipeline.buffer_for(targets.readers[QUERY], 1), pipeline.buffer_for(targets.readers[QUERY], 1)),
    )
    roles.follow_previous_kernel()
    roles.specialize(
        (consume, (batch, through, targets, shared, CONFIG)),
        2,
        [(produce, (batch, sources, shared, CONFIG))],
        PRODUCER_REGISTERS,
    )


@gluon.jit
def by_halves(pair: gl.tuple) -> gl.tuple:
    return pair[0], pair[0], pair[1], pair[1]


@gluon.jit
def each_factor(factors: gl.base_value) -> gl.tuple:
    found = ()
    for _ in gl.static_range(FACTORS):
        found += (factors,)
    return found


@gluon.jit
def turns(batch: Sequences, CONFIG: gl.constexpr) -> gl.tensor:
    """How many key heads of chunks this program takes."""
    return gl.cdiv(sequences.chunk_count(batch) * (CONFIG.heads // CONFIG.group) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def first_head(batch: Sequences, turn: gl.tensor, CONFIG: gl.constexpr) -> Chunk:
    KEY_HEADS: gl.constexpr = CONFIG.heads // CONFIG.group
    work = gl.program_id(0) + turn * gl.num_programs(0)
    number, head = uniform(work // KEY_HEADS), uniform(work % KEY_HEADS * CONFIG.group)
    found = sequences.holding(batch, number, SIDE)
    place = uniform(found.row), uniform(found.start), uniform(found.length)
    sequence = Sequence(found.number, *place, found.is_real, uniform(found.first_chunk))
    return chunks.chunk_of(sequence, number - sequence.first_chunk, head, CONFIG)


@gluon.jit
def produce(batch: Sequences, sources: Sources, shared: Shared, CONFIG: gl.constexpr) -> None:
    HALF: gl.constexpr = CONFIG.key_block
    for turn in range(turns(batch, CONFIG)):
        first = first_head(batch, turn, CONFIG)
        halves = tiles.loaded_at(batch, first, first.key_head, 0), tiles.loaded_at(batch, first, first.key_head, HALF)
        pipeline.fetch(shared.readers, turn, by_halves(sources.readers), halves + halves)
        for place in range(CONFIG.group):
            chunk, step = chunks.later_head(first, place), turn * CONFIG.group + place
            of_factors = ()
            for kind in gl.static_range(FACTORS):
                of_factors += (tiles.factors_at(chunk, kind),)
            pipeline.fetch(shared.factors, step, each_factor(sources.factors), of_factors)
            for block in range(CONFIG.value_blocks):
                left = tiles.entry_at(chunk, block, CONFIG.value_blocks)
                right = tiles.entry_at(chunk, block, CONFIG.value_blocks, HALF)
                at = tiles.loaded_at(batch, chunk, chunk.head, block * SIDE)
                pipeline.fetch(
                    shared.blocks,
                    step * CONFIG.value_blocks + block,
                    by_halves(sources.states) + sources.blocks,
                    (left, right, left, right, at, at, at),
                )


@gluon.jit
def consume(
    batch: Sequences, through: gl.tensor, targets: Targets, shared: Shared, CONFIG: gl.constexpr, WHO: gl.constexpr
) -> None:
    # The delta rule leaves no registers for sums in float32 from head to head. A small group loses little by rounding.
    CARRIED: gl.constexpr = shared.pairs.dtype if CONFIG.readers == 2 and CONFIG.group <= 8 else gl.float32
    for turn in range(turns(batch, CONFIG)):
        first = first_head(batch, turn, CONFIG)
        pipeline.wait(shared.readers, turn)
        nothing = layouts.packed(layouts.zeros(SIDE, CONFIG.key_block), CARRIED)
        carried = nothing, nothing
        for place in range(CONFIG.group):
            chunk, step = chunks.later_head(first, place), uniform(turn * CONFIG.group + place)
            decay = gl.load(through + chunk.entry)
            by_role, pairs, at_all = through_states(shared.blocks, step, WHO, CONFIG)
            factors = pipeline.acquire(shared.factors, step)
            readers = pipeline.peek(shared.readers, uniform(turn), step)
            q, k = readers[WHO], readers[2 + WHO]
            earlier = [layouts.unpacked(x, CARRIED).to(gl.float32) for x in carried]
            grads, sums = terms.through_decays(by_role, at_all * decay, (q, k), factors, earlier, CONFIG)
            terms.exchange(shared.pairs, shared.sums, sums, pairs, readers, factors, WHO, CONFIG)
            summing = terms.through_pairs(shared.pairs, step >> 31, q, k, grads, CONFIG)
            terms.store_gate(targets.log_decay, targets.beta, chunk, shared.sums, factors, WHO)
            carried = [layouts.packed(x, CARRIED) for x in warpgroup_mma_wait(0, deps=summing)]
            pipeline.release_after_loads(shared.factors, step)
        totals = [layouts.unpacked(x, CARRIED).to(gl.float32) for x in carried]
        if CONFIG.normalize:
            halves = pipeline.peek(shared.readers, turn)
            totals = terms.through_norms(totals, (halves[WHO], halves[2 + WHO]), shared.sums, WHO)
        pipeline.release_after_loads(shared.readers, turn)
        at = tiles.stored_at(batch, first, first.key_head, WHO * CONFIG.key_block)
        for reader in gl.static_range(2):
            store_staged(targets.readers[reader], at, totals[reader], shared.staging[WHO], reader)
    drain_stores()


@gluon.jit
def through_states(blocks: Pipeline, step: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Takes the gradients through the states, before their decays and norms.

    It returns that of each role, that of this consumer's pairs, and the rows' shares of that of the decay over the
    chunk.
    """
    of_queries = layouts.zeros(SIDE, CONFIG.key_block)
    of_keys, written, pairs = of_queries, of_queries, layouts.zeros(SIDE, SIDE)
    through = row_sums(of_queries)
    for block in gl.static_range(CONFIG.value_blocks):
        pipeline.wait(blocks, step * CONFIG.value_blocks + block)
        held = pipeline.peek(blocks, step * CONFIG.value_blocks + block, step)
        state, state_grad, errors = held[WHO], held[2 + WHO], held[ERRORS]
        of_queries = start(held[READ_GRADS + QUERY], state, of_queries if block else None)
        written = start(errors, state_grad, written if block else None)
        if CONFIG.readers == 2:
            of_keys = start(held[READ_GRADS + KEY], state, of_keys if block else None)
        if WHO < CONFIG.readers:
            pairs = start(held[READ_GRADS + WHO], transposed(errors), pairs if block else None)
        through += row_sums(tiles.as_accumulator(state) * tiles.as_accumulator(state_grad))
        of_queries, of_keys, written, pairs = warpgroup_mma_wait(0, deps=(of_queries, of_keys, written, pairs))
        pipeline.release_after_loads(blocks, step * CONFIG.value_blocks + block)
    return (of_queries, of_keys, written), pairs, through
