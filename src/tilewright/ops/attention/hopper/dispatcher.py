"""The warp that fetches an attention kernel's tiles, and broadcasts them to all the others.

The counter and the divisions take more than a microsecond, for which the producer would fetch nothing. So it only asks
for the next tile, a few steps ahead: tiles that were fetched any sooner would be spread less evenly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import queue, roles
from tilewright.ops.attention.hopper import transfers
from tilewright.ops.attention.kernels import scheduler
from tilewright.ops.attention.kernels.scheduler import Work, WorkTile
from tilewright.runtime.triton_compat import given

ASKED = gl.constexpr(5)  # the named barrier between the producer and this warp


@gluon.jit
def dispatch(work: Work, counter: gl.tensor, sources: gl.tuple, pipelines: gl.tuple, CONFIG: gl.constexpr) -> None:
    nth, count = 0, scheduler.tile_count(work, CONFIG)
    index = queue.fetch_tile(counter, nth, count)
    while index < count:
        sequence, head, block = scheduler.place_of(work, index, CONFIG)
        queue.broadcast(pipelines.tiles, nth, (sequence, head, block))
        if given(sources.ahead) and nth > 0:
            at = scheduler.sequence_at(work, sequence, CONFIG)
            transfers.prefetch(sources.ahead, at, head // work.group, block * CONFIG.keys, CONFIG)
        roles.sync(ASKED, 2)
        nth += 1
        index = queue.fetch_tile(counter, nth, count)
    queue.broadcast(pipelines.tiles, nth, (0, 0, -1))


@gluon.jit
def ask() -> None:
    """Asks for the next work tile. The producer calls this once during each tile."""
    roles.arrive(ASKED, 2)


@gluon.jit
def next_tile(work: Work, pipelines: gl.tuple, nth: gl.tensor, CONFIG: gl.constexpr) -> tuple[WorkTile, gl.tensor]:
    """The program's `nth` tile, and whether it exists. If not, a harmless one stands in."""
    sequence, head, block = queue.receive(pipelines.tiles, nth)
    return WorkTile(scheduler.sequence_at(work, sequence, CONFIG), head, gl.maximum(block, 0)), block >= 0
