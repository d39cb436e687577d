"""A multimodal model skips its padding, and given only text shares prefixes, as its language model alone would."""

import copy

import pytest
import torch

import tilewright as tw
from tests.hf import sweep, tiny
from tests.support import DEVICE, slow
from tests.support.calls import Recorder
from tilewright.hf import by_token, compaction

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
    with Recorder() as recorder:
        found = tiny.results(ours, ours(**inputs).loss)
    tiny.assert_same(found, tiny.results(stock, stock(**inputs).loss))
    first_loss = next(i for i, (operation, _) in enumerate(recorder.calls) if "loss" in operation.__name__)
    norms = [args[0] for operation, args in recorder.calls[:first_loss] if "rms_norm." in operation.__name__]
    return norms[-1].shape[:-1].numel()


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


def with_images(model):
    """Each row has an image of four tokens, the last row after its last label. The second is padded on the left."""
    config, inputs = model.config, batch(use_cache=False)
    inputs |= {name: torch.stack([x[0], x[1].roll(4), x[2]]) for name, x in inputs.items() if name != "use_cache"}
    places = torch.arange(12, device=DEVICE) - torch.tensor([[1], [6], [4]], device=DEVICE)
    is_image = (places >= 0) & (places < 4)
    inputs["input_ids"][is_image] = config.image_token_id = 96
    inputs["labels"][is_image], inputs["labels"][1, 4], inputs["labels"][2, 4:] = -100, -100, -100
    if not config.model_type.startswith("qwen"):
        side = 16 * getattr(config, "spatial_merge_size", 1)
        sizes = {"image_sizes": torch.full((3, 2), side)} if config.model_type == "mistral3" else {}
        return inputs | sizes | {"pixel_values": torch.randn(3, 3, side, side, device=DEVICE)}
    grid = torch.tensor([[1, 4, 4]] * 3, device=DEVICE)
    pixels = torch.randn(3 * 16, 3 * 2 * 8 * 8, device=DEVICE)
    return inputs | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": is_image.long()}


@pytest.mark.parametrize("grain", [1, 5])
@pytest.mark.parametrize("family", ["qwen3_vl", *slow("qwen2_vl", "qwen2_5_vl", "qwen3_5", "llava", "mistral3")])
def test_a_batch_with_images_loses_its_padding(family, grain, monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", grain)
    ours, stock = pair(family, share_prefixes=True)
    needed = 11 + 7 + (8 if family == "qwen3_vl" else 3)  # Its layers add to each of an image's tokens.
    inputs = with_images(ours)
    stock.config.image_token_id = ours.config.image_token_id
    assert computed(ours, stock, inputs) == needed + -needed % grain
    ours.model.register_forward_hook(lambda *_: None)
    assert computed(ours, stock, inputs) == 36


def test_gemmas_image_or_a_hook_on_the_language_model_keeps_the_batch_whole():
    ours, stock = pair("gemma3", share_prefixes=True)
    inputs = batch(use_cache=False, pixel_values=torch.randn(3, 3, 16, 16, device=DEVICE))
    inputs["input_ids"][:, 1:5] = 96
    assert computed(ours, stock, inputs) == 36
    ours.model.language_model.register_forward_hook(lambda *_: None)
    assert computed(ours, stock, batch(use_cache=False)) == 36
