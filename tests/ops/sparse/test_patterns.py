import pytest
import torch

from tilewright.sparse import patterns


def drawn(layout, head=0):
    return " ".join("".join(".x"[kept] for kept in row) for row in layout.keep[head].tolist())


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (patterns.sliding_window(60, 16), "xx.. xxx. .xxx ..xx"),
        (patterns.sliding_window(64, 16, window=5, causal=True), "x... xx.. xxx. .xxx"),
        (patterns.fixed(80, 16, local=2), "xx.xx xx.xx .xxxx .xxxx .x.xx"),
        (patterns.fixed(80, 16, local=2, causal=True), "x.... xx... .xx.. .xxx. .x.xx"),
        (patterns.fixed(64, 16, local=2, global_rows=True), "xx.x xxxx .xxx xxxx"),
        (patterns.variable(96, 16, local=(1, 2), global_at=()), "x..... .xx... .xx... ...xx. ...xx. .....x"),
        (patterns.variable(64, 16, local=(1,), global_at=((1, 3), 9)), "xxx. .xx. .xx. .xxx"),
        (patterns.longformer(80, 16, window=1, global_at=(2,)), "x.x.. .xx.. xxxxx ..xx. ..x.x"),
        (patterns.bigbird(80, 16, random=0), "xxxxx xxx.. xxxx. x.xxx x..xx"),
    ],
)
def test_patterns(layout, expected):
    assert drawn(layout) == expected


def test_heads_take_turns_with_the_global_blocks():
    layout = patterns.fixed(64, 16, local=2, distinct_patterns=2, heads=3)
    assert [drawn(layout, head)[:4] for head in range(3)] == ["xx.x", "xxx.", "xx.x"]


@pytest.mark.parametrize("causal", [False, True])
def test_random_blocks_follow_the_generator(causal):
    def layout(seed):
        generator = torch.Generator().manual_seed(seed)
        return patterns.bigbird(
            1024, 16, window=1, global_blocks=0, random=3, generator=generator, heads=2, causal=causal
        ).keep

    assert torch.equal(layout(1), layout(1)) and not torch.equal(layout(1), layout(2))
    assert not torch.equal(*layout(1))
    assert set(layout(1)[:, 3:].sum(2).flatten().tolist()) <= {3, 4}
    assert layout(1).triu(1).any() != causal


def test_bad_counts_are_named():
    with pytest.raises(ValueError, match="window must be an integer of at least 1, got 0"):
        patterns.sliding_window(64, 16, window=0)
    with pytest.raises(ValueError, match="global_blocks must divide local"):
        patterns.fixed(64, 16, global_blocks=3)
