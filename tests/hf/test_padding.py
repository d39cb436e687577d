"""Tokens on which the loss does not depend are left out, and only where nothing could tell."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import tilewright as tw
from tests.hf import sweep, tiny
from tests.support import DEVICE, slow
from tilewright.hf import by_token, compaction
from tilewright.hf.parts import body, head

ROWS = {  # A dot is padding, "p" a token without a label, "a" one with a label, and "!" padding with a label.
    "right": ("ppaaaaaaaaaa", "pppaaaa....."),
    "left": ("ppaaaaaaaaaa", "....pppaaaaa"),
    "a row of padding": ("aaaaaaaaaaaa", "............", "paaa........"),
    "no label at the end": ("ppaaaapppppp", "pppppppppppp", "aappaapp...."),
}
UNSKIPPED = {
    "middle": ("ppaaaaaaaaaa", "ppa...aaaaaa"),
    "a label on padding": ("ppaaaaaaaaaa", "pppaaaa!!..."),
    "a label after padding": ("ppaaaaaaaaaa", "....aaaaaaaa"),
}


@pytest.fixture(autouse=True)
def exact_counts(monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", 1)


def batch(rows):
    def where(letters):
        return torch.tensor([[letter in letters for letter in row] for row in rows], device=DEVICE)

    tokens = tiny.tokens(len(rows), len(rows[0]))
    return {"input_ids": tokens, "attention_mask": where("pa").long(), "labels": tokens.where(where("a!"), -100)}


def pair(family="qwen3", **changes):
    stock = tiny.build(family, "sdpa" if family == "qwen3" else "eager", use_cache=False, **changes).train()
    return tw.hf.enable(copy.deepcopy(stock), logits=False), stock


def step(model, inputs):
    """Also gives the numbers of tokens that the base model and the fused loss got."""
    with (
        mock.patch.object(head, "linear_cross_entropy", wraps=head.linear_cross_entropy) as fused,
        mock.patch.object(body.Body, "_marking", autospec=True, side_effect=body.Body._marking) as base,
    ):
        found = tiny.results(model, model(**inputs).loss)
    return found, fused.called and (base.call_args.args[3]["input_ids"].numel(), fused.call_args.args[2].numel())


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("name", ROWS)
def test_only_the_tokens_that_the_loss_needs_are_computed(family, name):
    (ours, stock), rows = pair(family), ROWS[name]
    found, counts = step(ours, batch(rows))
    tiny.assert_same(found, step(stock, batch(rows))[0])
    assert counts == (
        sum(len(row.lstrip(".").rstrip(".p")[:-1]) for row in rows),
        sum(row.count("a") for row in rows),
    )


QUICK = ["gemma4_text", "deepseek_v3", "nemotron_h", "lfm2"]
READ = sorted((by_token.READ_DECODERS | by_token.READ_HYBRIDS) & set(sweep.FAMILIES))
EVERY_KIND_OF_LAYER = {
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def swept_pair(family, **changes):
    stock = sweep.build(family, use_cache=False, **EVERY_KIND_OF_LAYER.get(family, {}) | changes).to(DEVICE).train()
    return tw.hf.enable(copy.deepcopy(stock), logits=False), stock


@pytest.mark.oldest
@pytest.mark.parametrize("family", [*QUICK, *slow(*[x for x in READ if x not in QUICK])])
def test_a_model_whose_layers_are_not_blocks_gains_too(family):
    (ours, stock), rows = swept_pair(family), (*ROWS["left"], *ROWS["right"])
    inputs = batch(rows)
    inputs["input_ids"][2, :5] = inputs["input_ids"][0, :5]
    expected = step(stock, inputs)[0]
    for shares in (False, True):
        with tw.backend("reference"):
            found, (tokens, _) = step(tw.hf.enable(ours, logits=False, share_prefixes=shares), inputs)
        tiny.assert_same(found, expected)
        assert tokens == 11 + 7 + 11 + 6 - 5 * (shares and family in by_token.READ_DECODERS)
        ours.gradient_checkpointing_enable()


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_padding_that_a_bias_lets_into_a_mixers_state_stays(family):
    models, inputs = swept_pair(family), batch(ROWS["left"])
    for model in models:
        for name, layer in model.named_modules():
            if name.endswith(("in_proj", "in_proj_qkv")):
                layer.bias = torch.nn.Parameter(torch.ones(layer.out_features, device=DEVICE))
    tiny.assert_same(*(step(model, inputs)[0] for model in models))


def test_bidirectional_attention_keeps_the_tokens_after_the_last_label():
    models, inputs = swept_pair("gemma4_text", use_bidirectional_attention="all"), batch(ROWS["no label at the end"])
    tiny.assert_same(*(step(model, inputs)[0] for model in models))


def with_wrapped_layers(model, wrap):
    model.model.layers = torch.nn.ModuleList(map(wrap, model.model.layers))
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("is_enabled_first", [True, False])
def test_so_does_one_whose_layers_pytorch_checkpoints(family, is_enabled_first):
    (ours, stock), inputs = swept_pair(family), batch(ROWS["right"])
    for model in (ours, stock):
        with_wrapped_layers(model, lambda layer: offload_wrapper(checkpoint_wrapper(layer)))
    with tw.backend("reference"):
        found, (tokens, _) = step(ours if is_enabled_first else tw.hf.enable(ours, logits=False), inputs)
    tiny.assert_same(found, step(stock, inputs)[0])
    assert tokens == 17


def test_a_users_checkpoint_function_sees_the_whole_batch():
    seen = set()

    def checkpoint(layer, x, **keywords):
        seen.add(x.shape[:2])
        return layer(x, **keywords)

    with_wrapped_layers(pair()[0], lambda x: checkpoint_wrapper(x, checkpoint_fn=checkpoint))(**batch(ROWS["right"]))
    assert seen == {(2, 12)}


@pytest.mark.parametrize(("grain", "counts"), [(5, (20, 15)), (64, (24, 24))])
def test_rounding_the_counts_up_changes_nothing(grain, counts, monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", grain)
    (ours, stock), inputs = pair(), batch(ROWS["right"])
    found, computed = step(ours, inputs)
    tiny.assert_same(found, step(stock, inputs)[0])
    assert computed == counts


@pytest.mark.parametrize("name", UNSKIPPED)
def test_padding_that_matters_stays(name):
    (ours, stock), inputs = pair(), batch(UNSKIPPED[name])
    found, (tokens, _) = step(ours, inputs)
    tiny.assert_same(found, step(stock, inputs)[0])
    assert tokens == inputs["labels"].numel()


def test_on_the_kernels_with_checkpointing_and_a_count_of_labels(float32_backend):
    (ours, stock), inputs = pair(), batch(ROWS["right"]) | {"num_items_in_batch": 5}
    ours.gradient_checkpointing_enable()
    found, (tokens, _) = step(ours, inputs)
    tiny.assert_same(found, step(stock, inputs)[0])
    assert tokens == 17


@pytest.mark.parametrize("asked", ["use_cache", "output_hidden_states", "output_router_logits"])
def test_a_result_for_each_token_keeps_its_shape(asked):
    (ours, stock), inputs = pair("mixtral"), batch(ROWS["right"]) | {asked: True}
    found, (tokens, _) = step(ours, inputs)
    tiny.assert_same(found, step(stock, inputs)[0])
    assert tokens == 24


@pytest.mark.parametrize("name", ["model", "model.embed_tokens", "model.layers.1", "model.layers.0.mlp.up_proj"])
def test_a_hook_sees_the_whole_batch(name):
    ours, seen = pair()[0], []
    ours.get_submodule(name).register_forward_hook(lambda module, x, y: seen.append(getattr(y, "last_hidden_state", y)))
    ours(**batch(ROWS["right"]))
    assert seen[0].shape[:2] == (2, 12)


def test_a_users_module_sees_the_whole_batch():
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x + x.mean(1, keepdim=True)

    for model in (models := pair()):
        model.model.norm = Mixing()
    assert step(models[0], batch(ROWS["right"]))[1][0] == 24


def mixing(name):
    if name == "softmax":
        return torch.nn.Softmax(dim=1)
    if name == "norm":
        return torch.nn.LayerNorm((12, 64))
    if name == "encoder":
        return torch.nn.TransformerEncoderLayer(64, 2, 8, dropout=0.0, batch_first=True)
    config = tiny.build("bert").config
    return tiny.transformers.models.bert.modeling_bert.BertLayer(config)


@pytest.mark.parametrize("name", ["softmax", "norm", "encoder", "another model's layer"])
@pytest.mark.parametrize("place", ["model.norm", "model.layers.0.mlp.act_fn"])
def test_a_librarys_module_that_mixes_tokens_sees_the_whole_batch(name, place):
    models, added = pair(intermediate_size=64), mixing(name).to(DEVICE)
    step(models[0], batch(ROWS["right"]))
    for model in models:
        model.set_submodule(place, torch.nn.Sequential(model.get_submodule(place), copy.deepcopy(added)))
    tiny.assert_same(*(step(model, batch(ROWS["right"]))[0] for model in models))


def test_an_embedding_that_counts_its_tokens_sees_them_all():
    for model in (models := pair()):
        model.get_input_embeddings().scale_grad_by_freq = True
    inputs = batch(ROWS["no label at the end"])
    inputs["input_ids"] %= 5
    tiny.assert_same(*(step(model, inputs)[0] for model in models))


def test_frequencies_that_follow_the_length_see_the_padded_one():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    models, inputs = pair(rope_parameters=rope, max_position_embeddings=4), batch(("ppaaaa......", "paaa........"))
    tiny.assert_same(*(step(model, inputs)[0] for model in models))


def test_embeddings_in_the_place_of_ids_get_stocks_gradient():
    inputs, found = batch((*ROWS["left"], *ROWS["right"])), []
    ids = inputs.pop("input_ids")
    with mock.patch.object(compaction, "compacted", wraps=compaction.compacted) as compacted:
        for model in pair():
            embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
            found.append(tiny.results(model, model(inputs_embeds=embeddings, **inputs).loss) | {"x": embeddings.grad})
    tiny.assert_same(*found)
    assert compacted.call_count == 1


@pytest.mark.parametrize(
    "more", [{}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, {"trainable_token_indices": [3, 40, 41]}]
)
def test_adapters_gain_too(more):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **more)
    stock = peft.get_peft_model(tiny.build("llama", use_cache=False), config).train()
    found, (tokens, _) = step(tw.hf.enable(copy.deepcopy(stock), logits=False), batch(ROWS["right"]))
    tiny.assert_same(found, step(stock, batch(ROWS["right"]))[0])
    assert tokens == 17


@pytest.mark.parametrize("checkpointing", [False, True])
def test_blocks_in_bfloat16_are_as_accurate_as_stock(kernels, checkpointing):
    (ours, stock), inputs = pair(head_dim=64), batch(ROWS["no label at the end"])
    truth = step(stock.bfloat16().float(), inputs)[0]
    if checkpointing:
        ours.gradient_checkpointing_enable()
    found, theirs = (step(model.bfloat16(), inputs)[0] for model in (ours, stock))
    assert {row.reason for row in tw.hf.explain(ours) if row.part == "whole layer"} == {""}
    assert all((found[name] - x).norm() <= 2 * (theirs[name] - x).norm() for name, x in truth.items() if x.ndim)
