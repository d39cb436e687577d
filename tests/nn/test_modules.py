import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.verify.gemm import plain_moe


def shapes(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def test_linear_starts_and_is_stored_like_pytorchs():
    torch.manual_seed(1)
    ours = tw.nn.Linear(8, 6, True, DEVICE, torch.float64, activation="gelu")
    torch.manual_seed(1)
    theirs = torch.nn.Linear(8, 6, True, DEVICE, torch.float64)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = randn(2, 3, 8, dtype=torch.float64)
    torch.testing.assert_close(ours(x), F.gelu(theirs(x)))
    assert "activation='gelu'" in repr(ours)


def test_gated_mlp():
    mlp, x = tw.nn.GatedMLP(8, 12, bias=True, device=DEVICE, dtype=torch.float64), randn(5, 8, dtype=torch.float64)
    assert shapes(mlp) == {"up.weight": (24, 8), "up.bias": (24,), "down.weight": (8, 12), "down.bias": (8,)}
    gate, linear = F.linear(x, mlp.up.weight, mlp.up.bias).chunk(2, 1)
    torch.testing.assert_close(mlp(x), F.linear(F.silu(gate) * linear, mlp.down.weight, mlp.down.bias))
    assert shapes(tw.nn.GatedMLP(8, 12, activation="relu2")) == {"up.weight": (12, 8), "down.weight": (8, 12)}


@pytest.mark.parametrize("normalize", [True, False])
def test_moe(normalize):
    layer = tw.nn.MoE(8, 12, 5, 2, normalize=normalize, device=DEVICE, dtype=torch.float64)
    assert shapes(layer) == {"router.weight": (5, 8), "up": (5, 24, 8), "down": (5, 8, 12)}
    x = randn(21, 8, dtype=torch.float64)
    probabilities = (x @ layer.router.weight.T).softmax(1)
    weights, ids = probabilities.topk(2)
    expected = plain_moe(x, ids, weights / weights.sum(1, keepdim=True) if normalize else weights, layer.up, layer.down)
    balance = 5 * (ids.flatten().bincount(minlength=5).double() / 42 * probabilities.mean(0)).sum()
    out, loss = layer(x.view(3, 7, 8))
    torch.testing.assert_close((out.view(21, 8), loss), (expected, balance))
    found, wanted = (
        torch.autograd.grad(y.square().sum() + z, layer.parameters()) for y, z in ((out, loss), (expected, balance))
    )
    torch.testing.assert_close(found, wanted)


def test_the_router_stays_float32_under_autocast():
    layer, x = tw.nn.MoE(8, 8, 4, 2, device=DEVICE), randn(9, 8, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, loss = layer(x)
    assert out.dtype == torch.bfloat16
    assert torch.equal(loss, layer(x)[1])


def test_no_tokens_give_no_loss():
    out, loss = tw.nn.MoE(8, 8, 4, 2, device=DEVICE)(randn(2, 0, 8, dtype=torch.float32))
    assert (out.shape, loss.item()) == ((2, 0, 8), 0)


def test_bad_settings_are_refused_when_the_module_is_made():
    with pytest.raises(ValueError, match="top_k must be from 1 to the number of experts, 4, got 5"):
        tw.nn.MoE(8, 8, 4, 5)
    with pytest.raises(ValueError, match="even number"):
        tw.nn.Linear(8, 7, activation="swiglu")
    with pytest.raises(ValueError, match="got 'swish'"):
        tw.nn.GatedMLP(8, 8, activation="swish")
