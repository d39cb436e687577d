"""The forward pass: a program owns a block of queries and walks over the keys."""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.plan import Plan
from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import planning, score, softmax, walk
from tilewright.ops.attention.job import Job, View
from tilewright.ops.attention import tiling
from tilewright.ops.attention.tiling import TritonForm, product
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.score import Block
from tilewright.ops.attention.softmax import Rows


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    def launch(form: TritonForm, compile_options: dict[str, int]) -> None:
        form = dataclasses.replace(form, stacked_heads=planning.stacked_heads(t, form.queries))
        job, form = planning.job_of(plan, t, options, form)
        views = map(planning.view, (t.q, t.k, t.v, out))
        plan.launch(forward_kernel, job.tiles, job, *views, rows, form, **compile_options, **planning.COMPILE)
        plan.config |= {
            "queries": form.queries,
            "keys": form.keys,
            "stacked_heads": form.stacked_heads,
            **compile_options,
        }

    tiling.launch_largest(plan, t, options, tiling.FORWARD, False, launch)


@triton.jit
def forward_kernel(job: Job, q: View, k: View, v: View, out: View, rows: Rows, F: tl.constexpr) -> None:
    SUM: tl.constexpr = rows.stats.dtype.element_ty
    if tl.program_id(0) < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, tl.program_id(0), F)
        sequence, key_head, path = tile.sequence, tile.head // job.group, walk.walk_of(job, tile, F)
        heads, queries = jobs.queries_of(job, tile, tl.arange(0, F.queries), F)
        block_heads = heads[:, None] if F.stacked_heads > 1 else tile.head
        channels, value_channels = tl.arange(0, F.head_size)[None, :], tl.arange(0, F.value_size)[None, :]
        own = jobs.load(q, sequence, block_heads, queries[:, None], channels, False)
        row_max, row_sum = softmax.begin(job, sequence, heads, SUM)
        total = tl.zeros([F.queries, F.value_size], SUM)
        for step in range(tl.maximum(path.steps, 1)):  # a loop that may be skipped makes ptxas serialize wgmma
            _, key_block, masked = walk.visit(job, tile, path, step, F)
            keys = key_block * F.keys + tl.arange(0, F.keys)
            block = Block(sequence, block_heads, queries[:, None], keys[None, :])
            products = product(own, tl.trans(jobs.load(k, sequence, key_head, keys[:, None], channels, True)), None, F)
            values = jobs.load(v, sequence, key_head, keys[:, None], value_channels, True)
            scores, _slope = score.scores_of(job, block, products, score.bias_of(job, block), masked, F)
            weights, row_max, row_sum, shrink = softmax.advance(job, block, scores, row_max, row_sum)
            total = product(weights, values, total * shrink[:, None], F)
        factor = softmax.conclude(job, rows, sequence, heads, queries, row_max, row_sum, F)
        result = tl.where(path.steps > 0, total * factor[:, None], 0.0)
        jobs.store(out, sequence, block_heads, queries[:, None], value_channels, result, False)
