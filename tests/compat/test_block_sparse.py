import itertools
import random

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, gradients, randn
from tilewright.compat import deepspeed, triton_blocksparse
from tilewright.verify.sparse import dense_of

KEEP = torch.tensor([[[1, 0], [1, 1]], [[0, 1], [1, 0]]])
LAYOUT = tw.BlockLayout(KEEP, 16)
BOTH = (False, True)


def double(*shape):
    return randn(*shape, dtype=torch.float64, grad=True)


def assert_same(ours, expected, *inputs):
    torch.testing.assert_close((ours, gradients(ours, *inputs)), (expected, gradients(expected, *inputs)))


@pytest.mark.parametrize(
    ("mode", "trans_a", "trans_b", "trans_c"), list(itertools.product(("sdd", "dsd", "dds"), BOTH, BOTH, BOTH))
)
def test_matmul_of_both_generations(mode, trans_a, trans_b, trans_c):
    a, b = (double(3, 5, 16, 16) if letter == "s" else double(3, 2, 32, 32) for letter in mode[1:])
    left, right = (LAYOUT.unpack(x) if letter == "s" else x for x, letter in zip((a, b), mode[1:], strict=True))
    expected = (left.mT if trans_a else left) @ (right.mT if trans_b else right)
    expected = expected.mT if trans_c else expected
    expected = LAYOUT.pack(expected) if mode == "sdd" else expected
    assert_same(triton_blocksparse.matmul(KEEP, 16, mode, DEVICE, trans_a, trans_b, trans_c)(a, b), expected, a, b)
    for old in () if trans_c else (triton_blocksparse.matmul, deepspeed.MatMul):
        torch.testing.assert_close(old(KEEP, 16, mode, trans_a, trans_b)(a, b), expected)


def test_matmul_takes_fewer_axes_and_an_out():
    a, product = randn(32, 8, dtype=torch.float64), triton_blocksparse.matmul(KEEP[0], 16, "sdd", trans_b=True)
    out = a.new_empty(3, 16, 16)
    assert product(a, a, out=out) is out
    torch.testing.assert_close(out[1], a[16:] @ a[:16].T)
    with pytest.raises(NotImplementedError, match="got 'sds'"):
        triton_blocksparse.matmul(KEEP, 16, "sds")


@pytest.mark.parametrize("mode", ["add", "mul"])
def test_the_old_softmax_works_in_place_with_both_masks(mode):
    source, rpe = double(3, 5, 16, 16), double(3, 2, 32, 32)
    padding, mask = (randn(*shape, dtype=torch.float64).clamp(min=-1) + 1 for shape in ((3, 32), (32, 32)))
    terms = [x if mode == "add" else torch.where(x == 0, -torch.inf, 0) for x in (padding[:, None, None], mask)]
    expected = LAYOUT.pack((dense_of(source * 0.5, LAYOUT, -torch.inf) + rpe + sum(terms)).softmax(3))
    x = source.clone()
    assert deepspeed.Softmax(KEEP, 16)(x, 0.5, rpe, padding, mask, mode, mode) is x
    assert_same(x, expected, source, rpe)


def test_the_new_softmax_skews_its_relative_logits():
    a, rel, before = (
        double(1, 5, 16, 16),
        double(1, 2, 32, 7),
        torch.ones(32, 32, dtype=torch.bool, device=DEVICE).triu(1),
    )
    bias = torch.zeros(1, 2, 32, 32).to(a)
    for m, n in itertools.product(range(32), repeat=2):
        if 0 <= 6 - m + n < 7:
            bias[:, :, m, n] = rel[:, :, m, 6 - m + n]
    logits = dense_of(a * 0.5, LAYOUT, -torch.inf) + bias
    softmax = triton_blocksparse.softmax(KEEP, 16, DEVICE)
    assert_same(softmax(a, scale=torch.tensor(0.5), rel_logits=rel), LAYOUT.pack(logits.softmax(3)), a, rel)
    causal = dense_of(a, LAYOUT, -torch.inf).masked_fill(before, -torch.inf).softmax(3).nan_to_num()
    torch.testing.assert_close(softmax(a, is_causal=True), LAYOUT.pack(causal))


def test_random_blocks_follow_pythons_generator_head_by_head_and_row_by_row():
    random.seed(4)
    layout = deepspeed.BigBirdSparsityConfig(2, 16, True, 2, 1, 0).make_layout(128)
    random.seed(4)
    expected = torch.eye(8, dtype=torch.int64).repeat(2, 1, 1)
    for head, row in itertools.product(range(2), range(8)):
        expected[head, row, random.sample(range(8), 2)] = 1
    assert torch.equal(layout, expected)


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (deepspeed.DenseSparsityConfig(2), 64),
        (deepspeed.FixedSparsityConfig(2), 40),
        (deepspeed.FixedSparsityConfig(2, attention="unidirectional"), 24),
        (deepspeed.VariableSparsityConfig(2, global_block_indices=[0], global_block_end_indices=[2]), 40),
        (deepspeed.BSLongformerSparsityConfig(2), 34),
        (deepspeed.LocalSlidingWindowSparsityConfig(2), 15),
    ],
)
def test_configs(config, kept):
    layout = config.make_layout(128)
    assert (layout.shape, layout.dtype, layout.sum((1, 2)).tolist()) == ((2, 8, 8), torch.int64, [kept, kept])
    with pytest.raises(ValueError, match="multiple of the block size 16, got 130"):
        config.make_layout(130)


def test_sparse_self_attention_uses_the_layout_of_its_checkpoint():
    layer = deepspeed.SparseSelfAttention(deepspeed.DenseSparsityConfig(2), max_seq_length=64).to(DEVICE)
    q, k, v, rpe = (double(3, 2, 32, width) for width in (8, 8, 8, 32))
    padding, mask = randn(3, 1, 1, 32, dtype=torch.float64), (randn(32, 32) > -1).long()
    layer(q, k, v)
    layer.load_state_dict({"master_layout": torch.nn.functional.pad(KEEP, (0, 2, 0, 2))})
    logits = (q @ k.mT * 8**-0.5 + rpe + padding).masked_fill(mask == 0, -torch.inf)
    expected = dense_of(LAYOUT.pack(logits), LAYOUT, -torch.inf).softmax(3) @ v
    assert_same(layer(q, k.mT, v, rpe, padding, mask), expected, q, k, v, rpe)
    with pytest.raises(ValueError, match="at most max_seq_length, 64, got 80"):
        layer(*[double(1, 2, 80, 8)] * 3)
