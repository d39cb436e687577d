import pytest
import torch

from tests.support import DEVICE, gradients, randn
from tilewright.compat import flash_attn
from tilewright.verify.attention import plain_attention
from tilewright.verify.layer import plain_rotation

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


def test_packed_queries_on_pages():
    q, pages = randn(5, 2, 8, dtype=torch.float64), randn(4, 3, 1, 8, dtype=torch.float64)
    cu_q, cu_k, table = (torch.tensor(x, device=DEVICE) for x in ([0, 4, 5], [0, 6, 8], [[3, 1], [2, -1]]))
    keys = torch.cat([pages[3], pages[1], pages[2, :2]])
    found = flash_attn.flash_attn_varlen_func(q, pages, pages, cu_q, cu_k, 4, 6, causal=True, block_table=table)
    torch.testing.assert_close(found, flash_attn.flash_attn_varlen_func(q, keys, keys, cu_q, cu_k, 4, 6, causal=True))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["plain", "cache_batch_idx", "cache_leftpad", "block_table"])
def test_a_cache_is_appended_to_and_attended_to(float32_backend, form, causal):
    def made(*shape):
        return randn(*shape, dtype=torch.float32)

    q, k, v, angles = made(2, 3, 2, 8), made(2, 3, 1, 8), made(2, 3, 1, 8), made(12, 2)
    caches, lengths, more = made(2, 3, 12, 1, 8), [7, 4], {}
    rows = [2, 0] if form in ("cache_batch_idx", "block_table") else [0, 1]
    given, pads = caches.clone(), [2, 1] if form == "cache_leftpad" else [0, 0]
    if form != "plain":
        values = {"cache_leftpad": pads, "block_table": [[6, 7, 8], [0, 1, 2]]}.get(form, rows)
        more[form] = torch.tensor(values, dtype=torch.int32, device=DEVICE)
    out, lse = flash_attn.flash_attn_with_kvcache(
        *(q, *(given.view(2, 9, 4, 1, 8) if form == "block_table" else given), k, v, angles.cos(), angles.sin()),
        torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
        causal=causal,
        return_softmax_lse=True,
        **more,
    )
    for b, (row, pad, n) in enumerate(zip(rows, pads, lengths, strict=True)):
        turned = [angles[n : n + (3 if advances else 1)] for advances in (causal, True)]
        own, new = (
            plain_rotation(x[b].transpose(0, 1), y.cos(), y.sin(), True) for x, y in zip((q, k), turned, strict=True)
        )
        caches[0, row, n : n + 3], caches[1, row, n : n + 3] = new.transpose(0, 1), v[b]
        expected = plain_attention(
            own[None], *caches[:, row, None, pad : n + 3].transpose(2, 3), causal=causal, return_lse=True
        )
        torch.testing.assert_close((out[b].transpose(0, 1), lse[b]), (expected[0][0], expected[1][0]))
    torch.testing.assert_close(given, caches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 3}, "cache_seqlens with the new keys holds 5, and a row of k_cache has room for 4"),
        ({"cache_seqlens": -1}, "cache_seqlens holds -1"),
        ({"cache_seqlens": 3, "block_table": torch.tensor([[0, -1]])}, "block_table holds -1"),
        ({"cache_seqlens": 3, "block_table": torch.tensor([[0, 2]])}, "block_table holds 2"),
        ({"cache_seqlens": 5, "block_table": torch.tensor([[9, 0]])}, "block_table holds 9"),
        ({"cache_seqlens": 0, "cache_batch_idx": torch.tensor([-1])}, "cache_batch_idx holds -1"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "rotary_cos has 2 rows, too few"),
        ({"cache_seqlens": torch.tensor(1)}, r"cache_seqlens must have shape \[B\]"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(change, message):
    new, cache = torch.ones(1, 2, 1, 8), torch.zeros(2, 4, 1, 8)
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, new, new, **{"cache_seqlens": 1} | change)
    assert not cache.any()


def test_under_autocast_a_float32_cache_is_appended_to(backend):
    (q, k, v), caches = randn(3, 1, 1, 1, 64, dtype=torch.float32), randn(2, 1, 9, 1, 64, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=8)
    assert torch.equal(caches[:, :, 8:], torch.stack([k, v]))
    assert torch.equal(out, flash_attn.flash_attn_with_kvcache(q.bfloat16(), *caches.bfloat16()))
