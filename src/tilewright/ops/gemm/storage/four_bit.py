"""bitsandbytes' NF4 and FP4 (QLoRA, https://arxiv.org/abs/2305.14314).

The flat weight is `table[code] * scales[block]`, with two codes in a byte and the first in its high half. With double
quantization, the scales are in turn `scale_table[byte] * scale_scales[block of scales] + scale_offset`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.problem import Storage
from tilewright.runtime.integers import cdiv
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Function, Int, Pointer


@dataclass(frozen=True)
class Config:
    dtype: Any  # The library rounds to this type.
    words_in_block: int  # A word of 32 bits holds eight codes.
    scales_in_block: int
    words: int = 1024  # A program decodes this many.


class Codes(NamedTuple):
    run: Function
    config: Config
    out: Pointer
    words: Int
    weight: Pointer
    table: Pointer
    scales: Pointer
    scale_table: Pointer
    scale_scales: Pointer
    scale_offset: Pointer


def decoding(storage: Storage, tensors: Mapping[str, Tensor], out: Tensor) -> tuple[Codes, int]:
    config = Config(getattr(tl, str(storage.dtype).removeprefix("torch.")), storage.block[0] // 8, storage.block[1])
    words = out.numel() // 8
    return Codes(decode, config, out, words, *map(tensors.get, Codes._fields[4:])), cdiv(words, config.words)


@triton.jit
def decode(p: Codes, program: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr) -> None:
    words, places = program * CONFIG.words + tl.arange(0, CONFIG.words), tl.arange(0, 8)[None, :]
    blocks, inside = words // CONFIG.words_in_block, words < p.words
    scales = tl.load(p.scales + blocks, inside, other=0)
    if given(p.scale_table):
        scales = tl.load(p.scale_table + scales.to(tl.int32))
        scales *= tl.load(p.scale_scales + blocks // CONFIG.scales_in_block, inside, other=0.0)
        scales += tl.load(p.scale_offset)
    packed = tl.load(p.weight.to(tl.pointer_type(tl.int32)) + words, inside, other=0)
    codes = packed[:, None] >> (places ^ 1) * 4 & 15
    values = tl.gather(tl.load(p.table + tl.arange(0, 16)), tl.ravel(codes), 0).reshape(codes.shape) * scales[:, None]
    decoded = values.to(CONFIG.dtype).to(tl.float32).to(p.out.dtype.element_ty)
    tl.store(p.out + words[:, None].to(tl.int64) * 8 + places, decoded, inside[:, None])
