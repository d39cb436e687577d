"""Bad offsets, targets, indices and page tables raise where the host reads them, and are never silent elsewhere."""

import contextlib
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import tilewright as tw
from tests.support import DEVICE, randn
from tests.support.process import run_python
from tilewright.compat.flash_attn import flash_attn_with_kvcache
from tilewright.core import checks


def integers(values):
    return torch.tensor(values, device=DEVICE)


@contextlib.contextmanager
def unchecked():
    """The CPU then behaves as a GPU does, and leaves the values to the kernels."""
    with contextlib.ExitStack() as stack:
        for module in [x for x in list(sys.modules.values()) if vars(x).get("may_read") is checks.may_read]:
            stack.enter_context(mock.patch.object(module, "may_read", lambda *_: False))
        yield


def varlen(queries, keys=(0, 9, 20)):
    x = randn(20, 1, 64)
    tw.attention_varlen(x, x, x, integers(queries), integers(keys))


def grouped(offsets, **options):
    tw.grouped_linear(randn(20, 16), randn(2, 16, 16), integers(offsets), **options)


def indexed(heads, keys, count, last, block=1):
    k, indices = randn(1, 1, keys, 16), torch.arange(count, device=DEVICE).repeat(1, 3, 1)
    indices[0, 2, -len(last) :] = integers(last)
    tw.attention_indexed(randn(1, heads, 3, 16), k, k, indices, block=block)


def appended(table, lengths):
    cache, new = randn(3, 16, 1, 64), randn(2, 1, 1, 64)
    flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=integers(lengths), block_table=integers(table))


def short_table_in_a_mask():
    q, table, places = randn(2, 1, 70, 16), randn(60) > 0, torch.arange(70, device=DEVICE)
    tw.attention(q, q, q, causal=True, mask_mod=lambda b, h, i, j: table[places[j]])


def block_mask():
    q = randn(1, 1, 128, 16)
    mask = BlockMask.from_kv_blocks(integers([[[1]]]).int(), integers([[[[0]]]]).int())
    mask.kv_indices += 3
    tw.compat.flex_attention(q, q, q, block_mask=mask)


OFFSETS, ENTRIES = "must (start at 0|not decrease)|ends at", "must be distinct"
ASSERTED = {  # each with the message that it raises and asserts
    "queries-decrease": (partial(varlen, (0, 12, 9)), OFFSETS),
    "keys-start-late": (partial(varlen, (0, 9, 20), (1, 9, 20)), OFFSETS),
    "groups-end-late": (partial(grouped, (0, 9, 21)), OFFSETS),
    "groups-wrap-to-good-ones": (partial(grouped, (0, 9, 2**32 + 20)), OFFSETS),
    "index-twice": (partial(indexed, 16, 900, 20, [3]), ENTRIES),
    "index-twice-in-a-long-list": (partial(indexed, 64, 70000, 600, [69999, -1, 69999]), ENTRIES),
    "index-twice-in-a-mask": (partial(indexed, 1, 900, 20, [3]), ENTRIES),
    "index-past-the-keys": (partial(indexed, 16, 900, 20, [2**32 + 30]), ENTRIES),
    "block-past-the-keys": (partial(indexed, 16, 900, 5, [57], 16), ENTRIES),
    "index-past-the-keys-in-a-mask": (partial(indexed, 1, 900, 20, [900]), ENTRIES),
    "append-to-no-page": (partial(appended, [[0, -1], [1, 2]], [16, 31]), "block_table"),
    "append-to-one-slot": (partial(appended, [[0, 2], [1, 2]], [16, 16]), "block_table"),
    "table-in-a-mask": (short_table_in_a_mask, "mask_mod reads a tensor out of range"),
    "block-mask": (block_mask, "block_mask lists a block"),
}


@pytest.mark.parametrize("name", ASSERTED)
def test_where_the_host_reads_them_they_raise(name, backend, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    call, message = ASSERTED[name]
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ASSERTED)
def test_elsewhere_they_fail_an_assertion(name):
    """On a GPU that ends the process's use of it."""
    pytest.importorskip("triton")
    call, message = ASSERTED[name]
    if DEVICE.type == "cuda":
        done = run_python("-m", __name__, name)
        # Whichever call meets the error first reports it in its own words, but the GPU prints the assertion.
        assert done.returncode and re.search("device-side assert|Assertion `", done.stderr), done.stderr[-2000:]
    else:
        with unchecked(), tw.backend("portable"), pytest.raises(Exception, match=message) as raised:
            call()
        assert not isinstance(raised.value, ValueError)


@pytest.mark.parametrize(("keys", "count"), [(900, 20), (140000, 700)])
def test_distinct_indices_pass_whatever_their_range_and_padding(kernels, keys, count):
    with unchecked():
        indexed(16, keys, count, [-1, keys - 1, -1, (keys - 1) // 2, -7])
        assert randn(1).isfinite()  # which waits for the GPU


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("page", "length"), [(-1, 1100), (80, 1100), (2**32, 1100), (0, -3), (0, 1121), (0, 2**32 + 5)]
)
def test_a_bad_page_or_length_gives_its_own_sequence_nan(kernels, queries, page, length):
    pages, table = randn(80, 16, 1, 64), torch.arange(70, device=DEVICE).repeat(2, 1)
    q, offsets = randn(2 * queries, 2, 64), integers([0, queries, 2 * queries])
    expected = tw.attention_paged(q, pages, pages, table, integers([1100, 30]), offsets)
    table[0, 66], table[1, 2:] = page, -1
    with unchecked():
        out, lse = tw.attention_paged(q, pages, pages, table, integers([length, 30]), offsets, return_lse=True)
    assert out[queries - 1].isnan().all() and lse[:, queries - 1].isnan().all()
    assert torch.equal(out[queries:], expected[queries:])


LOSSES = {
    "mean": tw.linear_cross_entropy,
    "none": partial(tw.linear_cross_entropy, reduction="none"),
    "smoothed": partial(tw.linear_cross_entropy, label_smoothing=0.1),
    "log-probs": lambda *given: tw.linear_log_probs(*given).log_prob,
    "given": lambda x, weight, target: tw.cross_entropy(x @ weight.T, target),
}


@pytest.mark.parametrize("form", LOSSES)
@pytest.mark.parametrize("bad", [305, -1, 2**32 + 5])
def test_a_bad_target_gives_nan_in_the_loss_and_the_gradients(form, bad, kernels, monkeypatch):
    x, weight, target = randn(12, 16, grad=True), randn(300, 16, grad=True), torch.arange(12, device=DEVICE)
    target[5] = bad
    with unchecked():
        out = LOSSES[form](x, weight, target)
        x_grad, weight_grad = torch.autograd.grad(out.sum(), (x, weight))
    assert out.isnan().flatten().tolist() == ([i == 5 for i in range(12)] if out.ndim else [True])
    assert x_grad.isnan().all(1).tolist() == [i == 5 for i in range(12)] and weight_grad.isnan().all()
    for backend, variable in (("reference", "0"), (kernels, "1")):
        monkeypatch.setenv("TILEWRIGHT_CHECK", variable)
        with tw.backend(backend), pytest.raises(ValueError, match=f"target holds {bad}, and each must be from 0 to"):
            LOSSES[form](x, weight, target)


def test_a_score_that_is_read_out_of_range_is_nan(kernels, monkeypatch):
    q, table, places = randn(1, 1, 70, 16), randn(60), torch.arange(70, device=DEVICE)
    attend = partial(tw.attention, q, q, q, causal=True, score_mod=lambda s, b, h, i, j: s + table[places[j]])
    with unchecked():
        assert attend()[0, 0].isnan().all(1).tolist() == [i >= 60 for i in range(70)]
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with pytest.raises(ValueError, match="score_mod reads a tensor out of range"):
        attend()


if __name__ == "__main__":
    ASSERTED[sys.argv[1]][0]()
    torch.cuda.synchronize()
