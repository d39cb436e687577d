"""How the attention kernels' tiles get into shared memory and their results out."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewright.gluon.sm90 import descriptors, layouts, pipeline, queue
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.sm90.store import store_staged
from tilewright.ops.attention.kernels import scheduler, score
from tilewright.ops.attention.kernels.block import Block
from tilewright.ops.attention.kernels.scheduler import Sequence, View, Work, WorkTile
from tilewright.runtime.triton_compat import count_of
from tilewright.runtime.types import PerConsumer, TensorMap


class QueryTileSources(NamedTuple):
    """The TMA descriptors of a kernel whose tiles are queries. Q and K have one for each piece of the head."""

    q: tuple[TensorMap, ...]  # In the backward pass, dO's descriptor follows Q's.
    k: tuple[TensorMap, ...]
    v: tuple[TensorMap, ...]
    bias: TensorMap  # This is None unless the bias is a matrix.
    ahead: None = None  # Nothing is prefetched for a tile of queries.


class QueryTilePipelines(NamedTuple):
    q: PerConsumer  # Each consumer's own queries come through a pipeline of its own, and its dO with them.
    k: Pipeline
    v: Pipeline
    bias: PerConsumer
    tiles: Pipeline  # The dispatcher broadcasts the work tiles through this.


class KeyTileSources(NamedTuple):
    """What the producer loads from, in a kernel whose tiles are keys."""

    kv: tuple[TensorMap, ...]  # V's descriptor follows K's, if dK is needed.
    q: tuple[TensorMap, ...]
    do: tuple[TensorMap, ...]
    bias: TensorMap
    ahead: tuple[View, ...]  # These are K and V again, as plain addresses, for `prefetch`.


class KeyTilePipelines(NamedTuple):
    kv: Pipeline
    q: Pipeline  # Its barriers also guard the queries' statistics.
    do: Pipeline
    bias: PerConsumer  # There is one for every 64 of the tile's keys.
    tiles: Pipeline


class BiasTileSources(NamedTuple):
    """What the producer loads from, in the kernel whose tiles are parts of the bias's gradient."""

    qk: tuple[TensorMap, ...]
    do_v: tuple[TensorMap, ...]
    bias: TensorMap


class BiasTilePipelines(NamedTuple):
    pairs: Pipeline  # Q with K, and dO with V, take turns in its stages.
    bias: PerConsumer
    tiles: Pipeline


class Output(NamedTuple):
    view: View
    tiles: TensorMap  # This is None unless TMA can store the result.


@gluon.jit
def pipelines_each(sources: gl.tuple, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> gl.tuple:
    # Adding tuples would lose the pipelines' field names under Triton 3.6.
    return [pipeline.allocate(sources, STAGES, 1) for _ in (0,) * CONSUMERS]


@gluon.jit
def bias_pipelines(sources: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    if sources.bias is None:
        return gl.to_tensor(0)
    else:
        return pipelines_each(
            (sources.bias,), CONFIG.bias_stages, (CONFIG.keys if CONFIG.by_keys else CONFIG.queries) // 64
        )


@gluon.jit
def staging_for(output: Output, CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.to_tensor(0) if output.tiles is None else pipeline.buffer_for(output.tiles, CONFIG.staging)


@gluon.jit
def staging_each(output: Output, CONFIG: gl.constexpr) -> gl.tuple:
    buffers = ()
    for _ in gl.static_range(CONFIG.consumers):
        buffers += (staging_for(output, CONFIG),)
    return buffers


@gluon.jit
def pipelines_by_queries(sources: QueryTileSources, CONFIG: gl.constexpr) -> QueryTilePipelines:
    return QueryTilePipelines(
        pipelines_each(sources.q, CONFIG.q_stages, CONFIG.consumers),
        pipeline.allocate(sources.k, CONFIG.k_stages, CONFIG.consumers),
        pipeline.allocate(sources.v, CONFIG.v_stages, CONFIG.consumers),
        bias_pipelines(sources, CONFIG),
        queue.broadcast_pipeline(3, CONFIG.consumers + 1),
    )


@gluon.jit
def pipelines_by_keys(sources: KeyTileSources, RECEIVERS: gl.constexpr, CONFIG: gl.constexpr) -> KeyTilePipelines:
    return KeyTilePipelines(
        pipeline.allocate(sources.kv, CONFIG.kv_stages, CONFIG.consumers),
        pipeline.allocate(sources.q, CONFIG.q_stages, CONFIG.consumers, 1 + 32),
        pipeline.allocate(sources.do, CONFIG.do_stages, CONFIG.consumers),
        bias_pipelines(sources, CONFIG),
        queue.broadcast_pipeline(3, RECEIVERS + 1),
    )


@gluon.jit
def coordinates(
    tiles: gl.base_value,
    work: Work,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    OF_KEYS: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Rows past the sequence's end load as zeros and are not stored, whatever follows them in memory."""
    if CONFIG.packed:
        start, length = (sequence.k_start, sequence.k_len) if OF_KEYS else (sequence.q_start, sequence.q_len)
        return descriptors.bounded((gl.minimum(head, tiles.shape[2] - 1),), start + row, start + length, column)
    elif len(tiles.block_type.shape) == 5:  # Five axes mean that `pack_gqa` has put several query heads into the tile.
        return sequence.index, head // work.group, head % work.group, row, gl.to_tensor(column)
    elif OF_KEYS:  # K and V may be broadcast
        return descriptors.broadcasting(tiles, sequence.index, head, row, gl.to_tensor(column))
    else:
        return sequence.index, head, row, gl.to_tensor(column)


@gluon.jit
def places(
    sources: gl.tuple,
    PIECES: gl.constexpr,
    work: Work,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    OF_KEYS: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """The coordinates for each descriptor, of which the first `PIECES` lie side by side."""
    found = ()
    for i in gl.static_range(len(sources)):
        found += (coordinates(sources[i], work, sequence, head, row, 128 * i if i < PIECES else 0, OF_KEYS, CONFIG),)
    return found


@gluon.jit
def prefetch(views: gl.tuple, sequence: Sequence, head: gl.tensor, key: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Bring the next tile's keys and values as far as L2, while this tile's still hold their place in shared memory."""
    PREFETCH: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    for first in range(key, gl.minimum(key + CONFIG.keys, sequence.k_len), 32):
        keys = gl.minimum(first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), sequence.k_len - 1)
        for i in gl.static_range(count_of(views)):
            for column in range(0, views[i].width, 64):
                pointers, _inside = scheduler.addresses(views[i], sequence, head, keys, column, True)
                gl.inline_asm_elementwise(PREFETCH, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def fetch_bias(
    sources: gl.tuple,
    pipelines: gl.tuple,
    step: gl.tensor,
    sequence: Sequence,
    head: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    if sources.bias is not None:
        for who in gl.static_range(len(pipelines.bias)):
            row, column = (query, key + 64 * who) if CONFIG.by_keys else (query + 64 * who, key)
            place = descriptors.broadcasting(sources.bias, sequence.index, head, row, column)
            pipeline.fetch(pipelines.bias[who], step, (sources.bias,), (place,))


@gluon.jit
def take_bias(
    work: Work,
    pipelines: gl.tuple,
    step: gl.tensor,
    block: Block,
    products: gl.tensor,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> gl.tensor:
    """The block's bias, from the consumer's pipeline if it has one."""
    if CONFIG.bias_stages == 0:
        return score.bias_of(work, block)
    else:
        tile = pipeline.acquire(pipelines.bias[WARPGROUP], step)[0]
        bias = (tile.permute((1, 0)) if CONFIG.by_keys else tile).load(products.type.layout)
        pipeline.release_after_loads(pipelines.bias[WARPGROUP], step)
        return bias


@gluon.constexpr_function
def piece_count(used: int) -> int:
    """The number of pieces that make up this width. Each piece's product is one that `warpgroup_mma_wait` counts."""
    return used.bit_count()


@gluon.jit
def used_part(tiles: gl.tuple, USED: gl.constexpr) -> gl.tuple:
    """A head's tiles, as the pieces that the products take."""
    if 64 < USED and USED < 128:
        return tiles[0].slice(0, 64, dim=1), tiles[0].slice(64, USED - 64, dim=1)
    else:
        return tiles


@gluon.jit
def start_products(own: gl.tuple, walked: gl.tuple, USED: gl.constexpr) -> gl.base_value:
    """Start `own @ walked.T`, summed over the pieces that `walked` has."""
    own, walked = used_part(own, USED), used_part(walked, USED)
    acc = warpgroup_mma(
        own[0], walked[0].permute((1, 0)), layouts.zeros(64, walked[0].shape[0]), use_acc=False, is_async=True
    )
    for i in gl.static_range(1, len(walked)):
        acc = warpgroup_mma(own[i], walked[i].permute((1, 0)), acc, is_async=True)
    return acc


@gluon.jit
def zeros_for(USED: gl.constexpr) -> gl.tuple:
    """An accumulator for each piece of a head."""
    FIRST: gl.constexpr = 1 << layouts.halvings(USED, 1)
    accs = (layouts.zeros(64, FIRST),)
    if FIRST < USED:
        accs += (layouts.zeros(64, USED - FIRST),)
    return accs


@gluon.jit
def start_sums(left: gl.tensor, tiles: gl.tuple, accs: gl.tuple, USED: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """Start `totals += left @ tiles`. Also returns the operands, whose registers are in use until the wait."""
    pieces, started, operands = used_part(tiles, USED), (), ()
    for i in gl.static_range(len(accs)):
        operands += (layouts.as_operand(left, pieces[i].dtype, pieces[i].shape[1]),)
        started += (warpgroup_mma(operands[i], pieces[i], accs[i], is_async=True),)
    return started, operands


@gluon.constexpr_function
def store_count(tiles: Any, pieces: Any) -> int:
    """How many staged stores `write` makes."""
    return 0 if tiles is None else sum(-(-piece.shape[1] // tiles.block_type.shape[-1]) for piece in pieces)


@gluon.jit
def write(
    output: Output,
    pieces: gl.tuple,
    work: Work,
    tile: WorkTile,
    staging: gl.shared_memory_descriptor,
    EARLIER: gl.constexpr,
    CONFIG: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    """Store the consumer's 64 rows of a result."""
    WIDTH: gl.constexpr = 64 if output.tiles is None else output.tiles.block_type.shape[-1]
    chunks = ()
    for i in gl.static_range(len(pieces)):
        chunks += layouts.column_chunks(layouts.widened(pieces[i], WIDTH), WIDTH)
    head = tile.head // work.share if CONFIG.shared else tile.head
    row = tile.block * (CONFIG.keys if CONFIG.by_keys else CONFIG.queries) + 64 * WARPGROUP
    heads, rows = head, row + layouts.row_indices(64, WIDTH)
    if CONFIG.pack_gqa > 1:
        heads, rows = scheduler.queries_of(work, tile, layouts.row_indices(64, WIDTH), CONFIG)
    for i in gl.static_range(len(chunks)):
        if output.tiles is None:
            scheduler.store(
                output.view,
                tile.sequence,
                heads,
                rows,
                i * WIDTH + layouts.column_indices(WIDTH),
                chunks[i],
                CONFIG.by_keys,
            )
        else:
            place = coordinates(output.tiles, work, tile.sequence, head, row, i * WIDTH, CONFIG.by_keys, CONFIG)
            store_staged(output.tiles, place, chunks[i], staging, EARLIER + i)
