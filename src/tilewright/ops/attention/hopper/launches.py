"""Describes a call's tensors to the Hopper kernels, and launches them."""

from typing import Any

from torch import Tensor

from tilewright.core.arguments import Descriptor, without_broadcast
from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.ops.attention import planning
from tilewright.ops.attention.hopper import config, query_sum
from tilewright.ops.attention.hopper.backward_keys import keys_kernel
from tilewright.ops.attention.hopper.backward_queries import queries_kernel
from tilewright.ops.attention.hopper.config import HopperForm
from tilewright.ops.attention.hopper.forward_pass import forward_kernel
from tilewright.ops.attention.hopper.transfers import Sink, Sources
from tilewright.ops.attention.job import Job
from tilewright.ops.attention.passes import Gradients
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.softmax import Rows
from tilewright.sm90 import descriptors, roles


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    job, form = planning.job_of(plan, t, options, config.forward_form(plan.target, t, options))
    t = loadable(plan, t)
    sources = Sources(
        query_tiles(t.q, job.group, form),
        tiles(t.k, form.keys, form),
        (value_tiles(t.v, form.keys, form),),
        bias_tiles(t, form),
    )
    launch(plan, forward_kernel, t, options, job, form, sources, rows, sink(out, form))
    plan.config |= {"queries": form.queries, "keys": form.keys, "stacked_heads": form.stacked_heads}
    plan.config |= {"consumers": form.consumers, "stages": (form.own_stages, form.first_stages, form.second_stages)}


def differentiate(plan: Plan, t: Tensors, options: Options, grads: Gradients, rows: Rows) -> None:
    atomic, apart = config.sums_queries_atomically(t, options), config.sums_keys_apart(t, options)
    loaded = loadable(plan, t)
    assert loaded.grad is not None
    if grads.q is not None and not atomic:
        job, form = planning.job_of(plan, t, options, config.queries_form(plan.target, t, options))
        own = (*tiles(loaded.q, 64, form), value_tiles(loaded.grad, 64, form))
        walked = tiles(loaded.k, form.keys, form), (value_tiles(loaded.v, form.keys, form),)
        sources = Sources(own, *walked, bias_tiles(loaded, form))
        launch(plan, queries_kernel, t, options, job, form, sources, rows, sink(grads.q, form))
    for dk, dv in [(grads.k, None), (None, grads.v)] if apart else [(grads.k, grads.v)]:
        if dk is None and dv is None:
            continue
        form = config.keys_form(plan.target, t, options, dk is not None, atomic)
        job, form = planning.job_of(plan, t, options, form, grads.share)
        own = tiles(loaded.k, form.keys, form) + (() if dk is None else (value_tiles(loaded.v, form.keys, form),))
        walked = tiles(loaded.q, form.queries, form), (value_tiles(loaded.grad, form.queries, form),)
        ahead = (planning.view(loaded.k),) + (() if dk is None else (planning.view(loaded.v),))
        total = query_sum.allocate(plan, job, form) if atomic else None
        sinks = (None if x is None else sink(x, form, staged=atomic) for x in (dk, dv))
        sources = Sources(own, *walked, bias_tiles(loaded, form), ahead)
        launch(plan, keys_kernel, t, options, job, form, sources, rows, *sinks, total)
        if total is not None and grads.q is not None:
            query_sum.convert(plan, t, options, form, total, rows, grads.q)


def launch(plan: Plan, kernel: Any, t: Tensors, options: Options, job: Job, form: HopperForm, *arguments: Any) -> None:
    programs = min(job.tiles, plan.target.multiprocessors * form.resident)
    counter = None
    if in_even_rounds(t, options, job, form, programs):
        job = job._replace(together=programs // 3)
    elif planning.is_uneven(t, options) or form.in_order:
        counter = plan.counter()
    limit = {"maxnreg": 256 // form.resident} if form.resident > 1 else {}
    plan.launch(kernel, programs, job, counter, *arguments, form, **roles.LAUNCH, **limit, **planning.COMPILE)


def in_even_rounds(t: Tensors, options: Options, job: Job, form: HopperForm, programs: int) -> bool:
    """Whether many short causal sequences can do without the counter, whose clearing and latency would show.

    With as many heads side by side as a third of the programs, a round covers three places in a sequence, and each
    program meets every place in turn, unless 3 divides their number.
    """
    only_causal = not form.by_keys and not planning.is_uneven(t, options._replace(right=None))
    blocks = cdiv(job.q_len, form.queries)
    short_and_many = blocks in (2, 4) and job.tiles >= 8 * programs and programs % 3 == 0
    return only_causal and options.right is not None and t.q_offsets is None and short_and_many


def loadable(plan: Plan, t: Tensors) -> Tensors:
    """Copy what the copy engine cannot read: rows that are not contiguous or not 16-byte aligned."""

    def fixed(x: Tensor | None) -> Tensor | None:
        return None if x is None else descriptors.made_describable(plan, x)

    q, k, v = (
        descriptors.made_describable(plan, x) for x in (t.q, without_broadcast(t.k, 2), without_broadcast(t.v, 2))
    )
    return t._replace(q=q, k=k, v=v, grad=fixed(t.grad), bias=fixed(config.bias_matrix(t)))


def described(x: Tensor, rows: int, columns: int, form: HopperForm) -> Descriptor:
    return (
        descriptors.describe_bounded(x[0], (rows, columns)) if form.packed else descriptors.describe(x, (rows, columns))
    )


def tiles(x: Tensor, rows: int, form: HopperForm) -> tuple[Descriptor, ...]:
    return tuple(described(x, rows, columns, form) for columns in config.pieces(x.shape[3]))


def value_tiles(x: Tensor, rows: int, form: HopperForm) -> Descriptor:
    return described(x, rows, form.value_size, form)


def query_tiles(q: Tensor, group: int, form: HopperForm) -> tuple[Descriptor, ...]:
    if form.stacked_heads == 1:
        return tiles(q, 64, form)
    by_group = q.unflatten(1, (-1, group))
    box = (form.stacked_heads, 64 // form.stacked_heads)
    return tuple(descriptors.describe(by_group, (*box, columns)) for columns in config.pieces(q.shape[3]))


def bias_tiles(t: Tensors, form: HopperForm) -> Descriptor | None:
    """Each consumer has a ring of its own."""
    if t.bias is None:
        return None
    return descriptors.describe(t.bias, (form.queries, 64) if form.by_keys else (64, form.keys))


def sink(x: Tensor, form: HopperForm, staged: bool = False) -> Sink:
    through_staging = (staged or form.staging > 0) and form.stacked_heads == 1 and descriptors.storable(x) and x.numel()
    return Sink(planning.view(x), described(x, 64, 128 // x.element_size(), form) if through_staging else None)
