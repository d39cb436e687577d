"""Puts a product's scheduler and epilogue together around a main loop, whichever backend's it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.ops.gemm.epilogues import EpilogueParams, Memory, partial_sums
from tilewright.ops.gemm.matrices import Config, Tiling
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.schedulers import Scheduler, halves, split_k, stream_k
from tilewright.ops.gemm.schedulers.decompositions import Decomposition, HalfTiles, StreamK
from tilewright.runtime.plan import Plan


def common_config(product: Product, tiling: Tiling, block_k: int, stages: int) -> dict[str, Any]:
    """The fields of `Config`, to which a backend adds its own."""
    a_transposed, b_transposed = (letter == "t" for letter in product.layout)
    width = tiling.tile_n // product.halves
    return vars(Config(tiling.tile_m, tiling.tile_n, width, block_k, stages, a_transposed, b_transposed))


@dataclass(frozen=True)
class Assembly:
    """A main loop is launched on `work` and `epilogue`, and then calls `conclude`."""

    work: Scheduler
    epilogue: EpilogueParams
    config: Config
    parts: Tensor | None  # With K split, the main loop's epilogue writes these,
    last: EpilogueParams  # and the product's own runs in the kernel that adds them up.

    def conclude(self, plan: Plan) -> EpilogueParams:
        if self.parts is not None:
            partial_sums.add_up(plan, self.parts, self.last, self.work, self.config)
        return self.last


def assemble(
    plan: Plan,
    product: Product,
    tiling: Tiling,
    decomposition: Decomposition,
    config: Config,
    memory_for: Callable[[Tensor], Memory],
) -> Assembly:
    """`memory_for` takes the tensor that the main loop's epilogue will have as its `out`."""
    work = product.schedule.scheduler(plan, product, tiling, config)
    split = None
    if isinstance(decomposition, StreamK):
        work = stream_k.divided(work, decomposition)
        plan.config["stream_k"] = True
    elif isinstance(decomposition, HalfTiles):
        work = halves.divided(work, decomposition)
    elif decomposition:
        work = split_k.divided(work, decomposition)
        split = decomposition
    if work.items >= 2**30:
        raise ValueError(f"this product has {work.items} tiles, and the limit is 2^30")
    plan.config |= {"tile": (config.rows, config.columns, config.block_k), "stages": config.stages}
    plan.config |= {"layout": product.layout, "split_k": split.parts - 1 + split.pieces if split else 1}
    last = product.epilogue.params(plan, product, config, Memory() if split else memory_for(product.out))
    if split is None:
        return Assembly(work, last, config, None, last)
    parts = partial_sums.allocate(plan, product, work, config)
    return Assembly(work, partial_sums.params(parts, memory_for(parts)), config, parts, last)
