"""The two serial loops. A producer loads the chunks, and one warpgroup keeps 64 rows of the transposed state in its
registers. Tiles of values are transposed as they pass between shared memory and registers.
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
from tilewright.runtime.types import Int, TensorMap

STAGES, PRODUCER_REGISTERS = gl.constexpr(3), gl.constexpr(40)
# A stage has each role's factors, and then these tiles. T comes only with the delta rule, and q and P are the last two.
INCOMING, K, T = (gl.constexpr(index) for index in range(3, 6))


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
    batch: Sequences
    sequence: Sequence
    head: Int
    block: Int  # Of the values' channels.


@gluon.jit
def scan_kernel(
    batch: Sequences,
    order: gl.tensor,
    sources: Sources,
    through: gl.tensor,
    targets: Targets,
    BACK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The backward loop is launched after the forward one but needs nothing of it, so the two share the GPU."""
    stages = pipeline.allocate(stage_of(sources, CONFIG), STAGES, 1)
    outgoing = pipeline.buffer_for(sources.incoming, 1).index(0)
    states = pipeline.buffer_for(targets.states, 1).index(0) if given(targets.states) else outgoing
    if not BACK:
        roles.follow_previous_kernel()
    block, rest = gl.program_id(0) % CONFIG.value_blocks, gl.program_id(0) // CONFIG.value_blocks
    number = rest // CONFIG.heads
    if given(order):
        number = gl.load(order + number)
    work = Work(batch, sequences.numbered(batch, number, SIDE), rest % CONFIG.heads, block)
    gl.warp_specialize(
        [
            (consume, (work, through, targets, stages, (outgoing, states), BACK, CONFIG)),
            (produce, (work, sources, stages, BACK, CONFIG)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
    if BACK:  # The next kernel waits only for this one.
        roles.follow_previous_kernel()


@gluon.jit
def stage_of(sources: Sources, CONFIG: gl.constexpr) -> gl.tuple:
    found = sources.factors, sources.factors, sources.factors, sources.incoming, sources.k
    if CONFIG.readers == 2:
        found += (sources.matrices,)
    if given(sources.q):
        found += (sources.q, sources.matrices)
    return found


@gluon.jit
def chunk_at(work: Work, step: gl.tensor, BACK: gl.constexpr, CONFIG: gl.constexpr) -> Chunk:
    place = gl.cdiv(work.sequence.length, SIDE) - 1 - step if BACK else step
    return chunks.chunk_of(work.sequence, place, work.head, CONFIG)


@gluon.jit
def produce(work: Work, sources: Sources, stages: Pipeline, BACK: gl.constexpr, CONFIG: gl.constexpr) -> None:
    for step in range(gl.cdiv(work.sequence.length, SIDE)):
        chunk = chunk_at(work, step, BACK, CONFIG)
        of_keys = tiles.loaded_at(work.batch, chunk, chunk.key_head, 0)
        at = tiles.factors_at(chunk, QUERY), tiles.factors_at(chunk, KEY), tiles.factors_at(chunk, WRITER)
        at += (tiles.loaded_at(work.batch, chunk, chunk.head, work.block * SIDE), of_keys)
        if CONFIG.readers == 2:
            at += (tiles.entry_at(chunk, KEY, CONFIG.readers),)
        at += (of_keys, tiles.entry_at(chunk, QUERY, CONFIG.readers))
        pipeline.fetch(stages, step, stage_of(sources, CONFIG), at)


@gluon.jit
def consume(
    work: Work,
    through: gl.tensor,
    targets: Targets,
    stages: Pipeline,
    staging: gl.tuple,
    BACK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    rows = work.block * SIDE + layouts.row_indices(SIDE, CONFIG.key_span)
    channels, state = StateBlock(rows, layouts.column_indices(CONFIG.key_span)), layouts.zeros(SIDE, CONFIG.key_span)
    if given(targets.first):
        pointers, inside = chunks.state_at(targets.first, work.sequence, work.head, channels, CONFIG)
        state = gl.load(pointers, inside, other=0.0)
    for step in range(gl.cdiv(work.sequence.length, SIDE)):
        chunk = chunk_at(work, step, BACK, CONFIG)
        decay = gl.load(through + chunk.entry)
        stage = pipeline.acquire(stages, step)
        rounded, reads = state.to(stage[K].dtype), ()
        if BACK or CONFIG.readers == 2:
            reads += (start(rounded, transposed(stage[K])),)
        if not given(targets.states):
            reads += (start(rounded, transposed(stage[len(stage) - 2])),)
        drain_stores()
        barrier()
        if given(targets.states):
            tiles.send(targets.states, tiles.entry_at(chunk, work.block, CONFIG.value_blocks), rounded, staging[1])
        incoming = tiles.as_accumulator(transposed(stage[INCOMING]))
        if BACK:
            summing, outgoing = step_back(stage, finish(reads[0]), state * decay, incoming, CONFIG)
        else:
            summing, outgoing = step_forth(stage, reads, state, decay, incoming, CONFIG)
        if given(targets.outgoing):
            at = tiles.stored_at(work.batch, chunk, chunk.head, work.block * SIDE)
            tiles.send_transposed(targets.outgoing, at, outgoing, staging[0])
        state = finish(summing)
        pipeline.release_after_loads(stages, step)
    if given(targets.last):
        pointers, inside = chunks.state_at(targets.last, work.sequence, work.head, channels, CONFIG)
        gl.store(pointers, state, inside)
    drain_stores()


@gluon.jit
def step_forth(
    stage: gl.tuple, reads: gl.tuple, state: gl.tensor, decay: gl.tensor, v: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    """The next state, which is still being summed, and O. If the queries have not read the state, E stands for O."""
    errors = v
    if CONFIG.readers == 2:
        errors = finish(start(v - finish(reads[0]) * by_column(stage[KEY]), transposed(stage[T])))
    written = errors * by_column(stage[WRITER])
    if len(reads) == CONFIG.readers:
        read = finish(reads[len(reads) - 1]) * by_column(stage[QUERY])
        out = start(errors, transposed(stage[len(stage) - 1]), read)
        return start(written, stage[K], pinned(state) * decay), finish(out, 1)
    else:
        return start(written, stage[K], pinned(state) * decay), errors


@gluon.jit
def step_back(
    stage: gl.tuple, by_writer: gl.tensor, state_grad: gl.tensor, out_grad: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    """The state's gradient, which is still being summed, and that of V."""
    q, p = stage[len(stage) - 2], stage[len(stage) - 1]
    grad = start(out_grad, p, by_writer * by_column(stage[WRITER]))
    summing = start(out_grad * by_column(stage[QUERY]), q, state_grad)
    grad = finish(grad, 1)
    if CONFIG.readers == 2:
        grad, state_grad = warpgroup_mma_wait(0, deps=(start(grad, stage[T]), summing))
        summing = start(grad * -by_column(stage[KEY]), stage[K], state_grad)
    return summing, grad
