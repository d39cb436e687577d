"""Every form of Transformers' expert layers, against its own `batched_mm`."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, gradients, randn

moe = pytest.importorskip("transformers.integrations.moe")

from transformers.activations import ACT2FN  # noqa: E402

from tilewright.hf import experts  # noqa: E402


def layer_of(activation, **flags):
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            first, width = ("gate_up_proj", 24) if flags.get("has_gate", True) else ("up_proj", 12)
            self.num_experts, self.act_fn = 4, ACT2FN[activation]
            for name, shape in ((first, (width, 16)), ("down_proj", (16, 12))):
                setattr(
                    self,
                    name,
                    torch.nn.Parameter(torch.randn(4, *shape[:: -1 if flags.get("is_transposed") else 1]) / 3),
                )
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(4, shape[0])))

    return moe.use_experts_implementation(Experts, **flags)(SimpleNamespace()).to(DEVICE)


def assert_equals_theirs(layer, theirs=moe.batched_mm_experts_forward):
    x, weights = randn(9, 16, dtype=torch.float32, grad=True), randn(9, 2, dtype=torch.float32, grad=True)
    ids = torch.randint(5, (9, 2), device=DEVICE)  # 4 means "not here"
    found, expected = (
        experts.run_experts(layer, x, ids, weights),
        theirs(layer, x, ids.clamp(max=3), weights * (ids < 4)),
    )
    found, expected = ((out, *gradients(out, x, weights, *layer.parameters())) for out in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize(
    "activation", ["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2", "quick_gelu"]
)
def test_activations(activation, has_gate):
    layer = layer_of(activation, has_gate=has_gate)
    assert_equals_theirs(layer)
    fusable = activation != "quick_gelu" and not (has_gate and "relu" in activation)
    assert isinstance(experts._activation(layer), str) == fusable


@pytest.mark.parametrize("has_gate", [True, False])
def test_transposed_weights_with_biases(has_gate):
    assert_equals_theirs(layer_of("silu", is_transposed=True, has_bias=True, has_gate=has_gate))


def test_a_gate_that_was_replaced_is_called():
    layer = layer_of("silu")
    layer._apply_gate = lambda pre: pre[:, ::2] * pre[:, 1::2]
    assert_equals_theirs(layer)


def test_a_norm_after_each_expert():
    def one_by_one(layer, x, ids, weights):
        layer.has_post_expert_norm = False
        whole = torch.ones_like(weights[:, :1])
        values = [moe.batched_mm_experts_forward(layer, x, ids[:, [i]], whole) for i in range(2)]
        return sum(layer._apply_post_expert_norm(values[i], ids[:, i]) * weights[:, [i]] for i in range(2))

    layer, shifts = layer_of("silu"), randn(4, 16, dtype=torch.float32)
    layer.has_post_expert_norm, layer._apply_post_expert_norm = True, lambda rows, ids: rows.tanh() + shifts[ids]
    assert_equals_theirs(layer, one_by_one)
