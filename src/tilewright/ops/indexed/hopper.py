"""Indexed attention's forward pass on Hopper, for groups that fill a 64-row tile. The rest is `portable`'s.

Warps
    consumer    Two warpgroups side by side. Each has half of a step's scores and half of the output's channels, and
                the weights pass between them through shared memory.
    producer    Four warps that gather the keys with `cp.async`. Each thread arrives on `full` when its copies land.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.core.checks import HALVES
from tilewright.gluon.sm80.copies import made_copyable
from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.attention.kernels.planning import COMPILE, view
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.indexed import kernels, portable
from tilewright.ops.indexed.kernels import HIDDEN, Work
from tilewright.ops.indexed.portable import backward
from tilewright.ops.indexed.problem import Options, Tensors
from tilewright.runtime.arguments import Constant
from tilewright.runtime.gluon_compat import async_load, barrier
from tilewright.runtime.plan import Plan

__all__ = ["backward", "forward", "why_not"]

ROWS, KEYS, MOST_STAGES = 64, 64, 4
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


def why_not(t: Tensors, options: Options) -> str | None:
    return None if t.q.dtype in HALVES else f"it multiplies float16 and bfloat16, not {t.q.dtype}"


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    config = kernels.config_of(t, options, ROWS, KEYS, 64)
    head = config.head_size + config.head_rest
    free = plan.target.shared_memory - 2 * ROWS * (head + KEYS) - 2048
    stages = min(free // (2 * KEYS * (head + (0 if config.shared else config.value_size))), MOST_STAGES)
    whole = t.q.shape[3] % 8 == 0 and t.v.shape[3] % 8 == 0 and not config.value_rest and config.value_size <= 512
    if stages < 2 or not whole or not t.k.numel() or not t.q.numel() or t.q.shape[1] // t.k.shape[1] <= ROWS // 2:
        return portable.forward(plan, t, options)
    out, stats = kernels.results(plan, t)
    plan.config |= {"tile": (ROWS, KEYS), "stages": stages}
    views = *(view(made_copyable(plan, x)) for x in t[:3]), view(out)
    arguments = kernels.work_of(t, options, stats), *views, config, Constant(stages)
    plan.launch(gathering_kernel, kernels.programs(t, config), *arguments, num_warps=8, **COMPILE)
    return out, stats


@gluon.constexpr_function
def _side_by_side(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def gathering_kernel(
    work: Work, q: View, k: View, v: View, out: View, CONFIG: gl.constexpr, STAGES: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = q.pointer.dtype.element_ty
    queries = (gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.head_size], SWIZZLED),)
    buffers = (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.head_size], SWIZZLED),)
    if CONFIG.head_rest:
        queries += (gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.head_rest], SWIZZLED),)
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.head_rest], SWIZZLED),)
    if not CONFIG.shared:
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, CONFIG.keys, CONFIG.value_size], SWIZZLED),)
    weights = gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.keys], SWIZZLED)
    stages = Pipeline(buffers, pipeline.barriers(STAGES, 128), pipeline.barriers(STAGES, 1))
    gl.warp_specialize(
        [(consume, (work, out, queries, weights, stages, CONFIG)), (produce, (work, q, k, v, queries, stages, CONFIG))],
        [4],
        [56],
    )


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
def consume(
    work: Work,
    out: View,
    queries: gl.tuple,
    shared_weights: gl.shared_memory_descriptor,
    stages: Pipeline,
    CONFIG: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = _side_by_side(CONFIG.keys)
    SUMS: gl.constexpr = _side_by_side(CONFIG.value_size)
    tile, rows = kernels.tile_of(work, CONFIG), gl.arange(0, CONFIG.rows, gl.SliceLayout(1, SCORES))
    slots, zeros = (
        gl.arange(0, CONFIG.keys, gl.SliceLayout(0, SCORES)),
        gl.zeros([CONFIG.rows, CONFIG.keys], gl.float32, SCORES),
    )
    row_max, total = (
        kernels.first_maximum(work, tile, rows),
        gl.zeros([CONFIG.rows, CONFIG.value_size], gl.float32, SUMS),
    )
    row_sums = zeros + (slots == 0).to(gl.float32)[None, :]  # added up across the warpgroups only at the end
    upcoming = kernels.keys_at(work, tile, slots)
    for step in range(gl.cdiv(work.slots, CONFIG.keys)):
        tiles = pipeline.acquire(stages, step)
        fence_async_shared()
        started = warpgroup_mma(queries[0], tiles[0].permute((1, 0)), zeros, use_acc=False, is_async=True)
        if CONFIG.head_rest:
            started = warpgroup_mma(queries[1], tiles[1].permute((1, 0)), started, is_async=True)
        counts = upcoming[None, :] >= 0
        scores = gl.where(counts, warpgroup_mma_wait(0, deps=(started,)) * work.scale, HIDDEN)
        weights, row_max, shrink = kernels.advance(scores, row_max)
        row_sums = row_sums * shrink[:, None] + weights
        shared_weights.store(weights.to(shared_weights.dtype))
        total *= gl.convert_layout(shrink, gl.SliceLayout(1, SUMS), True)[:, None]
        fence_async_shared()
        barrier()
        summing = warpgroup_mma(shared_weights, tiles[0 if CONFIG.shared else len(queries)], total, is_async=True)
        upcoming = kernels.keys_at(work, tile, (step + 1) * CONFIG.keys + slots)
        total = warpgroup_mma_wait(0, deps=(summing,))
        barrier()
        pipeline.release(stages, step)
    factor = gl.convert_layout(
        kernels.conclude(work, tile, rows, row_max, gl.sum(row_sums, 1)), gl.SliceLayout(1, SUMS), True
    )
    heads, channels = (
        gl.arange(0, CONFIG.rows, gl.SliceLayout(1, SUMS)),
        gl.arange(0, CONFIG.value_size, gl.SliceLayout(0, SUMS)),
    )
    pointers, inside = kernels.of_heads(out, work, tile, heads[:, None], channels[None, :])
    gl.store(pointers, (total * factor[:, None]).to(out.pointer.dtype.element_ty), inside)
