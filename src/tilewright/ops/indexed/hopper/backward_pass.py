"""The backward pass. Beside `gathering`'s producer, the consumer is two warpgroups side by side.

A step is S = Q K^T and dP = dO V^T, then dQ += dS K, which stays in registers and gives the keys back. While the next
are gathered, dK = dS^T Q and dV = P^T dO are made in chunks, each added to float32 sums under the next one's product.
Those atomics bound the kernel. Each takes 16 bytes, so the sums' columns lie in the order of the threads.

Shared memory at head size 576: 72 KB each for Q and one stage of K, 64 KB for dO, and 16 KB for P and dS.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewright.gluon.sm80.copies import made_copyable
from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.gluon.warp import uniform
from tilewright.ops.attention.kernels.planning import COMPILE, allocate_like, optional_view, view
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.common import remainder
from tilewright.ops.common.elements import LOG2_E
from tilewright.ops.indexed import kernels
from tilewright.ops.indexed.hopper import gathering
from tilewright.ops.indexed.hopper.gathering import SWIZZLED, produce
from tilewright.ops.indexed.kernels import HIDDEN, Work, WorkTile
from tilewright.ops.indexed.problem import Backward, Options, Tensors
from tilewright.runtime.arguments import Constant, Strided, optional
from tilewright.runtime.gluon_compat import anew, barrier
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Pointer, SharedTile

CHUNK = gl.constexpr(64)  # A chunk has this many channels.
IN_FOURS = gl.constexpr(  # a chunk with 16 adjacent bytes in each thread, and a cache line in each eight
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [1, 0]],
        [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [0, 32]],
        [],
        [64, 64],
    )
)


class Gradients(NamedTuple):
    out: View
    remainder: View | None
    grad: View
    lse_grad: Strided | None
    deltas: Pointer
    q: View
    k: View  # these two are the float32 sums
    v: View


class Tiles(NamedTuple):
    queries: Sequence[SharedTile]
    grad: SharedTile
    weights: SharedTile
    score_grad: SharedTile


def stage_count(t: Tensors, options: Options) -> int:
    """0 for a call that this kernel does not take."""
    config = gathering.config_of(t, options)
    if options.deterministic or config.head_rest > 64 or t.q.shape[3] % 16 or t.v.shape[3] % 16:
        return 0
    return max(gathering.stages_that_fit(t, config, config.value_size + 2 * config.keys), 0)


def backward(plan: Plan, b: Backward, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t = b.inputs
    config = gathering.config_of(t, options)
    stages = stage_count(t, options)
    dq = allocate_like(plan, t.q, t.q.dtype)
    delta = plan.empty(t.q.shape[:3], torch.float32)
    sums = [plan.zeros(x.shape, torch.float32) for x in (t.k, t.v)]
    q, k, v, out, grad = (view(made_copyable(plan, x)) for x in (t.q, t.k, t.v, b.out, b.grad))
    accs = (view(x)._replace(width=Constant(x.shape[3])) for x in sums)
    gradients = Gradients(out, optional_view(b.remainder), grad, optional(b.lse_grad), delta, view(dq), *accs)
    arguments = kernels.work_of(t, options, b.stats), q, k, v, gradients, config, Constant(stages)
    plan.launch(scattering_kernel, kernels.programs(t, config), *arguments, num_warps=8, **COMPILE)
    dk, dv = (plan.empty(x.shape, x.dtype) for x in (t.k, t.v))
    for result, total in zip((dk, dv), sums, strict=True):
        plan.call(_copy_in_order, result, total)
    return dq, dk, dv, delta


def _copy_in_order(out: Tensor, total: Tensor) -> None:
    out.view(-1, 2, 4, 2).copy_(total.view(-1, 4, 2, 2).transpose(1, 2))


@gluon.constexpr_function
def side_by_side(columns: int) -> Any:
    """An accumulator of which each of two warpgroups has half of the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return gl.zeros([CONFIG.rows, COLUMNS], gl.float32, side_by_side(COLUMNS))


@gluon.jit
def scattering_kernel(
    work: Work, q: View, k: View, v: View, grads: Gradients, CONFIG: gl.constexpr, STAGES: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = q.pointer.dtype.element_ty
    queries, stages = gathering.allocate(DTYPE, STAGES, 1, CONFIG)
    tiles = Tiles(
        queries,
        gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.value_size], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.keys], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [CONFIG.rows, CONFIG.keys], SWIZZLED),
    )
    gl.warp_specialize(
        [(consume, (work, grads, tiles, stages, CONFIG)), (produce, (work, q, k, v, queries, stages, CONFIG))],
        [4],
        [40],
    )


@gluon.jit
def consume(work: Work, grads: Gradients, own: Tiles, stages: Pipeline, CONFIG: gl.constexpr) -> None:
    tile = kernels.tile_of(work, CONFIG)
    nothing = zeros(CONFIG.keys, CONFIG)
    rows, slots = gathering.indices(nothing)
    delta = gl.convert_layout(stage_gradient(work, grads, tile, own.grad, CONFIG), rows.type.layout)
    row_max, log_sum, delta = kernels.load_statistics(work, tile, rows, delta, grads.lse_grad, grads.deltas)
    accs = (zeros(CONFIG.head_size, CONFIG),)
    if CONFIG.head_rest:
        accs += (zeros(CONFIG.head_rest, CONFIG),)
    for step in range(gl.cdiv(work.slots, CONFIG.keys)):
        counts = kernels.keys_at(work, tile, step * CONFIG.keys + slots)[None, :] >= 0
        keys, zero = pipeline.acquire(stages, step), uniform(step) >> 31
        tiles = Tiles(
            [anew(x, zero) for x in own.queries],
            anew(own.grad, zero),
            anew(own.weights, zero),
            anew(own.score_grad, zero),
        )
        fence_async_shared()
        barrier()
        scoring = gathering.start_scores(tiles.queries, keys, nothing)
        weighing = gathering.start_scores((tiles.grad,), (keys[0 if CONFIG.shared else len(accs)],), nothing)
        scores = gl.where(counts, warpgroup_mma_wait(1, deps=(scoring,)) * work.scale, HIDDEN)
        weights = gl.exp2((scores - row_max[:, None] - log_sum[:, None]) * LOG2_E)
        score_grad = weights * (warpgroup_mma_wait(0, deps=(weighing,)) - delta[:, None]) * work.scale
        tiles.weights.store(weights.to(tiles.grad.dtype))
        tiles.score_grad.store(score_grad.to(tiles.grad.dtype))
        fence_async_shared()
        barrier()
        summing, chosen = (), kernels.keys_at(work, tile, step * CONFIG.keys + rows)
        for i in gl.static_range(len(accs)):
            summing += (warpgroup_mma(tiles.score_grad, keys[i], accs[i], is_async=True),)
        accs = [warpgroup_mma_wait(0, deps=(acc,)) for acc in summing]
        barrier()
        pipeline.release(stages, step)
        for i in gl.static_range(len(accs)):
            scatter(grads.k, tile, chosen, tiles.score_grad, tiles.queries[i], i * CONFIG.head_size, CONFIG)
        scatter(grads.v, tile, chosen, tiles.weights, tiles.grad, 0, CONFIG)
    for i in gl.static_range(len(accs)):
        gathering.write(grads.q, work, tile, accs[i], i * CONFIG.head_size)


@gluon.jit
def stage_gradient(
    work: Work, grads: Gradients, tile: WorkTile, staged: gl.shared_memory_descriptor, CONFIG: gl.constexpr
) -> gl.tensor:
    """Brings dO into shared memory, and returns each row's dO . O."""
    products = gl.zeros([CONFIG.rows, 64], gl.float32, gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
    rows, columns = gathering.indices(products)
    for first in gl.static_range(0, CONFIG.value_size, 64):
        pointers, inside = kernels.of_heads(grads.grad, work, tile, rows[:, None], first + columns[None, :])
        incoming = gl.load(pointers, inside, other=0.0)
        pointers, inside = kernels.of_heads(grads.out, work, tile, rows[:, None], first + columns[None, :])
        out = gl.load(pointers, inside, other=0.0)
        if given(grads.remainder):
            pointers, inside = kernels.of_heads(grads.remainder, work, tile, rows[:, None], first + columns[None, :])
            out = remainder.restore(out, gl.load(pointers, inside, other=0))
        products += incoming.to(gl.float32) * out.to(gl.float32)
        staged.slice(first, 64, dim=1).store(incoming)
    return gl.sum(products, 1)


@gluon.jit
def scatter(
    sums: View,
    tile: WorkTile,
    keys: gl.tensor,
    left: gl.shared_memory_descriptor,
    right: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Adds `left.T @ right` to the `keys`' rows of the sums, from column `FIRST` on."""
    COLUMNS: gl.constexpr = right.shape[1]
    nothing, by_key = zeros(CHUNK, CONFIG), left.permute((1, 0))
    started = warpgroup_mma(by_key, right.slice(0, CHUNK, dim=1), nothing, use_acc=False, is_async=True)
    own = gl.convert_layout(keys, gl.SliceLayout(1, IN_FOURS))[:, None]
    columns = FIRST + gl.arange(0, CHUNK, gl.SliceLayout(0, IN_FOURS))[None, :]
    for at in gl.static_range(0, COLUMNS, CHUNK):
        chunk = warpgroup_mma_wait(0, deps=(started,))
        if at + CHUNK < COLUMNS:
            upcoming = right.slice(at + CHUNK, CHUNK, dim=1)
            started = warpgroup_mma(by_key, upcoming, nothing, use_acc=False, is_async=True)
        chunk = chunk.reshape([CONFIG.keys, CHUNK // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).reshape([CONFIG.keys, CHUNK])
        chunk = gl.convert_layout(chunk, IN_FOURS)
        pointers, inside = kernels.of_keys(sums, tile, own, columns + at)
        gl.atomic_add(pointers, chunk, inside, sem="relaxed")
