"""What norms and rotations must do beyond being accurate."""

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, gradients, identical, randn


def test_one_key_head_is_rotated_and_the_other_channels_keep_their_bits(backend):
    q, k, cos, sin = randn(2, 4, 9, 128), randn(2, 1, 9, 128), torch.zeros(9, 16), torch.ones(9, 16)
    for before, after in zip((q, k), tw.rope(q, k, cos.to(DEVICE), sin.to(DEVICE)), strict=True):
        assert torch.equal(after, torch.cat([-before[..., 16:32], before[..., :16], before[..., 32:]], -1))


def test_a_projections_layout_is_kept(backend):
    q = randn(2, 9, 4, 16, grad=True).transpose(1, 2)
    assert tw.rope(q, q, randn(9, 8), randn(9, 8))[0].stride() == tw.rms_norm(q).stride() == q.stride()


def test_a_rotation_keeps_only_its_tables():
    q, saved = randn(2, 4, 9, 16, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        tw.rope(q, q, randn(9, 8), randn(9, 8))
    assert set(saved) == {9 * 8}


def test_the_tables_get_no_gradient():
    q, cos = randn(1, 1, 9, 16, grad=True), randn(9, 8, grad=True)
    tw.rope(q, q, cos, cos)[0].sum().backward()
    assert cos.grad is None and q.grad is not None


def test_only_the_sum_is_used(backend):
    x, residual, weight = randn(5, 16, grad=True), randn(5, 16, grad=True), randn(16, grad=True)
    total = tw.rms_norm(x, weight, residual=residual)[1]
    assert torch.equal(total, x + residual)
    assert identical(gradients(total, x, residual), gradients(x + residual, x, residual))


def test_without_eps_the_rows_that_do_not_exist_spoil_nothing(backend):
    x, weight = randn(5, 16, grad=True), randn(16, grad=True)
    assert all(grad.isfinite().all() for grad in gradients(tw.rms_norm(x, weight, eps=0.0), x, weight))


def test_nan_stays_in_its_row(backend):
    x = randn(5, 16)
    x[2, 3] = torch.nan
    assert tw.rms_norm(x).isnan().any(1).tolist() == [False, False, True, False, False]


def test_a_row_too_wide_for_the_kernels_is_explained(kernels):
    with pytest.raises(ValueError, match="at most 32768 elements"):
        tw.rms_norm(randn(1, 32769))


@pytest.mark.parametrize("options", [{}, {"eps": 0.5}, {"elementwise_affine": False}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_module_is_pytorchs(options, dtype):
    theirs, ours = (kind(24, **options, device=DEVICE, dtype=dtype) for kind in (torch.nn.RMSNorm, tw.nn.RMSNorm))
    ours.load_state_dict({name: x.normal_() for name, x in theirs.state_dict().items()})
    x = 1e-3 * randn(5, 24, dtype=dtype)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("options", [{}, {"eps": 0.5, "bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [24, (4, 24)])
def test_the_layer_norm_module_is_pytorchs(options, shape):
    theirs, ours = (kind(shape, **options, device=DEVICE) for kind in (torch.nn.LayerNorm, tw.nn.LayerNorm))
    ours.load_state_dict({name: x.normal_() for name, x in theirs.state_dict().items()})
    x = (1 + randn(5, 4, 24, dtype=torch.float32)).requires_grad_()
    found, expected = ([module(x), *gradients(module(x), x, *module.parameters())] for module in (ours, theirs))
    torch.testing.assert_close(found, expected)


Q, TABLE = randn(2, 4, 9, 16), randn(9, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.rms_norm(Q, randn(9)), "weight must have shape"),
        (lambda: tw.rms_norm(Q, residual=Q[:1]), "residual must have shape"),
        (lambda: tw.rms_norm(Q, offset=1.0), "no weight to add it to"),
        (lambda: tw.rms_norm(Q, eps=-1.0), "eps must not be negative"),
        (lambda: tw.rms_norm(Q, out_dtype=torch.int32), "out_dtype must be a float type"),
        (lambda: tw.rope(Q, Q[:, :, :8], TABLE, TABLE), "k must have shape"),
        (lambda: tw.rope(Q, Q, randn(9, 16), randn(9, 16)), "16 columns, one for each pair"),
        (lambda: tw.rope(Q, Q, randn(3, 9, 8), randn(3, 9, 8)), "cos must have shape"),
        (lambda: tw.rope(Q, Q, TABLE, TABLE[:, :4]), "sin must have shape"),
        (lambda: tw.rope(Q, Q, TABLE, TABLE, k_norm=randn(8)), "k_norm must have shape"),
        (lambda: tw.layer_norm(Q, bias=randn(9)), "bias must have shape"),
        (lambda: tw.nn.LayerNorm((4, 16))(Q), "input must have shape"),
        (lambda: tw.nn.RMSNorm((4, 4)), "one axis"),
        (lambda: tw.nn.RMSNorm(4, elementwise_affine=False)(Q), "x must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
