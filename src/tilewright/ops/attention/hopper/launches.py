"""Describes a call's tensors to the Hopper kernels, and launches them."""

from typing import Any

from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.attention.hopper import query_shares, tiling
from tilewright.ops.attention.hopper.backward_keys import keys_kernel
from tilewright.ops.attention.hopper.backward_queries import queries_kernel
from tilewright.ops.attention.hopper.forward_pass import forward_kernel
from tilewright.ops.attention.hopper.tiling import HopperConfig
from tilewright.ops.attention.hopper.transfers import Output, Sources
from tilewright.ops.attention.kernels import delta, planning, query_sum
from tilewright.ops.attention.kernels.passes import Gradients
from tilewright.ops.attention.kernels.scheduler import Work
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.arguments import Descriptor, without_broadcast
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    work, config = planning.work_of(plan, t, options, tiling.forward_config(plan.target, t, options), bits=True)
    t = loadable(plan, t)
    sources = Sources(
        query_tiles(t.q, work.group, config),
        tiles(t.k, config.keys, config),
        (value_tiles(t.v, config.keys, config),),
        bias_tiles(t, config),
    )
    launch(plan, forward_kernel, work, config, sources, rows, output(out, config))
    plan.config |= {"queries": config.queries, "keys": config.keys, "stacked_heads": config.pack_gqa}
    plan.config |= {
        "consumers": config.consumers,
        "stages": (config.own_stages, config.first_stages, config.second_stages),
    }


def differentiate(plan: Plan, t: Tensors, options: Options, grads: Gradients, rows: Rows) -> None:
    apart, loaded = tiling.sums_keys_apart(t, options), loadable(plan, t)
    assert loaded.grad is not None
    total, ordered = None, not tiling.takes_any_order(t, options)
    if grads.five_products:
        total = query_sum.allocate(plan, t, 64, tiling.padded(t.q.shape[3]), ordered, query_shares.as_matrix)
    delta.compute(plan, t, options, rows, None if total is None else total.to_clear)
    if grads.q is not None and total is None:
        work, config = planning.work_of(plan, t, options, tiling.queries_config(plan.target, t, options), bits=True)
        own = (*tiles(loaded.q, 64, config), value_tiles(loaded.grad, 64, config))
        walked = tiles(loaded.k, config.keys, config), (value_tiles(loaded.v, config.keys, config),)
        sources = Sources(own, *walked, bias_tiles(loaded, config))
        launch(plan, queries_kernel, work, config, sources, rows, output(grads.q, config))
    for dk, dv in [(grads.k, None), (None, grads.v)] if apart else [(grads.k, grads.v)]:
        if dk is None and dv is None:
            continue
        config = tiling.keys_config(plan.target, t, options, dk is not None, grads.five_products)
        work, config = planning.work_of(plan, t, options, config, grads.share, bits=True)
        own = tiles(loaded.k, config.keys, config) + (
            () if dk is None else (value_tiles(loaded.v, config.keys, config),)
        )
        walked = tiles(loaded.q, config.queries, config), (value_tiles(loaded.grad, config.queries, config),)
        ahead = (planning.view(loaded.k),) + (() if dk is None else (planning.view(loaded.v),))
        outputs = (None if x is None else output(x, config, staged=grads.five_products) for x in (dk, dv))
        sources = Sources(own, *walked, bias_tiles(loaded, config), ahead)
        launch(plan, keys_kernel, work, config, sources, rows, *outputs, total)
    if total is not None and grads.q is not None:
        query_sum.convert(plan, t, options, total, rows, grads.q)


def launch(plan: Plan, kernel: Any, work: Work, config: HopperConfig, *arguments: Any) -> None:
    most = plan.target.sms * config.resident
    counter = plan.counter(needed=work.tiles > most or config.in_order)
    options = roles.LAUNCH | planning.COMPILE | ({"maxnreg": 256 // config.resident} if config.resident > 1 else {})
    plan.launch(kernel, smaller(work.tiles, most), work, counter, *arguments, config, **options)


def loadable(plan: Plan, t: Tensors) -> Tensors:
    """Copy what TMA cannot read: rows that are not contiguous or not 16-byte aligned."""

    def fixed(x: Tensor | None) -> Tensor | None:
        return None if x is None else descriptors.made_describable(plan, x)

    q, k, v = (
        descriptors.made_describable(plan, x) for x in (t.q, without_broadcast(t.k, 2), without_broadcast(t.v, 2))
    )
    return t._replace(q=q, k=k, v=v, grad=fixed(t.grad), bias=fixed(planning.bias_matrix(t)))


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
    through_staging = (
        (staged or config.staging > 0)
        and config.pack_gqa == 1
        and not config.split
        and descriptors.storable(x)
        and x.numel()
    )
    return Output(planning.view(x), described(x, 64, 128 // x.element_size(), config) if through_staging else None)
