"""The two serial loops. A program has one head of one sequence, and a block of the values' channels.

They work on transposes, with those channels as the rows of every product. So the state and each result is the next
product's left operand, straight from registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import sequences
from tilewright.ops.common.elements import widened
from tilewright.ops.common.sequences import Sequence
from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import KEY, QUERY, WRITER, Chunk, Inputs, Prepared
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Pointer


class Scan(NamedTuple):
    """The backward loop has the gradient of each of these, and runs from the final state to the initial one."""

    order: Pointer | None  # The sequences start in this order.
    initial: Strided | None
    final: Strided | None
    out: Strided | None
    errors: Strided | None  # This gets E, or in the backward loop the gradient of V.
    states: Pointer | None  # This gets the state at each chunk's start, or its gradient at each chunk's end.


@triton.jit
def own_work(inputs: Inputs, order: tl.tensor, CONFIG: tl.constexpr) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """A program's sequence, head and block of channels."""
    block, rest = tl.program_id(0) % CONFIG.value_blocks, tl.program_id(0) // CONFIG.value_blocks
    number = rest // CONFIG.heads
    if given(order):
        number = tl.load(order + number)
    return sequences.numbered(inputs.sequences, number, CONFIG.chunk), rest % CONFIG.heads, block


@triton.jit
def load_operands(inputs: Inputs, prepared: Prepared, chunk: Chunk, CONFIG: tl.constexpr) -> tl.tuple:
    """A matrix for each role, each of whose tokens has a factor still to come, and the decay over the chunk."""
    channels = tl.arange(0, CONFIG.key_span)
    if CONFIG.by_channel:
        q = tl.load(chunks.decayed_at(prepared, chunk, channels, QUERY, CONFIG))
        k = tl.load(chunks.decayed_at(prepared, chunk, channels, KEY, CONFIG))
        writer = tl.load(chunks.decayed_at(prepared, chunk, channels, WRITER, CONFIG))
        return q, k, writer, tl.load(prepared.through + chunk.entry * CONFIG.key_span + channels)[None, :]
    else:
        q, k = chunks.load_readers(inputs, chunk, channels, CONFIG)
        return q, k, k, tl.load(prepared.through + chunk.entry)


@triton.jit
def factor(prepared: Prepared, chunk: Chunk, ROLE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.load(chunks.factors_at(prepared, chunk, ROLE, CONFIG))[None, :]


@triton.jit
def matrix(prepared: Prepared, chunk: Chunk, READER: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.load(chunks.matrix_at(prepared.matrices, chunk, READER, CONFIG))


@triton.jit
def scan_kernel(inputs: Inputs, prepared: Prepared, scan: Scan, CONFIG: tl.constexpr) -> None:
    sequence, head, block = own_work(inputs, scan.order, CONFIG)
    columns = block * CONFIG.value_block + tl.arange(0, CONFIG.value_block)
    state = chunks.load_state(scan.initial, inputs, sequence, head, columns, CONFIG)
    for place in range(tl.cdiv(sequence.length, CONFIG.chunk)):
        chunk = chunks.chunk_of(sequence, place, head, CONFIG)
        q, k, writer, through = load_operands(inputs, prepared, chunk, CONFIG)
        rounded = state.to(k.dtype)
        if given(scan.states):
            tl.store(chunks.kept_state_at(scan.states, chunk, block, tl.arange(0, CONFIG.key_span), CONFIG), rounded)
        e = widened(chunks.load_values(inputs.v, chunk, columns, CONFIG).T)
        if CONFIG.readers == 2:
            e -= chunks.dot(rounded, k.T, None, CONFIG) * factor(prepared, chunk, KEY, CONFIG)
            e = chunks.dot(e, matrix(prepared, chunk, KEY, CONFIG).T, None, CONFIG)
        state = chunks.dot(e * factor(prepared, chunk, WRITER, CONFIG), writer, state * through, CONFIG)
        if given(scan.out):
            out = chunks.dot(rounded, q.T, None, CONFIG) * factor(prepared, chunk, QUERY, CONFIG)
            out = chunks.dot(e, matrix(prepared, chunk, QUERY, CONFIG).T, out, CONFIG)
            chunks.store(scan.out, chunk, head, columns, out.to(k.dtype).T, CONFIG.value_size)
        if given(scan.errors):
            chunks.store(scan.errors, chunk, head, columns, e.to(k.dtype).T, CONFIG.value_size)
    chunks.store_state(scan.final, state, sequence, head, columns, CONFIG)


@triton.jit
def scan_back_kernel(inputs: Inputs, prepared: Prepared, scan: Scan, CONFIG: tl.constexpr) -> None:
    sequence, head, block = own_work(inputs, scan.order, CONFIG)
    columns = block * CONFIG.value_block + tl.arange(0, CONFIG.value_block)
    state_grad = chunks.load_state(scan.final, inputs, sequence, head, columns, CONFIG)
    count = tl.cdiv(sequence.length, CONFIG.chunk)
    for back in range(count):
        chunk = chunks.chunk_of(sequence, count - 1 - back, head, CONFIG)
        q, k, writer, through = load_operands(inputs, prepared, chunk, CONFIG)
        rounded = state_grad.to(k.dtype)
        tl.store(chunks.kept_state_at(scan.states, chunk, block, tl.arange(0, CONFIG.key_span), CONFIG), rounded)
        out_grad = chunks.load_values(scan.out, chunk, columns, CONFIG).T
        grad = chunks.dot(rounded, writer.T, None, CONFIG) * factor(prepared, chunk, WRITER, CONFIG)
        grad = chunks.dot(out_grad, matrix(prepared, chunk, QUERY, CONFIG), grad, CONFIG)
        read = widened(out_grad) * factor(prepared, chunk, QUERY, CONFIG)
        state_grad = chunks.dot(read, q, state_grad * through, CONFIG)
        if CONFIG.readers == 2:
            grad = chunks.dot(grad, matrix(prepared, chunk, KEY, CONFIG), None, CONFIG)
            state_grad = chunks.dot(grad * -factor(prepared, chunk, KEY, CONFIG), k, state_grad, CONFIG)
        chunks.store(scan.errors, chunk, head, columns, grad.to(k.dtype).T, CONFIG.value_size)
    chunks.store_state(scan.initial, state_grad, sequence, head, columns, CONFIG)
