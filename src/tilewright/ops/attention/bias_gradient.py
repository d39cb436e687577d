"""The gradient of `bias`, for both backends.

A program owns a block of the bias, and recomputes the scores of every sequence, head and block that it was broadcast
over. That costs two products, but needs no atomics and no float32 copy of the bias.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Strided, strided
from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.core.triton_compat import given
from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import planning, products, score, softmax, tiling, walk
from tilewright.ops.attention.job import Job, Tile, View
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.tiling import TritonForm


class Extents(NamedTuple):
    sequences: Any
    heads: Any
    query_blocks: Any
    key_blocks: Any


def bias_gradient(plan: Plan, t: Tensors, options: Options, rows: Rows, out: Tensor, half_precision: bool) -> None:
    assert t.grad is not None
    operands = t.q, t.k, t.v, t.grad

    def launch(form: TritonForm, compile_options: dict[str, int]) -> None:
        job, form = planning.job_of(
            plan, t, options, dataclasses.replace(form, half_precision=half_precision), lists=False
        )
        inputs = [products.operand(plan, x, form.parts) for x in operands]
        whole = (job.sequences, job.heads, cdiv(job.q_len, form.queries), cdiv(job.k_len, form.keys))
        owned = Extents(*(1 if size == 1 else count for size, count in zip(out.shape, whole, strict=True)))
        summed = Extents(*(count if size == 1 else 1 for size, count in zip(out.shape, whole, strict=True)))
        programs, steps = math.prod(owned), math.prod(summed)
        each = cdiv(
            steps, min(cdiv(2 * plan.target.multiprocessors, programs), steps)
        )  # a small bias is summed in parts
        parts = cdiv(steps, each)
        found = out[None] if parts == 1 else plan.empty((parts, *out.shape), rows.stats.dtype)
        arguments = job, *inputs, rows, strided(found, vectors=True), owned, summed, each, form
        plan.launch(bias_gradient_kernel, parts * programs, *arguments, **compile_options, **planning.COMPILE)
        if parts > 1:
            plan.call(lambda total, x: total.copy_(x.sum(0)), out, found)

    if t.k.shape[2] == 0:
        plan.call(torch.Tensor.zero_, out)
    else:
        tiling.launch_largest(plan, t, options, "bias", launch)


@triton.jit
def unravel(index: tl.tensor, extents: Extents) -> Extents:
    lane, block = (
        index // (extents.query_blocks * extents.key_blocks),
        index % (extents.query_blocks * extents.key_blocks),
    )
    return Extents(lane // extents.heads, lane % extents.heads, block // extents.key_blocks, block % extents.key_blocks)


@triton.jit
def bias_gradient_kernel(
    job: Job,
    q: View,
    k: View,
    v: View,
    grad: View,
    rows: Rows,
    out: Strided,
    owned: Extents,
    summed: Extents,
    each: tl.tensor,
    F: tl.constexpr,
) -> None:
    programs = owned.sequences * owned.heads * owned.query_blocks * owned.key_blocks
    part, own = tl.program_id(0) // programs, unravel(tl.program_id(0) % programs, owned)
    first = part * each
    end = tl.minimum(first + each, summed.sequences * summed.heads * summed.query_blocks * summed.key_blocks)
    MATRIX: tl.constexpr = out.strides[3] is not None and out.strides[4] is not None
    own_queries = own.query_blocks * F.queries + tl.arange(0, F.queries)[:, None]
    own_keys = own.key_blocks * F.keys + tl.arange(0, F.keys)[None, :]
    masked = True
    if MATRIX:  # then every step has the same bias, and unless the offsets differ, the same place in the band
        own_sequence = jobs.sequence_at(job, own.sequences, F)
        bias = score.bias_of(job, score.block_of(job, own_sequence, own.heads, own_queries, own_keys))
        if job.q_offset is None:
            band = walk.band(job, Tile(own_sequence, own.heads, own.query_blocks), F)
            end = tl.where((own.key_blocks >= band.first) & (own.key_blocks < band.first + band.blocks), end, first)
            if not (given(job.score.mask) or given(job.score.keep) or given(job.score.key_start)):
                masked = (own.key_blocks < band.clear_first) | (own.key_blocks >= band.clear_end)
    channels, value_channels = tl.arange(0, F.head_size)[None, :], tl.arange(0, F.value_size)[None, :]
    total = tl.zeros([F.queries, F.keys], rows.stats.dtype.element_ty)
    for step in range(first, end):
        other = unravel(step, summed)
        sequence, head = jobs.sequence_at(job, own.sequences + other.sequences, F), own.heads + other.heads
        queries, keys = own_queries, own_keys
        if not MATRIX:
            queries, keys = own_queries + other.query_blocks * F.queries, own_keys + other.key_blocks * F.keys
            bias = score.bias_of(job, score.block_of(job, sequence, head, queries, keys))
        block, key_rows = score.block_of(job, sequence, head, queries, keys), tl.trans(keys)
        others = products.load(k, sequence, head // job.group, key_rows, channels, True, F)
        values = products.load(v, sequence, head // job.group, key_rows, value_channels, True, F)
        dots = products.pairs(products.load(q, sequence, head, queries, channels, False, F), others, F)
        weight_grad = products.pairs(products.load(grad, sequence, head, queries, value_channels, False, F), values, F)
        shift, log_sum, delta = softmax.recall(job, rows, sequence, head, queries, F)
        scores, _ = score.scores_of(job, block, dots, bias, F)
        if masked:
            scores = score.hide(job, block, scores)
        weights = softmax.probabilities(job, scores - shift, log_sum)
        total += softmax.score_gradient(job, weights, score.after_dropout(job, block, weights), weight_grad, delta)
    pointers = out.pointer + part * out.strides[0] + own.sequences * out.strides[1] + own.heads * out.strides[2]
    inside = True
    if out.strides[3] is None:
        total = tl.sum(total, 0, keep_dims=True)
    else:
        pointers, inside = pointers + own_queries * out.strides[3], own_queries < job.q_len
    if out.strides[4] is None:
        total = tl.sum(total, 1, keep_dims=True)
    else:
        pointers, inside = pointers + own_keys * out.strides[4], inside & (own_keys < job.k_len)
    pointers += tl.zeros(total.shape, tl.int32)
    tl.store(pointers, (total * softmax.gradient_factor(job, rows, 1.0)).to(out.pointer.dtype.element_ty), inside)
