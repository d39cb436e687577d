"""Fits a product to the Hopper kernel: operands that the producer can read, a tiling, and the stages that fit."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.gluon.sm90 import descriptors, roles
from tilewright.ops.gemm.hopper import deferred, handover
from tilewright.ops.gemm.hopper.kernel import gemm_kernel
from tilewright.ops.gemm.hopper.memory import ThroughTma
from tilewright.ops.gemm.hopper.operands import Source, gathered, paired, pieced, scaled, tiled
from tilewright.ops.gemm.kernels import assembly, choice, loadable
from tilewright.ops.gemm.kernels.assembly import Assembly
from tilewright.ops.gemm.kernels.choice import Choice, Split, Tiling
from tilewright.ops.gemm.kernels.epilogues import Epilogue
from tilewright.ops.gemm.kernels.epilogues.elementwise import Elementwise
from tilewright.ops.gemm.kernels.product import Config, Operand, Product
from tilewright.ops.gemm.kernels.schedulers.dense import Dense
from tilewright.ops.gemm.problem import BLOCK, FP8
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan
from tilewright.runtime.target import Target

ROW_BYTES = 128  # of a swizzled tile in shared memory: a step along K, or a chunk of the result
MOST_STAGES, MOST_PAIRED_STAGES = 16, 8
MOST_OVERLAPPED, LONGEST_OVERLAPPED = 4, 2**39  # products, and their multiplications together
STAGING_BYTES = 16384  # for each consumer
BARRIER_BYTES = 512
STAYS_IN_L2 = 7 * 2**20  # elements of `b`
GATHER_AHEAD_FROM = 4096  # uses of each element; the producer's gather slows a product by about a tenth
TILINGS = (
    Tiling(128, 256, 700, 22),  # a band that divides the 132 programs keeps each on the same rows of A
    Tiling(256, 128, 680, 8),
    Tiling(128, 192, 650, 8),
    Tiling(128, 128, 600),
    Tiling(64, 128, 400),
    Tiling(64, 64, 290),
    Tiling(64, 32, 185),  # for a few rows, which need all SMs to draw the memory's bandwidth
)
FP8_TILINGS = (Tiling(128, 256, 1150, 22), Tiling(128, 128, 950), Tiling(64, 128, 600))


@dataclass(frozen=True)
class HopperConfig(Config):
    dtype: object  # of the operands, as Gluon names it
    consumers: int
    chunk: int  # the columns that the epilogue works on at a time
    staging: int  # buffers for each consumer, through which its stores rotate
    producer_warps: int
    by_threads: bool = False  # whether either operand is
    epilogue_steps: int = 0  # of the pipeline, after each work tile's own
    held: int = 0  # chunks that are stored under the next work tile's products

    @property
    def pieces(self) -> tuple[int, ...]:
        """The columns of each accumulator."""
        return pieced.WIDTHS if self.columns == pieced.COLUMNS else (self.columns,)

    @property
    def piece_count(self) -> int:
        return len(self.pieces)


def why_not(dtype: torch.dtype, block: int = 0) -> str | None:
    return None if dtype == FP8 else loadable.why_not(dtype, block)


def built_in(target: Target, dtype: torch.dtype) -> Sequence[Tiling]:
    return FP8_TILINGS if dtype == FP8 else TILINGS


def multiply(plan: Plan, product: Product, only: Tiling | None = None) -> Epilogue:
    product = made_loadable(plan, product)
    tilings = [only] if only and not product.schedule.block else tilings_for(plan.target, product)
    chosen = choice.choose(plan.target, product, tilings, step_of(product), can_stream(product))
    launch = prepare(plan, product, chosen if only else in_whole_rows(product, chosen), follows=False)
    launch.start(plan)
    return launch.built.conclude(plan)


def multiply_all(plan: Plan, products: Sequence[Product]) -> None:
    """Each starts on the SMs that the last wave of the one before leaves idle. So those with long tiles go first.

    Only the first waits for earlier kernels, so nothing may be launched or allocated between them. Long products run
    in turn: programs that start apart share less in L2, which costs those more than a last wave does.
    """
    count = MOST_OVERLAPPED if sum(x.multiplications for x in products) < LONGEST_OVERLAPPED else 1
    for first in range(0, len(products), count):
        chain = [made_loadable(plan, x) for x in products[first : first + count]]
        chain.sort(key=lambda x: -x.schedule.steps(x, 1))
        alone = len(chain) == 1
        tilings = [[x for x in tilings_for(plan.target, each) if alone or suits_a_chain(x, each)] for each in chain]
        chosen = choice.choose_chain(plan.target, chain, tilings, step_of(chain[0]), alone and can_stream(chain[0]))
        launches = [prepare(plan, x, in_whole_rows(x, chosen[i]), follows=i > 0) for i, x in enumerate(chain)]
        for launch in launches:
            launch.start(plan)
        for launch in launches:
            launch.built.conclude(plan)


def made_loadable(plan: Plan, product: Product) -> Product:
    return loadable.loadable(plan, product, descriptors.made_describable, GATHER_AHEAD_FROM)


def step_of(product: Product) -> int:
    return ROW_BYTES // product.a.matrix.element_size()


def tilings_for(target: Target, product: Product) -> list[Tiling]:
    if product.schedule.block:
        return [product.schedule.block_tiling(product, (256, 128, 64), 600)]
    tilings = choice.tilings_for(target, "hopper", product, built_in(target, product.a.matrix.dtype))
    return [x for x in tilings if (x.columns >= 64 or product.m <= 64) and suits(x, product)]


def in_whole_rows(product: Product, chosen: Choice) -> Choice:
    """If `b` stays in L2, whole rows are best gathered, and written, together."""
    by_rows = type(product.schedule) is Dense or (product.schedule.ragged == "m" and product.a.gather is not None)
    if by_rows and product.n * product.finish.halves * product.k <= STAYS_IN_L2:
        return Choice(dataclasses.replace(chosen.tiling, band=1), chosen.way)
    return chosen


@dataclass(frozen=True)
class Launch:
    a: Source
    b: Source
    built: Assembly
    counter: Tensor
    overlaps: bool  # the kernel before it

    def start(self, plan: Plan) -> None:
        work, config = self.built.work, self.built.config
        arguments = self.a, self.b, self.built.epilogue, work, self.counter, int(self.overlaps), config
        plan.launch(gemm_kernel, smaller(work.items, plan.target.sms), *arguments, **roles.LAUNCH)


def prepare(plan: Plan, product: Product, chosen: Choice, follows: bool) -> Launch:
    (tiling, split), dtype = chosen, product.a.matrix.dtype
    element_bytes = 4 if isinstance(split, Split) else max(product.out.element_size(), 2)
    config = configure(plan.target, product, tiling, element_bytes)
    a = source(product.a, config.a_transposed, (rows_to_copy(product, config), config.block_k), 1, config)
    b = source(product.b, config.b_transposed, (config.block_k, config.width), product.finish.halves, config)
    box = config.rows // config.consumers, config.chunk * element_bytes

    def memory_for(out: Tensor) -> ThroughTma:
        return ThroughTma(box if descriptors.storable(out) else None, config.chunk, config.ragged == "m")

    built = assembly.assemble(plan, product, tiling, split, config, memory_for)
    work, prefetched = built.work, built.epilogue.prefetched
    steps = config.columns // 64 if prefetched and prefetched.tiles else 0
    defers = dtype != FP8 and work.items > plan.target.sms
    held = deferred.chunks_to_hold(built.epilogue, box[0], config.width, config.chunk) if defers else 0
    whole = dataclasses.replace(config, by_threads=a.by_threads or b.by_threads, epilogue_steps=steps, held=held)
    one_each = isinstance(split, Split) and split.parts > 1 and split.whole < work.tiles and not follows
    counter = plan.counter(needed=work.items > plan.target.sms and not one_each, spare=follows)
    if work.stream:
        work = work._replace(state=handover.allocate(plan, work.stream.shares, config, counter))
    return Launch(a, b, dataclasses.replace(built, work=work, config=whole), counter, follows)


def configure(target: Target, product: Product, tiling: Tiling, element_bytes: int) -> HopperConfig:
    dtype, consumers = product.a.matrix.dtype, min(tiling.rows // 64, 2)
    free = target.shared_memory - consumers * STAGING_BYTES - BARRIER_BYTES
    most = MOST_PAIRED_STAGES if product.schedule.paired_steps else MOST_STAGES
    stages = min(free // (ROW_BYTES * (tiling.rows + tiling.columns)), most)
    common = assembly.common_config(product, tiling, step_of(product), stages)
    scale_bytes = scaled.stage_bytes(tiling.rows, tiling.columns, common["scale_rows"])
    crowded = stages * (ROW_BYTES * (tiling.rows + tiling.columns) + scale_bytes) > free
    chunk = min(ROW_BYTES // element_bytes, common["width"])
    gathers = product.a.gather is not None or product.b.gather is not None
    return HopperConfig(
        **common,
        dtype=descriptors.TYPES[dtype],
        consumers=consumers,
        chunk=chunk,
        staging=STAGING_BYTES // (1 + crowded) // (tiling.rows // consumers * chunk * element_bytes),
        producer_warps=4 if gathers else 1,
    )


def rows_to_copy(product: Product, config: Config) -> int:
    """TMA is slow to fill in rows that do not exist, and their results are never stored."""
    few = config.columns < 64 and not config.a_transposed and not config.ragged
    return next((rows for rows in (8, 16, 32) if few and product.m <= rows), config.rows)


def can_stream(product: Product) -> bool:
    """With any other epilogue or operand, stream-K's branches spill registers."""
    light = isinstance(product.finish, Elementwise) and product.finish.light
    return light and type(product.schedule) is Dense and product.a.scales is None and product.b.second is None


def suits(tiling: Tiling, product: Product) -> bool:
    if product.a.scales is not None:  # a wave has one weight's scale, and a quantized result one scale for each row
        return tiling.columns // product.finish.halves >= BLOCK
    if tiling.columns == pieced.COLUMNS:
        plain = isinstance(product.finish, Elementwise) and product.finish.halves == 1 and product.schedule.split_k <= 1
        return plain and product.b.gather is None and product.b.second is None
    if tiling.columns < 64:
        return product.finish.halves == 1 and not product.finish.heavy and product.b.gather is None
    if tiling.columns // product.finish.halves < 64:  # each half is at least one swizzled row wide
        return False
    if product.b.gather is not None:  # the producer has the registers to gather 128 columns
        return tiling.columns <= 128
    return tiling.rows <= 128 or (product.a.gather is None and not product.finish.heavy)


def suits_a_chain(tiling: Tiling, product: Product) -> bool:
    """Little of a wave is left idle there, so fewer kernels will do."""
    if tiling.columns == pieced.COLUMNS:
        return product.n % pieced.COLUMNS == 0 and product.n % 128 != 0
    return tiling.columns >= 128 or bool(product.schedule.block)


def source(operand: Operand, transposed: bool, block: tuple[int, int], blocks: int, config: Config) -> Source:
    stored, box = (operand.matrix.mT, (block[1], block[0])) if transposed else (operand.matrix, block)
    if operand.gather is not None:
        return gathered.source(stored, operand.gather)
    if block[1] == pieced.COLUMNS:
        return pieced.source(stored, config)
    if operand.second is not None:
        return paired.source(stored, operand.second.mT if transposed else operand.second, box, blocks, config)
    values = tiled.source(stored, box, blocks, config)
    return values if operand.scales is None else scaled.source(values, operand.scales)
