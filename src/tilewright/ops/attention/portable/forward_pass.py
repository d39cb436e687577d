"""The forward pass: a program owns a block of queries and walks over the keys.

In a tile of 32, Triton gives each warp whole rows only if it sees one product feed the next, and neither is wider than
it is tall. Otherwise the softmax goes through shared memory. So V then comes in square pieces, and a `tl.where` leads
past the mask's branch.
"""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.plan import Plan
from tilewright.ops.attention import job as jobs
from tilewright.ops.attention import planning, products, score, softmax, tiling, walk
from tilewright.ops.attention.job import Job, View
from tilewright.ops.attention.problem import Options, Tensors
from tilewright.ops.attention.softmax import Rows
from tilewright.ops.attention.tiling import TritonForm


def attend(plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    def launch(form: TritonForm, compile_options: dict[str, int]) -> None:
        form = dataclasses.replace(form, stacked_heads=planning.stacked_heads(t, form.queries))
        job, form = planning.job_of(plan, t, options, form)
        views = *(products.operand(plan, x, form.parts) for x in t[:3]), planning.view(out)
        plan.launch(forward_kernel, job.tiles, job, *views, rows, form, **compile_options, **planning.COMPILE)
        plan.config |= {
            "queries": form.queries,
            "keys": form.keys,
            "stacked_heads": form.stacked_heads,
            **compile_options,
        }

    tiling.launch_largest(plan, t, options, "forward", launch)


@triton.jit
def forward_kernel(job: Job, q: View, k: View, v: View, out: View, rows: Rows, F: tl.constexpr) -> None:
    SUM: tl.constexpr = rows.stats.dtype.element_ty
    PIECES: tl.constexpr = F.value_size // F.value_piece
    if tl.program_id(0) < jobs.tile_count(job, F):
        tile = jobs.tile_at(job, tl.program_id(0), F)
        sequence, key_head, path = tile.sequence, tile.head // job.group, walk.walk_of(job, tile, F)
        heads, queries = jobs.queries_of(job, tile, tl.arange(0, F.queries), F)
        block_heads = heads[:, None] if F.stacked_heads > 1 else tile.head
        channels, value_channels = tl.arange(0, F.head_size)[None, :], tl.arange(0, F.value_piece)[None, :]
        own = products.load(q, sequence, block_heads, queries[:, None], channels, False, F)
        row_max, row_sum = softmax.begin(job, sequence, heads, SUM)
        totals = (tl.zeros([F.queries, F.value_piece], SUM),) * PIECES
        for step in range(tl.maximum(path.steps, 1)):  # a loop that may be skipped makes ptxas serialize wgmma
            _, key_block, masked = walk.visit(job, tile, path, step, F)
            keys = key_block * F.keys + tl.arange(0, F.keys)
            block = score.block_of(job, sequence, block_heads, queries[:, None], keys[None, :])
            dots = products.pairs(own, products.load(k, sequence, key_head, keys[:, None], channels, True, F), F)
            values = ()
            for i in tl.static_range(PIECES):
                columns = i * F.value_piece + value_channels
                values += (products.load(v, sequence, key_head, keys[:, None], columns, True, F),)
            scores, _slope = score.scores_of(job, block, dots, score.bias_of(job, block), F)
            hidden = scores
            if masked:
                hidden = score.hide(job, block, scores)
            scores = tl.where(masked, hidden, scores) if PIECES > 1 else hidden
            weights, row_max, row_sum, shrink = softmax.advance(job, scores, row_max, row_sum)
            kept, sums = score.after_dropout(job, block, weights), ()
            for i in tl.static_range(PIECES):
                sums += (products.add_weighted(totals[i] * shrink[:, None], kept, values[i], F),)
            totals = sums
        factor = softmax.conclude(job, rows, sequence, heads, queries, row_max, row_sum, F)
        for i in tl.static_range(PIECES):
            result = tl.where(path.steps > 0, totals[i] * factor[:, None], 0.0)
            jobs.store(out, sequence, block_heads, queries[:, None], i * F.value_piece + value_channels, result, False)
