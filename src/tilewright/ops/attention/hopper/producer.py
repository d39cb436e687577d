"""The producer's side of the attention kernels: fetching what their tiles own and walk over."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import pipeline
from tilewright.ops.attention.hopper import dispatcher, statistics, transfers
from tilewright.ops.attention.hopper.transfers import Pipelines, Sources
from tilewright.ops.attention.kernels import walk
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows

QUERIES_AHEAD = gl.constexpr(3)  # the steps before a tile's end at which the next one's Q is fetched
ASKS_AHEAD = gl.constexpr(2)  # the steps that the dispatcher is given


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
def produce_by_queries(work: Work, sources: Sources, pipelines: Pipelines, CONFIG: gl.constexpr) -> None:
    """Every tile takes at least one step, which is masked and loads only zeros if the tile sees nothing."""
    nth, step = 0, 0
    tile, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)
    fetch_queries(work, sources, pipelines, nth, tile, exists, CONFIG)
    while exists:
        path, key_head, upcoming = walk.walk_of(work, tile, CONFIG), tile.head // work.group, tile
        nth += 1
        for i in range(gl.maximum(path.steps, 1)):
            if i == gl.maximum(path.steps - QUERIES_AHEAD - ASKS_AHEAD + 1, 0):
                dispatcher.ask()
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
            if i == gl.maximum(path.steps - QUERIES_AHEAD, 0):
                upcoming, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)
                if CONFIG.own_stages > 1:
                    fetch_queries(work, sources, pipelines, nth, upcoming, exists, CONFIG)
        tile = upcoming
        if CONFIG.own_stages == 1:
            fetch_queries(work, sources, pipelines, nth, tile, exists, CONFIG)


@gluon.jit
def produce_by_keys(
    work: Work,
    sources: Sources,
    pipelines: Pipelines,
    planes: gl.shared_memory_descriptor,
    rows: Rows,
    CONFIG: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = len(sources.first)
    nth, owned, step = 0, 0, 0
    tile, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)
    while exists:
        path, sequence, key = walk.walk_of(work, tile, CONFIG), tile.sequence, tile.block * CONFIG.keys
        if path.steps < ASKS_AHEAD:
            dispatcher.ask()
        for i in range(path.steps):
            if i == path.steps - ASKS_AHEAD:
                dispatcher.ask()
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
        tile, exists = dispatcher.next_tile(work, pipelines, nth, CONFIG)
