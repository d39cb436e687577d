"""The gradients of q, k and the gates, in one persistent kernel that reads what the two loops have kept once.

A program takes a key head of a chunk at a time, and goes through its value heads. Each of two consumers has half of the
keys' channels, and the pairs of tokens of one reader. They exchange the pairs' gradients, and their halves of each
token's sums, through shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline, roles
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores, store_staged
from tilewright.gluon.warp import uniform
from tilewright.ops.common import sequences
from tilewright.ops.common.sequences import Sequence, Sequences
from tilewright.ops.recurrent.hopper import tiles
from tilewright.ops.recurrent.hopper.tiles import (
    BY_COLUMN,
    BY_ROW,
    SIDE,
    by_column,
    by_row,
    finish,
    row_sums,
    start,
    transposed,
)
from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import BETA, FACTORS, KEY, LEAVING, NORMS, QUERY, RUNNING, WRITER, Chunk
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import SharedTile, TensorMap

STAGES, PRODUCER_REGISTERS = gl.constexpr(2), gl.constexpr(24)
# Each consumer's share of a token's part in the gradient of `log_decay`, at that token and the earlier ones, and at the
# later ones; of its beta's gradient; and the sum of its column of pairs, which both gates have a part in.
AT_EARLIER, AT_LATER, OF_BETA, OF_COLUMN, SUMS = (gl.constexpr(index) for index in range(5))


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
        gl.allocate_shared_memory(gl.float32, [2 * SUMS, SIDE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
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
            factors, readers = (
                pipeline.acquire(shared.factors, step),
                pipeline.peek(shared.readers, uniform(turn), step),
            )
            q, k = readers[WHO], readers[2 + WHO]
            earlier = [layouts.unpacked(x, CARRIED).to(gl.float32) for x in carried]
            grads, sums = through_decays(by_role, at_all * decay, (q, k), factors, earlier, CONFIG)
            exchange(shared, sums, pairs, readers, factors, WHO, CONFIG)
            summing = through_pairs(shared.pairs, step >> 31, q, k, grads, CONFIG)
            store_gate(targets, chunk, shared.sums, factors, WHO)
            carried = [layouts.packed(x, CARRIED) for x in warpgroup_mma_wait(0, deps=summing)]
            pipeline.release_after_loads(shared.factors, step)
        totals = [layouts.unpacked(x, CARRIED).to(gl.float32) for x in carried]
        if CONFIG.normalize:
            halves = pipeline.peek(shared.readers, turn)
            totals = through_norms(totals, (halves[WHO], halves[2 + WHO]), shared.sums, WHO)
        pipeline.release_after_loads(shared.readers, turn)
        at = tiles.stored_at(batch, first, first.key_head, WHO * CONFIG.key_block)
        for reader in gl.static_range(2):
            store_staged(targets.readers[reader], at, totals[reader], shared.staging[WHO], reader)
    drain_stores()


@gluon.jit
def through_states(blocks: Pipeline, step: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Before their decays and norms: the gradient of each role, that of this consumer's pairs, and the rows' shares of
    that of the decay over the chunk."""
    of_queries = layouts.zeros(SIDE, CONFIG.key_block)
    of_keys, written, pairs = of_queries, of_queries, layouts.zeros(SIDE, SIDE)
    through = row_sums(of_queries)
    for block in gl.static_range(CONFIG.value_blocks):
        pipeline.wait(blocks, step * CONFIG.value_blocks + block)
        held = pipeline.peek(blocks, step * CONFIG.value_blocks + block, step)
        state, state_grad, errors = held[WHO], held[2 + WHO], held[4]
        of_queries = start(held[5], state, of_queries if block else None)
        written = start(errors, state_grad, written if block else None)
        if CONFIG.readers == 2:
            of_keys = start(held[6], state, of_keys if block else None)
        if WHO < CONFIG.readers:
            pairs = start(held[5 + WHO], transposed(errors), pairs if block else None)
        through += row_sums(tiles.as_accumulator(state) * tiles.as_accumulator(state_grad))
        of_queries, of_keys, written, pairs = warpgroup_mma_wait(0, deps=(of_queries, of_keys, written, pairs))
        pipeline.release_after_loads(blocks, step * CONFIG.value_blocks + block)
    return (of_queries, of_keys, written), pairs, through


@gluon.jit
def through_decays(
    by_role: gl.tuple, at_all: gl.tensor, readers: gl.tuple, factors: gl.tuple, grads: gl.tuple, CONFIG: gl.constexpr
) -> gl.tuple:
    """Adds the roles' gradients to those of q and k, and starts the tokens' sums."""
    HALF: gl.constexpr = CONFIG.key_block
    entering = row_sums(by_role[QUERY] * tiles.as_accumulator(readers[QUERY])) * factors[QUERY].load(BY_ROW)
    q_grad = grads[QUERY] + by_role[QUERY] * by_row(factors[QUERY], HALF)
    keys = tiles.as_accumulator(readers[KEY])
    of_beta = row_sums(by_role[WRITER] * keys) * factors[LEAVING].load(BY_ROW)
    k_grad = grads[KEY] + by_role[WRITER] * by_row(factors[WRITER], HALF)
    if CONFIG.readers == 2:
        entering -= row_sums(by_role[KEY] * keys) * factors[KEY].load(BY_ROW)
        k_grad -= by_role[KEY] * by_row(factors[KEY], HALF)
    return (q_grad, k_grad), (entering + at_all, of_beta * factors[BETA].load(BY_ROW) + at_all, of_beta)


@gluon.jit
def exchange(
    shared: Shared,
    sums: gl.tuple,
    pairs: gl.tensor,
    readers: gl.tuple,
    factors: gl.tuple,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Gives the pairs their weights, adds their part to the tokens' sums, and hands both to the other consumer.

    A pair's decay spans the tokens from just after its column to its row. So its share counts at the row and before,
    and is taken back at the column and before. The diagonal, which would only cancel, is left out.
    """
    i, j = tiles.places()
    at_earlier, at_later, of_beta = sums
    of_column = gl.zeros([SIDE], gl.float32, BY_COLUMN)
    if WHO < CONFIG.readers:
        products = start(readers[2 * WHO + 1], transposed(readers[3]), start(readers[2 * WHO], transposed(readers[2])))
        weights = gl.exp(by_row(factors[RUNNING]) - by_column(factors[RUNNING])) * by_column(factors[NORMS + KEY])
        if WHO == QUERY:
            pairs = gl.where(i >= j, pairs * weights * by_row(factors[NORMS + QUERY]), 0.0)
        else:
            pairs = gl.where(i > j, pairs * weights * -by_row(factors[NORMS + KEY]), 0.0)
        of_logs, beta = pairs * finish(products), by_column(factors[BETA])
        if WHO == QUERY:
            of_beta += row_sums(gl.where(i == j, of_logs, 0.0))
        of_logs = gl.where(i > j, of_logs, 0.0)
        at_earlier += row_sums(of_logs * beta)
        of_column = gl.sum(of_logs, 0)
        pairs *= beta
    roles.sync(0)
    if WHO < CONFIG.readers:
        shared.pairs.index(WHO).store(pairs.to(shared.pairs.dtype))
    hand_over(shared.sums, (at_earlier, at_later, of_beta, of_column), WHO)


@gluon.jit
def hand_over(sums: gl.shared_memory_descriptor, own: gl.tuple, WHO: gl.constexpr) -> None:
    for kind in gl.static_range(SUMS):
        sums.index(WHO * SUMS + kind).store(own[kind])
    fence_async_shared()
    roles.sync(1)


@gluon.jit
def through_pairs(
    pairs: gl.shared_memory_descriptor,
    zero: gl.tensor,
    q: gl.shared_memory_descriptor,
    k: gl.shared_memory_descriptor,
    grads: gl.tuple,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Starts adding the gradients of the operands of each reader's products with the keys. For `zero`, see `anew`."""
    of_queries = pairs.index(zero + QUERY)
    q_sum, k_sum = start(of_queries, k, grads[QUERY]), start(transposed(of_queries), q, grads[KEY])
    if CONFIG.readers == 2:
        of_keys = pairs.index(zero + KEY)
        k_sum = start(transposed(of_keys), k, start(of_keys, k, k_sum))
    return q_sum, k_sum


@gluon.jit
def total(sums: gl.shared_memory_descriptor, KIND: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return sums.index(KIND).load(LAYOUT) + sums.index(SUMS + KIND).load(LAYOUT)


@gluon.jit
def store_gate(
    targets: Targets, chunk: Chunk, sums: gl.shared_memory_descriptor, factors: gl.tuple, WHO: gl.constexpr
) -> None:
    """Each consumer has one of the two."""
    i, j = tiles.places()
    if WHO == 0 and given(targets.beta):
        pointers, inside = chunks.tokens_at(targets.beta, chunk, chunk.head, tiles.tokens())
        gl.store(pointers, total(sums, OF_BETA, BY_ROW) + total(sums, OF_COLUMN, BY_ROW), inside)
    if WHO == 1 and given(targets.log_decay):
        at_earlier = total(sums, AT_EARLIER, BY_COLUMN) - total(sums, OF_COLUMN, BY_COLUMN) * factors[BETA].load(
            BY_COLUMN
        )
        pointers, inside = chunks.tokens_at(targets.log_decay, chunk, chunk.head, tiles.tokens())
        gl.store(
            pointers, row_sums(gl.where(j >= i, at_earlier[None, :], total(sums, AT_LATER, BY_COLUMN)[None, :])), inside
        )


@gluon.jit
def through_norms(grads: gl.tuple, readers: gl.tuple, sums: gl.shared_memory_descriptor, WHO: gl.constexpr) -> gl.tuple:
    """Removes from each gradient its part along the token's own q or k."""
    q, k = tiles.as_accumulator(readers[QUERY]), tiles.as_accumulator(readers[KEY])
    own = gl.sum(grads[QUERY] * q, 1), gl.sum(q * q, 1), gl.sum(grads[KEY] * k, 1), gl.sum(k * k, 1)
    roles.sync(0)
    hand_over(sums, own, WHO)
    LAYOUT: gl.constexpr = own[0].type.layout
    along_q = total(sums, 0, LAYOUT) / (total(sums, 1, LAYOUT) + chunks.NORM_EPS)
    along_k = total(sums, 2, LAYOUT) / (total(sums, 3, LAYOUT) + chunks.NORM_EPS)
    return grads[QUERY] - q * along_q[:, None], grads[KEY] - k * along_k[:, None]
