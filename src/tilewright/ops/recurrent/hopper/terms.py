"""The terms of a head's gradients, as one of the two consumers in `gradients` works them out from its products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.gluon.sm90 import roles
from tilewright.ops.recurrent.hopper import tiles
from tilewright.ops.recurrent.hopper.tiles import (
    BY_COLUMN,
    BY_ROW,
    SIDE,
    by_column,
    by_row,
    finish,
    row_sums,
    start,
    transposed,
)
from tilewright.ops.recurrent.kernels import chunks
from tilewright.ops.recurrent.kernels.chunks import BETA, KEY, LEAVING, NORMS, QUERY, RUNNING, WRITER, Chunk
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given

# Each consumer's share of a token's part in the gradient of `log_decay`, at that token and the earlier ones, and at the
# later ones; of its beta's gradient; and the sum of its column of pairs, which both gates have a part in.
AT_EARLIER, AT_LATER, OF_BETA, OF_COLUMN, SUMS = (gl.constexpr(index) for index in range(5))
# The consumers meet at these barriers: when both have read what they last exchanged, and when both have written anew.
READ, WRITTEN = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def through_decays(
    by_role: gl.tuple, at_all: gl.tensor, readers: gl.tuple, factors: gl.tuple, grads: gl.tuple, CONFIG: gl.constexpr
) -> gl.tuple:
    """Adds the roles' gradients to those of q and k, and starts the tokens' sums."""
    HALF: gl.constexpr = CONFIG.key_block
    entering = row_sums(by_role[QUERY] * tiles.as_accumulator(readers[QUERY])) * factors[QUERY].load(BY_ROW)
    q_grad = grads[QUERY] + by_role[QUERY] * by_row(factors[QUERY], HALF)
    keys = tiles.as_accumulator(readers[KEY])
    of_beta = row_sums(by_role[WRITER] * keys) * factors[LEAVING].load(BY_ROW)
    k_grad = grads[KEY] + by_role[WRITER] * by_row(factors[WRITER], HALF)
    if CONFIG.readers == 2:
        entering -= row_sums(by_role[KEY] * keys) * factors[KEY].load(BY_ROW)
        k_grad -= by_role[KEY] * by_row(factors[KEY], HALF)
    return (q_grad, k_grad), (entering + at_all, of_beta * factors[BETA].load(BY_ROW) + at_all, of_beta)


@gluon.jit
def exchange(
    shared_pairs: gl.shared_memory_descriptor,
    shared_sums: gl.shared_memory_descriptor,
    sums: gl.tuple,
    pairs: gl.tensor,
    readers: gl.tuple,
    factors: gl.tuple,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Gives the pairs their weights, adds their part to the tokens' sums, and hands both to the other consumer.

    A pair's decay spans the tokens from just after its column to its row. So its share counts at the row and before,
    and is taken back at the column and before. The diagonal, which would only cancel, is left out.
    """
    i, j = tiles.places()
    at_earlier, at_later, of_beta = sums
    of_column = gl.zeros([SIDE], gl.float32, BY_COLUMN)
    if WHO < CONFIG.readers:
        products = start(readers[2 * WHO + 1], transposed(readers[3]), start(readers[2 * WHO], transposed(readers[2])))
        weights = gl.exp(by_row(factors[RUNNING]) - by_column(factors[RUNNING])) * by_column(factors[NORMS + KEY])
        if WHO == QUERY:
            pairs = gl.where(i >= j, pairs * weights * by_row(factors[NORMS + QUERY]), 0.0)
        else:
            pairs = gl.where(i > j, pairs * weights * -by_row(factors[NORMS + KEY]), 0.0)
        of_logs, beta = pairs * finish(products), by_column(factors[BETA])
        if WHO == QUERY:
            of_beta += row_sums(gl.where(i == j, of_logs, 0.0))
        of_logs = gl.where(i > j, of_logs, 0.0)
        at_earlier += row_sums(of_logs * beta)
        of_column = gl.sum(of_logs, 0)
        pairs *= beta
    roles.sync(READ)
    if WHO < CONFIG.readers:
        shared_pairs.index(WHO).store(pairs.to(shared_pairs.dtype))
    hand_over(shared_sums, (at_earlier, at_later, of_beta, of_column), WHO)


@gluon.jit
def hand_over(sums: gl.shared_memory_descriptor, own: gl.tuple, WHO: gl.constexpr) -> None:
    for kind in gl.static_range(SUMS):
        sums.index(WHO * SUMS + kind).store(own[kind])
    fence_async_shared()
    roles.sync(WRITTEN)


@gluon.jit
def through_pairs(
    pairs: gl.shared_memory_descriptor,
    zero: gl.tensor,
    q: gl.shared_memory_descriptor,
    k: gl.shared_memory_descriptor,
    grads: gl.tuple,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Starts adding the gradients of the operands of each reader's products with the keys. For `zero`, see `anew`."""
    of_queries = pairs.index(zero + QUERY)
    q_sum, k_sum = start(of_queries, k, grads[QUERY]), start(transposed(of_queries), q, grads[KEY])
    if CONFIG.readers == 2:
        of_keys = pairs.index(zero + KEY)
        k_sum = start(transposed(of_keys), k, start(of_keys, k, k_sum))
    return q_sum, k_sum


@gluon.jit
def total(sums: gl.shared_memory_descriptor, KIND: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return sums.index(KIND).load(LAYOUT) + sums.index(SUMS + KIND).load(LAYOUT)


@gluon.jit
def store_gate(
    log_decay: Strided,
    beta: Strided,
    chunk: Chunk,
    sums: gl.shared_memory_descriptor,
    factors: gl.tuple,
    WHO: gl.constexpr,
) -> None:
    """Stores a gate's gradient. One consumer has that of `beta`, and the other that of `log_decay`."""
    i, j = tiles.places()
    if WHO == 0 and given(beta):
        pointers, inside = chunks.tokens_at(beta, chunk, chunk.head, tiles.tokens())
        gl.store(pointers, total(sums, OF_BETA, BY_ROW) + total(sums, OF_COLUMN, BY_ROW), inside)
    if WHO == 1 and given(log_decay):
        taken_back = total(sums, OF_COLUMN, BY_COLUMN) * factors[BETA].load(BY_COLUMN)
        at_earlier, at_later = total(sums, AT_EARLIER, BY_COLUMN) - taken_back, total(sums, AT_LATER, BY_COLUMN)
        pointers, inside = chunks.tokens_at(log_decay, chunk, chunk.head, tiles.tokens())
        gl.store(pointers, row_sums(gl.where(j >= i, at_earlier[None, :], at_later[None, :])), inside)


@gluon.jit
def through_norms(grads: gl.tuple, readers: gl.tuple, sums: gl.shared_memory_descriptor, WHO: gl.constexpr) -> gl.tuple:
    """Removes from each gradient its part along the token's own q or k."""
    q, k = tiles.as_accumulator(readers[QUERY]), tiles.as_accumulator(readers[KEY])
    own = gl.sum(grads[QUERY] * q, 1), gl.sum(q * q, 1), gl.sum(grads[KEY] * k, 1), gl.sum(k * k, 1)
    roles.sync(READ)
    hand_over(sums, own, WHO)
    LAYOUT: gl.constexpr = own[0].type.layout
    along_q = total(sums, 0, LAYOUT) / (total(sums, 1, LAYOUT) + chunks.NORM_EPS)
    along_k = total(sums, 2, LAYOUT) / (total(sums, 3, LAYOUT) + chunks.NORM_EPS)
    return grads[QUERY] - q * along_q[:, None], grads[KEY] - k * along_k[:, None]
