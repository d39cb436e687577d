import pytest
import torch

import tilewright as tw
from tests.support import DEVICE

KEEP = torch.tensor([[1, 0, 1], [0, 1, 1]])


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.float64, requires_grad=True)


def test_a_layout_of_one_head_serves_any_number(float32_backend):
    a, b, c = random(2, 3, 32, 8), random(2, 3, 8, 48), random(2, 3, 48, 8)

    def chain(layout):
        return tw.sparse.dsd(tw.sparse.softmax(tw.sparse.sdd(a, b, layout), layout), layout, c)

    assert torch.equal(chain(tw.BlockLayout(KEEP, 16)), chain(tw.BlockLayout(KEEP.expand(3, -1, -1), 16)))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", ["dsd", "dds"])
def test_values_with_a_batch_of_one_serve_any_batch(float32_backend, name, transpose):
    layout, values = tw.BlockLayout(KEEP.expand(2, -1, -1), 16), random(1, 8, 16, 16)
    matrix = layout.unpack(values).mT if transpose else layout.unpack(values)
    if name == "dsd":
        dense = random(3, 2, matrix.shape[3], 5)
        outs = tw.sparse.dsd(values, layout, dense, transpose=transpose), matrix @ dense
    else:
        dense = random(3, 2, 5, matrix.shape[2])
        outs = tw.sparse.dds(dense, values, layout, transpose=transpose), dense @ matrix
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), (values, dense))] for x in outs))


def test_a_sparse_linear_layer_keeps_the_largest_blocks_of_a_dense_one(float32_backend):
    dense, x = torch.nn.Linear(48, 32, device=DEVICE, dtype=torch.float64), random(2, 5, 48)
    dense.weight.data *= KEEP.repeat_interleave(16, 0).repeat_interleave(16, 1).to(DEVICE)
    layer = tw.nn.SparseLinear.from_dense(dense, 16, 2 / 3)
    assert torch.equal(layer.layout.keep.cpu(), KEEP.bool())
    torch.testing.assert_close(layer(x), dense(x))
    layer(x).square().sum().backward()
    dense(x).square().sum().backward()
    torch.testing.assert_close(layer.values.grad, layer.layout.pack(dense.weight.grad[None, None])[0])


def test_its_state_dict_brings_the_layout_along():
    saved, other = (tw.nn.SparseLinear(tw.BlockLayout(keep, 16), device=DEVICE) for keep in (KEEP, KEEP.flip(0)))
    other.load_state_dict(saved.state_dict())
    x = random(5, 48).float()
    assert torch.equal(other(x), saved(x))


def test_a_layout_that_does_not_fit_is_refused_and_changes_nothing():
    layer, saved = (tw.nn.SparseLinear(tw.BlockLayout(keep, 16)) for keep in (KEEP, KEEP.T))
    before = layer.values.clone()
    with pytest.raises(ValueError, match=r"the saved layout, \[3, 2\] with 4 blocks, does not fit"):
        layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer.values, before)


def test_float32_values_serve_a_half_precision_input_as_under_autocast():
    layer, x = tw.nn.SparseLinear(tw.BlockLayout(KEEP, 16), device=DEVICE), random(5, 48).bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected = layer(x)
    found, expected = ([out, *torch.autograd.grad(out.sum(), layer.values)] for out in (layer(x), expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_only_a_linear_layer_can_be_made_sparse():
    with pytest.raises(ValueError, match=r"linear must be a torch\.nn\.Linear.*got ReLU"):
        tw.nn.SparseLinear.from_dense(torch.nn.ReLU(), 16, 0.5)
