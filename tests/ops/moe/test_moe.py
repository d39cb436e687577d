import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.support import DEVICE, gradients, identical, randn
from tilewright.ops.moe import api


def layer(tokens=60, experts=4, top_k=2, hidden=32, inner=24, weights=torch.bfloat16):
    ids = torch.randint(experts, (tokens, top_k), device=DEVICE)
    up, down = (
        randn(experts, 2 * inner, hidden, dtype=weights, grad=True),
        randn(experts, hidden, inner, dtype=weights, grad=True),
    )
    return randn(tokens, hidden, grad=True), ids, randn(tokens, top_k, dtype=torch.float32, grad=True), up, down


def both_passes(x, ids, weights, up, down):
    out = tw.moe(x, ids, weights, up, down)
    return out, *gradients(out, x, weights, up, down)


def test_only_the_input_the_pre_activation_and_the_routing_are_kept(backend):
    x, ids, weights, up, down = inputs = layer()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        tw.moe(x, ids, weights, up, down)
    new = [tensor for tensor in kept if tensor.data_ptr() not in [given.data_ptr() for given in inputs]]
    assert [tuple(tensor.shape) for tensor in new if tensor.is_floating_point()] == [(120, 48)]
    assert sum(tensor.numel() for tensor in new if not tensor.is_floating_point()) == 5 + 2 * 120


def test_gradients_have_their_inputs_types_and_float32_ones_are_unrounded(backend):
    _, dx, dweights, dup, ddown = both_passes(*layer(weights=torch.float32))
    assert (dx.dtype, dweights.dtype) == (torch.bfloat16, torch.float32)
    assert all(grad.dtype == torch.float32 and not torch.equal(grad, grad.bfloat16().float()) for grad in (dup, ddown))


def test_nan_in_one_expert_reaches_only_its_tokens(backend):
    x, ids, weights, up, down = layer()
    clean, others = both_passes(x, ids, weights, up, down), (ids != 1).all(1)
    up.detach()[1] = down.detach()[1] = torch.nan
    found = both_passes(x, ids, weights, up, down)
    assert found[0][~others].isnan().all()
    assert identical(
        *([r[0][others], r[1][others], r[2][others], r[3][[0, 2, 3]], r[4][[0, 2, 3]]] for r in (found, clean))
    )


def test_an_id_out_of_range_adds_nothing_whatever_its_weight(backend):
    x, ids, weights, up, down = layer()
    ids[:, 1], ids[0], ids[1, 1] = 4, -1, 2**40
    weights.detach()[:, 1] = torch.nan
    out, dx, dweights, *_ = both_passes(x, ids, weights, up, down)
    assert torch.equal(out, tw.moe(x, ids[:, :1], weights[:, :1], up, down))
    assert not (out[0].any() or dx[0].any() or dweights[:, 1].any())


def test_no_choices(backend):
    assert not any(result.any() for result in both_passes(*layer(top_k=0)))


@pytest.mark.gpu
def test_results_repeat_and_nothing_is_read_on_the_host(kernels):
    inputs = layer(3000, 16, 4, 256, 128)
    grad = randn(3000, 256)

    def run():
        return torch.autograd.grad(tw.moe(*inputs), [x for x in inputs if x.requires_grad], grad)

    first = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [run() for _ in range(100)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(identical(first, repeat) for repeat in repeats)


def test_shapes_are_checked():
    x, ids, weights, up, down = layer()
    with pytest.raises(ValueError, match=r"down must have shape \[E, H, I\] = \[4, 32, 48\], got \[4, 32, 24\]"):
        tw.moe(x, ids, weights, up, down, activation="gelu")
    with pytest.raises(ValueError, match=r"expert_weights must have shape .* \[60, 2\], got \[60, 1\]"):
        tw.moe(x, ids, weights[:, :1], up, down)
    with pytest.raises(ValueError, match=r"the activation's result must have shape .* \[120, 24\], got \[120, 48\]"):
        tw.moe(x, ids, weights, up, down, activation=torch.relu)
    with pytest.raises(TypeError, match="expert_ids"):
        tw.moe(x, weights, weights, up, down)


@pytest.mark.parametrize(("is_last", "reentrant"), [(True, False), (False, False), (True, True)])
def test_a_recomputation_leaves_out_the_result_only_where_nothing_reads_it(is_last, reentrant, kernels, monkeypatch):
    x, ids, *others = layer()
    monkeypatch.setattr(api, "_read_when_recomputed", set())

    def function(x):
        out = tw.moe(x, ids, *others)
        return out + x if is_last else out.square()

    def gradients_of(out):
        for leaf in (x, *others):
            leaf.grad = None
        out.backward(torch.ones_like(out))
        return [leaf.grad for leaf in (x, *others)]

    expected = gradients_of(function(x))
    for _ in range(2):
        assert identical(gradients_of(checkpoint(function, x, use_reentrant=reentrant)), expected)
    assert bool(api._read_when_recomputed) == (reentrant or not is_last)
