import pytest
import torch

from tests.support import DEVICE, gradients, randn
from tilewright.compat import flash_attn
from tilewright.verify.attention import plain_attention

SLOPES = torch.tensor([0.1, 0.3], device=DEVICE)
TAIL = (0.0, 0.2, True, (3, -1), 4.0, SLOPES, True, True)
MEANING = {"scale": 0.2, "causal": True, "window": (3, None), "softcap": 4.0, "alibi_slopes": SLOPES.double()}


def test_all_six_functions_follow_the_definition():
    qkv = randn(2, 7, 3, 2, 8, dtype=torch.float64, grad=True)
    flat, offsets = qkv.flatten(0, 1), torch.tensor([0, 7, 14], dtype=torch.int32, device=DEVICE)
    expected, expected_lse = plain_attention(*qkv.transpose(1, 3).unbind(2), return_lse=True, **MEANING)
    expected = expected.transpose(1, 2)
    (expected_grad,) = gradients(expected, qkv)
    results = [
        flash_attn.flash_attn_func(*qkv.unbind(2), *TAIL),
        flash_attn.flash_attn_qkvpacked_func(qkv, *TAIL),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *TAIL),
        flash_attn.flash_attn_varlen_func(*flat.unbind(1), offsets, offsets, 7, 7, *TAIL),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, offsets, 7, *TAIL),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 7, 7, *TAIL),
    ]
    for out, lse, probabilities in results:
        assert probabilities is None
        torch.testing.assert_close(out.view(expected.shape), expected)
        torch.testing.assert_close(lse, expected_lse if lse.ndim == 3 else expected_lse.transpose(0, 1).flatten(1))
        torch.testing.assert_close(gradients(out.view(expected.shape), qkv)[0], expected_grad)


def test_causal_lines_up_the_last_query_and_the_defaults_are_off():
    q, k = randn(1, 2, 4, 8, dtype=torch.float64), randn(1, 6, 2, 8, dtype=torch.float64)
    torch.testing.assert_close(
        flash_attn.flash_attn_func(q, k, k, causal=True)[:, -1], flash_attn.flash_attn_func(q, k, k)[:, -1]
    )


def test_padding_goes_out_and_comes_back():
    x, mask = randn(2, 4, 3, grad=True), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]], device=DEVICE)
    packed, indices, offsets, longest, lengths = flash_attn.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, lengths.tolist()) == ([1, 2, 3, 4, 5], [0, 3, 5], 3, [3, 2])
    assert offsets.dtype == torch.int32
    padded = flash_attn.pad_input(packed, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.to(x))


def test_a_paged_cache_is_refused():
    x, offsets = randn(4, 1, 8), torch.tensor([0, 4], device=DEVICE)
    with pytest.raises(NotImplementedError, match="block_table"):
        flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 4, 4, block_table=offsets)
