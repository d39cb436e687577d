"""Only a library's unmodified code is replaced, nothing is frozen at `enable`, and users' code gets real tensors."""

import copy
import functools
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations, parametrize

import tilewright as tw
from tests.hf.test_layers import operations, pair, products_too, reasons, step  # noqa: F401
from tests.hf.tiny import assert_same, build, tokens, transformers
from tests.support import DEVICE
from tilewright.hf.parts import probe

pytestmark = pytest.mark.oldest


def warnings_of(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(), call()
    return [str(x.message) for x in caught if "has no effect" in str(x.message)]


def ignoring_a_token(usual):
    return lambda logits, labels, *a, **k: usual(logits, labels.where(labels != tokens()[0, 1], -100), *a, **k)


def with_a_z_loss(usual):
    def loss(logits, *args, **more):
        return usual(logits, *args, **more) + loss.weight * logits.logsumexp(-1).square().mean()

    loss.weight = 0.0
    return functools.wraps(usual)(loss)


def with_accuracy(usual):
    def loss(logits, *args, **more):
        assert type(logits) is torch.Tensor
        with torch.no_grad():
            logits.argmax(-1)
        return usual(logits, *args, **more)

    return loss


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("own", [ignoring_a_token, with_a_z_loss, with_accuracy])
def test_a_users_loss_is_never_replaced(own, before, logits):
    ours, stock = build("mixtral"), build("mixtral")
    if not before:
        tw.hf.enable(ours, logits=logits)
    ours.loss_function, stock.loss_function = own(ours.loss_function), own(stock.loss_function)
    if before:
        tw.hf.enable(ours, logits=logits)
    ours.loss_function.weight = stock.loss_function.weight = 0.3
    assert len(warnings_of(lambda: step(ours))) == (not logits)
    assert_same(*(step(model, output_router_logits=True) for model in (ours, stock)))
    assert "the user's own" in reasons(ours)["loss"]


def doubled(function):
    """It looks like the function that it replaces. It also adds 1, since a norm would undo the factor."""

    @functools.wraps(getattr(function, "forward", function))
    def patch(*args, **kwargs):
        found = function(*args, **kwargs)
        return (2 * found[0] + 1, *found[1:]) if isinstance(found, tuple) else 2 * found + 1

    return patch


def patch_targets(model):
    layer, source = model.model.layers[0], sys.modules[type(model).__module__]
    mapping = sys.modules["transformers.loss.loss_utils"]
    return {
        "attention": (type(layer.self_attn), "forward"),
        "rotation": (source, "apply_rotary_pos_emb"),
        "its helper": (source, "rotate_half"),
        "MLP": (type(layer.mlp), "forward"),
        "activation": (type(layer.mlp.act_fn), "forward"),
        "norm": (type(layer.input_layernorm), "forward"),
        "its method": (type(layer.input_layernorm), "_norm"),
        "linear": (torch.nn.Linear, "forward"),
        "product": (F, "linear"),
        "loss": (mapping, "fixed_cross_entropy"),
        "one MLP": (layer.mlp, "forward"),
        "one method": (layer.input_layernorm, "_norm"),
    }


TARGETS = [
    "attention",
    "rotation",
    "its helper",
    "MLP",
    "activation",
    "norm",
    "its method",
    "linear",
    "product",
    "loss",
]


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("target", [*TARGETS, "one MLP", "one method"])
def test_a_patch_runs_for_as_long_as_it_is_there(target, before):
    ours, stock = build("gemma2"), build("gemma2")
    unpatched = step(stock)
    if not before:
        step(tw.hf.enable(ours, logits=False))
    with pytest.MonkeyPatch.context() as patches:
        for holder, name in {patch_targets(model)[target] for model in (ours, stock)}:
            patches.setattr(holder, name, doubled(getattr(holder, name)))
        if before:
            tw.hf.enable(ours, logits=False)
        found, expected = step(ours), step(stock)
    assert_same(found, expected)
    assert expected["logits"] != unpatched["logits"]
    for model in (ours, tw.hf.enable(build("gemma2"), logits=False)):
        assert_same(step(model), unpatched)
    assert operations(model) == operations(ours) or before


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model.norm, "variance_epsilon", 3.0),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Mish()),
        lambda model: setattr(model, "loss_type", "ForMaskedLM"),
    ],
)
def test_a_setting_counts_whenever_it_is_changed(change):
    models = pair("qwen3")
    step(models[0])
    for model in models:
        change(model)
    assert_same(*map(step, models))


def test_a_setting_that_the_probe_saw_at_a_neutral_value_counts():
    from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1MLP

    ours, stock = build("llama"), build("llama")
    for model in (ours, stock):
        torch.manual_seed(0)
        config = transformers.FalconH1Config(hidden_size=64, intermediate_size=48)
        model.model.layers[0].mlp = FalconH1MLP(config).to(DEVICE)
    assert "MLP" not in reasons(tw.hf.enable(ours))
    ours.model.layers[0].mlp.gate_multiplier = stock.model.layers[0].mlp.gate_multiplier = 3.0
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(ours), step(stock))


def test_a_users_subclass_is_left_alone_even_if_it_agrees_on_every_input_that_is_tried():
    ours = build("llama")
    first = ours.model.layers[0]

    class Norm(type(first.input_layernorm)):
        def forward(self, x):
            return super().forward(x) * (1 + (x.shape[1] == 20))

    class Renamed(type(first.mlp)):
        pass

    first.input_layernorm.__class__, first.mlp.__class__ = Norm, Renamed
    expected = step(copy.deepcopy(ours))
    assert_same(step(tw.hf.enable(ours)), expected)
    assert "Norm.forward, which is not Transformers'" in reasons(ours)["norm"] and "MLP" not in reasons(ours)


def with_its_own_call(module):
    module.__class__ = type("Mine", (type(module),), {"__call__": doubled(type(module).__call__)})


def with_a_backward_hook(module):
    module.register_full_backward_hook(lambda _, given, __: (2 * given[0],))


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("change", [with_its_own_call, with_a_backward_hook])
@pytest.mark.parametrize("name", ["lm_head", "self_attn.q_norm", "mlp.act_fn", "mlp.up_proj"])
def test_a_module_that_fusion_would_skip_is_called_if_it_does_more(name, change, before):
    ours, stock = build("qwen3"), build("qwen3")
    if not before:
        tw.hf.enable(ours, logits=False)
    for model in (ours, stock):
        change(model.get_submodule(name if name == "lm_head" else f"model.layers.0.{name}"))
    if before:
        tw.hf.enable(ours, logits=False)
    assert_same(step(ours), step(stock))


def test_a_probe_that_could_not_fail_proves_nothing():
    assert not any(probe.agree([x], [x]) for x in (torch.empty(2, 0), torch.zeros(2, 3)))


@pytest.mark.parametrize("before", [True, False])
def test_experts_that_torchao_has_quantized_are_refused_or_run_as_they_would(before):
    quantization = pytest.importorskip("torchao.quantization")
    ours, stock = build("mixtral"), build("mixtral")
    if not before:
        tw.hf.enable(ours)
    for model in (ours, stock):
        settings = {r"re:.*experts\.(gate_up|down)_proj": quantization.Int8WeightOnlyConfig(version=2)}
        quantization.quantize_(model, quantization.FqnToConfig(settings), filter_fn=None)
    if before:
        with pytest.raises(ValueError, match="MixtralExperts are quantized"):
            tw.hf.enable(ours)
    torch.testing.assert_close(*(model(tokens()).logits for model in (ours, stock)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("last", [{"attention": False}, {"layers": False}, {"experts": False, "packing": False}, {}])
def test_only_the_last_call_of_enable_counts(last):
    twice, once = tw.hf.enable(build("mixtral"), logits=False, fp8=True), build("mixtral")
    found, expected = (
        ([set(vars(x)) for x in tw.hf.enable(model, **last).modules()], tw.hf.explain(model), model.config.to_dict())
        for model in (twice, once)
    )
    assert found == expected and twice.config._attn_implementation == once.config._attn_implementation
    torch.testing.assert_close(step(twice), step(once), rtol=0, atol=0)


def test_every_module_keeps_its_exact_class():
    ours, stock = pair("qwen3")
    assert [type(x) for x in ours.modules()] == [type(x) for x in stock.modules()]


@pytest.mark.parametrize("before", [True, False])
def test_parametrizations_come_and_go(before):
    ours, stock = build("llama"), build("llama")
    if not before:
        tw.hf.enable(ours, logits=False)
    for model in (ours, stock):
        torch.manual_seed(0)
        parametrizations.spectral_norm(model.model.layers[0].mlp.up_proj)
    if before:
        tw.hf.enable(ours, logits=False)
    assert_same(step(copy.deepcopy(ours)), step(copy.deepcopy(stock)))
    for model in (ours, stock):
        parametrize.remove_parametrizations(model.model.layers[0].mlp.up_proj, "weight")
    assert_same(step(ours), step(stock))


@pytest.mark.parametrize("shallow", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_weights(shallow):
    layer, x = pair()[0].lm_head, torch.randn(2, 64, device=DEVICE)
    twin = shallow(layer)
    twin._parameters = {"weight": 2 * layer.weight, "bias": None}
    torch.testing.assert_close(twin(x), 2 * layer(x))


@pytest.mark.parametrize("fp8", [False, True])
def test_another_thread_gets_real_tensors_in_the_middle_of_a_step(fp8):
    model, seen = tw.hf.enable(build("qwen3"), logits=False, fp8=fp8), []
    layer, x = model.model.layers[0], torch.randn(1, 2, 4, 64, device=DEVICE)

    def call_the_parts():
        seen.extend([model.lm_head(x), layer.input_layernorm(x), layer.self_attn.q_norm(x[..., :16])])

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.transpose and not seen:  # which attention calls first
                (thread := threading.Thread(target=call_the_parts)).start()
                thread.join()
            return function(*args, **kwargs or {})

    layer.register_forward_pre_hook(lambda *_: Interrupting().__enter__() and None)
    layer.register_forward_hook(lambda *_: torch.overrides._pop_mode() and None)
    step(model)
    assert [type(x) for x in seen] == [torch.Tensor] * 3


def test_a_users_model_gets_its_logits():
    stock = build("llama")

    class Model(type(stock)):
        def forward(self, input_ids, labels=None, **more):
            returned = super().forward(input_ids, labels=labels, **more)
            assert type(returned.logits) is torch.Tensor
            returned.loss = returned.loss + returned.logits.square().mean()
            return returned

    stock.__class__ = Model
    ours = tw.hf.enable(copy.deepcopy(stock), logits=False)
    (message,) = warnings_of(lambda: step(ours))
    assert "Model.forward, which is not Transformers'" in message
    assert_same(step(ours), step(stock))


@pytest.mark.slow
@pytest.mark.parametrize("logits", [True, False])
def test_checkpointing_in_a_full_graph_with_no_eager_step_before(logits):
    torch.compiler.reset()
    ours, stock = pair("qwen3", logits)
    if sys.modules.get("kernels"):
        pytest.skip("the hooks of `kernels` keep any checkpointed model out of a full graph")
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(ours, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")), step(stock))


@pytest.mark.slow
def test_a_patch_also_counts_in_a_model_that_has_been_compiled(monkeypatch):
    torch.compiler.reset()
    ours, stock = pair("llama", num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    step(ours, lambda _: compiled)
    for target in ("MLP", "its helper"):
        holder, name = patch_targets(stock)[target]
        monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
        assert_same(step(ours, lambda _: compiled), step(stock))


@pytest.mark.slow
def test_layers_that_are_compiled_one_by_one_share_a_graph():
    torch.compiler.reset()
    (ours, stock), graphs = pair("qwen3", num_hidden_layers=3), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in ours.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(step(ours), step(stock))
    assert len(graphs) == 1


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
@pytest.mark.parametrize("logits", [True, False])
def test_a_step_without_any_label_has_zero_gradients(count, logits):
    found = step(pair(logits=logits)[0], labels=torch.full_like(tokens(), -100), num_items_in_batch=count)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model(tokens()), "called without labels"),
        (lambda model: model.model(tokens()), "a loss of its own"),
        (lambda model: (model.lm_head.register_forward_hook(lambda *_: None), step(model)), "output layer has hooks"),
    ],
)
def test_logits_false_is_never_without_effect_in_silence(call, cause):
    model = pair()[0].train()
    (message,) = warnings_of(lambda: call(model))
    assert cause in message and "output layer with loss" in reasons(model)
    assert not warnings_of(functools.partial(step, pair()[0]))


def test_fp8_is_never_without_effect_in_silence():
    quantization = pytest.importorskip("torchao.quantization")
    model = tw.hf.enable(build("llama"), fp8=True)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    (message,) = warnings_of(lambda: model(tokens()))
    assert "fp8=True" in message and "quantized" in message
    model = build("llama")
    model.model.layers[0].mlp.up_proj.forward = doubled(model.model.layers[0].mlp.up_proj.forward)
    with pytest.warns(UserWarning, match="fp8=True has no effect on 1 linear layers: its forward was replaced"):
        tw.hf.enable(model, fp8=True)


def test_after_a_step_explain_says_what_ran(monkeypatch):
    model = pair(hidden_size=256, intermediate_size=256, head_dim=64, num_key_value_heads=4, vocab_size=256)[0]
    monkeypatch.setattr("tilewright.hf.parts.linear._serves", lambda backend, device: True)
    monkeypatch.setattr("tilewright.core.backends.state.forced", "")
    assert not reasons(model)
    for layer in model.model.layers:  # A hook keeps a layer from running as a block.
        layer.self_attn.register_forward_hook(lambda *_: None)
    step(model.bfloat16())
    assert "fewer than 1,024 rows" in reasons(model)["linear layer"] and "only its gate" in reasons(model)["MLP"]
