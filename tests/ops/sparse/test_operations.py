import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, gradients, identical, randn, relative_error


@pytest.mark.parametrize("block", [64, 128])
def test_a_causal_layout_equals_causal_attention(backend, block):
    length = 256 if DEVICE.type == "cpu" else 1024
    q, k, v = (randn(1, 2, length, block, grad=True) for _ in range(3))
    layout = tw.BlockLayout(torch.ones(length // block, length // block).tril(), block)
    sparse, dense = (tw.attention(q, k, v, causal=True, layout=given) for given in (layout, None))
    assert max(map(relative_error, (sparse, *gradients(sparse, q, k, v)), (dense, *gradients(dense, q, k, v)))) < 2**-7


def test_three_operations_equal_the_fused_attention(backend):
    layout = tw.sparse.patterns.bigbird(320, 64, window=1, heads=2, causal=True)
    q, k, v = (randn(1, 2, 320, 32, grad=True) for _ in range(3))
    weights = tw.sparse.softmax(tw.sparse.sdd(q, k.mT, layout), layout, scale=32**-0.5, causal=True)
    apart, fused = tw.sparse.dsd(weights, layout, v), tw.attention(q, k, v, causal=True, layout=layout)
    assert max(map(relative_error, (apart, *gradients(apart, q, k, v)), (fused, *gradients(fused, q, k, v)))) < 2**-6


def test_what_the_layout_leaves_out_is_never_read_and_empty_rows_are_zero(backend):
    layout = tw.BlockLayout(torch.tensor([[0, 1], [0, 0]]), 64)
    values, b = randn(1, 1, 64, 64), randn(1, 1, 128, 24)
    b[:, :, :64] = torch.nan
    out = tw.sparse.dsd(values, layout, b)
    assert out.isfinite().all() and not out[:, :, 64:].any()


def test_a_wholly_hidden_row_gives_zeros_and_huge_logits_stay_finite(backend):
    layout, values = tw.BlockLayout(torch.ones(1, 2), 64), randn(1, 2, 64, 64, grad=True)
    out = tw.sparse.softmax(values, layout, scale=1e10, causal=True, q_offset=-10)
    assert not out[:, :, :10].any() and not gradients(out, values)[0][:, :, :10].any()
    torch.testing.assert_close(out.float().sum((1, 3))[0, 10:], torch.ones(54, device=DEVICE), rtol=0, atol=2**-7)


@pytest.mark.gpu
def test_split_rows_and_bias_gradients_repeat(kernels):
    layout = tw.sparse.patterns.bigbird(4096, 64, heads=2, device=DEVICE)
    values, b, bias = randn(2, layout.nnz, 64, 64, grad=True), randn(2, 2, 4096, 64, grad=True), randn(4096, grad=True)

    def run():
        out = tw.sparse.dsd(tw.sparse.softmax(values, layout, bias=bias), layout, b)
        return out, *gradients(out, values, b, bias)

    first = run()
    assert all(identical(first, run()) for _ in range(20))


@pytest.mark.gpu
def test_65536_batches(kernels):
    layout, a = tw.BlockLayout(torch.ones(1, 1), 64), randn(65_536, 1, 64, 64)
    weights = tw.sparse.softmax(tw.sparse.sdd(a, a, layout), layout)
    assert relative_error(tw.sparse.dsd(weights, layout, a)[-9:], (a[-9:] @ a[-9:]).softmax(3) @ a[-9:]) < 2**-6


LAYOUT = tw.sparse.patterns.fixed(64, 16, heads=40)
X, VALUES = torch.ones(1, 20, 64, 64), torch.ones(1, 640, 16, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.sparse.sdd(X, X, LAYOUT), r"\[40, 4, 4\] .* got \[1, 20, 64, 64\]"),
        (lambda: tw.sparse.dsd(VALUES, LAYOUT, X), r"\[40, 4, 4\] .* got \[1, 20, 64, 64\]"),
        (lambda: tw.sparse.dds(X, VALUES[:, :9], LAYOUT), r"\[B, 640, 16, 16\], got \[1, 9, 16, 16\]"),
        (lambda: tw.sparse.softmax(VALUES, LAYOUT, bias=X), r"\[40, 4, 4\] .* got \[1, 20, 64, 64\]"),
        (lambda: tw.sparse.softmax(VALUES, LAYOUT, bias=(X[:, :1],) * 4), "up to three"),
        (lambda: tw.sparse.softmax(VALUES, LAYOUT, q_offset=0), "without causal"),
        (lambda: tw.attention(X, X, X, layout=LAYOUT), r"\[40, 4, 4\] .* does not fit q \[1, 20, 64, 64\]"),
        (lambda: tw.sparse.sdd(X, X, tw.BlockLayout(torch.ones(2, 20, 4, 4), 16)), "attention only"),
    ],
)
def test_a_layout_that_does_not_fit_names_both_shapes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
