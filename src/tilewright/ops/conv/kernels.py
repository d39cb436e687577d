"""The convolution in plain Triton, for every kernel backend.

A program has a chunk of tokens and a block of channels. It cuts the chunk into runs, and walks along all of them at
once with the last few tokens in registers. So it reads each element once, and a few more at the start of a run.

A sequence's initial state lies at its negative places. If there is any state, each sequence has one more chunk for it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common import elements, sequences
from tilewright.ops.common.elements import widened
from tilewright.ops.common.sequences import Sequence, Sequences
from tilewright.ops.conv.problem import Backward, Gradients, Options, Tensors, state_shape
from tilewright.runtime.arguments import Strided, optional, strided, table
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given

RUN, AHEAD, THREADS = 64, 4, 128
TAPS_PER_THREAD = 16  # The backward pass holds four numbers for each tap of each of a thread's channels.


@dataclass(frozen=True)
class Config:
    channels: int
    taps: int
    block: int  # A program has this many channels,
    blocks: int
    runs: int  # and this many runs
    run: int  # of this many tokens.
    ahead: int  # It loads this many at once.
    chunk: int
    silu: bool
    is_half: bool


class Inputs(NamedTuple):
    sequences: Sequences
    x: Strided
    initial: Strided | None
    weight: Strided
    bias: Strided | None


def why_not(t: Tensors, options: Options) -> str | None:
    return None


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    out = plan.empty(t.x.shape, t.x.dtype)
    final = plan.empty(state_shape(t), t.x.dtype) if options.return_state else None
    inputs, config = _inputs(plan, t, options)
    chunks = inputs.sequences.chunks + (inputs.sequences.count if options.return_state else 0)
    plan.launch(
        conv_kernel, chunks * config.blocks, inputs, strided(out), optional(final), config, enable_fp_fusion=False
    )
    return out, final


def backward(plan: Plan, b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    needs = options.needs_grad
    inputs, config = _inputs(plan, b.inputs, options)
    x_grad = plan.empty(t.x.shape, t.x.dtype)
    initial_grad = t.initial_state and plan.empty(state_shape(t), t.x.dtype)
    chunks = inputs.sequences.chunks + (0 if t.initial_state is None else inputs.sequences.count)
    shares = plan.empty((chunks, config.taps + 1, config.channels), sum_type(t.x.dtype)) if any(needs[1:3]) else None
    incoming = strided(_with_channels_last(plan, b.grad)), optional(b.state_grad)
    arguments = inputs, *incoming, strided(x_grad), optional(initial_grad), shares, config
    plan.launch(conv_backward_kernel, chunks * config.blocks, *arguments, enable_fp_fusion=False)
    if shares is None:
        return Gradients(x_grad, None, None, initial_grad)
    weight_grad = plan.empty(t.weight.shape, t.weight.dtype)
    bias_grad = t.bias and plan.empty(t.bias.shape, t.bias.dtype)
    plan.call(_add_up, shares, weight_grad, bias_grad)
    return Gradients(x_grad, weight_grad, bias_grad, initial_grad)


def _inputs(plan: Plan, t: Tensors, options: Options) -> tuple[Inputs, Config]:
    channels, taps = map(int, t.weight.shape)
    per_thread = min(TAPS_PER_THREAD // next_power_of_two(taps), 8) * 4 // sum_type(t.x.dtype).itemsize
    block = min(max(next_power_of_two(channels), 32), 32 * per_thread)
    runs = THREADS * per_thread // block
    sizes = channels, taps, block, cdiv(channels, block), runs, RUN, AHEAD, runs * RUN
    config = Config(*sizes, options.silu, is_half=t.x.dtype.itemsize == 2)
    x = strided(_with_channels_last(plan, t.x))
    bias = None if t.bias is None else table(t.bias)
    cut = sequences.cut(plan, t.x, t.offsets, config.chunk)
    return Inputs(cut, x, optional(t.initial_state), table(t.weight), bias), config


def _with_channels_last(plan: Plan, x: Tensor) -> Tensor:
    return plan.copy(x) if x.stride(2) > 1 and x.shape[2] > 1 else x


def _add_up(shares: Tensor, weight_grad: Tensor, bias_grad: Tensor | None) -> None:
    sums = shares.sum(0)
    weight_grad.copy_(sums[:-1].T)
    if bias_grad is not None:
        bias_grad.copy_(sums[-1])


@triton.jit
def token_at(
    x: Strided, sequence: Sequence, places: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some channels of a token of each run, and their mask."""
    rows = x.pointer + sequence.row * x.strides[0] + (sequence.start + places).to(tl.int64) * x.strides[1]
    return rows + channels * x.strides[2], (places >= 0) & (places < sequence.length) & (channels < CONFIG.channels)


@triton.jit
def state_at(
    state: Strided, sequence: Sequence, places: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of these places in a state, whose last row has the place -1."""
    rows = state.pointer + sequence.number * state.strides[0] + (places + CONFIG.taps - 1) * state.strides[1]
    inside = sequence.is_real & (places > -CONFIG.taps) & (places < 0) & (channels < CONFIG.channels)
    return rows + channels * state.strides[2], inside


@triton.jit
def load(
    x: Strided, initial: Strided, sequence: Sequence, places: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    pointers, inside = token_at(x, sequence, places, channels, CONFIG)
    found = tl.load(pointers, inside & sequence.is_real, other=0.0)
    if given(initial):
        pointers, inside = state_at(initial, sequence, places, channels, CONFIG)
        found = tl.load(pointers, inside, other=found)
    return widened(found)


@triton.jit
def load_ahead(
    x: Strided, initial: Strided, sequence: Sequence, places: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The next few tokens of each run. One at a time, too few loads would be in flight to keep the memory busy."""
    found = ()
    for later in tl.static_range(CONFIG.ahead):
        found += (load(x, initial, sequence, places + later, channels, CONFIG),)
    return found


@triton.jit
def load_parameters(inputs: Inputs, channels: tl.tensor, like: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The taps, and the bias."""
    taps, inside, weight = (), channels < CONFIG.channels, inputs.weight
    for tap in tl.static_range(CONFIG.taps):
        pointers = weight.pointer + channels * weight.strides[0] + tap * weight.strides[1]
        taps += (tl.load(pointers, inside, other=0.0).to(like.dtype),)
    if given(inputs.bias):
        return taps, tl.load(inputs.bias.pointer + channels * inputs.bias.strides[0], inside, other=0.0).to(like.dtype)
    else:
        return taps, tl.zeros([1, CONFIG.block], like.dtype)


@triton.jit
def window_before(
    inputs: Inputs, sequence: Sequence, places: tl.tensor, channels: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """A token for each tap, from the oldest on. The first only waits to be shifted out, and is not loaded."""
    window = (widened(tl.zeros([CONFIG.runs, CONFIG.block], inputs.x.pointer.dtype.element_ty)),)
    for tap in tl.static_range(1, CONFIG.taps):
        window += (load(inputs.x, inputs.initial, sequence, places + tap - CONFIG.taps, channels, CONFIG),)
    return window


@triton.jit
def shifted(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    found = ()
    for tap in tl.static_range(1, len(window)):
        found += (window[tap],)
    return found + (newest,)


@triton.jit
def convolved(window: tl.tuple, taps: tl.tuple, total: tl.tensor) -> tl.tensor:
    for tap in tl.static_range(len(taps)):
        total = tl.fma(window[tap], taps[tap], total)
    return total


@triton.jit
def own_channels(CONFIG: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % CONFIG.blocks * CONFIG.block + tl.arange(0, CONFIG.block)[None, :]


@triton.jit
def conv_kernel(inputs: Inputs, out: Strided, final: Strided, CONFIG: tl.constexpr) -> None:
    chunk, channels = tl.program_id(0) // CONFIG.blocks, own_channels(CONFIG)
    if sequences.exists(inputs.sequences, chunk):
        sequence = sequences.holding(inputs.sequences, chunk, CONFIG.chunk)
        first = (chunk - sequence.first_chunk) * CONFIG.chunk
        starts = first + CONFIG.run * tl.arange(0, CONFIG.runs)[:, None]
        window = window_before(inputs, sequence, starts, channels, CONFIG)
        taps, bias = load_parameters(inputs, channels, window[0], CONFIG)
        for step in range(0, tl.minimum(sequence.length - first, CONFIG.run), CONFIG.ahead):
            tokens = load_ahead(inputs.x, None, sequence, starts + step, channels, CONFIG)
            for later in tl.static_range(CONFIG.ahead):
                window = shifted(window, tokens[later])
                result = convolved(window, taps, bias)
                if CONFIG.silu:
                    result *= elements.sigmoid(result, CONFIG.is_half)
                pointers, inside = token_at(out, sequence, starts + step + later, channels, CONFIG)
                tl.store(pointers, tl.where(sequence.is_real, result, 0.0), inside)
    if given(final):  # noqa: SIM102
        if chunk >= inputs.sequences.chunks:
            ended = sequences.numbered(inputs.sequences, chunk - inputs.sequences.chunks, CONFIG.chunk)
            places = tl.arange(0, 8)[:, None] - 8
            targets, kept = state_at(final, ended, places, channels, CONFIG)
            tl.store(targets, load(inputs.x, inputs.initial, ended, ended.length + places, channels, CONFIG), kept)


@triton.jit
def conv_backward_kernel(
    inputs: Inputs,
    grad: Strided,
    final_grad: Strided,
    x_grad: Strided,
    initial_grad: Strided,
    shares: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A token's gradient is complete once the walk has passed the last result that it reaches."""
    LAG: tl.constexpr = CONFIG.taps - 1
    chunk, channels = tl.program_id(0) // CONFIG.blocks, own_channels(CONFIG)
    zero = widened(tl.zeros([CONFIG.runs, CONFIG.block], inputs.x.pointer.dtype.element_ty))
    preact_grads = ()
    for _ in tl.static_range(CONFIG.taps):
        preact_grads += (zero,)
    sums = preact_grads + (zero,)
    is_of_state = chunk >= inputs.sequences.chunks
    if sequences.exists(inputs.sequences, chunk) | is_of_state:
        if is_of_state:
            sequence = sequences.numbered(inputs.sequences, chunk - inputs.sequences.chunks, CONFIG.chunk)
        else:
            sequence = sequences.holding(inputs.sequences, chunk, CONFIG.chunk)
        first = tl.where(is_of_state, -1, chunk - sequence.first_chunk) * CONFIG.chunk
        starts = first + CONFIG.run * tl.arange(0, CONFIG.runs)[:, None]
        window = window_before(inputs, sequence, starts, channels, CONFIG)
        taps, bias = load_parameters(inputs, channels, zero, CONFIG)
        steps = tl.minimum(sequence.length - first, CONFIG.run) + LAG
        for step in range(0, steps, CONFIG.ahead):
            tokens = load_ahead(inputs.x, inputs.initial, sequence, starts + step, channels, CONFIG)
            grads = load_ahead(grad, None, sequence, starts + step, channels, CONFIG)
            for later in tl.static_range(CONFIG.ahead):
                places, preact_grad = starts + step + later, grads[later]
                window = shifted(window, tokens[later])
                if CONFIG.silu:
                    preact = convolved(window, taps, bias)
                    sigmoid = elements.sigmoid(preact, CONFIG.is_half)
                    slope = sigmoid * tl.fma(preact, elements.complement(sigmoid, preact, CONFIG.is_half), 1.0)
                    preact_grad = tl.where((places >= 0) & (places < sequence.length), preact_grad * slope, 0.0)
                preact_grads = shifted(preact_grads, preact_grad)
                if given(shares):
                    sums = add_shares(sums, window, tl.where(step + later < CONFIG.run, preact_grad, 0.0))
                found = zero
                for tap in tl.static_range(CONFIG.taps):
                    found = tl.fma(preact_grads[LAG - tap], taps[tap], found)
                is_own = (step + later >= LAG) & (step + later < steps)
                completed = tl.where(is_own, places - LAG, -CONFIG.taps)
                store_gradient(found, final_grad, x_grad, initial_grad, sequence, completed, channels, CONFIG)
    if given(shares):
        for row in tl.static_range(CONFIG.taps + 1):
            pointers = shares + (chunk.to(tl.int64) * (CONFIG.taps + 1) + row) * CONFIG.channels + channels
            tl.store(pointers, tl.sum(sums[row], 0)[None, :], channels < CONFIG.channels)


@triton.jit
def add_shares(sums: tl.tuple, window: tl.tuple, grad: tl.tensor) -> tl.tuple:
    """Adds one token's shares to the gradient of each tap, and then to that of the bias."""
    found = ()
    for tap in tl.static_range(len(window)):
        found += (tl.fma(window[tap], grad, sums[tap]),)
    return found + (sums[len(window)] + grad,)


@triton.jit
def store_gradient(
    found: tl.tensor,
    final_grad: Strided,
    x_grad: Strided,
    initial_grad: Strided,
    sequence: Sequence,
    places: tl.tensor,
    channels: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    if given(final_grad):
        pointers, inside = state_at(final_grad, sequence, places - sequence.length, channels, CONFIG)
        found += widened(tl.load(pointers, inside, other=0.0))
    pointers, inside = token_at(x_grad, sequence, places, channels, CONFIG)
    tl.store(pointers, found, inside)
    if given(initial_grad):
        pointers, inside = state_at(initial_grad, sequence, places, channels, CONFIG)
        tl.store(pointers, found, inside)
