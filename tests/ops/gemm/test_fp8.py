import copy
import pickle

import pytest
import torch

import tilewright as tw
from tests.conftest import AVAILABLE
from tests.support import DEVICE
from tilewright.runtime import target

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and target.target_of(DEVICE).arch < 89, reason="this GPU has no FP8"
)


@pytest.fixture(params=[name for name in AVAILABLE if name != "ampere"], autouse=True)
def fp8_backend(request):
    with tw.backend(request.param):
        yield request.param


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def error(found, exact):
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()


def test_all_three_products_have_the_error_of_e4m3():
    x, weight, grad = random(130, 256).requires_grad_(), random(140, 256).requires_grad_(), random(130, 140)
    outs = tw.linear(x, weight, fp8=True), x.float() @ weight.float().T
    ours, exact = ([out, *torch.autograd.grad(out, (x, weight), grad.to(out.dtype))] for out in outs)
    assert all(0.025 < error(*pair) < 0.045 for pair in zip(ours, exact, strict=True))


def test_blocks_of_zeros_give_zeros():
    x = torch.zeros(256, 256, device=DEVICE, dtype=torch.bfloat16)
    x[3, 200] = 2
    expected = torch.zeros_like(x)
    expected[3, 3] = 4
    assert torch.equal(tw.linear(x, x, fp8=True), expected)


def test_a_large_channel_or_a_tiny_gradient_costs_the_other_blocks_nothing():
    x, weight = random(64, 256), random(128, 256).requires_grad_()
    x[:, 0] *= 1000
    grad = random(64, 128) * 1e-20
    out = tw.linear(x, weight * (torch.arange(256, device=DEVICE) >= 128), fp8=True)
    assert error(out, x[:, 128:].float() @ weight[:, 128:].float().T) < 0.045
    assert error(torch.autograd.grad(out, weight, grad)[0][:, 128:], grad.double().T @ x[:, 128:].double()) < 0.045


@pytest.mark.gpu
def test_a_long_positive_sum_does_not_drift():
    x, weight = (torch.rand(128, 65536, device=DEVICE) for _ in range(2))
    assert error(tw.linear(x, weight, fp8=True), x.double() @ weight.double().T) < 2e-3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_row(bad):
    x, gate, up, down = random(20, 136), random(40, 136), random(40, 136), random(136, 40)
    x[7, 130] = bad
    for out in (tw.linear(x, gate, fp8=True), tw.gated_mlp(x, gate, up, down, fp8=True)):
        assert out.isfinite().all(1).tolist() == [row != 7 for row in range(20)]


def test_no_scale_crosses_from_one_group_into_the_next():
    x, weight, offsets = random(60, 32), random(2, 16, 32).requires_grad_(), torch.tensor([0, 25, 60], device=DEVICE)

    def second_gradient(x):
        return torch.autograd.grad(tw.grouped_linear(x, weight, offsets, fp8=True).sum(), weight)[0][1]

    assert torch.equal(second_gradient(x), second_gradient(torch.cat([x[:25] * 1e6, x[25:]])))


def test_the_input_is_kept_in_fp8():
    kept, x, weight = [], random(256, 128).requires_grad_(), random(16, 128).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        tw.linear(x, weight, fp8=True)
    assert sum(y.nbytes for y in kept if y is not weight) == x.numel() * 33 // 32


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: tw.linear(x, w[0], activation="swiglu", fp8=True),
        lambda x, w: tw.gated_mlp(x, *w[0].chunk(2), w[1, :128, :128], fp8=True),
    ],
)
def test_so_is_the_pre_activation(layer):
    kept, x, weights = [], random(256, 128).requires_grad_(), random(2, 256, 128).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.untyped_storage()) or x, lambda x: x):
        layer(x, weights)
    own = sum(y.nbytes() for y in kept if y.data_ptr() != weights.data_ptr() and y.nbytes() > 2)
    assert own == (x.numel() + 256 * 256) * 33 // 32


def test_a_changed_weight_is_never_stale():
    x, weight = random(8, 32), random(16, 32)
    before = tw.linear(x, weight, fp8=True)
    weight.data.mul_(2)
    assert torch.equal(tw.linear(x, weight, fp8=True), 2 * before)


@pytest.mark.parametrize(
    "build",
    [
        lambda **x: tw.nn.Linear(32, 32, activation="gelu", **x),
        lambda **x: tw.nn.GatedMLP(32, 24, **x),
        lambda **x: tw.nn.MoE(32, 24, 4, 2, **x),
    ],
)
def test_modules_keep_their_state_dict_and_work_under_autocast_checkpointing_and_compilation(build):
    plain, module, x = build(device=DEVICE), build(device=DEVICE, fp8=True), random(20, 32, dtype=torch.float32)
    module.load_state_dict(plain.state_dict())

    def step(run, owner):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = run(x)
            out = out[0] if isinstance(out, tuple) else out
            return [out, *torch.autograd.grad(out.float().square().sum(), list(owner.parameters()))]

    expected = step(module, module)
    assert 0.01 < error(expected[0], step(plain, plain)[0]) < 0.1
    assert expected[0].dtype == torch.bfloat16 and all(x.dtype == torch.float32 for x in expected[1:])
    twin = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    torch.testing.assert_close(step(twin, twin), expected, rtol=0, atol=0)
    checkpointed = step(lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False), module)
    torch.testing.assert_close(checkpointed, expected, rtol=0, atol=0)
    torch.compiler.reset()
    torch.testing.assert_close(step(torch.compile(module, fullgraph=True, backend="aot_eager"), module), expected)


def test_gated_mlp_compiles_with_changing_lengths():
    weights = [random(*shape).requires_grad_() for shape in ((24, 32), (24, 32), (32, 24))]
    torch.compiler.reset()
    compiled = torch.compile(tw.gated_mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (random(2, 5, 32), random(3, 50, 32)):
        ours, eager = (torch.autograd.grad(f(x, *weights, fp8=True).sum(), weights) for f in (compiled, tw.gated_mlp))
        torch.testing.assert_close(ours, eager, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_weights(fp8_backend):
    x, weight, graph = random(200, 256), random(256, 256), torch.cuda.CUDAGraph()
    tw.linear(x, weight, fp8=True)
    with torch.cuda.graph(graph):
        out = tw.linear(x, weight, fp8=True)
    weight.normal_()
    graph.replay()
    assert torch.equal(out, tw.linear(x, weight, fp8=True))


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(target, "target_of", lambda device: target.Target(device, "A100", 80, 108, 0))
    with (
        tw.backend("portable"),
        pytest.raises(ValueError, match=r"compute capability 8\.9 or later, and A100 has 8\.0"),
    ):
        tw.linear(random(4, 16), random(16, 16), fp8=True)
