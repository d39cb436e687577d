"""The forward pass. Beside `gathering`'s producer are two warpgroups, each with half of the output's channels.

The leader makes all of a step's scores, since two halves would each read the queries from shared memory, which is the
bound. It hands the weights to the follower there, with a factor for each row. That is 1 unless some score has exceeded
its row's maximum by `SLACK`. A last handover has only the factors that normalise the output.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.gluon.sm80.copies import made_copyable
from tilewright.gluon.sm90 import layouts, pipeline, remainder
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.warp import any_in_warp, pinned, uniform
from tilewright.ops.attention.kernels.conditional_rescaling import by_row, by_thread
from tilewright.ops.attention.kernels.planning import COMPILE, optional_view, view
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.indexed import kernels
from tilewright.ops.indexed.hopper import gathering
from tilewright.ops.indexed.hopper.gathering import COPIES, SWIZZLED, produce
from tilewright.ops.indexed.kernels import HIDDEN, Work, WorkTile
from tilewright.ops.indexed.problem import Forward, Options, Tensors
from tilewright.runtime.arguments import Constant
from tilewright.runtime.gluon_compat import anew, barrier
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given

SLACK = gl.constexpr(5.0)


class Result(NamedTuple):
    view: View
    remainder: View | None


def stage_count(t: Tensors, options: Options) -> int:
    """0 for a call that this kernel does not take."""
    config = gathering.config_of(t, options)
    stages = gathering.stages_that_fit(t, config, config.keys)
    return stages if stages >= 2 else 0


def forward(plan: Plan, t: Tensors, options: Options) -> Forward:
    config = gathering.config_of(t, options)
    stages = stage_count(t, options)
    out, stats, dropped = kernels.begin_forward(plan, t, options)
    plan.config |= {"tile": (config.rows, config.keys), "stages": stages}
    views = *(view(made_copyable(plan, x)) for x in t[:3]), Result(view(out), optional_view(dropped))
    arguments = kernels.work_of(t, options, stats), *views, config, Constant(stages)
    plan.launch(gathering_kernel, kernels.programs(t, config), *arguments, num_warps=4, **COMPILE)
    return out, stats, dropped


@gluon.jit
def gathering_kernel(
    work: Work, q: View, k: View, v: View, out: Result, CONFIG: gl.constexpr, STAGES: gl.constexpr
) -> None:
    queries, stages = gathering.allocate(q.pointer.dtype.element_ty, STAGES, 2, CONFIG)
    weights = gl.allocate_shared_memory(queries[0].dtype, [1, CONFIG.rows, CONFIG.keys], SWIZZLED)
    factors = gl.allocate_shared_memory(gl.float32, [1, CONFIG.rows], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    handover = Pipeline((weights, factors), pipeline.barriers(1, 1), pipeline.barriers(1, 1))
    gl.warp_specialize(
        [
            (lead, (work, out, queries, stages, handover, CONFIG)),
            (follow, (work, out, stages, handover, CONFIG)),
            (produce, (work, q, k, v, queries, stages, CONFIG)),
        ],
        [4, 4],
        [192, 72],
    )


@gluon.jit
def lead(
    work: Work, out: Result, queries: gl.tuple, stages: Pipeline, handover: Pipeline, CONFIG: gl.constexpr
) -> None:
    tile, steps = kernels.tile_of(work, CONFIG), gl.cdiv(work.slots, CONFIG.keys)
    nothing, acc_o = layouts.zeros(CONFIG.rows, CONFIG.keys), layouts.zeros(CONFIG.rows, CONFIG.value_size // 2)
    rows = gathering.indices(nothing)[0]
    row_max = kernels.first_maximum(work, tile, rows)
    sums = gl.zeros_like(by_thread(nothing)) + 0.25
    hiding = hiding_at(work, tile, 0, CONFIG)
    for step in range(steps):
        tiles = pipeline.acquire(stages, step)
        fence_async_shared()
        started = gathering.start_scores([anew(x, uniform(step) >> 31) for x in queries], tiles, nothing)
        scores = gl.fma(warpgroup_mma_wait(0, deps=(started,)), work.scale, hiding)
        row_scale = gl.full_like(row_max, 1.0)
        if any_in_warp(scores > row_max[:, None] + SLACK):
            _weights, row_max, row_scale = kernels.advance(scores, row_max)
            sums, acc_o = sums * by_row(row_scale, sums), acc_o * by_row(row_scale, acc_o)
        weights = kernels.weights_of(scores, row_max)
        operand = layouts.as_operand(weights, queries[0].dtype, acc_o.shape[1])
        summing = warpgroup_mma(operand, own_values(tiles, 0, CONFIG), acc_o, is_async=True)
        hand_over(handover, step, weights.to(operand.dtype), row_scale)
        sums += by_thread(weights)
        hiding = hiding_at(work, tile, step + 1, CONFIG)
        acc_o, operand = warpgroup_mma_wait(0, deps=(summing, operand))
        pipeline.release(stages, step)
    factor = kernels.conclude(work, tile, rows, row_max, gl.convert_layout(gl.sum(sums, 1), rows.type.layout, True))
    hand_over(handover, steps, None, factor)
    write(out, work, acc_o * by_row(factor, acc_o), stages, 0, CONFIG)


@gluon.jit
def hiding_at(work: Work, tile: WorkTile, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """What to add to a step's scores to hide the keys that do not count, which arrive as zeros."""
    keys = kernels.keys_at(work, tile, layouts.columns_from(step * CONFIG.keys, CONFIG.keys))
    return pinned(gl.where(keys >= 0, 0.0, HIDDEN))


@gluon.jit
def hand_over(handover: Pipeline, step: gl.tensor, weights: gl.tensor, factors: gl.tensor) -> None:
    slot = pipeline.reserve(handover, step)
    if weights is not None:
        handover.buffers[0].index(slot).store(weights)
    handover.buffers[1].index(slot).store(factors)
    fence_async_shared()
    barrier()
    mbarrier.arrive(handover.full.index(slot))


@gluon.jit
def follow(work: Work, out: Result, stages: Pipeline, handover: Pipeline, CONFIG: gl.constexpr) -> None:
    HALF: gl.constexpr = CONFIG.value_size // 2
    acc_o, steps = layouts.zeros(CONFIG.rows, HALF), gl.cdiv(work.slots, CONFIG.keys)
    for step in range(steps):
        tiles = pipeline.acquire(stages, step)
        fence_async_shared()
        weights, factors = pipeline.acquire(handover, step)
        row_scale = factors.load(gl.SliceLayout(1, acc_o.type.layout))
        if any_in_warp(row_scale != 1):
            acc_o *= row_scale[:, None]
        summing = warpgroup_mma(weights, own_values(tiles, 1, CONFIG), acc_o, is_async=True)
        acc_o = warpgroup_mma_wait(0, deps=(summing,))
        barrier()
        pipeline.release(stages, step)
        pipeline.release(handover, step)
    factor = pipeline.acquire(handover, steps)[1].load(gl.SliceLayout(1, acc_o.type.layout))
    write(out, work, acc_o * factor[:, None], stages, 1, CONFIG)


@gluon.jit
def write(
    out: Result, work: Work, half: gl.tensor, stages: Pipeline, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Stores half of the result through its values' buffer, so that each thread stores 16 adjacent bytes."""
    staged = own_values(pipeline.peek(stages, 0), WARPGROUP, CONFIG)
    staged.store(half.to(staged.dtype))
    barrier()
    tile = kernels.tile_of(work, CONFIG)
    gathering.write(out.view, work, tile, staged.load(COPIES), WARPGROUP * half.shape[1])
    if given(out.remainder):
        dropped = remainder.of(half, staged.dtype)
        gathering.write(out.remainder, work, tile, dropped, WARPGROUP * half.shape[1])


@gluon.jit
def own_values(tiles: gl.tuple, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    HALF: gl.constexpr = CONFIG.value_size // 2
    return tiles[0 if CONFIG.shared else len(tiles) - 1].slice(WARPGROUP * HALF, HALF, dim=1)
