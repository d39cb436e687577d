"""All that a chunk can work out without the state. Several programs share an SM, and fill each other's waits."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gluon.sm90 import pipeline, roles
from tilewright.gluon.sm90.store import as_staging, drain_stores
from tilewright.ops.common import sequences
from tilewright.ops.recurrent.hopper import tiles
from tilewright.ops.recurrent.hopper.tiles import SIDE, finish, start
from tilewright.ops.recurrent.kernels import chunks, decay
from tilewright.ops.recurrent.kernels.chunks import FACTORS, KEY, QUERY, Chunk, Inputs, Prepared
from tilewright.runtime.arguments import Strided
from tilewright.runtime.gluon_compat import barrier, reinterpret
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import TensorMap


class Described(NamedTuple):
    q: TensorMap
    k: TensorMap
    matrices: TensorMap


@gluon.jit
def prepare_kernel(
    inputs: Inputs, prepared: Prepared, described: Described, RUN: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """A program has a `RUN` of value heads that share their keys."""
    loads = pipeline.allocate((described.q, described.k), 1, 1)
    known = gl.allocate_shared_memory(gl.float16, [SIDE, SIDE], tiles.SWIZZLED)
    roles.follow_previous_kernel()
    number, first = gl.program_id(0) // (CONFIG.heads // RUN), gl.program_id(0) % (CONFIG.heads // RUN) * RUN
    if sequences.exists(inputs.sequences, number):
        chunk = chunks.numbered(inputs.sequences, number, first, CONFIG)
        at = tiles.loaded_at(inputs.sequences, chunk, chunk.key_head, 0)
        pipeline.fetch(loads, 0, (described.q, described.k), (at, at))
        gates = load_gates(inputs, chunk)
        q, k = pipeline.acquire(loads, 0)
        q_norm = inverse_norms(finish(start(q, tiles.transposed(q))), CONFIG) * inputs.scale
        of_queries, of_keys = start(q, tiles.transposed(k)), start(k, tiles.transposed(k))
        of_queries, of_keys = finish(of_queries), finish(of_keys)
        k_norm = inverse_norms(of_keys, CONFIG)
        products = of_queries * q_norm[:, None], of_keys * k_norm[:, None]
        barrier()  # q and k have been read, and their places serve for P and T.
        idle = [as_staging(buffer, described.matrices).index(0) for buffer in loads.buffers]
        for place in range(RUN):
            head = chunks.later_head(chunk, place)
            weights = store_factors(prepared, head, gates, q_norm, k_norm)
            if RUN > 1:
                gates = load_gates(inputs, chunks.later_head(chunk, (place + 1) % RUN))
            store_matrices(described.matrices, head, products, weights, (idle[QUERY], idle[KEY], known), CONFIG)


@gluon.jit
def load_gate(gate: Strided, chunk: Chunk, OTHERWISE: gl.constexpr) -> gl.tensor:
    places = tiles.tokens()
    if given(gate):
        pointers, inside = chunks.tokens_at(gate, chunk, chunk.head, places)
        return gl.load(pointers, inside & chunk.sequence.is_real, other=0.0).to(gl.float32)
    else:
        return gl.full_like(places, OTHERWISE, dtype=gl.float32)


@gluon.jit
def load_gates(inputs: Inputs, chunk: Chunk) -> gl.tuple:
    return load_gate(inputs.log_decay, chunk, 0.0), load_gate(inputs.beta, chunk, 1.0)


@gluon.jit
def inverse_norms(products: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The sums of squares lie on the diagonal of the tokens' products with each other."""
    i, j = tiles.places()
    squares = tiles.row_sums(gl.where(i == j, products, 0.0))
    return gl.rsqrt(squares + chunks.NORM_EPS) if CONFIG.normalize else gl.full_like(squares, 1.0)


@gluon.jit
def across(vector: gl.tensor) -> gl.tensor:
    """Shapes a vector so that it broadcasts along an accumulator's columns."""
    return gl.convert_layout(vector, tiles.BY_COLUMN)[None, :]


@gluon.jit
def store_factors(prepared: Prepared, chunk: Chunk, gates: gl.tuple, q_norm: gl.tensor, k_norm: gl.tensor) -> gl.tensor:
    """Returns the weight with which each column's token writes what each row's reads."""
    i, j = tiles.places()
    log_decay, beta = across(decay.finite(gates[0])), gates[1]
    running = tiles.row_sums(gl.where(j <= i, log_decay, 0.0))
    entering, leaving = gl.exp(running), gl.exp(tiles.row_sums(gl.where(j > i, log_decay, 0.0))) * k_norm
    factors = q_norm * entering, k_norm * entering, leaving * beta, q_norm, k_norm, beta, leaving, running
    for kind in gl.static_range(len(factors)):
        gl.store(prepared.factors + (chunk.entry * FACTORS + kind) * SIDE + tiles.tokens(), factors[kind])
    gl.store(prepared.through + chunk.entry + 0 * tiles.tokens(), entering, tiles.tokens() == SIDE - 1)
    return gl.exp(running[:, None] - across(running)) * across(k_norm * beta)


@gluon.jit
def store_matrices(
    matrices: gl.base_value,
    chunk: Chunk,
    products: gl.tuple,
    weights: gl.tensor,
    staging: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    i, j = tiles.places()
    p = gl.where(i >= j, products[QUERY] * weights, 0.0)
    tiles.send(matrices, tiles.entry_at(chunk, QUERY, CONFIG.readers), p, staging[QUERY])
    if CONFIG.readers == 2:
        t = unit_lower_inverse(gl.where(i > j, products[KEY] * weights, 0.0), staging, CONFIG)
        tiles.send(matrices, tiles.entry_at(chunk, KEY, CONFIG.readers), t, staging[KEY])
    drain_stores()
    barrier()


@gluon.jit
def unit_lower_inverse(below: gl.tensor, staging: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Inverts `I + below` as the Triton kernel does, in float16.

    The known inverse is block-diagonal, so joins can be picked afterwards.
    """
    i, j = tiles.places()
    joins, known = reinterpret(staging[KEY], gl.float16, [SIDE, SIDE], tiles.SWIZZLED), staging[2]
    tiles.publish(joins, -below)
    inverse = gl.where(i == j, 1.0, gl.where(j == i ^ 1, -below, 0.0))
    for level in gl.static_range(1, CONFIG.levels):
        started = start(inverse, joins)
        tiles.publish(known, inverse)
        inverse = finish(start(gl.where(j >> level == (i >> level) ^ 1, finish(started), 0.0), known, inverse))
        barrier()
    return inverse
