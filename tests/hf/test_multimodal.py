"""Given only text, a multimodal model skips its padding and shares prefixes as its language model alone would."""

import copy
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.hf import sweep, tiny
from tests.support import DEVICE, slow
from tilewright.hf import by_token, compaction
from tilewright.hf.parts import body

pytestmark = pytest.mark.oldest
QUICK = ["gemma3", "qwen3_vl"]


@pytest.fixture(autouse=True)
def exact_counts_on_any_device(monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", 1)
    with tw.backend("reference"):
        yield


def pair(family, **options):
    stock = sweep.multimodal(family).to(DEVICE).train()
    return tw.hf.enable(copy.deepcopy(stock), logits=False, **options), stock


def batch(**more):
    """Three rows of 12, 8 and 9 tokens, which begin with the same 6."""
    tokens, real = tiny.tokens(3, 12) % 90, torch.ones(3, 12, dtype=torch.long, device=DEVICE)
    tokens[:, :6] = tokens[0, :6]
    real[1, 8:], real[2, 9:] = 0, 0
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real > 0, -100)} | more


def computed(ours, stock, inputs):
    """The number of tokens that were computed, for a loss and gradients that equal stock's."""
    with mock.patch.object(body.Body, "_marking", autospec=True, side_effect=body.Body._marking) as marking:
        found = tiny.results(ours, ours(**inputs).loss)
    tiny.assert_same(found, tiny.results(stock, stock(**inputs).loss))
    outermost = [call.args for call in marking.call_args_list if call.args[1] is ours.model]
    _, _, args, keywords, *_ = outermost[-1]
    return (args[0] if args else keywords["input_ids"]).numel()


@pytest.mark.parametrize("family", [*QUICK, *slow(*sorted(by_token.WRAPPERS - set(QUICK)))])
def test_text_loses_its_padding_and_its_repeated_prefix(family):
    ours, stock = pair(family)
    assert computed(ours, stock, batch(use_cache=False)) == 11 + 7 + 8
    tw.hf.enable(ours, logits=False, share_prefixes=True).gradient_checkpointing_enable()
    shares = family not in ("qwen3_5", "qwen3_5_moe", "gemma4_unified")  # These have a state, or a mask of their own.
    assert computed(ours, stock, batch()) == 11 + 7 + 8 - (2 * 6 if shares else 0)
    assert [not row.reason for row in tw.hf.explain(ours) if row.part == "shared prefixes"] == [shares]


@pytest.mark.parametrize("asked", ["use_cache", "output_hidden_states"])
def test_what_only_the_language_models_configuration_asks_for_counts(asked):
    for model in (models := pair("gemma3")):
        model.config.use_cache = model.config.text_config.use_cache = False
        setattr(model.config.text_config, asked, True)
    assert computed(*models, batch()) == 36


def test_an_image_or_a_hook_on_the_language_model_keeps_the_batch_whole():
    ours, stock = pair("gemma3", share_prefixes=True)
    inputs = batch(use_cache=False, pixel_values=torch.randn(3, 3, 16, 16, device=DEVICE))
    inputs["input_ids"][:, 1:5] = 96
    assert computed(ours, stock, inputs) == 36
    ours.model.language_model.register_forward_hook(lambda *_: None)
    assert computed(ours, stock, batch(use_cache=False)) == 36
