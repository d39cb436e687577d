"""The two serial loops. Beside the producer, each consumer keeps 64 rows of the transposed state in its registers.

Consumers never wait for each other. Tiles of values are transposed as they pass between shared memory and registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline, roles
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import drain_stores
from tilewright.gluon.warp import pinned
from tilewright.ops.common import sequences
from tilewright.ops.common.sequences import Sequence, Sequences
from tilewright.ops.recurrent.hopper import tiles
from tilewright.ops.recurrent.hopper.tiles import SIDE, by_column, finish, start, transposed
from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import KEY, QUERY, WRITER, Chunk, StateBlock
from tilewright.runtime.arguments import Strided
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Int, SharedTile, TensorMap

PRODUCER_REGISTERS = gl.constexpr(40)


class Sources(NamedTuple):
    q: TensorMap | None  # Without it, the forward loop only keeps its states and E.
    k: TensorMap
    incoming: TensorMap  # V, or the gradient of O.
    matrices: TensorMap
    factors: TensorMap


class Targets(NamedTuple):
    outgoing: TensorMap | None  # O, or E if the states are kept, or the gradient of V.
    states: TensorMap | None
    first: Strided | None  # The state, or its gradient, at the loop's start
    last: Strided | None  # and at its end.


class Work(NamedTuple):
    sequence: Sequence
    head: Int
    block: Int  # The first consumer's block of the values' channels.


class Stage(NamedTuple):
    """What a consumer has of a chunk. Without the delta rule or without q, the matching tiles are not to be read."""

    factors: tuple[SharedTile, ...]
    incoming: SharedTile
    k: SharedTile
    t: SharedTile
    q: SharedTile
    p: SharedTile


@gluon.jit
def scan_kernel(
    batch: Sequences,
    order: gl.tensor,
    sources: Sources,
    through: gl.tensor,
    targets: Targets,
    BACK: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The backward loop is launched after the forward one but needs nothing of it, so the two share the GPU."""
    stages = pipeline.allocate(sources_of(sources, CONSUMERS, CONFIG), STAGES, CONSUMERS)
    outgoing = pipeline.buffer_for(sources.incoming, CONSUMERS)
    states = pipeline.buffer_for(targets.states, CONSUMERS) if given(targets.states) else outgoing
    if not BACK:
        roles.follow_previous_kernel()
    PARTS: gl.constexpr = CONFIG.value_blocks // CONSUMERS
    number, head = gl.program_id(0) // (PARTS * CONFIG.heads), gl.program_id(0) // PARTS % CONFIG.heads
    if given(order):
        number = gl.load(order + number)
    work = Work(sequences.numbered(batch, number, SIDE), head, gl.program_id(0) % PARTS * CONSUMERS)
    roles.specialize(
        (consume, (batch, work, through, targets, stages, (outgoing, states), BACK, CONSUMERS, CONFIG)),
        CONSUMERS,
        [(produce, (batch, work, sources, stages, BACK, CONSUMERS, CONFIG))],
        PRODUCER_REGISTERS,
    )
    if BACK:
        roles.follow_previous_kernel()


@gluon.jit
def sources_of(sources: Sources, CONSUMERS: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The tiles of a stage, in the order that `coordinates_of` and `stage_of` have too."""
    found = (sources.factors, sources.factors, sources.factors)
    for _ in gl.static_range(CONSUMERS):
        found += (sources.incoming,)
    found += (sources.k,)
    if CONFIG.readers == 2:
        found += (sources.matrices,)
    if given(sources.q):
        found += (sources.q, sources.matrices)
    return found


@gluon.jit
def coordinates_of(
    batch: Sequences, work: Work, chunk: Chunk, CONSUMERS: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    found = (tiles.factors_at(chunk, QUERY), tiles.factors_at(chunk, KEY), tiles.factors_at(chunk, WRITER))
    for who in gl.static_range(CONSUMERS):
        found += (tiles.loaded_at(batch, chunk, chunk.head, (work.block + who) * SIDE),)
    of_keys = tiles.loaded_at(batch, chunk, chunk.key_head, 0)
    found += (of_keys,)
    if CONFIG.readers == 2:
        found += (tiles.entry_at(chunk, KEY, CONFIG.readers),)
    return found + (of_keys, tiles.entry_at(chunk, QUERY, CONFIG.readers))


@gluon.jit
def stage_of(held: gl.tuple, WHO: gl.constexpr, CONSUMERS: gl.constexpr, CONFIG: gl.constexpr) -> Stage:
    K: gl.constexpr = 3 + CONSUMERS
    LAST: gl.constexpr = len(held) - 1
    return Stage(
        (held[0], held[1], held[2]), held[3 + WHO], held[K], held[K + CONFIG.readers - 1], held[LAST - 1], held[LAST]
    )


@gluon.jit
def chunk_at(work: Work, step: gl.tensor, BACK: gl.constexpr, CONFIG: gl.constexpr) -> Chunk:
    place = gl.cdiv(work.sequence.length, SIDE) - 1 - step if BACK else step
    return chunks.chunk_of(work.sequence, place, work.head, CONFIG)


@gluon.jit
def produce(
    batch: Sequences,
    work: Work,
    sources: Sources,
    stages: Pipeline,
    BACK: gl.constexpr,
    CONSUMERS: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    for step in range(gl.cdiv(work.sequence.length, SIDE)):
        coordinates = coordinates_of(batch, work, chunk_at(work, step, BACK, CONFIG), CONSUMERS, CONFIG)
        pipeline.fetch(stages, step, sources_of(sources, CONSUMERS, CONFIG), coordinates)


@gluon.jit
def consume(
    batch: Sequences,
    work: Work,
    through: gl.tensor,
    targets: Targets,
    stages: Pipeline,
    staging: gl.tuple,
    BACK: gl.constexpr,
    CONSUMERS: gl.constexpr,
    CONFIG: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    block = work.block + WHO
    channels = StateBlock(
        block * SIDE + layouts.row_indices(SIDE, CONFIG.key_span), layouts.column_indices(CONFIG.key_span)
    )
    state = layouts.zeros(SIDE, CONFIG.key_span)
    if given(targets.first):
        pointers, inside = chunks.state_at(targets.first, work.sequence, work.head, channels, CONFIG)
        state = gl.load(pointers, inside, other=0.0)
    for step in range(gl.cdiv(work.sequence.length, SIDE)):
        chunk = chunk_at(work, step, BACK, CONFIG)
        decay = gl.load(through + chunk.entry)
        stage = stage_of(pipeline.acquire(stages, step), WHO, CONSUMERS, CONFIG)
        rounded = state.to(stage.k.dtype)
        HAS_OUT: gl.constexpr = not given(targets.states)
        if BACK or CONFIG.readers == 2:
            by_keys = start(rounded, transposed(stage.k))
        if HAS_OUT:
            by_queries = start(rounded, transposed(stage.q))
        drain_stores()
        barrier()
        if given(targets.states):
            at = tiles.entry_at(chunk, block, CONFIG.value_blocks)
            tiles.send(targets.states, at, rounded, staging[1].index(WHO))
        incoming = tiles.as_accumulator(transposed(stage.incoming))
        if BACK:
            summing, outgoing = step_back(stage, finish(by_keys), state * decay, incoming, CONFIG)
        else:
            outgoing = incoming
            if CONFIG.readers == 2:
                outgoing = finish(
                    start(incoming - finish(by_keys) * by_column(stage.factors[KEY]), transposed(stage.t))
                )
            written = outgoing * by_column(stage.factors[WRITER])
            if HAS_OUT:
                read = finish(by_queries) * by_column(stage.factors[QUERY])
                out = start(outgoing, transposed(stage.p), read)
            summing = start(written, stage.k, pinned(state) * decay)
            if HAS_OUT:
                outgoing = finish(out, 1)
        if given(targets.outgoing):
            at = tiles.stored_at(batch, chunk, chunk.head, block * SIDE)
            tiles.send_transposed(targets.outgoing, at, outgoing, staging[0].index(WHO))
        state = finish(summing)
        pipeline.release_after_loads(stages, step)
    if given(targets.last):
        pointers, inside = chunks.state_at(targets.last, work.sequence, work.head, channels, CONFIG)
        gl.store(pointers, state, inside)
    drain_stores()


@gluon.jit
def step_back(
    stage: Stage, by_keys: gl.tensor, state_grad: gl.tensor, out_grad: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    """The state's gradient, which is still being summed, and that of V."""
    grad = start(out_grad, stage.p, by_keys * by_column(stage.factors[WRITER]))
    summing = start(out_grad * by_column(stage.factors[QUERY]), stage.q, state_grad)
    grad = finish(grad, 1)
    if CONFIG.readers == 2:
        grad, state_grad = warpgroup_mma_wait(0, deps=(start(grad, stage.t), summing))
        summing = start(grad * -by_column(stage.factors[KEY]), stage.k, state_grad)
    return summing, grad
