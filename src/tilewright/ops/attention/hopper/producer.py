"""The producer's side of the attention kernels: choosing tiles, and fetching what they own and walk over."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import pipeline, queue
from tilewright.ops.attention.hopper import statistics, transfers
from tilewright.ops.attention.hopper.transfers import Pipelines, Sources
from tilewright.ops.attention.kernels import scheduler, walk
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows

LOOK_AHEAD = gl.constexpr(3)  # steps: enough to hide the counter's and Q's latency, too few to upset the balance


@gluon.jit
def open_tile(
    work: Work, counter: gl.tensor, pipelines: Pipelines, nth: gl.tensor, CONFIG: gl.constexpr
) -> tuple[WorkTile, gl.tensor]:
    """Draw and announce the program's `nth` tile, and say whether it exists. If not, a harmless one stands in."""
    count = scheduler.tile_count(work, CONFIG)
    index = queue.draw(counter, nth, count)
    exists = index < count
    sequence, head, block = 0, 0, 0
    if exists:
        sequence, head, block = scheduler.place_of(work, index, CONFIG)
    queue.announce(pipelines.tiles, nth, (sequence, head, gl.where(exists, block, -1)))
    return WorkTile(scheduler.sequence_at(work, sequence, CONFIG), head, block), exists


@gluon.jit
def next_tile(work: Work, pipelines: Pipelines, nth: gl.tensor, CONFIG: gl.constexpr) -> tuple[WorkTile, gl.tensor]:
    """The same, for a consumer."""
    sequence, head, block = queue.listen(pipelines.tiles, nth)
    return WorkTile(scheduler.sequence_at(work, sequence, CONFIG), head, gl.maximum(block, 0)), block >= 0


@gluon.jit
def fetch_queries(
    work: Work,
    sources: Sources,
    pipelines: Pipelines,
    nth: gl.tensor,
    tile: WorkTile,
    exists: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    if exists:
        for who in gl.static_range(CONFIG.consumers):
            query = tile.block * (CONFIG.queries // CONFIG.pack_gqa) + 64 * who
            places = transfers.places(
                sources.own, len(sources.first), work, tile.sequence, tile.head, query, False, CONFIG
            )
            pipeline.fetch(pipelines.own[who], nth, sources.own, places)


@gluon.jit
def produce_by_queries(
    work: Work, counter: gl.tensor, sources: Sources, pipelines: Pipelines, CONFIG: gl.constexpr
) -> None:
    """Every tile takes at least one step, which is masked and loads only zeros if the tile sees nothing."""
    nth, step = 0, 0
    tile, exists = open_tile(work, counter, pipelines, nth, CONFIG)
    fetch_queries(work, sources, pipelines, nth, tile, exists, CONFIG)
    while exists:
        path, key_head, upcoming = walk.walk_of(work, tile, CONFIG), tile.head // work.group, tile
        nth += 1
        for i in range(gl.maximum(path.steps, 1)):
            _head, block, _masked = walk.visit(work, tile, path, i, CONFIG)
            key = gl.where(path.steps > 0, block * CONFIG.keys, tile.sequence.k_len)
            pipeline.fetch(
                pipelines.first,
                step,
                sources.first,
                transfers.places(sources.first, len(sources.first), work, tile.sequence, key_head, key, True, CONFIG),
            )
            transfers.fetch_bias(
                sources,
                pipelines,
                step,
                tile.sequence,
                tile.head,
                tile.block * CONFIG.queries,
                block * CONFIG.keys,
                CONFIG,
            )
            pipeline.fetch(
                pipelines.second,
                step,
                sources.second,
                transfers.places(sources.second, 1, work, tile.sequence, key_head, key, True, CONFIG),
            )
            step += 1
            if i == gl.maximum(path.steps - LOOK_AHEAD, 0):
                upcoming, exists = open_tile(work, counter, pipelines, nth, CONFIG)
                if CONFIG.own_stages > 1:
                    fetch_queries(work, sources, pipelines, nth, upcoming, exists, CONFIG)
        tile = upcoming
        if CONFIG.own_stages == 1:
            fetch_queries(work, sources, pipelines, nth, tile, exists, CONFIG)


@gluon.jit
def produce_by_keys(
    work: Work,
    counter: gl.tensor,
    sources: Sources,
    pipelines: Pipelines,
    planes: gl.shared_memory_descriptor,
    rows: Rows,
    CONFIG: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = len(sources.first)
    nth, owned, step = 0, 0, 0
    tile, exists = open_tile(work, counter, pipelines, nth, CONFIG)
    while exists:
        path, sequence, key = walk.walk_of(work, tile, CONFIG), tile.sequence, tile.block * CONFIG.keys
        for i in range(path.steps):
            head, block, _masked = walk.visit(work, tile, path, i, CONFIG)
            query = block * CONFIG.queries
            if CONFIG.planes > statistics.START:
                statistics.store_limits(planes, pipelines.first, step, work, sequence, query, CONFIG)
            q = transfers.places(sources.first, PIECES, work, sequence, head, query, False, CONFIG)
            pipeline.fetch(pipelines.first, step, sources.first, q)
            statistics.copy(planes, pipelines.first, step, work, rows, sequence, head, query, CONFIG)
            incoming = transfers.places(sources.second, 1, work, sequence, head, query, False, CONFIG)
            pipeline.fetch(pipelines.second, step, sources.second, incoming)
            transfers.fetch_bias(sources, pipelines, step, sequence, head, query, key, CONFIG)
            if i == 0:  # after the first queries, which need not wait for the last tile's keys to be given up
                own = transfers.places(sources.own, PIECES, work, sequence, tile.head // work.group, key, True, CONFIG)
                pipeline.fetch(pipelines.own, owned, sources.own, own)
                owned += 1
            step += 1
        nth += 1
        tile, exists = open_tile(work, counter, pipelines, nth, CONFIG)
        transfers.prefetch(sources.ahead, tile.sequence, tile.head // work.group, tile.block * CONFIG.keys, CONFIG)
