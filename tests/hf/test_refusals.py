"""What cannot be honoured is named, and never computed wrongly."""

import sys

import pytest
import torch

import tilewright as tw
from tests.hf.tiny import assert_same, batch, build, pair, run, tokens, transformers
from tests.support import DEVICE, randn

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bloom", {}, "BloomForCausalLM would not use tilewright's attention"),
        ("llama4_text", {}, "Llama4ForCausalLM would not use tilewright's experts: Llama4TextExperts"),
        ("llama", {"attention": False, "layers": False}, "LlamaForCausalLM has no experts"),
        ("mixtral", {"attention": False, "experts": False, "layers": False}, "nothing to enable"),
        ("t5", {"logits": False}, "T5ForConditionalGeneration cannot take logits=False"),
    ],
)
def test_a_model_that_would_not_use_the_kernels_is_left_as_it_was(family, options, message):
    model = build(family)
    with pytest.raises(ValueError, match=message):
        tw.hf.enable(model, **options)
    assert (model.config._attn_implementation, model.config._experts_implementation) == ("eager", "eager")


def test_quantized_experts_are_refused():
    model = build("mixtral")
    model.model.layers[1].mlp.experts.requires_grad_(False).down_proj.data = torch.zeros(4, 64, 48, dtype=torch.uint8)
    with pytest.raises(ValueError, match="MixtralExperts are quantized"):
        tw.hf.enable(model)


def test_a_wrapper_is_searched_and_anything_else_refused():
    wrapper = torch.nn.Sequential(build("mixtral"))
    assert tw.hf.enable(wrapper, attention=False) is wrapper
    assert (wrapper[0].config._attn_implementation, wrapper[0].config._experts_implementation) == (
        "eager",
        "tilewright",
    )
    for wrong in (torch.nn.Linear(2, 2), "gpt2"):
        with pytest.raises(TypeError, match=f"PreTrainedModel, got {type(wrong).__name__}"):
            tw.hf.enable(wrong)
    with pytest.raises(ValueError, match="BloomForCausalLM, a part of"):
        tw.hf.enable(torch.nn.Sequential(build("llama"), build("bloom")))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_model_that_takes_the_name_and_ignores_it_fails_loudly(padding):
    tw.hf.register()
    with pytest.raises(TypeError, match="the bloom model uses its attention mask as a tensor"):
        build("bloom", attention="tilewright")(**batch("bloom", padding)[0])


@pytest.mark.parametrize(
    "keyword",
    [{"output_attentions": True}, {"head_mask": torch.zeros(1)}],
    ids=lambda keyword: next(iter(keyword)),
)
def test_a_keyword_that_cannot_be_honoured_is_named(keyword):
    with pytest.raises(ValueError, match=f"LlamaAttention passes {next(iter(keyword))}"):
        pair("llama")[0](tokens(), **keyword)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"sinks": torch.zeros(2, 4, 20, 2)}, ValueError, r"LlamaAttention passes sinks of shape \[2, 4, 20, 2\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 41])}, ValueError, "cu_seq_lens_q ends at 41, past the 40"),
        ({"cu_seq_lens_k": torch.tensor([0, 40])}, ValueError, "cu_seq_lens_k was given without"),
        ({"attention_mask": torch.ones(2, 1, 20, 20, dtype=torch.long)}, TypeError, "boolean or additive"),
        ({"attention_mask": torch.ones(2, 1, 20, 19)}, ValueError, "must be 4-D and broadcast"),
    ],
)
def test_bad_tensors_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        pair("llama")[0](tokens(), **{name: x.to(DEVICE) for name, x in keywords.items()})


@torch.no_grad()
def test_offsets_beside_cached_tokens_are_refused():
    model, offsets = pair("llama")[0], torch.tensor([0, 5, 20], device=DEVICE)
    past = model(tokens(1), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="20 queries meet 40 keys"):
        model(tokens(1), past_key_values=past, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_made_for_other_lengths_is_refused():
    from tilewright.hf.attention import attend
    from tilewright.hf.masks import make_mask

    with pytest.raises(ValueError, match="4 queries and 6 keys, but its mask was made for 4 and 4"):
        attend(torch.nn.Identity(), randn(1, 1, 4, 8), randn(1, 1, 6, 8), randn(1, 1, 6, 8), make_mask(1, 4, 4))


def test_unrelated_keywords_change_nothing():
    ours, eager = pair("llama")
    inputs, real = batch("llama", "left")
    assert_same(run(ours, inputs | {"seq_idx": tokens(), "output_attentions": False}, real), run(eager, inputs, real))


def test_a_missing_or_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "5.9.1")
    with pytest.raises(ImportError, match=r"5\.17 or later, found 5\.9\.1"):
        tw.hf.register()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="hf extra"):
        tw.hf.register()
