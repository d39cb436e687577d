"""Offsets past 2^31 elements and counts past a grid's 65,535. These share one worker, for the GPU's memory."""

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, identical, offsets_of, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("huge")]


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.get_device_properties(DEVICE).total_memory < 60e9:
        pytest.skip("needs a GPU with 60 GB")
    yield
    torch.cuda.empty_cache()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def both_passes(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def assert_matches_the_reference(found, function, inputs, grad):
    with tw.backend("reference"):
        expected = both_passes(function, inputs, grad)
    assert max(map(relative_error, found, expected)) < 2**-6


def test_a_gradient_that_is_a_slice_of_a_wide_buffer(kernels):
    inputs, offsets = [normal(226_000, 16, 96) for _ in range(3)], offsets_of(*[1000] * 225, 304, 696)
    grad = normal(226_000, 9728)[:, : 16 * 96].unflatten(1, (16, 96))

    def attend(q, k, v):
        return tw.attention_varlen(q, k, v, offsets, causal=True, deterministic=True)

    assert identical(both_passes(attend, inputs, grad), both_passes(attend, inputs, grad.contiguous()))


def test_a_mask_of_more_than_two_to_the_32_entries(kernels):
    length, last = 73_728, slice(-300, None)
    positions = torch.arange(length, device=DEVICE, dtype=torch.int32)
    mask = (positions[None] <= positions[:, None] * 7 % length)[None, None]
    q, k, v, grad = (normal(1, 1, length, 64) for _ in range(4))
    grad[:, :, :-300] = 0
    out, dq, dk, dv = both_passes(lambda *x: tw.attention(*x, mask=mask), (q, k, v), grad)
    found = out[:, :, last], dq[:, :, last], dk, dv
    assert_matches_the_reference(
        found, lambda *x: tw.attention(*x, mask=mask[:, :, last]), (q[:, :, last], k, v), grad[:, :, last]
    )


def test_dropout_over_more_than_two_to_the_32_scores(kernels):
    q = torch.zeros(1, 2, 65_536, 64, device=DEVICE, dtype=torch.bfloat16)
    v, grad = torch.zeros_like(q), torch.zeros_like(q)
    v[:, :, -64:] = grad[:, :, -64:] = torch.eye(64)
    out, dv = both_passes(lambda v: tw.attention(q, q, v, dropout=0.5), [v], grad)
    forward_mask, backward_mask = out[0, :, -64:] != 0, dv[0, :, -64:].mT != 0
    assert torch.equal(forward_mask, backward_mask)
    assert 0.45 < (forward_mask[0] == forward_mask[1]).float().mean() < 0.55


@pytest.mark.parametrize("shape", [(65_536, 8, 4, 64), (2, 65_536, 4, 64)])
def test_65536_sequences_or_heads(kernels, shape):
    *inputs, grad = (normal(*shape, dtype=torch.float16) for _ in range(4))
    assert_matches_the_reference(both_passes(tw.attention, inputs, grad), tw.attention, inputs, grad)


def test_70000_packed_sequences(kernels):
    *inputs, grad = (normal(70_000, 1, 16, 80) for _ in range(4))
    offsets = offsets_of(*[16] * 70_000)

    def packed(*inputs):
        return tw.attention_varlen(*(x.view(-1, 1, 80) for x in inputs), offsets).view(grad.shape)

    assert_matches_the_reference(both_passes(packed, inputs, grad), tw.attention, inputs, grad)


def test_65536_matrices_or_experts(kernels):
    a, b, grad = (normal(65_536, 8, 8) for _ in range(3))
    offsets = offsets_of(*[8] * 65_536)
    for function in (tw.matmul, lambda a, b: tw.grouped_linear(a.view(-1, 8), b.mT, offsets).view(a.shape)):
        assert_matches_the_reference(both_passes(function, (a, b), grad), tw.matmul, (a, b), grad)


def test_a_linear_layer_whose_result_passes_two_to_the_31(kernels):
    x, weight = normal(135_000, 64), normal(16_384, 64)
    out = tw.linear(x, weight)
    assert torch.equal(out[-200:], tw.linear(x[-200:], weight))
    assert torch.equal(tw.linear(out, weight.T)[-200:], tw.linear(out[-200:], weight.T))


def test_expert_weights_of_two_to_the_32_elements(kernels):
    chosen, ids = [0, 256, 511], torch.randint(3, (40, 2), device=DEVICE)
    up, down = (
        torch.empty(shape, device=DEVICE, dtype=torch.bfloat16) for shape in ((512, 2048, 4096), (512, 4096, 1024))
    )
    up[chosen], down[chosen] = normal(3, 2048, 4096) / 64, normal(3, 4096, 1024) / 32
    x, weights, grad, wide_ids = (
        normal(40, 4096),
        normal(40, 2),
        normal(40, 4096),
        torch.tensor(chosen, device=DEVICE)[ids],
    )
    *found, dup, ddown = both_passes(lambda x, *rest: tw.moe(x, wide_ids, *rest), (x, weights, up, down), grad)
    small = (x, weights, up[chosen], down[chosen])
    assert_matches_the_reference(
        [*found, dup[chosen], ddown[chosen]], lambda x, *rest: tw.moe(x, ids, *rest), small, grad
    )
    assert not dup[510].any()


def test_routed_rows_past_two_to_the_31_elements(kernels):
    tokens, last = 135_000, slice(-100, None)
    ids = torch.arange(8, device=DEVICE).expand(tokens, 8)
    x, weights, grad = normal(tokens, 2048), normal(tokens, 8), normal(tokens, 2048)
    up, down = normal(8, 128, 2048) / 45, normal(8, 2048, 64) / 8
    found = both_passes(lambda x, weights: tw.moe(x, ids, weights, up, down), (x, weights), grad)
    assert_matches_the_reference(
        [y[last] for y in found],
        lambda x, weights: tw.moe(x, ids[last], weights, up, down),
        (x[last], weights[last]),
        grad[last],
    )
