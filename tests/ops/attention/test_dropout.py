import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.support import DEVICE, gradients, identical, offsets_of, randn


def drawn_mask(batch=2, heads=2, queries=130, keys=128, dropout=0.25):
    q, k = (torch.zeros(batch, heads, n, 64, device=DEVICE, dtype=torch.bfloat16) for n in (queries, keys))
    return tw.attention(q, k, torch.eye(keys).to(q).expand(batch, heads, -1, -1), dropout=dropout) != 0


def test_a_seed_gives_one_mask_on_every_backend(backend):
    torch.manual_seed(5)
    first, second = drawn_mask(), drawn_mask()
    torch.manual_seed(5)
    with tw.backend("reference"):
        assert torch.equal(drawn_mask(), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_the_mask_looks_like_independent_draws(dropout):
    with tw.backend("reference"):
        noise = (drawn_mask(2, 4, 512, 512, dropout).double() - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    neighbours = [noise * noise.roll(shift, axis) for axis in range(4) for shift in (1, 3, 65)]
    corners = noise * noise.roll(1, 2) * noise.roll(1, 3) * noise.roll((1, 1), (2, 3))
    for values in (noise, corners, *neighbours):
        assert values.mean().abs() < 6 * values.numel() ** -0.5
    for axis in (2, 3):
        assert noise.mean(axis).std().item() == pytest.approx(512**-0.5, rel=0.05)
    assert torch.linalg.matrix_norm(noise, 2).max() < 2.1 * 512**0.5  # no low-rank pattern


def test_checkpointing_rebuilds_the_mask():
    q = randn(1, 2, 40, 64, grad=True)

    def run(call):
        torch.manual_seed(1)
        return gradients(call(lambda x: tw.attention(x, x, x, dropout=0.3), q), q)

    assert identical(run(lambda f, x: checkpoint(f, x, use_reentrant=False)), run(lambda f, x: f(x)))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask_for_both_passes(kernels):
    q, v, offsets = randn(128, 2, 64), torch.eye(64).repeat(2, 1)[:, None].repeat(1, 2, 1), offsets_of(64, 64)
    v = v.to(q).requires_grad_()

    def run():
        out = tw.attention_varlen(q * 0, q, v, offsets, dropout=0.5)
        return out.detach(), *torch.autograd.grad(out, v, v.detach())

    side, graph, masks = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        out, dv = run()
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        assert torch.equal(out.view(2, 64, 2, 64) != 0, dv.view(2, 64, 2, 64).transpose(1, 3) != 0)
    assert not torch.equal(*masks)
