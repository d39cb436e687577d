"""A consumer's sums in FP8.

The tensor cores keep about 14 bits of such a sum, so each step's is scaled and added in float32 registers. There is
room for one step's sum of 128 columns, so a wider tile takes two waves. One consumer adds while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.kernels.scales import BLOCK
from tilewright.runtime.gluon_compat import barrier

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK.value, 32]))


@gluon.jit
def add_scaled(total: gl.tensor, values: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Impure, or the compiler delays this past the next product, and four accumulators do not fit the registers."""
    FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(FMA, "=f,f,f,f", [values, scale, total], gl.float32, is_pure=False, pack=1)


@gluon.jit
def accumulate(
    first: gl.tensor, steps: gl.tensor, stages: Pipeline, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """One work tile's sums, as chunks."""
    ROWS: gl.constexpr = CONFIG.rows // CONFIG.consumers
    WAVES: gl.constexpr = CONFIG.columns // BLOCK
    zeros, totals = gl.zeros([ROWS, BLOCK], gl.float32, MMA), ()
    for _ in gl.static_range(WAVES):
        totals += (zeros,)
    for step in range(first, first + steps):
        slot, updated = pipeline.slot_of(stages, step), ()
        for wave in gl.static_range(WAVES):
            pipeline.wait(stages, step)  # again for the second wave: see `pipeline.hold_order`
            rows = stages.buffers[2].index(slot * CONFIG.consumers + WHO).load(gl.SliceLayout(1, MMA))[:, None]
            column_scales = stages.buffers[3].index(slot * WAVES + wave)
            if CONFIG.scale_rows > 1:
                rows *= column_scales.load(gl.SliceLayout(0, MMA))[None, :]
            a, b = stages.buffers[0].index(slot), stages.buffers[1].index(slot).slice(wave * BLOCK, BLOCK)
            started = warpgroup_mma(a.slice(WHO * ROWS, ROWS), b.permute((1, 0)), zeros, use_acc=False, is_async=True)
            sums = warpgroup_mma_wait(0, deps=(started,))
            if CONFIG.scale_rows == 1:
                sums *= column_scales.load(gl.SliceLayout(0, MMA))[None, :]
            elif wave == WAVES - 1:
                pipeline.release(stages, step)
            updated += (add_scaled(totals[wave], sums, rows),)
        if CONFIG.scale_rows == 1:
            barrier()
            pipeline.release(stages, step)
        totals = updated
    chunks = ()
    for wave in gl.static_range(WAVES):
        chunks += layouts.column_chunks(totals[wave], CONFIG.chunk)
    return chunks
