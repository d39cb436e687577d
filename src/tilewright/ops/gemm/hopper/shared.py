"""The main loop's shared memory, which the products of a launch use in turn."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.operands import scaled
from tilewright.runtime.gluon_compat import reinterpret


@gluon.jit
def allocate(CONFIG: gl.constexpr) -> Pipeline:
    tiles = ()
    for i in gl.static_range(1 + CONFIG.piece_count):
        tiles += (operand_buffer(None, i, CONFIG),)
    return Pipeline(
        tiles + scaled.buffers(CONFIG) if CONFIG.scale_rows else tiles,
        pipeline.barriers(CONFIG.stages, 1 + 32 * CONFIG.producer_warps if CONFIG.by_threads else 1),
        pipeline.barriers(CONFIG.stages, CONFIG.consumers),
    )


@gluon.jit
def laid_out(stages: Pipeline, CONFIG: gl.constexpr) -> Pipeline:
    """For a product whose operands may be transposed otherwise than the first one's."""
    tiles = ()
    for i in gl.static_range(len(stages.buffers)):
        tiles += (operand_buffer(stages.buffers[i], i, CONFIG) if i <= CONFIG.piece_count else stages.buffers[i],)
    return Pipeline(tiles, stages.full, stages.empty)


@gluon.jit
def operand_buffer(
    memory: gl.shared_memory_descriptor, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A's stages, or those of a piece of B, in this memory or in new."""
    SIDE: gl.constexpr = CONFIG.pieces[INDEX - 1] if INDEX > 0 else CONFIG.rows
    ALONG_K: gl.constexpr = CONFIG.b_transposed if INDEX > 0 else not CONFIG.a_transposed
    SHAPE: gl.constexpr = [CONFIG.stages, SIDE, CONFIG.block_k] if ALONG_K else [CONFIG.stages, CONFIG.block_k, SIDE]
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(min(2 * SHAPE[2], 128), CONFIG.dtype.primitive_bitwidth)
    if memory is None:
        return gl.allocate_shared_memory(CONFIG.dtype, SHAPE, SWIZZLED)
    else:
        return reinterpret(memory, CONFIG.dtype, SHAPE, SWIZZLED)


@gluon.jit
def allocate_staging(CONFIG: gl.constexpr) -> gl.shared_memory_descriptor:
    """One consumer's. Each store takes it as buffers of its own type."""
    SHAPE: gl.constexpr = [CONFIG.staging_bytes // 8192, 64, 64]
    return gl.allocate_shared_memory(gl.float16, SHAPE, gl.NVMMASharedLayout(128, 16))
