"""The forms in which other libraries store frozen weights. Each is one file, whose `decoding` plans it.

A pass decodes a weight into memory of its own, and then multiplies by that in any format. The copy is written once, and
read by every tile of tokens, where decoding in the main loop would repeat the work for each.
"""

import importlib
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common import together
from tilewright.ops.gemm.problem import Storage
from tilewright.runtime.plan import Plan


class Decoder(together.Launcher):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, decode_kernel)

    def __call__(self, storage: Storage, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        out = self.plan.empty(storage.shape, dtype)
        problem, programs = importlib.import_module(f"{__name__}.{storage.kind}").decoding(storage, tensors, out)
        self.add(problem, programs, num_warps=8, enable_fp_fusion=False)  # Their libraries round each product.
        return out


@triton.jit
def decode_kernel(problems: tl.tuple, programs: tl.tuple) -> None:
    together.run_own(problems, programs)
