"""Norms, rotations, MLPs, linear layers and the loss switch where they agree, and never past a hook or an adapter."""

import copy
import functools

import pytest
import torch

import tilewright as tw
from tests.hf import sweep
from tests.hf.tiny import assert_same, build, tokens
from tests.support import DEVICE, relative_error
from tests.support.calls import Recorder
from tests.support.process import run_python
from tilewright.hf.report import NO_KERNEL

pytestmark = pytest.mark.oldest
PARTS, OTHERS = {"rms_norm", "rope", "gated_mlp"}, {"gated", "linear", "token_statistics", "summed_loss"}
SWITCHED = {
    **dict.fromkeys(("llama", "qwen3", "phi3", "granite", "gemma2", "glm", "olmo2"), PARTS),
    "cohere": PARTS - {"rms_norm"},
    "gpt_oss": PARTS - {"gated_mlp"},
    "qwen3_moe": PARTS - {"gated_mlp"},
    "gpt2": set(),
}


@pytest.fixture(autouse=True)
def products_too():
    """A forced backend takes every product, however small."""
    with tw.backend("reference"):
        yield


def labels():
    return tokens().masked_fill(tokens() % 5 == 0, -100)


def step(model, wrap=lambda model: model, **more):
    """The loss, under the name that `assert_same` holds strictest, and the gradients."""
    model.zero_grad()
    loss = wrap(model.train())(**{"input_ids": tokens(), "labels": labels(), "use_cache": False} | more).loss
    loss.backward()
    return {"logits": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def operations(model):
    with Recorder() as recorder:
        model.train()(tokens(), labels=labels())
    return {operation.__name__.partition(".")[0] for operation, _ in recorder.calls} & (PARTS | OTHERS)


def pair(family="llama", logits=False, **changes):
    stock = build(family, **changes)
    return tw.hf.enable(copy.deepcopy(stock), logits=logits), stock


def reasons(model):
    return {row.part: row.reason for row in tw.hf.explain(model) if row.reason not in ("", NO_KERNEL)}


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("family", SWITCHED)
def test_each_part_is_switched_and_nothing_changes(family, logits):
    ours, stock = pair(family, logits)
    assert_same(step(ours), step(stock))
    assert operations(ours) & PARTS == SWITCHED[family]
    assert ("token_statistics" if logits else "summed_loss") in operations(ours)
    assert not operations(stock) and list(ours.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize("hooked", [False, True])
def test_the_heads_norms_are_fused_with_the_rotation_unless_a_hook_wants_one(hooked):
    models = pair("qwen3", num_hidden_layers=1)
    for model in models if hooked else ():
        model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, x, y: torch.nn.Tanh()(y.clone()))
    with Recorder() as recorder:
        found = step(models[0], use_cache=True)
    assert [operation for operation, _ in recorder.calls].count(torch.ops.tilewright.rms_norm.default) == 3 + 2 * hooked
    assert_same(found, step(models[1]))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_on_the_kernels(family, kernels):
    ours, stock = pair(family, num_hidden_layers=1)
    with tw.backend(kernels):
        half = step(ours.bfloat16())
    yardstick, truth = step(stock.bfloat16()), step(stock.float())
    for name in list(truth)[1:]:
        assert relative_error(half[name], truth[name]) <= 3 * relative_error(yardstick[name], truth[name]), name


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": 77},
        {"num_items_in_batch": torch.tensor(77)},
        {"shift_labels": labels().flip(1)},
        {"labels": tokens(), "ignore_index": 5},
        {"labels": labels()[:, -5:], "logits_to_keep": 5},
    ],
    ids=lambda more: list(more)[-1],
)
@pytest.mark.parametrize("logits", [True, False])
def test_the_losss_arguments(more, logits):
    assert_same(*(step(model, **more) for model in pair(logits=logits)))


def test_a_routers_loss_is_added():
    assert_same(*(step(model, output_router_logits=True) for model in pair("qwen3_moe", router_aux_loss_coef=0.5)))


def test_logits_are_left_out_only_while_training_with_labels():
    ours, stock = pair("gemma2")
    assert ours.train()(tokens(), labels=labels()).logits is None
    assert ours(tokens(), labels=labels(), return_dict=False)[1] is None
    for found in (ours.train()(tokens()), ours.eval()(tokens(), labels=labels())):
        torch.testing.assert_close(found.logits, stock(tokens()).logits, rtol=1e-4, atol=1e-4)
    assert tw.hf.enable(ours).train()(tokens(), labels=labels()).logits is not None


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj", "model.layers.1.mlp.act_fn", "lm_head", "model.norm"])
def test_hooks_still_count(name, hook, before):
    def hooked(model):
        double = {"forward": lambda _, x, y: 2 * y, "forward_pre": lambda _, x: (2 * x[0],)}
        register = getattr(model.get_submodule(name), f"register_{hook}_hook")
        register(double.get(hook, lambda _, x, y: (2 * x[0],)))
        return model

    enable = functools.partial(tw.hf.enable, logits=False)
    ours = enable(hooked(build("llama"))) if before else hooked(enable(build("llama")))
    assert_same(step(ours), step(hooked(build("llama"))))
    assert name == "model.norm" or any("has hooks" in reason for reason in reasons(ours).values())


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("targets", ["all-linear", ["down_proj", "lm_head"]], ids=["all", "head"])
def test_lora(targets, before):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, settings)

    enable = functools.partial(tw.hf.enable, logits=False)
    ours = enable(adapted(build("llama"))) if before else adapted(enable(build("llama")))
    assert_same(step(ours), step(adapted(build("llama"))))
    assert "gated_mlp" in operations(ours) and ("summed_loss" in operations(ours)) == (targets == "all-linear")
    assert "MLP" not in reasons(ours)


def test_quantized_weights_run_as_before():
    quantization = pytest.importorskip("torchao.quantization")
    ours, stock = pair()
    for model in (ours, stock):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    found, expected = (model.train()(tokens(), labels=labels()).loss for model in (ours, stock))
    torch.testing.assert_close(found, expected)
    assert reasons(ours)["linear layer"] == "its weight is quantized"


def test_explain_prints_a_table():
    ours, stock = pair("qwen3_moe")
    assert str(tw.hf.explain(ours)).splitlines()[:3] == [
        "part                    count  runs on     why not tilewright",
        "attention               2      tilewright",
        "experts                 2      tilewright",
    ]
    assert [row.part for row in tw.hf.explain(ours) if row.reason] == ["whole layer", "embedding", "router"]
    assert set(reasons(ours)) == {"whole layer"} and {row.runs_on for row in tw.hf.explain(stock)} == {"PyTorch"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    ours, stock = pair("qwen3")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(ours), step(stock))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "t5"])
def test_under_autocast_each_norm_keeps_its_type(family):
    def types(model):
        found = []
        for name, module in model.named_modules():
            if "norm" in name:
                module.register_forward_hook(lambda _, x, y: found.append(y.dtype))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            model(tokens(), labels=tokens())
        return found

    assert types(tw.hf.enable(build(family))) == types(build(family))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pad on the right")
def test_a_full_graph_fuses_a_soft_cap_that_is_written_with_pytorchs_functional():
    torch.compiler.reset()
    stock = sweep.build("recurrent_gemma", logits_soft_cap=0.5, use_cache=False).to(DEVICE).train()
    ours = tw.hf.enable(copy.deepcopy(stock), logits=False)
    found = torch.compile(ours, fullgraph=True, backend="eager")(tokens(), labels=tokens())
    assert found.logits is None
    torch.testing.assert_close(found.loss, stock(tokens(), labels=tokens()).loss)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_full_graph(family):
    torch.compiler.reset()
    ours, stock = pair(family, num_hidden_layers=1)
    assert_same(step(ours, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")), step(stock))


def test_a_vocabulary_resized_afterwards():
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(104, mean_resizing=False)
    assert_same(*map(step, models))
    assert "summed_loss" in operations(models[0])


def test_enabling_draws_no_random_number_and_works_in_any_mode():
    model = build("qwen3").to("meta")
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        tw.hf.enable(model, logits=False)
    assert torch.equal(torch.get_rng_state(), state) and not reasons(model)


def test_disable_gives_back_the_classes_and_attributes():
    ours, stock = pair("qwen3")
    step(ours)
    found, expected = ([(type(x), set(vars(x))) for x in model.modules()] for model in (tw.hf.disable(ours), stock))
    assert found == expected


@pytest.mark.slow
def test_saved_models(tmp_path):
    ours = pair("qwen3")[0].cpu().train()
    ours.save_pretrained(tmp_path)
    torch.save((copy.deepcopy(ours), tokens().cpu(), ours(tokens().cpu(), labels=tokens().cpu()).loss), tmp_path / "pt")
    code = f"""
import sys, torch, transformers
stock = transformers.AutoModelForCausalLM.from_pretrained(r"{tmp_path}")
assert "tilewright" not in sys.modules
ours, tokens, loss = torch.load(r"{tmp_path / "pt"}", weights_only=False)
assert ours(tokens, labels=tokens).logits is None
for model in (ours, stock):
    torch.testing.assert_close(model(tokens, labels=tokens).loss, loss)
"""
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
