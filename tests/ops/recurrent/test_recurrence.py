"""The recurrences' and the convolution's own promises. Their accuracy is tested with every other family's."""

import dataclasses
import itertools

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, gradients, identical, offsets_of, randn, relative_error
from tests.support.calls import Recorder
from tilewright.verify.accuracy import failures
from tilewright.verify.recurrent import recurrence

KINDS = ["delta", "kda", "linear", "conv"]


def call_of(kind, length, count=1, dtype=torch.bfloat16):
    """A function of the tensors with a token axis and then of the state, and those tensors."""
    if kind == "conv":
        weight = randn(16, 3, dtype=dtype)

        def conv(x, state, **more):
            return tw.causal_conv(x, weight, activation="silu", initial_state=state, return_state=True, **more)

        return conv, [randn(1, length, 16, dtype=dtype)], randn(count, 2, 16, dtype=dtype)
    wide = torch.promote_types(dtype, torch.float32)
    tokens = [
        *randn(3, 1, length, 1, 16, dtype=dtype),
        -0.1 * randn(1, length, 1, *[16] * (kind == "kda"), dtype=wide).abs(),
    ]
    tokens += [] if kind == "linear" else [randn(1, length, 1, dtype=dtype).sigmoid()]
    function, options = (tw.linear_attention, {}) if kind == "linear" else (tw.delta_rule, {"normalize": True})

    def recur(*given, **more):
        return function(*given[:-1], initial_state=given[-1], return_state=True, **options, **more)

    return recur, tokens, randn(count, 1, 16, 16, dtype=wide)


def both_passes(function, tensors, incoming, **options):
    leaves = [x.clone().requires_grad_() for x in tensors]
    results = function(*leaves, **options)
    return [*results, *torch.autograd.grad(results, leaves, incoming)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_backward_pass_finds_what_was_kept_as_it_was(kind, kernels):
    function, tokens, state = call_of(kind, 70)
    leaves = [x.requires_grad_() for x in (*tokens, state)]
    results = function(*leaves)
    incoming = [torch.randn_like(x) for x in results]
    assert identical(*(torch.autograd.grad(results, leaves, incoming, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_traced_call_prepares_its_chunks_again_with_the_same_bits(kind, kernels):
    function, tokens, state = call_of(kind, 70)
    incoming = [torch.randn_like(x) for x in function(*tokens, state)]
    with Recorder():
        expected = both_passes(function, [*tokens, state], incoming)
    assert identical(both_passes(function, [*tokens, state], incoming), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_sequence_has_the_bits_that_it_has_alone_and_meets_no_nan(kind, backend):
    lengths = (0, 1, 7, 65, 2)
    function, tokens, states = call_of(kind, sum(lengths) + 3, len(lengths))
    incoming, offsets = [randn(*tokens[0].shape), torch.randn_like(states)], offsets_of(*lengths)
    for x in (*tokens, incoming[0]):
        x[:, 1:8], x[:, -3:] = torch.nan, torch.nan
    out, final, *grads, initial_grad = both_passes(function, [*tokens, states], incoming, cu_seqlens=offsets)
    assert not any(x[:, -3:].any() for x in (out, *grads))
    for number, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if number != 2:
            own, row = [x[:, start:end] for x in (*tokens, incoming[0])], slice(number, number + 1)
            alone = both_passes(function, [*own[:-1], states[row]], [own[-1], incoming[1][row]])
            assert identical(
                alone, [out[:, start:end], final[row], *(x[:, start:end] for x in grads), initial_grad[row]]
            )


@pytest.mark.parametrize("cut", [1, 19])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_may_be_cut_anywhere(kind, cut, float32_backend):
    function, tokens, state = call_of(kind, 21, dtype=torch.float64)

    def in_two(*given):
        first, between = function(*[x[:, :cut] for x in given[:-1]], given[-1])
        second, final = function(*[x[:, cut:] for x in given[:-1]], between)
        return torch.cat([first, second], 1), final

    incoming = [torch.randn_like(tokens[0]), torch.randn_like(state)]
    found, whole = (both_passes(f, [*tokens, state], incoming) for f in (in_two, function))
    torch.testing.assert_close(found, whole, rtol=1e-11, atol=1e-11)


def at_one_token(x, value):
    return x.index_fill(1, torch.tensor([40], device=x.device), value)


EXTREMES = {
    "no-decay": lambda t: {"log_decay": 0 * t["log_decay"]},
    "-30": lambda t: {"log_decay": 0 * t["log_decay"] - 30},
    "-inf": lambda t: {"log_decay": at_one_token(t["log_decay"], -torch.inf)},
    "beta-0": lambda t: {"beta": 0 * t["beta"]},
    "beta-2": lambda t: {"beta": 0 * t["beta"] + 2},
    "equal-keys": lambda t: {"k": t["k"][:, :1].expand_as(t["k"])},
}


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize("name", ["heads", "kda"])
def test_extreme_gates_and_keys(name, extreme, kernels):
    case = recurrence(name, (1, 70), (1, 1), (16, 16), state=True)

    def inputs(make):
        return (given := case.inputs(make)) | EXTREMES[extreme](given)

    assert failures(dataclasses.replace(case, inputs=inputs), kernels, DEVICE) == []


@pytest.mark.parametrize("length", [pytest.param(100_000, marks=pytest.mark.gpu), 640])
def test_nothing_is_forgotten_without_a_decay(length, backend):
    q, k, v = torch.zeros(3, 1, length, 1, 16, device=DEVICE, dtype=torch.bfloat16)
    q[..., 0], k[:, 0, :, 0], k[:, 1:, :, 1] = 1, 1, 1
    v = (v + randn(*v.shape)).requires_grad_()
    gate = torch.zeros(1, length, 1, device=DEVICE)
    last = tw.delta_rule(q, k, v, gate, gate + 1, scale=1.0)[0, -1]
    assert torch.equal(last, v[0, 0]) and gradients(last, v)[0][0, 0].all()


def test_a_small_old_state_is_not_dropped(backend):
    function, (q, k, v, log_decay), state = call_of("linear", 130)
    out = function(q, k, 0 * v, 0 * log_decay - 0.3, state)[0][0, -1]
    assert relative_error(out, q[0, -1].double() @ state[0, 0].double() * torch.tensor(-39.0).exp() / 4) < 0.01


Q, GATE = torch.zeros(2, 3, 2, 8), torch.zeros(2, 3, 2)
BAD = {
    "multiple of the 2 heads": lambda: tw.delta_rule(Q, Q, torch.zeros(2, 3, 3, 8), None, GATE),
    "may have 256 channels": lambda: tw.linear_attention(Q, Q, torch.zeros(2, 3, 2, 257), None),
    "one type": lambda: tw.linear_attention(Q, Q.half(), Q, None),
    "beta must be a tensor": lambda: tw.delta_rule(Q, Q, Q, GATE, None),
    r"log_decay must have shape \[B, T, H\]": lambda: tw.linear_attention(Q, Q, Q, Q),
    "initial_state must be torch.float32": lambda: tw.linear_attention(Q, Q, Q, None, initial_state=Q.half()),
    "one row of packed": lambda: tw.linear_attention(Q, Q, Q, None, cu_seqlens=torch.tensor([0, 3])),
    "past the 3 rows": lambda: tw.linear_attention(Q[:1], Q[:1], Q[:1], None, cu_seqlens=torch.tensor([0, 4])),
    "from 1 to 8 taps": lambda: tw.causal_conv(GATE, torch.zeros(2, 9)),
    "activation must be": lambda: tw.causal_conv(GATE, torch.zeros(2, 4), activation="relu"),
    "must not decrease": lambda: tw.causal_conv(GATE[:1], torch.zeros(2, 4), cu_seqlens=torch.tensor([0, 2, 1])),
    "there is no gate": lambda: tw.rms_norm(Q, gate_activation="sigmoid"),
    "gate must have shape": lambda: tw.rms_norm(Q, gate=GATE),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
