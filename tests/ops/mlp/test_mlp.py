"""What the gated MLP must do beyond being accurate."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.support import randn
from tilewright.verify.layer import plain_mlp


def inputs():
    return [randn(*shape, grad=True) for shape in ((10, 16), (24, 16), (24, 16), (16, 24))]


def test_only_the_input_and_the_pre_activations_are_kept():
    given, saved = inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tw.gated_mlp(*given)
    assert [x.data_ptr() for x in saved[:4]] == [x.data_ptr() for x in given]
    assert [x.shape for x in saved[4:]] == [(10, 48)]


def test_a_row_does_not_depend_on_the_others(kernels):
    x, (_, *weights) = randn(300, 16), inputs()
    assert torch.equal(tw.gated_mlp(x, *weights)[7:9], tw.gated_mlp(x[7:9], *weights))


def test_it_counts_as_pytorchs():
    counts = []
    for function in (tw.gated_mlp, plain_mlp):
        with FlopCounterMode(display=False) as counter:
            function(*inputs()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, gate, up, down: tw.gated_mlp(x, gate, up, down, activation="silu"), "activation must be one of"),
        (lambda x, gate, up, down: tw.gated_mlp(x, gate, up[:8], down), "up must have shape"),
        (lambda x, gate, up, down: tw.gated_mlp(x, gate, up, down.T), "down must have shape"),
        (lambda x, gate, up, down: tw.gated_mlp(x, gate, up.half(), down), "they must have one type"),
        (lambda x, gate, up, down: tw.gated(gate, down), "up must have shape"),
        (lambda x, gate, up, down: tw.gated(gate, up.float()), "up must be torch.bfloat16"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*inputs())
