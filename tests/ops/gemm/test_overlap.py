"""On Hopper, independent products start in each other's last waves."""

import pytest
import torch

import tilewright as tw
from tests.conftest import AVAILABLE
from tests.support import identical, randn, relative_error

planning_only = pytest.importorskip("tests.support.absent_gpu").planning_only
on_hopper = pytest.mark.skipif("hopper" not in AVAILABLE, reason="needs a Hopper GPU")


def overlaps_in_backward(tokens, width, weight_learns=True):
    x = torch.empty(tokens, width, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.empty(width, width, dtype=torch.bfloat16, requires_grad=weight_learns)
    with planning_only(90) as launches, tw.backend("hopper"):
        out = tw.linear(x, weight)
        out.backward(torch.empty_like(out))
    return [launch.values[-1] for launch in launches[1:] if launch.descriptors]


def test_only_a_short_product_after_its_sibling_overlaps():
    assert overlaps_in_backward(2048, 2048) == [0, 1]
    assert overlaps_in_backward(2048, 2048, weight_learns=False) == [0]
    assert overlaps_in_backward(16384, 8192) == [0, 0]


@on_hopper
@pytest.mark.parametrize("shape", [(8192, 1024, 2048), (1429, 2880, 768), (16384, 256, 256)], ids=str)
def test_what_follows_sees_both_products_whole(shape):
    """The longer product may outlast the one after it. The next layer reads both results at once."""
    tokens, n, k = shape
    x, weight, grad = randn(tokens, k, grad=True), (randn(n, k) / k**0.5).requires_grad_(), randn(tokens, n)
    out = tw.linear(x, weight)

    def next_product(sign):
        return tw.linear(*torch.autograd.grad(out, (x, weight), grad * sign, retain_graph=True)).detach()

    expected = next_product(1)
    wide = grad.double() @ weight.double(), grad.double().T @ x.double()
    assert relative_error(expected, wide[0] @ wide[1].T) < 2**-7
    assert identical([next_product((-1) ** i) for i in range(40)], [expected] * 40)


@on_hopper
def test_a_chain_repeats_in_a_graph_and_on_two_streams():
    weights = [(randn(n, k) / k**0.5).requires_grad_() for n, k in ((2880, 1024), (2880, 1024), (1024, 2880))]
    x, grad = randn(5000, 1024, grad=True), randn(5000, 1024)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def both_passes():
        inputs = [tensor.detach().requires_grad_() for tensor in (x, *weights)]
        return torch.autograd.grad(tw.gated_mlp(*inputs), inputs, grad)

    expected = both_passes()
    with torch.cuda.graph(graph):
        captured = both_passes()
    for _ in range(20):
        with torch.cuda.stream(side):
            beside = both_passes()
        graph.replay()
        torch.cuda.synchronize()
        assert identical([*captured, *beside], expected * 2)
