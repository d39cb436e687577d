"""What both passes share: their tiles, and a producer of four warps that gather the keys with `cp.async`.

Each thread arrives on a stage's `full` barrier when its copies have landed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma

from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.indexed import kernels
from tilewright.ops.indexed.kernels import Config, Work, WorkTile
from tilewright.ops.indexed.problem import Options, Tensors
from tilewright.runtime.gluon_compat import async_load

ROWS, KEYS, MOST_STAGES = 64, 64, 4
SHARED_MEMORY = 227 * 1024
BOOKKEEPING_BYTES = 2048
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # Each thread copies 16 bytes.


def config_of(t: Tensors, options: Options) -> Config:
    return kernels.config_of(t, options, ROWS, KEYS, 64)


def stages_that_fit(t: Tensors, config: Config, other_columns: int) -> int:
    """The stages that fit beside the queries and tiles of so many other columns.

    It is 0 for a call that these kernels do not take.
    """
    whole = t.q.shape[3] % 8 == 0 and t.v.shape[3] % 8 == 0 and not config.value_rest and config.value_size <= 512
    if not whole or not t.k.numel() or not t.q.numel() or t.q.shape[1] // t.k.shape[1] <= ROWS // 2:
        return 0
    head = config.head_size + config.head_rest
    free = SHARED_MEMORY - 2 * ROWS * (head + other_columns) - BOOKKEEPING_BYTES
    return min(free // (2 * KEYS * (head + (0 if config.shared else config.value_size))), MOST_STAGES)


@gluon.jit
def indices(like: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A tile's rows and its columns."""
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return rows, gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def allocate(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tuple, Pipeline]:
    """The pieces of the queries, and a pipeline of those of the keys and then of any separate values."""
    queries = (gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.head_size], SWIZZLED),)
    buffers = (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.head_size], SWIZZLED),)
    if CONFIG.head_rest:
        queries += (gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.head_rest], SWIZZLED),)
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.head_rest], SWIZZLED),)
    if not CONFIG.shared:
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.value_size], SWIZZLED),)
    return queries, Pipeline(buffers, pipeline.barriers(STAGES, 128), pipeline.barriers(STAGES, READERS))


@gluon.jit
def _columns(FIRST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, COPIES))[None, :]


@gluon.jit
def produce(work: Work, q: View, k: View, v: View, queries: gl.tuple, stages: Pipeline, CONFIG: gl.constexpr) -> None:
    """The queries land with the first step."""
    tile, rows = kernels.tile_of(work, CONFIG), gl.arange(0, CONFIG.keys, gl.SliceLayout(1, COPIES))
    for i in gl.static_range(len(queries)):
        sources, exist = kernels.of_heads(
            q, work, tile, rows[:, None], _columns(i * CONFIG.head_size, queries[i].shape[1])
        )
        async_load(queries[i], sources, exist, ".cg")
    for step in range(gl.cdiv(work.slots, CONFIG.keys)):
        keys = kernels.keys_at(work, tile, step * CONFIG.keys + rows)[:, None]
        slot = pipeline.reserve(stages, step)
        for i in gl.static_range(len(stages.buffers)):
            if i < len(queries):
                pointers, inside = kernels.of_keys(k, tile, keys, _columns(i * CONFIG.head_size, queries[i].shape[1]))
            else:
                pointers, inside = kernels.of_keys(v, tile, keys, _columns(0, CONFIG.value_size))
            async_load(stages.buffers[i].index(slot), pointers, inside, ".cg")
        async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def start_scores(queries: gl.tuple, keys: gl.tuple, like: gl.tensor) -> gl.base_value:
    started = like
    for i in gl.static_range(len(queries)):
        started = warpgroup_mma(queries[i], keys[i].permute((1, 0)), started, use_acc=i > 0, is_async=True)
    return started


@gluon.jit
def write(out: View, work: Work, tile: WorkTile, values: gl.tensor, FIRST: gl.constexpr) -> None:
    heads, channels = indices(values)
    pointers, inside = kernels.of_heads(out, work, tile, heads[:, None], FIRST + channels[None, :])
    gl.store(pointers, values.to(out.pointer.dtype.element_ty), inside)
