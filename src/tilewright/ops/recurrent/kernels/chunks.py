"""A call's tensors as its kernels see them: a chunk of one head at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.common import sequences
from tilewright.ops.common.sequences import Sequence, Sequences
from tilewright.ops.recurrent import problem
from tilewright.runtime.arguments import Strided
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

NORM_EPS = tl.constexpr(problem.NORM_EPS)
# The roles of q and k, by which the workspace is indexed. The first two are the readers.
QUERY, KEY, WRITER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# A token has a factor for each role, and then the two readers' norms. With a decay for each head, it also has its beta,
# the writer's factor without that, and the running sum of `log_decay` in its chunk.
NORMS, BETA, LEAVING, RUNNING, FACTORS = (tl.constexpr(index) for index in (3, 5, 6, 7, 8))


@dataclass(frozen=True)
class Config:
    chunk: int
    levels: int  # A chunk can be halved this many times.
    heads: int
    group: int  # This many value heads share a key head,
    run: int  # and one program adds up the gradients of this many of them.
    key_size: int
    value_size: int
    key_span: int  # The size of a key, as a power of two.
    key_block: int  # The parallel kernels take this many of a key's channels at a time,
    value_block: int  # and all kernels this many of a value's.
    key_blocks: int
    value_blocks: int
    readers: int  # This is 2 under the delta rule, and otherwise 1.
    by_channel: bool  # Whether each of a key's channels has a decay of its own.
    normalize: bool
    precision: str  # How float32 operands are multiplied.


class Inputs(NamedTuple):
    sequences: Sequences
    q: Strided
    k: Strided
    v: Strided
    log_decay: Strided | None
    beta: Strided | None
    scale: Float


class Prepared(NamedTuple):
    """The chunks' matrices and factors that do not depend on the state.

    Each has an entry for every head of every chunk. No normalised copy of q or k is ever made.
    """

    matrices: Pointer  # [readers, chunk, chunk] P and T
    factors: Pointer  # [FACTORS, chunk] what each token's q or k is multiplied by in each role
    decayed: Pointer | None  # [roles, chunk, key_span] q and k times the decays, if those differ by channel
    through: Pointer  # [1 or key_span] the decay over the whole chunk


class Chunk(NamedTuple):
    sequence: Sequence
    first: Int  # Its first token's place in the sequence.
    head: Int
    key_head: Int
    entry: Int  # Its index in the workspaces.


class StateBlock(NamedTuple):
    """The channels of a block of the transposed state."""

    of_values: Int  # A column of indices,
    of_keys: Int  # and a row.


@triton.jit
def chunk_of(sequence: Sequence, place: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr) -> Chunk:
    entry = (sequence.first_chunk + place).to(tl.int64) * CONFIG.heads + head
    return Chunk(sequence, place * CONFIG.chunk, head, head // CONFIG.group, entry)


@triton.jit
def numbered(batch: Sequences, number: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr) -> Chunk:
    sequence = sequences.holding(batch, number, CONFIG.chunk)
    return chunk_of(sequence, number - sequence.first_chunk, head, CONFIG)


@triton.jit
def later_head(chunk: Chunk, by: tl.tensor) -> Chunk:
    """The same chunk for a later one of the heads that share its keys."""
    return Chunk(chunk.sequence, chunk.first, chunk.head + by, chunk.key_head, chunk.entry + by)


@triton.jit
def tokens_at(x: Strided, chunk: Chunk, head: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some of a chunk's tokens, and their mask."""
    sequence = chunk.sequence
    start = (
        sequence.row * x.strides[0] + (sequence.start + chunk.first) * x.strides[1] + head.to(tl.int64) * x.strides[2]
    )
    return x.pointer + start + places * x.strides[1], places < sequence.length - chunk.first


@triton.jit
def tile(
    x: Strided, chunk: Chunk, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of some columns of all the chunk's tokens."""
    rows, inside = tokens_at(x, chunk, head, tl.arange(0, ROWS)[:, None])
    return rows + columns[None, :] * x.strides[3], inside & (columns[None, :] < WIDTH)


@triton.jit
def load(
    x: Strided, chunk: Chunk, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    pointers, inside = tile(x, chunk, head, columns, WIDTH, ROWS)
    return tl.load(pointers, inside & chunk.sequence.is_real, other=0.0)


@triton.jit
def store(x: Strided, chunk: Chunk, head: tl.tensor, columns: tl.tensor, found: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, inside = tile(x, chunk, head, columns, WIDTH, found.shape[0])
    tl.store(pointers, found.to(x.pointer.dtype.element_ty), inside)


@triton.jit
def load_keys(x: Strided, chunk: Chunk, channels: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return load(x, chunk, chunk.key_head, channels, CONFIG.key_size, CONFIG.chunk)


@triton.jit
def load_values(x: Strided, chunk: Chunk, columns: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return load(x, chunk, chunk.head, columns, CONFIG.value_size, CONFIG.chunk)


@triton.jit
def load_readers(inputs: Inputs, chunk: Chunk, channels: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """q and k, of which the second also writes."""
    return load_keys(inputs.q, chunk, channels, CONFIG), load_keys(inputs.k, chunk, channels, CONFIG)


@triton.jit
def load_beta(inputs: Inputs, chunk: Chunk, ROWS: tl.constexpr) -> tl.tensor:
    """A column, like all that has one number for each token."""
    if given(inputs.beta):
        return load(inputs.beta, chunk, chunk.head, tl.arange(0, 1), 1, ROWS).to(inputs.scale.dtype)
    else:
        return tl.full([ROWS, 1], 1, inputs.scale.dtype)


@triton.jit
def entry_of(
    workspace: tl.tensor, index: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The addresses of some columns of a workspace's matrix."""
    return workspace + index * (ROWS * WIDTH) + (tl.arange(0, ROWS)[:, None] * WIDTH + columns[None, :])


@triton.jit
def matrix_at(matrices: tl.tensor, chunk: Chunk, READER: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    index = chunk.entry * CONFIG.readers + READER
    return entry_of(matrices, index, tl.arange(0, CONFIG.chunk), CONFIG.chunk, CONFIG.chunk)


@triton.jit
def factors_at(prepared: Prepared, chunk: Chunk, KIND: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return prepared.factors + (chunk.entry * FACTORS + KIND) * CONFIG.chunk + tl.arange(0, CONFIG.chunk)


@triton.jit
def decayed_at(
    prepared: Prepared, chunk: Chunk, channels: tl.tensor, ROLE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    return entry_of(prepared.decayed, chunk.entry * NORMS + ROLE, channels, CONFIG.chunk, CONFIG.key_span)


@triton.jit
def kept_state_at(
    states: tl.tensor, chunk: Chunk, block: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """A block of the state or of its gradient, with a row for each of the values' channels."""
    return entry_of(states, chunk.entry * CONFIG.value_blocks + block, channels, CONFIG.value_block, CONFIG.key_span)


@triton.jit
def state_at(
    states: Strided, sequence: Sequence, head: tl.tensor, block: StateBlock, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of a block of a sequence's initial or final state."""
    start = states.pointer + sequence.number * states.strides[0] + head * states.strides[1]
    inside = sequence.is_real & (block.of_values < CONFIG.value_size) & (block.of_keys < CONFIG.key_size)
    return start + block.of_keys * states.strides[2] + block.of_values * states.strides[3], inside


@triton.jit
def state_block(columns: tl.tensor, CONFIG: tl.constexpr) -> StateBlock:
    return StateBlock(columns[:, None], tl.arange(0, CONFIG.key_span)[None, :])


@triton.jit
def load_state(
    states: Strided, inputs: Inputs, sequence: Sequence, head: tl.tensor, columns: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if given(states):
        pointers, inside = state_at(states, sequence, head, state_block(columns, CONFIG), CONFIG)
        return tl.load(pointers, inside, other=0.0)
    else:
        return tl.zeros([columns.shape[0], CONFIG.key_span], inputs.scale.dtype)


@triton.jit
def store_state(
    states: Strided, state: tl.tensor, sequence: Sequence, head: tl.tensor, columns: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if given(states):
        pointers, inside = state_at(states, sequence, head, state_block(columns, CONFIG), CONFIG)
        tl.store(pointers, state, inside)


@triton.jit
def inverse_norm(squares: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The inverse of each token's length, from its sum of squares."""
    if not CONFIG.normalize:
        return tl.full(squares.shape, 1, squares.dtype)
    elif squares.dtype == tl.float64:
        return 1 / tl.sqrt(squares + tl.full([], NORM_EPS, tl.float64))
    else:
        return tl.div_rn(tl.full(squares.shape, 1, tl.float32), tl.sqrt_rn(squares + NORM_EPS))


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1)[:, None]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, with `a` rounded to the type of `b`. `total` may be `None`."""
    wide: tl.constexpr = tl.float64 if b.dtype == tl.float64 else tl.float32
    return tl.dot(a.to(b.dtype), b, total, CONFIG.precision, out_dtype=wide)
