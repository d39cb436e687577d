"""The backward pass: one kernel owns queries and sums dQ, another owns keys and sums dK and dV."""

import triton
import triton.language as tl

from tilewright.core.plan import Plan
from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import planning, products, score, softmax, tiling, walk
from tilewright.ops.attention.job import Job, Sequence, View
from tilewright.ops.attention.passes import Gradients
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.tiling import TritonForm


def differentiate(plan: Plan, t: Tensors, options: Options, grads: Gradients, rows: Rows) -> None:
    assert t.grad is not None
    operands = t.q, t.k, t.v, t.grad
    dq, dk, dv = (None if x is None else planning.view(x) for x in (grads.q, grads.k, grads.v))

    def launch(form: TritonForm, compile_options: dict[str, int]) -> None:
        kernel, outputs, share = (keys_kernel, (dk, dv), grads.share) if form.by_keys else (queries_kernel, (dq,), 1)
        job, form = planning.job_of(plan, t, options, form, share)
        inputs = [products.operand(plan, x, form.parts) for x in operands]
        plan.launch(kernel, job.tiles, job, *inputs, *outputs, rows, form, **compile_options, **planning.COMPILE)

    if dq is not None:
        tiling.launch_largest(plan, t, options, "queries", launch)
    if dk is not None or dv is not None:
        tiling.launch_largest(plan, t, options, "keys", launch)


@triton.jit
def queries_kernel(job: Job, q: View, k: View, v: View, grad: View, dq: View, rows: Rows, F: tl.constexpr) -> None:
    if tl.program_id(0) < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, tl.program_id(0), F)
        sequence, key_head, path = tile.sequence, tile.head // job.group, walk.walk_of(job, tile, F)
        queries = tile.block * F.queries + tl.arange(0, F.queries)[:, None]
        channels, value_channels = tl.arange(0, F.head_size)[None, :], tl.arange(0, F.value_size)[None, :]
        own = products.load(q, sequence, tile.head, queries, channels, False, F)
        incoming = products.load(grad, sequence, tile.head, queries, value_channels, False, F)
        shift, log_sum, delta = softmax.recall(job, rows, sequence, tile.head, queries, F)
        total = tl.zeros([F.queries, F.head_size], shift.dtype)
        for step in range(tl.maximum(path.steps, 1)):
            _, key_block, masked = walk.visit(job, tile, path, step, F)
            keys = key_block * F.keys + tl.arange(0, F.keys)
            block = score.block_of(job, sequence, tile.head, queries, keys[None, :])
            others = products.load(k, sequence, key_head, keys[:, None], channels, True, F)
            values = products.load(v, sequence, key_head, keys[:, None], value_channels, True, F)
            dots = products.pairs(own, others, F)
            scores, slope = score.scores_of(job, block, dots, score.bias_of(job, block), F)
            if masked:
                scores = score.hide(job, block, scores)
            weights = softmax.probabilities(job, scores - shift, log_sum)
            weight_grad = products.pairs(incoming, values, F)
            score_grad = softmax.score_gradient(
                job, weights, score.after_dropout(job, block, weights), weight_grad, delta
            )
            total = products.add_weighted(total, score.through_softcap(job, score_grad, slope), others, F)
        result = tl.where(path.steps > 0, total * softmax.gradient_factor(job, rows, job.score.scale), 0.0)
        jobs.store(dq, sequence, tile.head, queries, channels, result, False)


@triton.jit
def keys_kernel(
    job: Job, q: View, k: View, v: View, grad: View, dk: View, dv: View, rows: Rows, F: tl.constexpr
) -> None:
    """Scores are held transposed, keys by queries."""
    SUM: tl.constexpr = rows.stats.dtype.element_ty
    if tl.program_id(0) < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, tl.program_id(0), F)
        sequence, path = tile.sequence, walk.walk_of(job, tile, F)
        keys = tile.block * F.keys + tl.arange(0, F.keys)[:, None]
        channels, value_channels = tl.arange(0, F.head_size)[None, :], tl.arange(0, F.value_size)[None, :]
        own = products.load(k, sequence, tile.head // job.group, keys, channels, True, F)
        values = products.load(v, sequence, tile.head // job.group, keys, value_channels, True, F)
        key_total, value_total = tl.zeros([F.keys, F.head_size], SUM), tl.zeros([F.keys, F.value_size], SUM)
        for step in range(tl.maximum(path.steps, 1)):
            head, query_block, masked = walk.visit(job, tile, path, step, F)
            queries = query_block * F.queries + tl.arange(0, F.queries)
            block = score.block_of(job, sequence, head, queries[None, :], keys)
            others = products.load(q, sequence, head, queries[:, None], channels, False, F)
            incoming = products.load(grad, sequence, head, queries[:, None], value_channels, False, F)
            shift, log_sum, delta = recall_at_once(job, rows, sequence, head, queries, F)
            dots = products.pairs(own, others, F)
            scores, slope = score.scores_of(job, block, dots, score.bias_of(job, block), F)
            if masked:
                scores = score.hide(job, block, scores)
            weights = softmax.probabilities(job, scores - shift[None, :], log_sum[None, :])
            kept = score.after_dropout(job, block, weights)
            if dv is not None:
                value_total = products.add_weighted(value_total, kept, incoming, F)
            if dk is not None:
                weight_grad = products.pairs(values, incoming, F)
                score_grad = softmax.score_gradient(job, weights, kept, weight_grad, delta[None, :])
                key_total = products.add_weighted(key_total, score.through_softcap(job, score_grad, slope), others, F)
        if dk is not None:
            key_total = tl.where(path.steps > 0, key_total * softmax.gradient_factor(job, rows, job.score.scale), 0.0)
            jobs.store(dk, sequence, tile.head // job.share, keys, channels, key_total, True)
        if dv is not None:
            value_total = tl.where(path.steps > 0, value_total * softmax.gradient_factor(job, rows, 1.0), 0.0)
            jobs.store(dv, sequence, tile.head // job.share, keys, value_channels, value_total, True)


@triton.jit
def recall_at_once(
    job: Job, rows: Rows, sequence: Sequence, head: tl.tensor, queries: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`softmax.recall` as one load. Of three small ones, each thread would copy every element that it uses."""
    plane = tl.arange(0, 4)[None, :]
    pointers = tl.where(plane < 2, rows.stats + plane * rows.count, rows.delta)
    pointers += jobs.row_numbers(job, sequence, head, queries, F)[:, None]
    even, odd = tl.load(pointers, (queries < sequence.q_len)[:, None], other=0.0).reshape([F.queries, 2, 2]).split()
    shift, delta = even.split()
    log_sum, _unused = odd.split()
    return shift, log_sum, delta
