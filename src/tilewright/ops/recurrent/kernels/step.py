"""Sequences of one token, as in generation. They need no products, and go at the speed at which states can be moved."""

import triton
import triton.language as tl

from tilewright.ops.common.elements import widened
from tilewright.ops.recurrent.kernels import chunks, decay, scan
from tilewright.ops.recurrent.kernels.chunks import Inputs
from tilewright.ops.recurrent.kernels.scan import Scan


@triton.jit
def step_kernel(inputs: Inputs, step: Scan, CONFIG: tl.constexpr) -> None:
    """Among packed sequences it runs last, and writes over what the chunks gave, so that no bit depends on packing."""
    sequence, head, block = scan.own_work(inputs, None, CONFIG)
    if sequence.length == 1:
        chunk, channels = chunks.chunk_of(sequence, 0, head, CONFIG), tl.arange(0, CONFIG.key_span)
        columns = block * CONFIG.value_block + tl.arange(0, CONFIG.value_block)
        q = widened(chunks.load(inputs.q, chunk, chunk.key_head, channels, CONFIG.key_size, 1))
        k = widened(chunks.load(inputs.k, chunk, chunk.key_head, channels, CONFIG.key_size, 1))
        q *= chunks.inverse_norm(chunks.row_sums(q * q), CONFIG) * inputs.scale
        k *= chunks.inverse_norm(chunks.row_sums(k * k), CONFIG)
        state = chunks.load_state(step.initial, inputs, sequence, head, columns, CONFIG)
        state *= tl.exp(decay.load(inputs, chunk, channels, 1, CONFIG))
        error = widened(chunks.load(inputs.v, chunk, head, columns, CONFIG.value_size, 1)).T
        if CONFIG.readers == 2:
            error = (error - chunks.row_sums(state * k)) * chunks.load_beta(inputs, chunk, 1)
        state += error * k
        chunks.store(step.out, chunk, head, columns, chunks.row_sums(state * q).T, CONFIG.value_size)
        chunks.store_state(step.final, state, sequence, head, columns, CONFIG)
