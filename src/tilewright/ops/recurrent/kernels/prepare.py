"""All that a chunk can work out without the state."""

import triton
import triton.language as tl

from tilewright.ops.common import sequences
from tilewright.ops.common.elements import widened
from tilewright.ops.recurrent.kernels import chunks, decay
from tilewright.ops.recurrent.kernels.chunks import KEY, QUERY, WRITER, Chunk, Inputs, Prepared


@triton.jit
def unit_lower_inverse(below: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr) -> tl.tensor:
    """Inverts `I + below` by doubling its inverted diagonal blocks. A power series would cancel when keys are alike.

    Keys of length 1 keep every entry within 2, so float16 then serves, with three more bits than bfloat16.
    """
    is_half: tl.constexpr = inputs.v.pointer.dtype.element_ty.primitive_bitwidth == 16
    operand: tl.constexpr = tl.float16 if is_half and CONFIG.normalize else below.dtype
    i, j = decay.places(CONFIG)
    inverse = tl.where(i == j, 1.0, tl.where(decay.straddles(i, j, 0), -below, 0.0))
    for level in range(1, CONFIG.levels):
        known, joins = inverse.to(operand), tl.where(decay.straddles(i, j, level), -below, 0.0).to(operand)
        inverse = chunks.dot(chunks.dot(known, joins, None, CONFIG), known, inverse, CONFIG)
    return inverse


@triton.jit
def add_products(totals: tl.tuple, readers: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """Adds each reader's product with the keys to its total."""
    found = ()
    for reader in tl.static_range(CONFIG.readers):
        found += (chunks.dot(readers[reader], readers[KEY].T, totals[reader], CONFIG),)
    return found


@triton.jit
def add_decayed_products(
    totals: tl.tuple, readers: tl.tuple, log_decay: tl.tensor, inputs: Inputs, CONFIG: tl.constexpr
) -> tl.tuple:
    """The same for both readers, on and below the diagonal, with a decay for each channel."""
    i, j = decay.places(CONFIG)
    of_queries, of_keys = totals
    q, k = widened(readers[QUERY]), widened(readers[KEY])
    of_queries += tl.where(i == j, chunks.row_sums(q * k), 0.0)
    for level in range(CONFIG.levels):
        factor = tl.exp(decay.sums(decay.to_the_cut(i, j, level), log_decay, inputs, CONFIG))
        keys, counts = (k * factor).to(readers[KEY].dtype), decay.straddles(i, j, level)
        of_queries += tl.where(counts, chunks.dot(q * factor, keys.T, None, CONFIG), 0.0)
        of_keys += tl.where(counts, chunks.dot(keys, keys.T, None, CONFIG), 0.0)
    return of_queries, of_keys


@triton.jit
def store_decayed(
    prepared: Prepared,
    chunk: Chunk,
    channels: tl.tensor,
    readers: tl.tuple,
    log_decay: tl.tensor,
    inputs: Inputs,
    CONFIG: tl.constexpr,
) -> None:
    entering, leaving, through = decay.at_the_ends(log_decay, inputs, CONFIG)
    tl.store(chunks.decayed_at(prepared, chunk, channels, QUERY, CONFIG), widened(readers[QUERY]) * entering)
    tl.store(chunks.decayed_at(prepared, chunk, channels, KEY, CONFIG), widened(readers[KEY]) * entering)
    tl.store(chunks.decayed_at(prepared, chunk, channels, WRITER, CONFIG), widened(readers[KEY]) * leaving)
    tl.store(prepared.through + chunk.entry * CONFIG.key_span + channels[None, :], through)


@triton.jit
def store_factors(prepared: Prepared, chunk: Chunk, factors: tl.tuple, CONFIG: tl.constexpr) -> None:
    for kind in tl.static_range(len(factors)):
        tl.store(chunks.factors_at(prepared, chunk, kind, CONFIG)[:, None], factors[kind])


@triton.jit
def prepare_kernel(inputs: Inputs, prepared: Prepared, CONFIG: tl.constexpr) -> None:
    number = tl.program_id(0) // CONFIG.heads
    if sequences.exists(inputs.sequences, number):
        chunk = chunks.numbered(inputs.sequences, number, tl.program_id(0) % CONFIG.heads, CONFIG)
        q_squares = tl.zeros([CONFIG.chunk, 1], inputs.scale.dtype)
        k_squares = q_squares
        products = (tl.zeros([CONFIG.chunk, CONFIG.chunk], inputs.scale.dtype),)
        if CONFIG.readers == 2:
            products += products
        for block in range(CONFIG.key_span // CONFIG.key_block if CONFIG.by_channel else CONFIG.key_blocks):
            channels = block * CONFIG.key_block + tl.arange(0, CONFIG.key_block)
            readers = chunks.load_readers(inputs, chunk, channels, CONFIG)
            q_squares += chunks.row_sums(widened(readers[QUERY]) * widened(readers[QUERY]))
            k_squares += chunks.row_sums(widened(readers[KEY]) * widened(readers[KEY]))
            if CONFIG.by_channel:
                log_decay = decay.load(inputs, chunk, channels, CONFIG.chunk, CONFIG)
                store_decayed(prepared, chunk, channels, readers, log_decay, inputs, CONFIG)
                products = add_decayed_products(products, readers, log_decay, inputs, CONFIG)
            else:
                products = add_products(products, readers, CONFIG)

        q_norm, k_norm = chunks.inverse_norm(q_squares, CONFIG) * inputs.scale, chunks.inverse_norm(k_squares, CONFIG)
        beta = chunks.load_beta(inputs, chunk, CONFIG.chunk)
        written = k_norm * beta
        i, j = decay.places(CONFIG)
        if CONFIG.by_channel:
            store_factors(prepared, chunk, (q_norm, k_norm, written, q_norm, k_norm), CONFIG)
            weights = written.T
        else:
            of_head = decay.load(inputs, chunk, None, CONFIG.chunk, CONFIG)
            entering, leaving, through = decay.at_the_ends(of_head, inputs, CONFIG)
            factors = q_norm * entering, k_norm * entering, written * leaving, q_norm, k_norm
            running = decay.sums(j <= i, of_head, inputs, CONFIG)
            store_factors(prepared, chunk, factors + (beta, k_norm * leaving, running), CONFIG)
            tl.store(prepared.through + chunk.entry + tl.zeros([1, 1], tl.int32), through)
            weights = written.T * decay.between(of_head, inputs, CONFIG)

        p = tl.where(i >= j, products[QUERY] * weights * q_norm, 0.0)
        tl.store(chunks.matrix_at(prepared.matrices, chunk, QUERY, CONFIG), p)
        if CONFIG.readers == 2:
            t = unit_lower_inverse(products[KEY] * weights * k_norm, inputs, CONFIG)
            tl.store(chunks.matrix_at(prepared.matrices, chunk, KEY, CONFIG), t)
