"""Asserts on the GPU that each row of indices holds distinct entries, none of them past the last key.

A warp marks its row's entries in a bitmap in shared memory, which takes far fewer instructions than sorting them.
Triton has no atomics on shared memory, so those are written in PTX.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.common.assertions import ASSERTING
from tilewright.ops.indexed.problem import RULE, Options, Tensors, bad_entries, block_count
from tilewright.runtime.arguments import Constant, Strided, table, without_broadcast
from tilewright.runtime.plan import Plan
from tilewright.runtime.torch_compat import assert_on_device

BITS, MESSAGE = tl.constexpr(2**16), tl.constexpr(RULE)
DECLARE = tl.constexpr(f".shared .b32 bitmap[{BITS.value // 32}]; mov.b32 $0, 0;")
AT_WORD = "{ .reg .b32 at; mov.u32 at, bitmap; mad.lo.u32 at, $1, 4, at;"
CLEAR = tl.constexpr(AT_WORD + "st.shared.b32 [at], 0; mov.b32 $0, 0; }")
MARK = tl.constexpr(
    AT_WORD + ".reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p atom.shared.or.b32 $0, [at], $2; }"
)


def check(plan: Plan, t: Tensors, options: Options) -> None:
    indices = without_broadcast(t.indices, 3)
    blocks = block_count(t, options)
    if plan.target.interpreted or torch.version.hip:
        return plan.call(lambda *given: assert_on_device(~bad_entries(*given).any(), RULE), indices, blocks)
    batch, heads, queries, count = indices.shape
    sizes = heads, queries, count, blocks, Constant(32 if count <= 128 else 512)
    plan.launch(distinct_kernel, batch * heads * queries, table(indices), *sizes, num_warps=1, **ASSERTING)


@triton.jit
def distinct_kernel(
    indices: Strided, heads: tl.tensor, queries: tl.tensor, count: tl.tensor, blocks: tl.tensor, CHUNK: tl.constexpr
) -> None:
    lane, query = tl.program_id(0) // queries, tl.program_id(0) % queries
    tl.inline_asm_elementwise(DECLARE, "=r,r", [lane], tl.int32, is_pure=False, pack=1)
    row = indices.pointer + lane // heads * indices.strides[0] + lane % heads * indices.strides[1]
    row, bad = row + query * indices.strides[2], tl.zeros([CHUNK], tl.int1)
    for lowest in range(0, tl.maximum(blocks, 1), BITS):  # the bitmap covers one range of entries at a time
        for word in range(0, tl.cdiv(tl.minimum(blocks - lowest, BITS), 32), 32):
            tl.inline_asm_elementwise(CLEAR, "=r,r", [word + tl.arange(0, 32)], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        for first in range(0, count, CHUNK):
            slots = first + tl.arange(0, CHUNK)
            entries = tl.load(row + slots * indices.strides[3], slots < count, other=-1)
            place = (entries - lowest).to(tl.int32)
            bit = tl.where((entries >= lowest) & (entries < tl.minimum(blocks, lowest + BITS)), 1 << (place & 31), 0)
            before = tl.inline_asm_elementwise(MARK, "=r,r,r", [place >> 5, bit], tl.int32, is_pure=False, pack=1)
            bad |= (entries >= blocks) | (before & bit != 0)
        tl.debug_barrier()
    tl.device_assert(~bad, MESSAGE)
