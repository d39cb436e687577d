"""A layer with the gated delta rule runs as a block."""

import copy

import pytest
import torch

import tilewright as tw
from tests.hf import sweep, test_padding, tiny
from tests.hf.test_blocks import nodes, on_the_portable_kernels, reasons  # noqa: F401
from tests.support import DEVICE, identical, slow
from tests.support.calls import Recorder
from tilewright.hf import compaction

pytestmark = pytest.mark.oldest
ROWS = ("ppaaaaaaaaaa", "...pppaaaa..")


def pair(family="qwen3_5_text", **options):
    """With one layer of each kind."""
    stock = sweep.build(family).to(DEVICE).train()
    stock.model.layers, stock.config.use_cache = stock.model.layers[:2], False
    assert stock.config.layer_types[:2] == ["linear_attention", "full_attention"]
    return tw.hf.enable(copy.deepcopy(stock), **options), stock


def step(model, inputs):
    """Also gives the number of blocks."""
    logits = model(**inputs).logits[inputs.get("attention_mask", inputs["input_ids"]) > 0]
    return tiny.results(model, logits), nodes(logits).count("DecoderBlockBackward")


def padded():
    return {name: x for name, x in test_padding.batch(ROWS).items() if name != "labels"}


@pytest.mark.parametrize("family", ["qwen3_5_text", *slow("olmo_hybrid", "qwen3_5_moe_text")])
def test_it_is_one_node_with_stocks_results(family):
    ours, stock = pair(family)
    found, blocks = step(ours, padded())
    tiny.assert_same(found, step(stock, padded())[0])
    assert blocks == 2


def test_as_a_chain_of_operations_it_is_the_same():
    ours, stock = pair()
    with tw.backend("reference"), Recorder():
        tiny.assert_same(step(ours, padded())[0], step(stock, padded())[0])
    assert set(reasons(ours)) == {""}


@pytest.mark.parametrize("hooked", [False, *slow(True)])
def test_packed_and_checkpointed_with_the_block_or_without(hooked):
    (ours, stock), tokens = pair(), tiny.tokens(1, 9)
    ours.gradient_checkpointing_enable()
    if hooked:
        ours.model.layers[0].linear_attn.norm.register_forward_hook(lambda *_: None)
    found, blocks = step(ours, {"input_ids": tokens, "position_ids": torch.arange(9, device=DEVICE)[None] % 5})
    apart = torch.cat([stock(x).logits[0] for x in tokens.split(5, 1)])
    tiny.assert_same(found, tiny.results(stock, apart))
    assert blocks == 2 - hooked


@pytest.mark.slow
def test_a_hybrid_skips_its_padding_and_adds_up_micro_batches(monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", 1)
    (ours, stock), inputs = pair(logits=False), test_padding.batch(ROWS)
    found, (tokens, _) = test_padding.step(ours, inputs)
    tiny.assert_same(found, test_padding.step(stock, inputs)[0])
    ours.zero_grad()
    ours(**inputs).loss.backward()
    first = [x.grad.clone() for x in ours.model.layers[0].parameters()]
    ours(**inputs).loss.backward()
    assert tokens == 17 and identical([x.grad for x in ours.model.layers[0].parameters()], [2 * x for x in first])


@pytest.mark.parametrize("fp8", slow(False, True))
def test_with_adapters_in_bfloat16_it_is_as_accurate_as_its_chain(fp8):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(pair()[1].bfloat16(), config).train()
    ours, truth = tw.hf.enable(copy.deepcopy(stock), fp8=fp8), step(stock.float(), padded())[0]
    found, blocks = step(ours, padded())
    with tw.backend("reference"):
        chained = step(ours, padded())[0]
    errors = [
        sum((x[name] - y).square().sum() for name, y in truth.items() if name != "logits") for x in (found, chained)
    ]
    assert blocks == 2 and errors[0] <= 2**2 * errors[1]


def test_interleaved_projections_run_as_parts():
    ours = pair("qwen3_next")[0]
    assert any("separate projections" in reason for reason in reasons(ours))
