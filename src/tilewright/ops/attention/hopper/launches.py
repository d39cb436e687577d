"""Describes a call's tensors to the Hopper kernels, and launches them."""

import math
from typing import Any

from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.attention.hopper import tiling
from tilewright.ops.attention.hopper.backward_bias import bias_kernel
from tilewright.ops.attention.hopper.backward_keys import keys_kernel
from tilewright.ops.attention.hopper.backward_pair import pair_kernel
from tilewright.ops.attention.hopper.backward_queries import queries_kernel
from tilewright.ops.attention.hopper.forward_pass import forward_kernel
from tilewright.ops.attention.hopper.query_shares import LINE, as_matrix
from tilewright.ops.attention.hopper.tiling import HopperConfig
from tilewright.ops.attention.hopper.transfers import BiasTileSources, KeyTileSources, Output, QueryTileSources
from tilewright.ops.attention.kernels import broadcast_gradient, delta, planning, query_sum
from tilewright.ops.attention.kernels.passes import Destinations
from tilewright.ops.attention.kernels.query_sum import QuerySum
from tilewright.ops.attention.kernels.scheduler import Work
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.problem import Backward, Options, Tensors
from tilewright.runtime.arguments import Descriptor, without_broadcast
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    work, config = planning.work_of(plan, t, options, tiling.forward_config(plan.target, t, options), bits=True)
    t = loadable(plan, t)
    sources = QueryTileSources(
        query_tiles(t.q, work.group, config),
        tiles(t.k, config.keys, config),
        (value_tiles(t.v, config.keys, config),),
        bias_tiles(t, config),
    )
    launch(plan, forward_kernel, work, config, sources, rows, output(out, config))
    plan.config |= {"queries": config.queries, "keys": config.keys, "pack_gqa": config.pack_gqa}
    plan.config |= {
        "consumers": config.consumers,
        "stages": (config.q_stages, config.k_stages, config.v_stages),
    }


def differentiate(plan: Plan, b: Backward, options: Options, grads: Destinations, rows: Rows) -> None:
    t = b.inputs
    dq_sum = query_sum_for(plan, t, options) if grads.five_products else None
    by_queries = grads.q is not None and dq_sum is None
    inputs = delta.inputs_of(b, options) if by_queries and tiling.finds_deltas(b) else None
    if inputs is None:
        delta.compute(plan, b, options, rows, None if dq_sum is None else dq_sum.to_clear)
    loaded = loadable(plan, t)
    grad = descriptors.made_describable(plan, b.grad)
    if grads.q is not None and by_queries:
        work, config = planning.work_of(plan, t, options, tiling.queries_config(plan.target, t, options), bits=True)
        own = (*tiles(loaded.q, 64, config), value_tiles(grad, 64, config))
        walked = tiles(loaded.k, config.keys, config), (value_tiles(loaded.v, config.keys, config),)
        sources = QueryTileSources(own, *walked, bias_tiles(loaded, config))
        launch(plan, queries_kernel, work, config, sources, rows, inputs, output(grads.q, config))
    if grads.k is not None or grads.v is not None:
        config = tiling.keys_config(plan.target, t, options, grads.five_products)
        work, config = planning.work_of(plan, t, options, config, grads.share, bits=True)
        values = () if grads.k is None else (loaded.v,)
        own = (*tiles(loaded.k, config.keys, config), *(value_tiles(v, config.keys, config) for v in values))
        walked = tiles(loaded.q, config.queries, config), (value_tiles(grad, config.queries, config),)
        sources = KeyTileSources(
            own, *walked, bias_tiles(loaded, config), tuple(map(planning.view, (loaded.k, *values)))
        )
        outputs = (None if x is None else output(x, config, staged=grads.five_products) for x in (grads.k, grads.v))
        if tiling.takes_a_pair(t, options):
            launch(plan, pair_kernel, work, config, sources, rows, *outputs)
        else:
            launch(plan, keys_kernel, work, config, sources, rows, *outputs, dq_sum)
    if dq_sum is not None and grads.q is not None:
        query_sum.convert(plan, t, options, dq_sum, rows, grads.q)


def query_sum_for(plan: Plan, t: Tensors, options: Options) -> QuerySum:
    config = tiling.keys_config(plan.target, t, options, True)
    width = tiling.padded(t.q.shape[3])
    line = LINE.value
    dq_sum = query_sum.allocate(plan, t, config.queries, width, config.in_order, as_matrix)
    lines = dq_sum.pointer.unflatten(0, (dq_sum.pointer.shape[0] // line, line))
    return dq_sum._replace(lines=descriptors.describe(lines, (config.queries * width // 2 // line, line)))


def differentiate_bias(plan: Plan, b: Backward, options: Options, out: Tensor, rows: Rows) -> None:
    t = b.inputs
    grad = descriptors.made_describable(plan, b.grad)
    work, config = planning.work_of(plan, t, options, tiling.bias_config(plan.target, t), lists=False)
    owned, summed = broadcast_gradient.extents(work, config, [size != 1 for size in out.shape])
    terms = broadcast_gradient.terms_for_bias(t, options)
    t = loadable(plan, t)
    work = work._replace(tiles=math.prod(owned), score=work.score._replace(terms=terms))
    qk, do_v = (
        (value_tiles(x, config.queries, config), value_tiles(y, config.keys, config))
        for x, y in ((t.q, t.k), (grad, t.v))
    )
    sources = BiasTileSources(qk, do_v, bias_tiles(t, config))
    out_tiles = descriptors.describe(out, (64, config.keys))
    launch(plan, bias_kernel, work, config, sources, rows, out_tiles, owned, summed)


def launch(plan: Plan, kernel: Any, work: Work, config: HopperConfig, *arguments: Any) -> None:
    most = plan.target.sms * config.resident
    counter = plan.counter(needed=work.tiles > most or config.in_order)
    options = roles.LAUNCH | planning.COMPILE | ({"maxnreg": 256 // config.resident} if config.resident > 1 else {})
    plan.launch(kernel, smaller(work.tiles, most), work, counter, *arguments, config, **options)


def loadable(plan: Plan, t: Tensors) -> Tensors:
    """Copy what TMA cannot read: rows that are not contiguous or not 16-byte aligned."""
    q, k, v = (
        descriptors.made_describable(plan, x) for x in (t.q, without_broadcast(t.k, 2), without_broadcast(t.v, 2))
    )
    bias = planning.bias_matrix(t)
    return t._replace(q=q, k=k, v=v, bias=None if bias is None else descriptors.made_describable(plan, bias))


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
    """Describes the bias's tiles for TMA. Each consumer has a pipeline of its own."""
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
