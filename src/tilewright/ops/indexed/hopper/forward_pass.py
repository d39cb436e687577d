"""The forward pass. Beside `gathering`'s producer, the consumer is two warpgroups side by side.

Each has half of a step's scores and half of the output's channels, and the weights pass between them through shared
memory.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewright.gluon.sm80.copies import made_copyable
from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.attention.kernels.planning import COMPILE, view
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.indexed import kernels
from tilewright.ops.indexed.hopper import gathering
from tilewright.ops.indexed.hopper.gathering import SWIZZLED, produce
from tilewright.ops.indexed.kernels import HIDDEN, Work
from tilewright.ops.indexed.problem import Options, Tensors
from tilewright.runtime.arguments import Constant
from tilewright.runtime.gluon_compat import barrier
from tilewright.runtime.plan import Plan


def attend(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor] | None:
    config = gathering.config_of(t, options)
    if (stages := gathering.stages_that_fit(plan.target, t, config, config.keys)) < 2:
        return None
    out, stats = kernels.results(plan, t)
    plan.config |= {"tile": (config.rows, config.keys), "stages": stages}
    views = *(view(made_copyable(plan, x)) for x in t[:3]), view(out)
    arguments = kernels.work_of(t, options, stats), *views, config, Constant(stages)
    plan.launch(gathering_kernel, kernels.programs(t, config), *arguments, num_warps=8, **COMPILE)
    return out, stats


@gluon.jit
def gathering_kernel(
    work: Work, q: View, k: View, v: View, out: View, CONFIG: gl.constexpr, STAGES: gl.constexpr
) -> None:
    queries, stages = gathering.allocate(q.pointer.dtype.element_ty, STAGES, CONFIG)
    weights = gl.allocate_shared_memory(queries[0].dtype, [CONFIG.rows, CONFIG.keys], SWIZZLED)
    gl.warp_specialize(
        [(consume, (work, out, queries, weights, stages, CONFIG)), (produce, (work, q, k, v, queries, stages, CONFIG))],
        [4],
        [56],
    )


@gluon.jit
def consume(
    work: Work,
    out: View,
    queries: gl.tuple,
    shared_weights: gl.shared_memory_descriptor,
    stages: Pipeline,
    CONFIG: gl.constexpr,
) -> None:
    nothing, total = gathering.zeros(CONFIG.keys, CONFIG), gathering.zeros(CONFIG.value_size, CONFIG)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    tile = kernels.tile_of(work, CONFIG)
    rows, slots = gathering.indices(nothing)
    row_max = kernels.first_maximum(work, tile, rows)
    row_sums = nothing + (slots == 0).to(gl.float32)[None, :]  # added up across the warpgroups only at the end
    upcoming = kernels.keys_at(work, tile, slots)
    for step in range(gl.cdiv(work.slots, CONFIG.keys)):
        tiles = pipeline.acquire(stages, step)
        fence_async_shared()
        started = gathering.start_scores(queries, tiles, CONFIG)
        counts = upcoming[None, :] >= 0
        scores = gl.where(counts, warpgroup_mma_wait(0, deps=(started,)) * work.scale, HIDDEN)
        weights, row_max, shrink = kernels.advance(scores, row_max)
        row_sums = row_sums * shrink[:, None] + weights
        shared_weights.store(weights.to(shared_weights.dtype))
        total *= gl.convert_layout(shrink, BY_ROW, True)[:, None]
        fence_async_shared()
        barrier()
        summing = warpgroup_mma(shared_weights, tiles[0 if CONFIG.shared else len(queries)], total, is_async=True)
        upcoming = kernels.keys_at(work, tile, (step + 1) * CONFIG.keys + slots)
        total = warpgroup_mma_wait(0, deps=(summing,))
        barrier()
        pipeline.release(stages, step)
    factor = gl.convert_layout(kernels.conclude(work, tile, rows, row_max, gl.sum(row_sums, 1)), BY_ROW, True)
    gathering.write(out, work, tile, total * factor[:, None], 0)
