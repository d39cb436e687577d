"""DeepSpeed's block-sparse softmax, which works in place."""

from torch import Tensor

from tilewright.compat import triton_blocksparse


class Softmax(triton_blocksparse.softmax):
    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        super().__init__(layout, block, bench=bench)
