import copy

import pytest
import torch

import tilewright as tw
from tests.hf import tiny
from tests.ops.gemm.test_fp8 import pytestmark  # noqa: F401
from tests.support import slow


def operations(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = tiny.run(model, {"input_ids": tiny.tokens()})
    return found, {x.key.removeprefix("tilewright::"): x.count for x in profile.key_averages()}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_layers_run_in_fp8_and_quantize_a_shared_input_once(family):
    model = tw.hf.enable(copy.deepcopy(stock := tiny.build(family)), fp8=True)
    for layer in model.model.layers:  # A hook keeps a layer from running as a block.
        layer.self_attn.register_forward_hook(lambda *_: None)
    (found, counts), expected = operations(model), tiny.run(stock, {"input_ids": tiny.tokens()})
    assert counts["linear"] == 2 * 4  # not the output layer, and no router
    assert counts["fp8_quantize"] == 2 * (3 if family == "llama" else 2)
    assert 0.01 < (found["logits"] - expected["logits"]).norm() / expected["logits"].norm() < 0.3
    assert model.state_dict().keys() == stock.state_dict().keys()
    for undo in (tw.hf.enable, tw.hf.disable):
        tiny.assert_same(operations(undo(tw.hf.enable(model, fp8=True)))[0], expected)


@pytest.mark.parametrize("family", ["llama", *slow("gemma2", "qwen3_moe")])
def test_a_norm_in_the_quantizer_is_the_norm_that_a_hook_sees(family, float32_backend):
    model, seen = tw.hf.enable(tiny.build(family, num_hidden_layers=1), fp8=True), []
    fused = tiny.run(model, {"input_ids": tiny.tokens()})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda module, x, y: seen.append(type(y)))
    apart, counts = operations(model)
    assert seen == [torch.Tensor] and counts["rms_norm"] >= 3
    assert all((fused[name] - x).norm() <= 0.01 * x.norm() for name, x in apart.items())


def test_checkpointing_gives_the_same_gradients():
    model = tw.hf.enable(tiny.build("llama").train(), fp8=True)
    expected = tiny.run(model, {"input_ids": tiny.tokens()})
    model.gradient_checkpointing_enable()
    tiny.assert_same(tiny.run(model, {"input_ids": tiny.tokens()}), expected)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [("gpt2", {}, "GPT2LMHeadModel cannot take fp8=True"), ("llama", {"layers": False}, "fp8=True needs layers=True")],
)
def test_a_model_in_which_nothing_would_be_fp8_is_refused(family, options, message):
    model = tiny.build(family)
    with pytest.raises(ValueError, match=message):
        tw.hf.enable(model, fp8=True, **options)
    assert model.config._attn_implementation == "eager"
