"""PyTorch's parallel tools work, or raise."""

import copy
import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewright as tw
from tests.support import slow

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.oldest]


def tensor_parallel(group, compile_it):
    whole = torch.nn.Sequential(tw.nn.Linear(16, 24), torch.nn.GELU(), tw.nn.Linear(24, 16)).double()
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    split = parallelize_module(copy.deepcopy(whole), DeviceMesh.from_group(group, "cpu"), styles)
    assert split[0].weight.to_local().shape == (24 // group.size(), 16)
    x = torch.randn(2, 5, 16, dtype=torch.float64, requires_grad=True)
    outs = (torch.compile(split, backend="aot_eager", fullgraph=True) if compile_it else split)(x), whole(x)
    torch.testing.assert_close(*outs)
    found, expected = (
        torch.autograd.grad(y.square().sum(), [x, *m.parameters()]) for y, m in zip(outs, (split, whole), strict=True)
    )
    torch.testing.assert_close([found[0], *(grad.full_tensor() for grad in found[1:])], list(expected))


@pytest.mark.parametrize(("size", "compile_it"), [(2, False), *slow((4, False), (2, True))])
def test_colwise_and_rowwise_parallel(ranks, size, compile_it):
    ranks.run(size, tensor_parallel, compile_it)


def matches(function, mesh, shapes, placements):
    """Returns the result's placements."""
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    placed = [[Replicate() if axis is None else Shard(axis) for axis in axes] for axes in placements]
    split = [distribute_tensor(x.detach(), mesh, axes).requires_grad_() for x, axes in zip(whole, placed, strict=True)]
    out, expected = function(*split), function(*whole)
    torch.testing.assert_close(out.full_tensor(), expected)
    found = torch.autograd.grad(out.full_tensor().square().sum(), split)
    torch.testing.assert_close(
        [x.full_tensor() for x in found], list(torch.autograd.grad(expected.square().sum(), whole))
    )
    return out.placements


def products(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for a, b, activation in itertools.product((None, 0, 1, 2), (None, 0, 1), (None, "gelu", "swiglu")):
        shapes, placements = [(3, 5, 7), (6, 7), (6,)], [[a], [b], [None]]
        matches(lambda *x, kind=activation: tw.linear(*x, activation=kind), mesh, shapes, placements)
    for a, b, batch in itertools.product((None, 0, 1, 2), (None, 0, 1, 2), (1, 3)):
        matches(lambda a, b, bias: tw.matmul(a, b, bias=bias), mesh, [(3, 5, 7), (batch, 7, 6), (6,)], [[a], [b], [0]])
    assert matches(tw.linear, mesh, [(4, 8), (6, 8)], [[None], [0]]) == (Shard(1),)
    assert matches(tw.linear, mesh, [(4, 8), (6, 8)], [[1], [1]])[0].is_partial()


def test_linear_and_matmul_under_every_placement(ranks):
    ranks.run(2, products)


def attention(group):
    def attend(q, k, v, bias, sinks):
        out, lse = tw.attention(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True)
        return out * lse[..., None]

    line, square = DeviceMesh.from_group(group, "cpu"), init_device_mesh("cpu", (2, 2))
    for (mesh, axes), key_heads in itertools.product(
        [(line, [0]), (line, [1]), (line, [2]), (square, [0, 1])], (4, 2, 1)
    ):
        shapes = [(4, 8, 6, 8), (4, key_heads, 6, 8), (4, key_heads, 6, 8), (1, 8, 6, 6), (8,)]
        placed = matches(attend, mesh, shapes, [axes] * 3 + [[None] * len(axes)] * 2)
        if axes != [2] and key_heads != 2:
            assert list(placed) == [Shard(axis) for axis in axes]


def test_attention_by_batch_and_by_head(ranks):
    ranks.run(4, attention)


def refusals(group):
    mesh, x = DeviceMesh.from_group(group, "cpu"), torch.randn(2, 2, 8, 8)
    split = distribute_tensor(x, mesh, [Shard(1)])
    with pytest.raises(TypeError, match="k must be a DTensor on the same mesh"):
        tw.attention(split, x, x)
    with pytest.raises(ValueError, match="does not take dropout"):
        tw.attention(split, split, split, dropout=0.1)
    with pytest.raises(TypeError, match="q is a DTensor, which only linear, matmul and attention take"):
        tw.attention_varlen(split[0], split[0], split[0], torch.tensor([0, 2]))
    compiled = torch.compile(tw.attention, backend="aot_eager")
    compiled(x, x, x)
    with context_parallel(mesh, buffers=[x.clone()], buffer_seq_dims=[2]):
        for attend in (tw.attention, compiled, tw.compat.scaled_dot_product_attention):
            with pytest.raises(RuntimeError, match=r"use tw\.distributed\.attention"):
                attend(x, x, x)
        tw.distributed.attention(x, x, x, group=group)
    tw.attention(x, x, x)


def test_what_cannot_be_split_is_refused(ranks):
    ranks.run(2, refusals)
