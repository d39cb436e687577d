"""The gradient of `bias`, for both backends.

A program owns a block of the bias, and recomputes the scores of every sequence, head and block that it was broadcast
over. That costs two products, but needs no atomics and no float32 copy of the bias.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, products, scheduler, score, softmax, tiling, walk
from tilewright.ops.attention.kernels.scheduler import View, Work, WorkTile
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.tiling import TritonConfig
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.runtime.arguments import Strided, strided
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Int


class Extents(NamedTuple):
    sequences: Int
    heads: Int
    query_blocks: Int
    key_blocks: Int


def bias_gradient(plan: Plan, t: Tensors, options: Options, rows: Rows, out: Tensor, half_precision: bool) -> None:
    assert t.grad is not None
    operands = t.q, t.k, t.v, t.grad

    def launch(config: TritonConfig, compile_options: dict[str, int]) -> None:
        work, config = planning.work_of(
            plan, t, options, dataclasses.replace(config, half_precision=half_precision), lists=False
        )
        inputs = [products.operand(plan, x, config.parts) for x in operands]
        whole = (work.sequences, work.heads, cdiv(work.q_len, config.queries), cdiv(work.k_len, config.keys))
        owned = Extents(*(1 if size == 1 else count for size, count in zip(out.shape, whole, strict=True)))
        summed = Extents(*(count if size == 1 else 1 for size, count in zip(out.shape, whole, strict=True)))
        programs, steps = math.prod(owned), math.prod(summed)
        each = cdiv(steps, min(cdiv(2 * plan.target.sms, programs), steps))  # a small bias is summed in parts
        parts = cdiv(steps, each)
        found = out[None] if parts == 1 else plan.empty((parts, *out.shape), rows.stats.dtype)
        arguments = work, *inputs, rows, strided(found, vectors=True), owned, summed, each, config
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
    work: Work,
    q: View,
    k: View,
    v: View,
    grad: View,
    rows: Rows,
    out: Strided,
    owned: Extents,
    summed: Extents,
    each: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    programs = owned.sequences * owned.heads * owned.query_blocks * owned.key_blocks
    part, own = tl.program_id(0) // programs, unravel(tl.program_id(0) % programs, owned)
    first = part * each
    end = tl.minimum(first + each, summed.sequences * summed.heads * summed.query_blocks * summed.key_blocks)
    MATRIX: tl.constexpr = out.strides[3] is not None and out.strides[4] is not None
    own_queries = own.query_blocks * CONFIG.queries + tl.arange(0, CONFIG.queries)[:, None]
    own_keys = own.key_blocks * CONFIG.keys + tl.arange(0, CONFIG.keys)[None, :]
    masked = True
    if MATRIX:  # then every step has the same bias, and unless the offsets differ, the same place in the band
        own_sequence = scheduler.sequence_at(work, own.sequences, CONFIG)
        bias = score.bias_of(work, score.block_of(work, own_sequence, own.heads, own_queries, own_keys))
        if work.q_offset is None:
            band = walk.band(work, WorkTile(own_sequence, own.heads, own.query_blocks), CONFIG)
            end = tl.where((own.key_blocks >= band.first) & (own.key_blocks < band.first + band.blocks), end, first)
            if not (given(work.score.mask) or given(work.score.keep) or given(work.score.key_start)):
                masked = (own.key_blocks < band.clear_first) | (own.key_blocks >= band.clear_end)
    channels, value_channels = tl.arange(0, CONFIG.head_size)[None, :], tl.arange(0, CONFIG.value_size)[None, :]
    total = tl.zeros([CONFIG.queries, CONFIG.keys], rows.stats.dtype.element_ty)
    for step in range(first, end):
        other = unravel(step, summed)
        sequence, head = scheduler.sequence_at(work, own.sequences + other.sequences, CONFIG), own.heads + other.heads
        queries, keys = own_queries, own_keys
        if not MATRIX:
            queries, keys = own_queries + other.query_blocks * CONFIG.queries, own_keys + other.key_blocks * CONFIG.keys
            bias = score.bias_of(work, score.block_of(work, sequence, head, queries, keys))
        block, key_rows = score.block_of(work, sequence, head, queries, keys), tl.trans(keys)
        others = products.load(k, sequence, head // work.group, key_rows, channels, True, CONFIG)
        values = products.load(v, sequence, head // work.group, key_rows, value_channels, True, CONFIG)
        dots = products.pairs(products.load(q, sequence, head, queries, channels, False, CONFIG), others, CONFIG)
        weight_grad = products.pairs(
            products.load(grad, sequence, head, queries, value_channels, False, CONFIG), values, CONFIG
        )
        shift, log_sum, delta = softmax.recall(work, rows, sequence, head, queries, CONFIG)
        scores, slopes = score.scores_of(work, block, dots, bias, CONFIG, True)
        if masked:
            scores = score.hide(work, block, scores)
        weights = softmax.probabilities(work, scores - shift, log_sum)
        kept = score.after_dropout(work, block, weights)
        total += score.through_terms(softmax.score_gradient(work, weights, kept, weight_grad, delta), slopes)
    pointers = out.pointer + part * out.strides[0] + own.sequences * out.strides[1] + own.heads * out.strides[2]
    inside = True
    if out.strides[3] is None:
        total = tl.sum(total, 0, keep_dims=True)
    else:
        pointers, inside = pointers + own_queries * out.strides[3], own_queries < work.q_len
    if out.strides[4] is None:
        total = tl.sum(total, 1, keep_dims=True)
    else:
        pointers, inside = pointers + own_keys * out.strides[4], inside & (own_keys < work.k_len)
    pointers += tl.zeros(total.shape, tl.int32)
    tl.store(pointers, (total * softmax.gradient_factor(work, rows, 1.0)).to(out.pointer.dtype.element_ty), inside)
