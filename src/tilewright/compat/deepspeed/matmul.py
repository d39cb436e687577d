"""DeepSpeed's block-sparse product."""

from torch import Tensor

from tilewright.compat import triton_blocksparse


class MatMul(triton_blocksparse.matmul):
    def __init__(
        self, layout: Tensor, block: int, mode: str, trans_a: bool = False, trans_b: bool = False, bench: bool = False
    ) -> None:
        super().__init__(layout, block, mode, trans_a=trans_a, trans_b=trans_b)
        self.bench = bench
