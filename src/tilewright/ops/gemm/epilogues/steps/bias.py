"""The step that adds a number to each column."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.epilogues import Place, batch_start
from tilewright.ops.gemm.epilogues.steps import Step
from tilewright.runtime.arguments import strided
from tilewright.runtime.triton_compat import count_of


def step(halves: Sequence[Tensor]) -> Step:
    """The step that adds a bias. Each of its halves is `[1, groups, 1, columns]`."""
    return Step(apply, tuple(map(strided, halves)))


@triton.jit
def apply(halves: tl.tuple, values: tl.tuple, place: Place) -> tl.tuple:
    biased = ()
    for i in tl.static_range(count_of(halves)):
        pointers = batch_start(halves[i], place.tile) + place.columns * halves[i].strides[3]
        biased += (values[i] + tl.load(pointers, place.columns < place.column_end, other=0.0).to(values[i].dtype),)
    return biased
