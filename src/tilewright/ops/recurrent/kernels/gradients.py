"""The gradients of q, k and the gates, for all chunks at once, from what the two serial loops have kept.

Until the last kernel, those of q and k are taken with their norms held fixed. beta is never divided by: the gradient of
`beta k` is found first, and gives those of both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import sequences
from tilewright.ops.common.elements import widened
from tilewright.ops.recurrent.kernels import chunks, decay, prepare
from tilewright.ops.recurrent.kernels.chunks import KEY, LEAVING, NORMS, QUERY, WRITER, Chunk, Inputs, Prepared
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Pointer

MOST_SHARES = tl.constexpr(32)


class Scanned(NamedTuple):
    errors: Strided
    read_grads: tuple[Strided, ...]  # The gradients of O and of V. What the keys have read has the negative of that.
    states: Pointer
    state_grads: Pointer


class Found(NamedTuple):
    """The gradients, or the programs' shares of them. Those of the gates then have a column for each share."""

    q: Strided  # The shares have a head for each run of value heads.
    k: Strided
    log_decay: Strided | None
    beta: Strided | None


@triton.jit
def factor_of(prepared: Prepared, chunk: Chunk, KIND: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.load(chunks.factors_at(prepared, chunk, KIND, CONFIG))[:, None]


@triton.jit
def zeros(inputs: Inputs, COLUMNS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A sum for each reader."""
    found = ()
    for _ in tl.static_range(CONFIG.readers):
        found += (tl.zeros([CONFIG.chunk, COLUMNS], inputs.scale.dtype),)
    return found


@triton.jit
def add_reads(
    totals: tl.tuple, scanned: Scanned, chunk: Chunk, columns: tl.tensor, other: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The products of the gradients of what each reader has read with another matrix."""
    found = ()
    for reader in tl.static_range(CONFIG.readers):
        grad = chunks.load_values(scanned.read_grads[reader], chunk, columns, CONFIG)
        found += (chunks.dot(grad, other, totals[reader], CONFIG),)
    return found


@triton.jit
def pairs_kernel(inputs: Inputs, prepared: Prepared, scanned: Scanned, shares: Found, CONFIG: tl.constexpr) -> None:
    """Puts the gradients of each reader's products with `beta k` in the places of P and T."""
    number = tl.program_id(0) // CONFIG.heads
    if sequences.exists(inputs.sequences, number):
        chunk = chunks.numbered(inputs.sequences, number, tl.program_id(0) % CONFIG.heads, CONFIG)
        sums = zeros(inputs, CONFIG.chunk, CONFIG)
        for block in range(CONFIG.value_blocks):
            columns = block * CONFIG.value_block + tl.arange(0, CONFIG.value_block)
            errors = chunks.load_values(scanned.errors, chunk, columns, CONFIG)
            sums = add_reads(sums, scanned, chunk, columns, errors.T, CONFIG)
        weights = factor_of(prepared, chunk, NORMS + KEY, CONFIG).T
        if not CONFIG.by_channel:
            weights = weights * decay.between(decay.load(inputs, chunk, None, CONFIG.chunk, CONFIG), inputs, CONFIG)
        i, j = decay.places(CONFIG)
        grads = (tl.where(i >= j, sums[QUERY] * weights * factor_of(prepared, chunk, NORMS + QUERY, CONFIG), 0.0),)
        if CONFIG.readers == 2:
            grads += (tl.where(i > j, sums[KEY] * weights * -factor_of(prepared, chunk, NORMS + KEY, CONFIG), 0.0),)
        for reader in tl.static_range(CONFIG.readers):
            tl.store(chunks.matrix_at(prepared.matrices, chunk, reader, CONFIG), grads[reader])
        if given(shares.log_decay) and not CONFIG.by_channel:
            products = zeros(inputs, CONFIG.chunk, CONFIG)
            for block in range(CONFIG.key_blocks):
                channels = block * CONFIG.key_block + tl.arange(0, CONFIG.key_block)
                products = prepare.add_products(products, chunks.load_readers(inputs, chunk, channels, CONFIG), CONFIG)
            of_logs = grads[QUERY] * products[QUERY]
            if CONFIG.readers == 2:
                of_logs += grads[KEY] * products[KEY]
            share = decay.between_backward(of_logs * chunks.load_beta(inputs, chunk, CONFIG.chunk).T, inputs, CONFIG)
            last = CONFIG.key_blocks + tl.arange(0, 1)
            chunks.store(shares.log_decay, chunk, chunk.head, last, share, CONFIG.key_blocks + 1)


@triton.jit
def through_states(
    inputs: Inputs, scanned: Scanned, chunk: Chunk, channels: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Takes the gradients through the states, before their decays and norms.

    It returns those of the readers, of the writer, and of the decay over the chunk.
    """
    read = zeros(inputs, CONFIG.key_block, CONFIG)
    written = tl.zeros([CONFIG.chunk, CONFIG.key_block], inputs.scale.dtype)
    through = tl.zeros([CONFIG.key_block], inputs.scale.dtype)
    for block in range(CONFIG.value_blocks):
        columns = block * CONFIG.value_block + tl.arange(0, CONFIG.value_block)
        state = tl.load(chunks.kept_state_at(scanned.states, chunk, block, channels, CONFIG))
        state_grad = tl.load(chunks.kept_state_at(scanned.state_grads, chunk, block, channels, CONFIG))
        read = add_reads(read, scanned, chunk, columns, state, CONFIG)
        written = chunks.dot(chunks.load_values(scanned.errors, chunk, columns, CONFIG), state_grad, written, CONFIG)
        through += tl.sum(widened(state) * widened(state_grad), 0)
    return read, written, through[None, :]


@triton.jit
def through_pairs(
    pairs: tl.tensor,
    reader: tl.tensor,
    writer: tl.tensor,
    read_grad: tl.tensor,
    written_grad: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the gradients of a product's two operands to those so far, which may be `None`."""
    read_grad = chunks.dot(pairs, writer.to(pairs.dtype), read_grad, CONFIG)
    return read_grad, chunks.dot(pairs.T, reader.to(pairs.dtype), written_grad, CONFIG)


@triton.jit
def through_decayed_pairs(
    pairs: tl.tensor,
    reader: tl.tensor,
    writer: tl.tensor,
    log_decay: tl.tensor,
    grads: tl.tuple,
    inputs: Inputs,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The same with a decay for each channel, whose gradient is the third."""
    read_grad, written_grad, decay_grad = grads
    i, j = decay.places(CONFIG)
    diagonal = chunks.row_sums(tl.where(i == j, widened(pairs), 0.0))
    read_grad += diagonal * writer
    written_grad += diagonal * reader
    for level in range(CONFIG.levels):
        factor = tl.exp(decay.sums(decay.to_the_cut(i, j, level), log_decay, inputs, CONFIG))
        counted = tl.where(decay.straddles(i, j, level), pairs, tl.zeros_like(pairs))
        read, written = through_pairs(counted, reader * factor, writer * factor, None, None, CONFIG)
        read_grad += read * factor
        written_grad += written * factor
        of_logs = (read * reader + written * writer) * factor
        decay_grad += decay.sums(decay.to_the_cut(j, i, level), of_logs, inputs, CONFIG)
    return read_grad, written_grad, decay_grad


@triton.jit
def gradients_of_head(
    inputs: Inputs,
    prepared: Prepared,
    scanned: Scanned,
    shares: Found,
    chunk: Chunk,
    block: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the gates' shares, and returns the value head's gradients of a block of q and k."""
    channels = block * CONFIG.key_block + tl.arange(0, CONFIG.key_block)
    read, written, through_grad = through_states(inputs, scanned, chunk, channels, CONFIG)
    readers, beta = chunks.load_readers(inputs, chunk, channels, CONFIG), chunks.load_beta(inputs, chunk, CONFIG.chunk)
    if CONFIG.by_channel:
        log_decay = decay.load(inputs, chunk, channels, CONFIG.chunk, CONFIG)
        entering, leaving, through = decay.at_the_ends(log_decay, inputs, CONFIG)
        k_norm = factor_of(prepared, chunk, NORMS + KEY, CONFIG)
        factors = entering * factor_of(prepared, chunk, NORMS + QUERY, CONFIG), entering * k_norm, leaving * k_norm
    else:
        factors = factor_of(prepared, chunk, QUERY, CONFIG), factor_of(prepared, chunk, KEY, CONFIG)
        factors += (factor_of(prepared, chunk, LEAVING, CONFIG),)
        through = tl.load(prepared.through + chunk.entry)
    written *= factors[WRITER]
    grads = (read[QUERY] * factors[QUERY],)
    of_entering, writer = grads[QUERY] * widened(readers[QUERY]), widened(readers[KEY]) * beta
    if CONFIG.readers == 2:
        grads += (read[KEY] * -factors[KEY],)
        of_entering += grads[KEY] * widened(readers[KEY])
    decay_grad = decay.at_the_ends_backward(of_entering, written * writer, through_grad * through, inputs, CONFIG)

    found = ()
    for reader in tl.static_range(CONFIG.readers):
        pairs = tl.load(chunks.matrix_at(prepared.matrices, chunk, reader, CONFIG))
        if CONFIG.by_channel:
            grad, written, decay_grad = through_decayed_pairs(
                pairs, widened(readers[reader]), writer, log_decay, (grads[reader], written, decay_grad), inputs, CONFIG
            )
        else:
            grad, written = through_pairs(pairs, readers[reader], writer, grads[reader], written, CONFIG)
        found += (grad,)

    share = block + tl.arange(0, 1)
    if CONFIG.by_channel:
        chunks.store(shares.log_decay, chunk, chunk.head, channels, decay_grad, CONFIG.key_size)
    elif given(shares.log_decay):
        chunks.store(shares.log_decay, chunk, chunk.head, share, decay_grad, CONFIG.key_blocks)
    if CONFIG.readers == 2:
        beta_grad = chunks.row_sums(written * widened(readers[KEY]))
        chunks.store(shares.beta, chunk, chunk.head, share, beta_grad, CONFIG.key_blocks)
        return found[QUERY], found[KEY] + written * beta
    else:
        return found[QUERY], written


@triton.jit
def shares_kernel(inputs: Inputs, prepared: Prepared, scanned: Scanned, shares: Found, CONFIG: tl.constexpr) -> None:
    """A program has a block of the keys' channels, and a run of value heads that share their keys."""
    RUNS: tl.constexpr = CONFIG.heads // CONFIG.run
    block, rest = tl.program_id(0) % CONFIG.key_blocks, tl.program_id(0) // CONFIG.key_blocks
    number, run = rest // RUNS, rest % RUNS
    if sequences.exists(inputs.sequences, number):
        q_grad = tl.zeros([CONFIG.chunk, CONFIG.key_block], inputs.scale.dtype)
        k_grad = q_grad
        for place in range(CONFIG.run):
            of_head = chunks.numbered(inputs.sequences, number, run * CONFIG.run + place, CONFIG)
            grads = gradients_of_head(inputs, prepared, scanned, shares, of_head, block, CONFIG)
            q_grad += grads[QUERY]
            k_grad += grads[KEY]
        chunk, channels = chunks.numbered(inputs.sequences, number, run, CONFIG), tl.arange(0, CONFIG.key_block)
        chunks.store(shares.q, chunk, run, block * CONFIG.key_block + channels, q_grad, CONFIG.key_size)
        chunks.store(shares.k, chunk, run, block * CONFIG.key_block + channels, k_grad, CONFIG.key_size)


@triton.jit
def finish_keys(
    x: Strided, shares: Strided, out: Strided, chunk: Chunk, ROWS: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """`out` may be `shares` itself."""
    RUNS: tl.constexpr = CONFIG.group // CONFIG.run
    channels = tl.arange(0, CONFIG.key_span)
    grad = widened(chunks.load(shares, chunk, chunk.key_head * RUNS, channels, CONFIG.key_size, ROWS))
    for run in range(1, RUNS):
        grad += widened(chunks.load(shares, chunk, chunk.key_head * RUNS + run, channels, CONFIG.key_size, ROWS))
    if CONFIG.normalize:
        unit = widened(chunks.load(x, chunk, chunk.key_head, channels, CONFIG.key_size, ROWS))
        unit *= chunks.inverse_norm(chunks.row_sums(unit * unit), CONFIG)
        grad -= unit * chunks.row_sums(grad * unit)
    tl.debug_barrier()  # Several threads may read an element that one of them overwrites.
    chunks.store(out, chunk, chunk.key_head, channels, grad, CONFIG.key_size)


@triton.jit
def finish_gate(shares: Strided, out: Strided, chunk: Chunk, COUNT: tl.constexpr, ROWS: tl.constexpr) -> None:
    total = chunks.row_sums(chunks.load(shares, chunk, chunk.head, tl.arange(0, MOST_SHARES), COUNT, ROWS))
    chunks.store(out, chunk, chunk.head, tl.arange(0, 1), total, 1)


@triton.jit
def finish_kernel(inputs: Inputs, shares: Found, found: Found, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Adds up the shares, and goes back through the norms. A program has some of a chunk's rows, and one key head."""
    PARTS: tl.constexpr = CONFIG.chunk // ROWS
    KEY_HEADS: tl.constexpr = CONFIG.heads // CONFIG.group
    key_head, rest = tl.program_id(0) % KEY_HEADS, tl.program_id(0) // KEY_HEADS
    if sequences.exists(inputs.sequences, rest // PARTS):
        whole = chunks.numbered(inputs.sequences, rest // PARTS, key_head * CONFIG.group, CONFIG)
        rows = Chunk(whole.sequence, whole.first + rest % PARTS * ROWS, whole.head, key_head, whole.entry)
        finish_keys(inputs.q, shares.q, found.q, rows, ROWS, CONFIG)
        finish_keys(inputs.k, shares.k, found.k, rows, ROWS, CONFIG)
        for place in range(CONFIG.group):
            of_head = chunks.later_head(rows, place)
            if given(found.log_decay) and not CONFIG.by_channel:
                finish_gate(shares.log_decay, found.log_decay, of_head, CONFIG.key_blocks + 1, ROWS)
            if given(found.beta):
                finish_gate(shares.beta, found.beta, of_head, CONFIG.key_blocks, ROWS)
