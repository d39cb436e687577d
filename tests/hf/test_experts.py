"""Every form of Transformers' expert layers, against its own `batched_mm`."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, gradients, randn

moe = pytest.importorskip("transformers.integrations.moe")

from transformers.activations import ACT2FN  # noqa: E402

from tests.hf.tiny import build  # noqa: E402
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [0, 301])
@pytest.mark.oldest
def test_gpt_oss_gets_one_operation_for_its_gate(backend, dtype, rows):
    if backend in ("hopper", "ampere") and dtype != torch.bfloat16:
        pytest.skip("it takes half precision")
    layer = next(module for module in build("gpt_oss").modules() if hasattr(module, "_apply_gate"))
    pre, grad = 5 * randn(rows, 26, dtype=dtype), randn(rows, 13, dtype=dtype)
    pre[:1, :6] = torch.tensor([7, 7, -7, -7, torch.nan, 1])
    # Right at a limit we pass the gradient on. PyTorch's releases differ there, so their side stands just within it.
    exact = torch.where(pre.abs() == 7, pre.double().nextafter(pre.new_zeros([]).double()), pre.double())
    pre, exact = pre.requires_grad_(), exact.requires_grad_()
    found, expected = experts._activation(layer)(pre), layer._apply_gate(exact)
    assert found.grad_fn.next_functions[0][0].variable is pre
    found.backward(grad)
    expected.backward(grad.double())
    rounding = max(torch.finfo(dtype).eps, 16 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps)
    torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=rounding, equal_nan=True)
    finite = exact.isfinite().view(rows, 13, 2).all(2).repeat_interleave(2, 1)
    torch.testing.assert_close(pre.grad.double()[finite], exact.grad[finite], rtol=rounding, atol=rounding)
    assert pre.grad[~finite].isnan().all()


@pytest.mark.parametrize("backend", ["portable", "reference"], indirect=True)
def test_gpt_osss_gate_keeps_a_float32_slopes_digits_where_it_is_open(backend):
    layer = next(module for module in build("gpt_oss").modules() if hasattr(module, "_apply_gate"))
    pre = torch.stack([torch.linspace(4, 6.99, 4000), torch.zeros(4000)], 1).to(DEVICE).requires_grad_()
    exact = pre.detach().double().requires_grad_()
    experts._activation(layer)(pre).sum().backward()
    layer._apply_gate(exact).sum().backward()
    assert (pre.grad.double() - exact.grad)[:, 0].abs().max() <= 3 * torch.finfo(torch.float32).eps


def test_a_norm_after_each_expert():
    def one_by_one(layer, x, ids, weights):
        layer.has_post_expert_norm = False
        whole = torch.ones_like(weights[:, :1])
        values = [moe.batched_mm_experts_forward(layer, x, ids[:, [i]], whole) for i in range(2)]
        return sum(layer._apply_post_expert_norm(values[i], ids[:, i]) * weights[:, [i]] for i in range(2))

    layer, shifts = layer_of("silu"), randn(4, 16, dtype=torch.float32)
    layer.has_post_expert_norm, layer._apply_post_expert_norm = True, lambda rows, ids: rows.tanh() + shifts[ids]
    assert_equals_theirs(layer, one_by_one)
