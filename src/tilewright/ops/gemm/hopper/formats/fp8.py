"""Block-scaled FP8, after DeepGEMM (https://github.com/deepseek-ai/DeepGEMM).

TMA copies an operand's values, and the producer's threads its scales, since a group may start at any row. The tensor
cores keep about 14 bits of an FP8 sum, so each step's is scaled and added in float32 registers. Beside the running sums
there is room for 128 columns of that, so a step goes in *waves*.

With one scale for a block of B, a wave takes all that room, and one consumer adds while the other multiplies. With a
scale for each column, the adding takes too long for that. A wave is then half as wide, and is added under the next.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.gluon.sm90 import layouts, pipeline
from tilewright.gluon.sm90.pipeline import Pipeline
from tilewright.ops.gemm.hopper.formats import HopperConfig, Mma, plain
from tilewright.ops.gemm.hopper.operands import Source, tiled
from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.scales import BLOCK
from tilewright.ops.gemm.matrices import Matrices, Operand, Tiling
from tilewright.ops.gemm.schedulers import WorkTile
from tilewright.runtime.gluon_compat import async_load, barrier
from tilewright.runtime.triton_compat import given

DEFERS = False
TILINGS = (Tiling(128, 256, 1150, 22), Tiling(128, 128, 950), Tiling(64, 128, 600))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@dataclass(frozen=True)
class ScaledConfig(HopperConfig):
    scale_rows: int = 1  # B has this many rows of scales in a stage.


def configured(config: HopperConfig, matrices: Matrices, spare_bytes: int) -> ScaledConfig:
    """Adds the scales to a configuration.

    If the scales do not fit beside the tiles, they take half of the staging buffers' room.
    """
    crowded = 4 * config.stages * (config.rows + config.columns // matrices.b.scale_rows) > spare_bytes
    fields: dict[str, Any] = vars(config) | {"staging_bytes": config.staging_bytes // (1 + crowded)}
    return ScaledConfig(**fields, scale_rows=matrices.b.scale_rows)


def completed(values: Source, operand: Operand) -> Source:
    assert operand.scales is not None
    return Source((values.state, scales.scales_of(operand.scales)), values.to, fetch, by_threads=True)


@gluon.jit
def buffers(allocated: gl.tuple | None, CONFIG: gl.constexpr) -> gl.tuple:
    """The pipeline's buffers. After the values come A's scales for each consumer, and B's for each block of columns."""
    A_SHAPE: gl.constexpr = [CONFIG.stages * CONFIG.consumers, CONFIG.rows // CONFIG.consumers]
    B_SHAPE: gl.constexpr = [CONFIG.stages * CONFIG.columns // BLOCK, BLOCK // CONFIG.scale_rows]
    if given(allocated):  # A launch has only one product in FP8.
        return allocated
    else:
        tiles = plain.buffers(None, CONFIG)
        of_a = gl.allocate_shared_memory(gl.float32, A_SHAPE, FLAT)
        return tiles + (of_a, gl.allocate_shared_memory(gl.float32, B_SHAPE, FLAT))


@gluon.jit
def fetch(
    state: gl.tuple,
    TO: gl.constexpr,
    ahead: gl.tensor,
    tile: WorkTile,
    place: gl.tuple,
    stages: Pipeline,
    slot: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    tiled.fetch(state[0], TO, ahead, tile, place, stages, slot, CONFIG)
    inner, across, k = place
    buffer = stages.buffers[2 + TO.side]
    IN_STAGE: gl.constexpr = buffer.shape[0] // CONFIG.stages
    OWN: gl.constexpr = IN_STAGE // CONFIG.halves if TO.side else IN_STAGE
    for i in gl.static_range(OWN):
        rows = across + i * (BLOCK if TO.side else buffer.shape[1]) + gl.arange(0, buffer.shape[1], BY_LANE)
        pointers, inside = scales.addresses(state[1], inner, k // BLOCK, rows)
        async_load(buffer.index(slot * IN_STAGE + TO.block * OWN + i), pointers, inside)


@gluon.constexpr_function
def wave_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def zeros(CONFIG: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = BLOCK if CONFIG.scale_rows > 1 else BLOCK // 2
    return [gl.zeros([64, WIDTH], gl.float32, wave_layout(WIDTH)) for _ in (0,) * (CONFIG.columns // WIDTH)]


@gluon.jit
def begin(accs: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    return accs


@gluon.jit
def multiply_step(
    accs: gl.tuple, stages: Pipeline, step: gl.tensor, first: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    if CONFIG.scale_rows > 1:
        return scaled_by_block(accs, step, stages, WARPGROUP, CONFIG)
    else:
        return scaled_by_column(accs, step, stages, WARPGROUP, CONFIG)


@gluon.jit
def end(accs: gl.tuple, stages: Pipeline, first: gl.tensor, steps: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    return [gl.convert_layout(wave, layouts.mma_layout(wave.shape[1]), True) for wave in accs]


@gluon.jit
def scaled_by_block(
    accs: gl.tuple, step: gl.tensor, stages: Pipeline, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    MMA: gl.constexpr = wave_layout(BLOCK)
    slot, updated = pipeline.slot_of(stages, step), ()
    for wave in gl.static_range(len(accs)):
        pipeline.wait(stages, step)  # The second wave waits again: see `pipeline.hold_order`.
        rows = stages.buffers[2].index(slot * CONFIG.consumers + WARPGROUP).load(gl.SliceLayout(1, MMA))[:, None]
        rows *= stages.buffers[3].index(slot * len(accs) + wave).load(gl.SliceLayout(0, MMA))[None, :]
        a, b = stages.buffers[0].index(slot).slice(WARPGROUP * 64, 64), stages.buffers[1].index(slot)
        sums = warpgroup_mma_wait(0, deps=(start_wave(a, b, wave, BLOCK),))
        if wave == len(accs) - 1:
            pipeline.release(stages, step)
        updated += (add_scaled(accs[wave], sums, rows),)
    return updated


@gluon.jit
def scaled_by_column(
    accs: gl.tuple, step: gl.tensor, stages: Pipeline, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """A comes from registers: reading it again for each wave would cost more power than the narrow waves gain."""
    WIDTH: gl.constexpr = BLOCK // 2
    MMA: gl.constexpr = wave_layout(WIDTH)
    slot, updated = pipeline.slot_of(stages, step), ()
    pipeline.wait(stages, step)
    a = stages.buffers[0].index(slot).slice(WARPGROUP * 64, 64).load(gl.DotOperandLayout(0, MMA, 4))
    rows = stages.buffers[2].index(slot * CONFIG.consumers + WARPGROUP).load(gl.SliceLayout(1, MMA))[:, None]
    started = start_wave(a, stages.buffers[1].index(slot), 0, WIDTH)
    for wave in gl.static_range(len(accs)):
        block = stages.buffers[3].index(slot * (len(accs) // 2) + wave // 2)
        columns = block.slice(wave % 2 * WIDTH, WIDTH).load(gl.SliceLayout(0, MMA))[None, :]
        if wave == len(accs) - 1:
            barrier()
        sums = scaled(warpgroup_mma_wait(0, deps=(started,)), columns)
        if wave == len(accs) - 1:
            pipeline.release(stages, step)
        else:
            started = start_wave(a, stages.buffers[1].index(slot), wave + 1, WIDTH)
            end_basic_block(step)
        updated += (add_scaled(accs[wave], sums, rows),)
    return updated


@gluon.jit
def start_wave(a: gl.base_value, b: gl.base_value, WAVE: gl.constexpr, WIDTH: gl.constexpr) -> gl.base_value:
    zeros = gl.zeros([64, WIDTH], gl.float32, wave_layout(WIDTH))
    return warpgroup_mma(a, b.slice(WAVE * WIDTH, WIDTH).permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def end_basic_block(step: gl.tensor) -> None:
    """A loop that never runs. Without it, ptxas puts a wave's adding between the instructions of the next product."""
    NEVER: gl.constexpr = """{ .reg .pred p; AGAIN: setp.lt.s32 p, $1, 0;
        @p nanosleep.u32 1; @p bra.uni AGAIN; mov.b32 $0, 0; }"""
    gl.inline_asm_elementwise(NEVER, "=r,r", [step], gl.int32, is_pure=False, pack=1)


@gluon.jit
def scaled(values: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Multiplies by the scale.

    This is marked impure, so that it frees the product's registers before the next one starts.
    """
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [values, scale], gl.float32, False, 1)


@gluon.jit
def add_scaled(acc: gl.tensor, values: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Adds a scaled product to the sums.

    This is marked impure, or the compiler delays it past later products, whose sums then overflow the registers.
    """
    FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(FMA, "=f,f,f,f", [values, scale, acc], gl.float32, is_pure=False, pack=1)


MMA = Mma(buffers, zeros, begin, multiply_step, end)
