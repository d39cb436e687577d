import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilewright as tw
from tests.support import DEVICE, gradients, randn


def double(*shape):
    return randn(*shape, dtype=torch.float64, grad=True)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((2, 3, 5, 8), (2, 3, 9, 8), (2, 3, 9, 4), None, {"is_causal": True}),
        ((2, 3, 9, 8), (2, 3, 5, 8), (2, 3, 5, 8), None, {"is_causal": True, "scale": 0.3}),
        ((5, 8), (9, 8), (9, 8), (5, 9), {}),
        ((3, 5, 8), (3, 9, 8), (3, 9, 8), (3, 1, 9), {}),
        ((2, 2, 3, 5, 8), (2, 1, 3, 9, 8), (1, 2, 3, 9, 8), (2, 1, 1, 5, 9), {}),
        ((2, 3, 5, 8), (1, 1, 9, 8), (9, 8), (2, 1, 1, 9), {}),
        ((2, 1, 5, 8), (2, 3, 9, 8), (2, 3, 9, 8), None, {}),
        ((2, 6, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8), (6, 5, 9), {"enable_gqa": True}),
        ((2, 6, 5, 8), (2, 2, 9, 8), (2, 3, 9, 8), None, {"enable_gqa": True}),
        ((2, 3, 5, 8), (2, 3, 9, 8), (2, 3, 9, 8), None, {"dropout_p": 1.0}),
    ],
)
@pytest.mark.parametrize("boolean", [False, True])
def test_scaled_dot_product_attention_equals_pytorchs(q, k, v, mask, options, boolean):
    inputs = [double(*shape) for shape in (q, k, v, mask) if shape]
    if mask and boolean:
        inputs[3] = inputs[3] > -1
    leaves = [x for x in inputs if x.requires_grad]
    ours, theirs = (module.scaled_dot_product_attention(*inputs, **options) for module in (tw.compat, F))
    torch.testing.assert_close((ours, gradients(ours, *leaves)), (theirs, gradients(theirs, *leaves)))


@pytest.mark.parametrize(("make", "diagonal"), [(causal_lower_right, 4), (causal_upper_left, 0)])
def test_pytorchs_causal_bias_objects(make, diagonal):
    q, k = double(1, 2, 5, 8), double(1, 2, 9, 8)
    expected = F.scaled_dot_product_attention(q, k, k, torch.ones(5, 9, dtype=torch.bool, device=DEVICE).tril(diagonal))
    torch.testing.assert_close(tw.compat.scaled_dot_product_attention(q, k, k, make(5, 9)), expected)


def test_grouped_heads_need_the_flag():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        tw.compat.scaled_dot_product_attention(double(1, 4, 5, 8), double(1, 2, 5, 8), double(1, 2, 5, 8))


ENDS = [3, 3, 10]
SPANS = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ENDS]))))


@pytest.mark.parametrize(
    ("a", "b", "plain"),
    [
        ((12, 8), (3, 8, 6), lambda a, b: F.pad(torch.cat([a[rows] @ b[g] for g, rows in SPANS]), (0, 0, 0, 2))),
        ((8, 12), (12, 6), lambda a, b: torch.stack([a[:, rows] @ b[rows] for _, rows in SPANS])),
        ((3, 5, 8), (8, 12), lambda a, b: F.pad(torch.cat([a[g] @ b[:, columns] for g, columns in SPANS], 1), (0, 2))),
        ((3, 5, 8), (3, 8, 6), torch.bmm),
    ],
)
def test_grouped_mm_in_its_four_forms(backend, a, b, plain):
    a, b = (randn(*shape, grad=True) for shape in (a, b))
    offs = None if a.ndim == b.ndim == 3 else torch.tensor(ENDS, dtype=torch.int32, device=DEVICE)
    ours, expected = tw.compat.grouped_mm(a, b, offs=offs), plain(a, b)
    torch.testing.assert_close((ours, gradients(ours, a, b)), (expected, gradients(expected, a, b)))
    assert ours.is_contiguous()
    torch.testing.assert_close(
        tw.compat.grouped_mm(a, b, offs=offs, out_dtype=torch.float32), plain(a.float(), b.float())
    )


def test_grouped_mm_names_what_is_wrong():
    with pytest.raises(ValueError, match="offs must be given"):
        tw.compat.grouped_mm(randn(4, 8), randn(2, 8, 8))
    with pytest.raises(ValueError, match=r"offs must have shape \[G\] = \[2\], got \[3\]"):
        tw.compat.grouped_mm(randn(4, 8), randn(2, 8, 8), offs=torch.tensor([0, 2, 4], device=DEVICE))
