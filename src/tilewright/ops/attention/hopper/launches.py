"""Describes a call's tensors to the Hopper kernels, and launches them."""

from typing import Any

from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.attention.hopper import query_sum, tiling
from tilewright.ops.attention.hopper.backward_keys import keys_kernel
from tilewright.ops.attention.hopper.backward_queries import queries_kernel
from tilewright.ops.attention.hopper.forward_pass import forward_kernel
from tilewright.ops.attention.hopper.tiling import HopperConfig
from tilewright.ops.attention.hopper.transfers import Output, Sources
from tilewright.ops.attention.kernels import planning
from tilewright.ops.attention.kernels.passes import Gradients
from tilewright.ops.attention.kernels.scheduler import Work
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.arguments import Descriptor, without_broadcast
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    work, config = planning.work_of(plan, t, options, tiling.forward_config(plan.target, t, options))
    t = loadable(plan, t)
    sources = Sources(
        query_tiles(t.q, work.group, config),
        tiles(t.k, config.keys, config),
        (value_tiles(t.v, config.keys, config),),
        bias_tiles(t, config),
    )
    launch(plan, forward_kernel, t, options, work, config, sources, rows, output(out, config))
    plan.config |= {"queries": config.queries, "keys": config.keys, "stacked_heads": config.pack_gqa}
    plan.config |= {
        "consumers": config.consumers,
        "stages": (config.own_stages, config.first_stages, config.second_stages),
    }


def differentiate(plan: Plan, t: Tensors, options: Options, grads: Gradients, rows: Rows) -> None:
    atomic, apart = tiling.sums_queries_atomically(t, options), tiling.sums_keys_apart(t, options)
    loaded = loadable(plan, t)
    assert loaded.grad is not None
    if grads.q is not None and not atomic:
        work, config = planning.work_of(plan, t, options, tiling.queries_config(plan.target, t, options))
        own = (*tiles(loaded.q, 64, config), value_tiles(loaded.grad, 64, config))
        walked = tiles(loaded.k, config.keys, config), (value_tiles(loaded.v, config.keys, config),)
        sources = Sources(own, *walked, bias_tiles(loaded, config))
        launch(plan, queries_kernel, t, options, work, config, sources, rows, output(grads.q, config))
    for dk, dv in [(grads.k, None), (None, grads.v)] if apart else [(grads.k, grads.v)]:
        if dk is None and dv is None:
            continue
        config = tiling.keys_config(plan.target, t, options, dk is not None, atomic)
        work, config = planning.work_of(plan, t, options, config, grads.share)
        own = tiles(loaded.k, config.keys, config) + (
            () if dk is None else (value_tiles(loaded.v, config.keys, config),)
        )
        walked = tiles(loaded.q, config.queries, config), (value_tiles(loaded.grad, config.queries, config),)
        ahead = (planning.view(loaded.k),) + (() if dk is None else (planning.view(loaded.v),))
        total = query_sum.allocate(plan, work, config) if atomic else None
        outputs = (None if x is None else output(x, config, staged=atomic) for x in (dk, dv))
        sources = Sources(own, *walked, bias_tiles(loaded, config), ahead)
        launch(plan, keys_kernel, t, options, work, config, sources, rows, *outputs, total)
        if total is not None and grads.q is not None:
            query_sum.convert(plan, t, options, config, total, rows, grads.q)


def launch(
    plan: Plan, kernel: Any, t: Tensors, options: Options, work: Work, config: HopperConfig, *arguments: Any
) -> None:
    programs = min(work.tiles, plan.target.sms * config.resident)
    counter = None
    if in_even_rounds(t, options, work, config, programs):
        work = work._replace(together=programs // 3)
    elif planning.is_uneven(t, options) or config.in_order:
        counter = plan.counter()
    limit = {"maxnreg": 256 // config.resident} if config.resident > 1 else {}
    plan.launch(kernel, programs, work, counter, *arguments, config, **roles.LAUNCH, **limit, **planning.COMPILE)


def in_even_rounds(t: Tensors, options: Options, work: Work, config: HopperConfig, programs: int) -> bool:
    """Whether many short causal sequences can do without the counter, whose clearing and latency would show.

    With as many heads side by side as a third of the programs, a round covers three places in a sequence, and each
    program meets every place in turn, unless 3 divides their number.
    """
    only_causal = not config.by_keys and not planning.is_uneven(t, options._replace(right=None))
    blocks = cdiv(work.q_len, config.queries)
    short_and_many = blocks in (2, 4) and work.tiles >= 8 * programs and programs % 3 == 0
    return only_causal and options.right is not None and t.q_offsets is None and short_and_many


def loadable(plan: Plan, t: Tensors) -> Tensors:
    """Copy what TMA cannot read: rows that are not contiguous or not 16-byte aligned."""

    def fixed(x: Tensor | None) -> Tensor | None:
        return None if x is None else descriptors.made_describable(plan, x)

    q, k, v = (
        descriptors.made_describable(plan, x) for x in (t.q, without_broadcast(t.k, 2), without_broadcast(t.v, 2))
    )
    return t._replace(q=q, k=k, v=v, grad=fixed(t.grad), bias=fixed(tiling.bias_matrix(t)))


def described(x: Tensor, rows: int, columns: int, config: HopperConfig) -> Descriptor:
    return (
        descriptors.describe_bounded(x[0], (rows, columns))
        if config.packed
        else descriptors.describe(x, (rows, columns))
    )


def tiles(x: Tensor, rows: int, config: HopperConfig) -> tuple[Descriptor, ...]:
    return tuple(described(x, rows, columns, config) for columns in tiling.pieces(x.shape[3]))


def value_tiles(x: Tensor, rows: int, config: HopperConfig) -> Descriptor:
    return described(x, rows, config.value_size, config)


def query_tiles(q: Tensor, group: int, config: HopperConfig) -> tuple[Descriptor, ...]:
    if config.pack_gqa == 1:
        return tiles(q, 64, config)
    by_group = q.unflatten(1, (q.shape[1] // group, group))
    box = (config.pack_gqa, 64 // config.pack_gqa)
    return tuple(descriptors.describe(by_group, (*box, columns)) for columns in tiling.pieces(q.shape[3]))


def bias_tiles(t: Tensors, config: HopperConfig) -> Descriptor | None:
    """Each consumer has a pipeline of its own."""
    if t.bias is None:
        return None
    return descriptors.describe(t.bias, (config.queries, 64) if config.by_keys else (64, config.keys))


def output(x: Tensor, config: HopperConfig, staged: bool = False) -> Output:
    through_staging = (staged or config.staging > 0) and config.pack_gqa == 1 and descriptors.storable(x) and x.numel()
    return Output(planning.view(x), described(x, 64, 128 // x.element_size(), config) if through_staging else None)
