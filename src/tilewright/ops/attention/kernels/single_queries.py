"""Among packed queries on a paged cache, takes out the sequences that have only one, and runs them as a batch.

That splits their keys, and gives them the bits that they have in a call without prompts.
"""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.kernels import planning, split_keys
from tilewright.ops.attention.kernels.scheduler import View
from tilewright.ops.attention.kernels.softmax import Rows
from tilewright.ops.attention.kernels.split_keys import Attend
from tilewright.ops.attention.problem import Options, Tensors, sequence_count
from tilewright.ops.common import ragged
from tilewright.ops.common.ragged import Ragged
from tilewright.runtime.arguments import Constant, Stride, Strided, table
from tilewright.runtime.integers import next_power_of_two
from tilewright.runtime.plan import Plan


def attend(whole: Attend, plan: Plan, t: Tensors, options: Options, out: Tensor, rows: Rows) -> None:
    assert t.cu_q is not None and t.key_lengths is not None
    batch = sequence_count(t)
    _, heads, tokens, _ = t.q.shape
    if not batch:
        return
    groups = plan.once(ragged.cut, t.cu_q, tokens, 128, 2)
    q, results = (plan.empty((batch, heads, 1, x.shape[3]), x.dtype) for x in (t.q, out))
    lengths, stats = plan.empty([batch], t.key_lengths.dtype), plan.empty((3, batch, heads, 1), rows.stats.dtype)
    width = Constant(next_power_of_two(max(t.q.shape[3], out.shape[3])))
    views = planning.view(t.q), planning.view(q), table(t.key_lengths), lengths
    plan.launch(take_kernel, batch * heads, groups, *views, heads, width, num_warps=1)
    own = Rows(stats, Stride(batch * heads), stats[2], None, None, None)
    split_keys.attend(whole, plan, t._replace(q=q, cu_q=None, key_lengths=lengths), options, results, own)
    views = planning.view(results), planning.view(out), own.lse, rows.lse
    plan.launch(put_kernel, batch * heads, groups, *views, heads, Stride(tokens), width, num_warps=1)


@triton.jit
def places(packed: View, batched: View, groups: Ragged, heads: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's row in both the packed and the batched tensor, which of its elements there are, and its token."""
    sequence, head, columns = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, WIDTH)
    start, end = ragged.extent(groups, sequence)
    in_packed = packed.pointer + head * packed.strides[1] + start * packed.strides[2] + columns * packed.strides[3]
    in_batched = batched.pointer + sequence * batched.strides[0] + head * batched.strides[1] + columns
    return in_packed, in_batched, columns < packed.width, tl.where(end - start == 1, start, -1)


@triton.jit
def take_kernel(
    groups: Ragged, q: View, batched: View, given: Strided, lengths: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """The other sequences get no keys."""
    source, target, inside, token = places(q, batched, groups, heads, WIDTH)
    tl.store(target, tl.load(source, inside & (token >= 0), other=0.0), inside)
    sequence = tl.program_id(0) // heads
    length = tl.load(given.pointer + sequence * given.strides[0], token >= 0, other=0)
    tl.store(lengths + sequence, length, tl.program_id(0) % heads == 0)


@triton.jit
def put_kernel(
    groups: Ragged,
    batched: View,
    out: View,
    found: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    target, source, inside, token = places(out, batched, groups, heads, WIDTH)
    if token >= 0:
        tl.store(target, tl.load(source, inside), inside)
        tl.store(lse + tl.program_id(0) % heads * tokens + token, tl.load(found + tl.program_id(0)))
