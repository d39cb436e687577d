"""Options in pairs, and every small length and window, against the written definition."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support import DEVICE, gradients
from tilewright.verify.accuracy import failures
from tilewright.verify.attention import OPTIONS, PACKED_OPTIONS, dense, packed, plain_attention

# With two heads, the yardstick for the sinks' gradient would be the larger of just two chance errors.
PAIRS = [dense("+".join(pair), (2, 2, 1, 70, 140), *pair) for pair in itertools.combinations(OPTIONS, 2)]
PAIRS += [
    packed("+".join(pair), (37, 0, 70), (50, 3, 140), *pair, heads=(6, 3) if "sinks" in pair else (2, 1))
    for pair in itertools.combinations(PACKED_OPTIONS, 2)
]


@pytest.mark.slow
@pytest.mark.parametrize("case", PAIRS, ids=lambda case: case.name)
def test_options_in_pairs(case, backend):
    assert failures(case, backend, DEVICE) == []


def assert_sees_what_the_definition_says(q_len, k_len, **options):
    """With equal scores and V the identity, the output shows each query's keys, and dV each key's queries."""
    q, k = (torch.zeros(1, 1, n, 64, device=DEVICE, dtype=torch.bfloat16) for n in (q_len, k_len))
    marks = torch.nn.functional.one_hot(torch.arange(k_len, device=DEVICE) % 64, 64)[None, None]
    found, expected = (marks.to(dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float64))
    out, lse = tw.attention(q, k, found, return_lse=True, **options)
    truth, true_lse = plain_attention(q.double(), k.double(), expected, return_lse=True, **options)
    grad = torch.nn.functional.one_hot(torch.arange(q_len, device=DEVICE) % 64, 64)[None, None]
    assert torch.equal(lse.exp().round().double(), true_lse.exp().round())
    torch.testing.assert_close(out.double(), truth, rtol=2**-7, atol=0)
    (dv,), (true_dv,) = (
        torch.autograd.grad(out, found, grad.to(out)),
        torch.autograd.grad(truth, expected, grad.to(truth)),
    )
    torch.testing.assert_close(dv.double(), true_dv, rtol=2**-6, atol=0)


@pytest.mark.parametrize("left", [None, 0, 1, 3])
@pytest.mark.parametrize("right", [None, 0, 2])
@pytest.mark.slow
def test_every_small_length_and_window(backend, left, right):
    for q_len, k_len in itertools.product(range(1, 5 if DEVICE.type == "cpu" else 9), repeat=2):
        assert_sees_what_the_definition_says(q_len, k_len, window=(left, right))


EDGES = st.sampled_from([1, 31, 32, 63, 64, 65, 127, 128, 129, 192, 257])
SIDES = st.none() | st.just(0) | st.just(2**40) | EDGES


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(EDGES, EDGES, SIDES, SIDES, st.integers(-200, 200))
def test_walks_across_the_edges_of_tiles(kernels, q_len, k_len, left, right, q_offset):
    assert_sees_what_the_definition_says(q_len, k_len, window=(left, right), q_offset=q_offset)


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([65, 129, 257]), st.sampled_from([129, 257, 321]), st.integers(-50, 200), EDGES, EDGES)
def test_block_lists_across_the_edges_of_tiles(kernels, q_len, k_len, shift, chunk, width):
    start = torch.arange(q_len, device=DEVICE) // chunk * chunk + shift
    mask = (torch.arange(k_len, device=DEVICE) // width % 3 != 1)[None, None, None]
    assert_sees_what_the_definition_says(q_len, k_len, key_range=(start, start + 2 * width), mask=mask, causal=True)


def test_hidden_blocks_are_never_read(kernels):
    q, k, v = (torch.randn(1, 1, n, 64, device=DEVICE).bfloat16().requires_grad_() for n in (128, 512, 512))
    k.detach()[:, :, 256:] = v.detach()[:, :, 256:] = torch.nan
    first_half, bounds = torch.arange(512, device=DEVICE) < 256, torch.tensor([0, 256], device=DEVICE)
    for options in (
        {"mask": first_half.view(1, 1, 1, -1)},
        {"key_range": tuple(bounds)},
        {"causal": True, "q_offset": 100},
    ):
        out = tw.attention(q, k, v, **options)
        assert all(result.isfinite().all() for result in (out, *gradients(out, q, k, v)))
