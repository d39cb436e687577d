"""Transformers' fine-grained FP8: E4M3 values, with a float32 scale for each block of rows and columns.

The values are read as bytes, so a GPU without FP8 decodes them too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.elements import at
from tilewright.ops.gemm.problem import Storage
from tilewright.runtime.arguments import Size, Strided, strided, table
from tilewright.runtime.integers import cdiv
from tilewright.runtime.types import Function, Int


@dataclass(frozen=True)
class Config:
    block_rows: int
    columns: int  # A tile is one block wide,
    rows: int = 64  # and this high.


class Blocks(NamedTuple):
    run: Function
    config: Config
    weight: Strided
    scales: Strided
    out: Strided
    m: Int
    n: Int


def decoding(storage: Storage, tensors: Mapping[str, Tensor], out: Tensor) -> tuple[Blocks, int]:
    config = Config(*map(int, storage.block))
    m, n = storage.shape
    problem = Blocks(decode, config, strided(tensors["weight"]), table(tensors["scales"]), strided(out), m, Size(n))
    return problem, cdiv(m, config.rows) * cdiv(n, config.columns)


@triton.jit
def decode(p: Blocks, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    down, across = program // tl.cdiv(p.n, CONFIG.columns), program % tl.cdiv(p.n, CONFIG.columns)
    rows = down * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
    columns = across * CONFIG.columns + tl.arange(0, CONFIG.columns)[None, :]
    inside = (rows < p.m) & (columns < p.n)
    codes = tl.load(at(p.weight, rows, columns), inside, other=0).to(tl.uint16)
    # An E4M3's bits are those of a float16 that is 256 times smaller, except that its largest code means NaN.
    magnitudes = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes & 0x7F) << 7)
    values = (magnitudes | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    scales = tl.load(at(p.scales, rows // CONFIG.block_rows, across), rows < p.m, other=0.0)
    tl.store(at(p.out, rows, columns), (values * scales).to(p.out.pointer.dtype.element_ty), inside)
