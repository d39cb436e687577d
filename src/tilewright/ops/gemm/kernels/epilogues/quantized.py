"""A bias and an activation whose result is the next FP8 product's operand, quantized while it is in registers."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.kernels import scales
from tilewright.ops.gemm.kernels.epilogues import Epilogue, Memory, Outputs, Place, absolute, chunk_place, row_vector
from tilewright.ops.gemm.kernels.epilogues.elementwise import Chain, Elementwise, take
from tilewright.ops.gemm.kernels.product import Config, Product
from tilewright.ops.gemm.kernels.scales import BLOCK, Scales
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given


class Quantizing(NamedTuple):
    chain: Chain
    pre: Outputs
    scales: Scales


@dataclass(frozen=True)
class Quantized:
    """The product's `out` gets the values. A tile must be one block wide."""

    before: Elementwise
    scales: Tensor

    heavy: ClassVar[bool] = False

    @property
    def halves(self) -> int:
        return self.before.halves

    def epilogue(self, plan: Plan, product: Product, config: Config, memory: Memory) -> Epilogue:
        plain = self.before.epilogue(plan, product, config, memory)
        pre = None if self.before.pre is None else plain.late
        return Epilogue(plain.out, Quantizing(plain.state, pre, scales.scales_of(self.scales)), finish)


@triton.jit
def finish(
    epilogue: Epilogue, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> None:
    HALVES: tl.constexpr = CONFIG.columns // CONFIG.width
    COUNT: tl.constexpr = len(chunks) // HALVES
    first, results = absolute(within), ()
    for i in tl.static_range(COUNT):
        values = (chunks[i], chunks[COUNT + i]) if HALVES == 2 else (chunks[i],)
        place = chunk_place(first, i)
        if given(epilogue.state.chain.to_late):
            values = take(epilogue.state.chain.to_late, values, place)
        if given(epilogue.state.pre):
            for half in tl.static_range(HALVES):
                epilogue.state.pre[half].store(
                    epilogue.state.pre[half], place, values[half], context, i * HALVES + half, CONFIG
                )
            values = take(epilogue.state.chain.to_out, values, place)
        results += (tl.where(place.columns < place.column_end, values[0], 0.0),)
    peaks = tl.max(tl.maximum(tl.abs(results[0]), tl.abs(results[COUNT - 1])), 1)
    scale, inverse = scales.scale_and_inverse(peaks)
    rows = row_vector(first)
    tl.store(
        scales.addresses(epilogue.state.scales, 0, first.column // BLOCK, rows)[0], scale, rows < first.tile.row_end
    )
    block = results[0] * inverse[:, None]
    if COUNT == 2:
        block = tl.join(block, results[1] * inverse[:, None]).permute(0, 2, 1).reshape(block.shape[0], BLOCK)
    whole = Place(first.tile, first.row, first.column, first.rows, first.columns, first.column + BLOCK)
    epilogue.out.store(epilogue.out, whole, scales.rounded(block), context, len(chunks), CONFIG)
