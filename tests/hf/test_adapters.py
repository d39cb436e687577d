"""PEFT's LoRA gives PEFT's own results, whether a block does its work or not."""

import copy
import functools
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.hf import tiny
from tests.hf.test_blocks import assert_as_stock, blocks_in, on_the_portable_kernels, reasons  # noqa: F401
from tests.support import relative_error, slow
from tilewright.hf.parts.block import Block
from tilewright.hf.unchanged import Unchanged

peft = pytest.importorskip("peft")


def config(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options)


def pair(enabled_first=False, family="qwen3", **options):
    base = tiny.build(family, num_hidden_layers=1, use_cache=False).train()
    models = []
    for model in (tw.hf.enable(copy.deepcopy(base)) if enabled_first else copy.deepcopy(base), base):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config(**options)))
    return models[0] if enabled_first else tw.hf.enable(models[0]), models[1]


@pytest.mark.parametrize(
    ("options", "why_not"),
    [
        ({"target_modules": "all-linear"}, ""),
        ({"target_modules": "all-linear", "enabled_first": True}, ""),
        ({"rank_pattern": {"q_proj": 17}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}, ""),
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "bias"),
        ({"modules_to_save": ["input_layernorm"]}, "only its attention"),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_each_configuration_gives_pefts_results(options, why_not):
    ours, stock = pair(**options)
    assert_as_stock(ours, stock, "right")
    (reason,) = reasons(ours)
    assert why_not in reason if why_not else not reason and blocks_in(ours) == 1
    assert list(ours.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize("enabled_first", [False, True])
@pytest.mark.parametrize("compiles", [False, *slow(True)])
def test_a_trained_copy_of_the_output_layer_is_fused_with_the_loss(enabled_first, compiles):
    base, tokens = tiny.build("gemma2", num_hidden_layers=1, use_cache=False).train(), tiny.tokens()
    ours = tw.hf.enable(copy.deepcopy(base), logits=False) if enabled_first else copy.deepcopy(base)
    models = []
    for model in (ours, base):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config(modules_to_save=["lm_head"])))
        model.lm_head.weight.data.mul_(2)
    ours, stock = models[0] if enabled_first else tw.hf.enable(models[0], logits=False), models[1]
    torch.compiler.reset()
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    found, expected = (x(input_ids=tokens, labels=tokens) for x in (call, stock))
    assert found.logits is None
    tiny.assert_same(tiny.results(ours, found.loss), tiny.results(stock, expected.loss))
    with ours.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(*(x(input_ids=tokens, labels=tokens).loss for x in (call, stock)))


@pytest.mark.parametrize("where", ["lm_head", "lm_head.modules_to_save.default"])
def test_a_hook_on_a_trained_copy_of_the_output_layer_gets_the_logits(where):
    (ours, stock), tokens = pair(modules_to_save=["lm_head"]), tiny.tokens()
    for model in (tw.hf.enable(ours, logits=False), stock):
        model.get_base_model().get_submodule(where).register_forward_hook(lambda _, x, logits: 2 * logits)
    with pytest.warns(UserWarning, match="the output layer has hooks"):
        torch.testing.assert_close(*(x(input_ids=tokens, labels=tokens).loss for x in (ours, stock)))


def without_blocks(models):
    for model in models:
        model.base_model.model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    return models


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {}),
        ("phi3", {"enabled_first": True}),
        ("qwen3", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"up_proj": 17}}),
    ],
)
def test_outside_a_block_an_adapter_is_still_inside_its_layers_product(family, options):
    ours, stock = without_blocks(pair(family=family, **{"target_modules": "all-linear"} | options))
    inputs, real = tiny.batch("llama", "right")
    expected = tiny.run(stock, inputs, real)
    with mock.patch.object(peft.tuners.lora.Linear, "_cast_input_dtype", side_effect=AssertionError):
        tiny.assert_same(tiny.run(ours, inputs, real), expected)
    assert {row.reason for row in tw.hf.explain(ours) if row.part in ("adapter", "MLP", "linear layer")} == {""}
    assert not any(hasattr(x, "_tilewright_part") for x in tw.hf.disable(ours).modules())


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
@torch.no_grad()
def test_there_too_a_new_adapter_gives_the_frozen_models_bits(family):
    frozen = tw.hf.enable(tiny.build(family, num_hidden_layers=1, use_cache=False)).bfloat16()
    frozen.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    ours = peft.get_peft_model(copy.deepcopy(frozen), config(target_modules="all-linear", init_lora_weights=True))
    assert torch.equal(ours(tiny.tokens()).logits, expected := frozen(tiny.tokens()).logits)
    with ours.disable_adapter():
        assert torch.equal(ours(tiny.tokens()).logits, expected)


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_there_too_a_checkpoint_gets_the_same_dropout_masks(family):
    ours = without_blocks(pair(family=family, target_modules="all-linear", lora_dropout=0.5))[0]

    def step(seed):
        torch.manual_seed(seed)
        return tiny.run(ours, {"input_ids": tiny.tokens(1, 8)})

    kept, other = step(0), step(1)
    ours.gradient_checkpointing_enable()
    tiny.assert_same(step(0), kept)
    assert not torch.equal(kept["logits"], other["logits"])


def second_adapter(model, active):
    torch.manual_seed(1)
    model.add_adapter("second", config(target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(active)


def q_proj(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


CHANGES = {
    "set_adapter": lambda model: second_adapter(model, "second"),
    "two-active": lambda model: second_adapter(model, ["default", "second"]),
    "merged": lambda model: model.merge_adapter(),
    "merged-and-disabled": lambda model: (model.merge_adapter(), model.disable_adapter_layers()),
    "scaled": lambda model: q_proj(model).set_scale("default", 3.0),
    "hooked": lambda model: q_proj(model).lora_A["default"].register_forward_hook(lambda module, x, y: 2 * y),
}


@pytest.mark.parametrize("in_blocks", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_step_counts(name, in_blocks):
    models = pair() if in_blocks else without_blocks(pair())
    with torch.no_grad():
        models[0](tiny.tokens())
        for model in models:
            CHANGES[name](model)
        assert relative_error(*(model(tiny.tokens()).logits for model in models)) < 1e-5


@torch.no_grad()
def test_a_new_adapter_and_a_disabled_one_give_the_frozen_models_bits():
    frozen = tw.hf.enable(tiny.build("qwen3", num_hidden_layers=1, use_cache=False).train())(tiny.tokens()).logits
    assert torch.equal(pair(init_lora_weights=True)[0](tiny.tokens()).logits, frozen)
    ours = pair()[0]
    assert not torch.equal(adapted := ours(tiny.tokens()).logits, frozen)
    with ours.disable_adapter():
        assert torch.equal(ours(tiny.tokens()).logits, frozen)
    assert torch.equal(ours(tiny.tokens()).logits, adapted)


def test_flipping_between_policy_and_reference_finds_nothing_out_again():
    """As a DPO trainer does in each step."""

    def both(model):
        model.gradient_checkpointing_enable()
        with torch.no_grad(), model.disable_adapter():
            reference = model(tiny.tokens(1, 4)).logits
        return torch.stack([reference, model(tiny.tokens(1, 4)).logits])

    ours, stock = pair()
    with tw.backend("reference"):
        both(ours)
        with mock.patch.object(Unchanged, "__init__", side_effect=AssertionError), mock.patch.object(Block, "found"):
            assert relative_error(both(ours), both(stock)) < 1e-4 and not Block.found.called
        for model in (ours, stock):
            model.get_input_embeddings().register_forward_hook(lambda *_, y=model: q_proj(y).set_scale("default", 3.0))
        assert relative_error(both(ours), both(stock)) < 1e-4


@pytest.mark.slow
@pytest.mark.oldest
def test_a_flip_counts_where_a_graph_break_leaves_some_of_our_frames_eager():
    torch.compiler.reset()
    ours, stock = pair()
    ours.gradient_checkpointing_enable()
    with tw.backend("reference"):
        with torch.no_grad(), ours.disable_adapter():
            ours(tiny.tokens())
        found = torch.compile(ours, backend="eager")(tiny.tokens()).logits
    assert relative_error(found, stock(tiny.tokens()).logits) < 1e-5


@pytest.mark.slow
@pytest.mark.oldest
def test_adapted_layers_compile_into_a_full_graph():
    torch.compiler.reset()
    ours, stock = pair(target_modules="all-linear")
    inputs, compiled = {"input_ids": tiny.tokens()}, functools.partial(torch.compile, fullgraph=True, backend="eager")
    with tw.backend("reference"):
        tiny.assert_same(tiny.run(ours, inputs, wrap=compiled), tiny.run(stock, inputs))


def test_a_batch_with_an_adapter_for_each_row():
    models = [model.eval() for model in pair()]
    with torch.no_grad():
        models[0](tiny.tokens())
        found = [model(tiny.tokens(), adapter_names=["default", "__base__"]).logits for model in models]
    assert relative_error(*found) < 1e-5


def test_dropout_is_on_only_in_training():
    ours, stock = pair(lora_dropout=0.5)
    assert blocks_in(ours) == 1 and not torch.equal(ours(tiny.tokens()).logits, ours(tiny.tokens()).logits)
    assert_as_stock(ours.eval(), stock.eval())


@pytest.mark.slow
def test_checkpointing_accumulation_and_generation():
    ours, stock = models = pair(target_modules="all-linear")
    for model in models:
        model.gradient_checkpointing_enable()
        for length in (9, 14):
            model(tiny.tokens(length=length), labels=tiny.tokens(length=length)).loss.backward()
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert expected.grad is None is found.grad or relative_error(found.grad, expected.grad) < 1e-4
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    assert relative_error(*(torch.stack(x.eval().generate(tiny.tokens(), **options).logits) for x in models)) < 1e-5


def test_on_the_reference_backend():
    ours, stock = pair()
    with tw.backend("reference"):
        assert_as_stock(ours, stock)


def test_fp8_covers_the_weights_beside_adapters():
    ours, stock = models = pair(target_modules="all-linear")
    tw.hf.enable(ours, fp8=True)
    assert blocks_in(ours) == 1 and 1e-3 < relative_error(*(x(tiny.tokens()).logits for x in (ours, stock))) < 0.15
    assert 1e-3 < relative_error(*(x(tiny.tokens()).logits for x in without_blocks(models))) < 0.15


@pytest.mark.parametrize(
    ("family", "enabled_first"), [("qwen3_moe", False), *slow(("qwen3_moe", True), ("gpt_oss", False))]
)
def test_adapters_on_experts_make_no_merged_weight(family, enabled_first, monkeypatch):
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
    ours, stock = pair(enabled_first, family, **options)
    inputs, real = tiny.batch("llama", "none")
    expected = tiny.run(stock, inputs, real)
    with stock.disable_adapter():
        frozen = stock(tiny.tokens()).logits
    ours(tiny.tokens())
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")
    tiny.assert_same(tiny.run(ours, inputs, real), expected)
    assert {row.runs_on for row in tw.hf.explain(ours) if row.part == "experts' adapter"} == {"tilewright"}
    with ours.disable_adapter():
        assert relative_error(ours(tiny.tokens()).logits, frozen) < 1e-5


def test_a_hook_on_adapted_experts_still_runs():
    models = pair(family="qwen3_moe", target_parameters=["experts.down_proj"])
    for model in models:
        model.base_model.model.model.layers[0].mlp.experts.base_layer.register_forward_hook(lambda _, x, y: 2 * y)
    assert_as_stock(*models)
