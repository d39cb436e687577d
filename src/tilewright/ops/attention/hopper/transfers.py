"""How the attention kernels' tiles get into shared memory and their results out."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import score
from tilewright.ops.attention.job import Job, Sequence, Tile
from tilewright.ops.attention.score import Block
from tilewright.sm90 import descriptors, layouts, queue, ring
from tilewright.sm90.store import store_staged


class Sources(NamedTuple):
    """Tuples of descriptors. Q and K have one for each piece of the head."""

    own: Any  # Q and then dO, or K and then V
    first: Any  # the walked side of the scores: K, or Q
    second: Any  # V, or dO
    bias: Any  # one descriptor, or None
    ahead: Any = None  # for a tile of keys, `own` again as Views


class Rings(NamedTuple):
    own: Any  # one for each consumer when they own queries
    first: Any
    second: Any
    bias: Any  # one for each consumer, if any
    tiles: Any  # the queue's announcements


class Sink(NamedTuple):
    view: Any
    tiles: Any  # a descriptor, where the copy engine can store it


@gluon.jit
def rings_each(sources: gl.tuple, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> gl.tuple:
    # Adding tuples would lose the rings' field names under Triton 3.6.
    return [ring.ring_for(sources, STAGES, 1) for _ in (0,) * CONSUMERS]


@gluon.jit
def bias_rings(sources: Sources, F: gl.constexpr) -> gl.tuple:
    if sources.bias is None:
        return gl.to_tensor(0)
    else:
        return rings_each((sources.bias,), F.bias_stages, F.consumers)


@gluon.jit
def staging_each(sink: Sink, F: gl.constexpr) -> gl.tuple:
    buffers = ()
    for _ in gl.static_range(F.consumers):
        if sink.tiles is None:
            buffers += (gl.to_tensor(0),)
        else:
            buffers += (ring.buffer_for(sink.tiles, F.staging),)
    return buffers


@gluon.jit
def rings_by_queries(sources: Sources, F: gl.constexpr) -> Rings:
    return Rings(
        rings_each(sources.own, F.own_stages, F.consumers),
        ring.ring_for(sources.first, F.first_stages, F.consumers),
        ring.ring_for(sources.second, F.second_stages, F.consumers),
        bias_rings(sources, F),
        queue.announcements(3, F.consumers),
    )


@gluon.jit
def coordinates(
    tiles: gl.base_value,
    job: Job,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    OF_KEYS: gl.constexpr,
    F: gl.constexpr,
) -> gl.tuple:
    """Rows past the sequence's end load as zeros and are not stored, whatever follows them in memory."""
    if F.packed:
        start, length = (sequence.k_start, sequence.k_len) if OF_KEYS else (sequence.q_start, sequence.q_len)
        return descriptors.bounded((gl.minimum(head, tiles.shape[2] - 1),), start + row, start + length, column)
    elif len(tiles.block_type.shape) == 5:  # stacked heads
        return sequence.index, head // job.group, head % job.group, row, gl.to_tensor(column)
    elif OF_KEYS:  # K and V may be broadcast
        return descriptors.broadcasting(tiles, sequence.index, head, row, gl.to_tensor(column))
    else:
        return sequence.index, head, row, gl.to_tensor(column)


@gluon.jit
def places(
    sources: gl.tuple,
    PIECES: gl.constexpr,
    job: Job,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    OF_KEYS: gl.constexpr,
    F: gl.constexpr,
) -> gl.tuple:
    """The coordinates for each descriptor, of which the first `PIECES` lie side by side."""
    found = ()
    for i in gl.static_range(len(sources)):
        found += (coordinates(sources[i], job, sequence, head, row, 128 * i if i < PIECES else 0, OF_KEYS, F),)
    return found


@gluon.jit
def prefetch(views: gl.tuple, sequence: Sequence, head: gl.tensor, key: gl.tensor, F: gl.constexpr) -> None:
    """Bring the next tile's keys and values as far as L2, while this tile's still hold their place in shared memory."""
    PREFETCH: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    for first in range(key, gl.minimum(key + F.keys, sequence.k_len), 32):
        keys = gl.minimum(first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), sequence.k_len - 1)
        for i in gl.static_range(len(views)):
            for column in range(0, views[i].width, 64):
                pointers, _inside = jobs.addresses(views[i], sequence, head, keys, column, True)
                gl.inline_asm_elementwise(PREFETCH, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def fetch_bias(
    sources: Sources,
    rings: Rings,
    step: gl.tensor,
    sequence: Sequence,
    head: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    F: gl.constexpr,
) -> None:
    if sources.bias is not None:
        for who in gl.static_range(F.consumers):
            row, column = (query, key + 64 * who) if F.by_keys else (query + 64 * who, key)
            place = descriptors.broadcasting(sources.bias, sequence.index, head, row, column)
            ring.fetch(rings.bias[who], step, (sources.bias,), (place,))


@gluon.jit
def take_bias(
    job: Job, rings: Rings, step: gl.tensor, block: Block, products: gl.tensor, F: gl.constexpr, WHO: gl.constexpr
) -> gl.tensor:
    """The block's bias, from the consumer's ring if it has one."""
    if F.bias_stages == 0:
        return score.bias_of(job, block)
    else:
        tile = ring.acquire(rings.bias[WHO], step)[0]
        bias = (tile.permute((1, 0)) if F.by_keys else tile).load(products.type.layout)
        ring.release_after_loads(rings.bias[WHO], step)
        return bias


@gluon.jit
def start_products(own: gl.tuple, walked: gl.tuple) -> gl.base_value:
    """Start `own @ walked.T`, summed over the pieces that `walked` has."""
    total = warpgroup_mma(
        own[0], walked[0].permute((1, 0)), layouts.zeros(64, walked[0].shape[0]), use_acc=False, is_async=True
    )
    for i in gl.static_range(1, len(walked)):
        total = warpgroup_mma(own[i], walked[i].permute((1, 0)), total, is_async=True)
    return total


@gluon.jit
def zeros_for(pieces: gl.tuple) -> gl.tuple:
    """An accumulator for each descriptor's columns."""
    totals = ()
    for i in gl.static_range(len(pieces)):
        totals += (layouts.zeros(64, pieces[i].block_type.shape[-1]),)
    return totals


@gluon.jit
def start_sums(left: gl.tensor, pieces: gl.tuple, totals: gl.tuple) -> tuple[gl.tuple, gl.tuple]:
    """Start `totals += left @ pieces`. Also returns the operands, whose registers are in use until the wait."""
    started, operands = (), ()
    for i in gl.static_range(len(totals)):
        operands += (layouts.as_operand(left, pieces[i].dtype, pieces[i].shape[1]),)
        started += (warpgroup_mma(operands[i], pieces[i], totals[i], is_async=True),)
    return started, operands


@gluon.constexpr_function
def store_count(tiles: Any, pieces: Any) -> int:
    """How many staged stores `write` makes."""
    return 0 if tiles is None else sum(piece.shape[1] for piece in pieces) // tiles.block_type.shape[-1]


@gluon.jit
def write(
    sink: Sink,
    pieces: gl.tuple,
    job: Job,
    tile: Tile,
    staging: gl.shared_memory_descriptor,
    FIRST_TURN: gl.constexpr,
    F: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
    """Store the consumer's 64 rows of a result."""
    WIDTH: gl.constexpr = 64 if sink.tiles is None else sink.tiles.block_type.shape[-1]
    chunks = ()
    for i in gl.static_range(len(pieces)):
        chunks += layouts.column_chunks(pieces[i], WIDTH)
    head = tile.head // job.share if F.shared else tile.head
    row = tile.block * (F.keys if F.by_keys else F.queries) + 64 * WHO
    heads, rows = head, row + layouts.row_indices(64, WIDTH)
    if F.stacked_heads > 1:
        heads, rows = jobs.queries_of(job, tile, layouts.row_indices(64, WIDTH), F)
    for i in gl.static_range(len(chunks)):
        if sink.tiles is None:
            jobs.store(
                sink.view, tile.sequence, heads, rows, i * WIDTH + layouts.column_indices(WIDTH), chunks[i], F.by_keys
            )
        else:
            place = coordinates(sink.tiles, job, tile.sequence, head, row, i * WIDTH, F.by_keys, F)
            store_staged(sink.tiles, place, chunks[i], staging, FIRST_TURN + i)
