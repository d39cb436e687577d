"""The loader's side of the attention kernels: choosing tiles, and fetching what they own and walk over."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import walk
from tilewright.ops.attention.hopper import statistics, transfers
from tilewright.ops.attention.hopper.transfers import Rings, Sources
from tilewright.ops.attention.job import Job, Tile
from tilewright.ops.attention.softmax import Rows
from tilewright.sm90 import queue, ring

LOOK_AHEAD = gl.constexpr(3)  # steps: enough to hide the counter's and Q's latency, too few to upset the balance


@gluon.jit
def open_tile(job: Job, rings: Rings, turn: gl.tensor, index: gl.tensor, F: gl.constexpr) -> tuple[Tile, gl.tensor]:
    """Announce the `index`-th tile, and say whether it exists. If not, a harmless one stands in."""
    exists = index < jobs.tile_count(job, F)
    sequence, head, block = 0, 0, 0
    if exists:
        sequence, head, block = jobs.place_of(job, index, F)
    queue.announce(rings.tiles, turn, (sequence, head, gl.where(exists, block, -1)))
    return Tile(jobs.sequence_at(job, sequence, F), head, block), exists


@gluon.jit
def next_tile(job: Job, rings: Rings, turn: gl.tensor, F: gl.constexpr) -> tuple[Tile, gl.tensor]:
    """The same, for a consumer."""
    sequence, head, block = queue.listen(rings.tiles, turn)
    return Tile(jobs.sequence_at(job, sequence, F), head, gl.maximum(block, 0)), block >= 0


@gluon.jit
def fetch_queries(
    job: Job, sources: Sources, rings: Rings, turn: gl.tensor, tile: Tile, exists: gl.tensor, F: gl.constexpr
) -> None:
    if exists:
        for who in gl.static_range(F.consumers):
            query = tile.block * (F.queries // F.stacked_heads) + 64 * who
            places = transfers.places(sources.own, len(sources.first), job, tile.sequence, tile.head, query, False, F)
            ring.fetch(rings.own[who], turn, sources.own, places)


@gluon.jit
def load_by_queries(job: Job, counter: gl.tensor, sources: Sources, rings: Rings, F: gl.constexpr) -> None:
    """Every tile takes at least one step, which is masked and loads only zeros if the tile sees nothing."""
    index, turn, step = gl.program_id(0), 0, 0
    tile, exists = open_tile(job, rings, turn, index, F)
    fetch_queries(job, sources, rings, turn, tile, exists, F)
    while exists:
        path, key_head, upcoming = walk.walk_of(job, tile, F), tile.head // job.group, tile
        turn += 1
        for i in range(gl.maximum(path.steps, 1)):
            _head, block, _masked = walk.visit(job, tile, path, i, F)
            key = gl.where(path.steps > 0, block * F.keys, tile.sequence.k_len)
            ring.fetch(
                rings.first,
                step,
                sources.first,
                transfers.places(sources.first, len(sources.first), job, tile.sequence, key_head, key, True, F),
            )
            transfers.fetch_bias(
                sources, rings, step, tile.sequence, tile.head, tile.block * F.queries, block * F.keys, F
            )
            ring.fetch(
                rings.second,
                step,
                sources.second,
                transfers.places(sources.second, 1, job, tile.sequence, key_head, key, True, F),
            )
            step += 1
            if i == gl.maximum(path.steps - LOOK_AHEAD, 0):
                index = queue.draw(counter, index)
                upcoming, exists = open_tile(job, rings, turn, index, F)
                if F.own_stages > 1:
                    fetch_queries(job, sources, rings, turn, upcoming, exists, F)
        tile = upcoming
        if F.own_stages == 1:
            fetch_queries(job, sources, rings, turn, tile, exists, F)


@gluon.jit
def load_by_keys(
    job: Job,
    counter: gl.tensor,
    sources: Sources,
    rings: Rings,
    planes: gl.shared_memory_descriptor,
    rows: Rows,
    F: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = len(sources.first)
    index, turn, owned, step = queue.draw_in_order(counter) if F.in_order else gl.program_id(0), 0, 0, 0
    tile, exists = open_tile(job, rings, turn, index, F)
    while exists:
        path, sequence, key = walk.walk_of(job, tile, F), tile.sequence, tile.block * F.keys
        for i in range(path.steps):
            head, block, _masked = walk.visit(job, tile, path, i, F)
            query = block * F.queries
            if F.planes > statistics.START:
                statistics.store_limits(planes, rings.first, step, job, sequence, query, F)
            q = transfers.places(sources.first, PIECES, job, sequence, head, query, False, F)
            ring.fetch(rings.first, step, sources.first, q)
            statistics.copy(planes, rings.first, step, job, rows, sequence, head, query, F)
            incoming = transfers.places(sources.second, 1, job, sequence, head, query, False, F)
            ring.fetch(rings.second, step, sources.second, incoming)
            transfers.fetch_bias(sources, rings, step, sequence, head, query, key, F)
            if i == 0:  # after the first queries, which need not wait for the last tile's keys to be given up
                own = transfers.places(sources.own, PIECES, job, sequence, tile.head // job.group, key, True, F)
                ring.fetch(rings.own, owned, sources.own, own)
                owned += 1
            step += 1
        index, turn = queue.draw_in_order(counter) if F.in_order else queue.draw(counter, index), turn + 1
        tile, exists = open_tile(job, rings, turn, index, F)
        transfers.prefetch(sources.ahead, tile.sequence, tile.head // job.group, tile.block * F.keys, F)
