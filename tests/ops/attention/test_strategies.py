"""Each way of running the backward pass is right, whether or not the cost model would choose it here."""

import pytest
import torch

import tilewright as tw
from tests.conftest import AVAILABLE
from tests.support import DEVICE
from tilewright.core import dispatch
from tilewright.verify import attention
from tilewright.verify.accuracy import failures

strategy = pytest.importorskip("tilewright.ops.attention.kernels.strategy")
RATES = strategy.Rates(128, 1.6, 1.2, 2.05)
WAYS = [(False, 1, None), (False, 2, None), (True, 1, True), (True, 4, True), (True, 1, False), (True, 2, False)]


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(("five", "parts", "deterministic"), WAYS)
@pytest.mark.parametrize("name", AVAILABLE[:-1])
def test_each_strategy(name, five, parts, deterministic, d, monkeypatch):
    if name == "portable" and (five or d == 128):
        pytest.skip("portable has only the two kernels")
    monkeypatch.setattr(strategy, "choose", lambda *_: (five, parts))
    shape = (1, 4, 1, 150, 200) if name == "portable" else (9, 8, 2, 1100, 1200)
    case = attention.dense("", shape, "causal", d=d, options={"deterministic": deterministic})
    try:
        dispatch.forget_plans()
        assert failures(case, name, DEVICE) == []
    finally:
        dispatch.forget_plans()


def chosen(batch, key_heads, group, length, causal):
    return strategy.fastest(
        RATES, 132, True, (batch, key_heads, group, length, length, length, length * (not causal), 256)
    )


def test_a_group_is_divided_only_if_the_gpu_would_be_short_of_tiles():
    assert chosen(4, 8, 4, 8192, True)[1] == 1 and chosen(1, 1, 8, 2048, True)[1] == 8


def test_five_products_need_long_sequences():
    assert [chosen(64, 16, 1, length, False)[0] for length in (128, 8192)] == [0, 1]


@pytest.mark.parametrize(
    ("shape", "causal", "five"),
    [
        ((32, 16, 16, 512, 128), False, False),
        ((256, 12, 12, 197, 64), False, False),
        ((16, 12, 12, 1024, 64), True, False),
        ((3, 28, 4, 3000, 128), True, False),  # the group's sums of dQ would leave L2
        ((16, 20, 20, 1500, 64), False, True),
        ((2, 16, 16, 8192, 128), True, True),
    ],
    ids=str,
)
def test_hopper_takes_the_way_that_is_faster_on_an_h100(shape, causal, five, monkeypatch):
    (batch, heads, key_heads, length, d), choose, found = shape, strategy.choose, []
    monkeypatch.setattr(strategy, "choose", lambda *given: found.append(choose(*given)) or found[-1])
    shapes = [(batch, n, length, d) for n in (heads, key_heads, key_heads)]
    inputs = [torch.empty(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes]
    with pytest.importorskip("tests.support.absent_gpu").planning_only(90), tw.backend("hopper"):
        torch.autograd.grad(tw.attention(*inputs, causal=causal), inputs, inputs[0])
    assert found[0][0] == five


@pytest.mark.gpu
def test_two_streams_and_a_graph_draw_tiles_at_once(kernels):
    x = torch.randn(40, 8, 500, 128, device=DEVICE).bfloat16()
    weight, streams, graph = x[0].flatten(0, 1), [torch.cuda.Stream() for _ in range(2)], torch.cuda.CUDAGraph()

    def work():
        return tw.linear(tw.attention(x, x, x, causal=True)[:4], weight)

    expected, found = work(), []
    with torch.cuda.graph(graph):
        found.append(work())
    torch.cuda.synchronize()
    for _ in range(10):
        graph.replay()
        for stream in streams:
            with torch.cuda.stream(stream):
                found.append(work())
    torch.cuda.synchronize()
    assert all(torch.equal(expected, result) for result in found)
