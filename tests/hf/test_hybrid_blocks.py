"""A layer with the gated delta rule runs as a block."""

import copy
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.hf import sweep, test_padding, tiny
from tests.hf.test_blocks import nodes, on_the_portable_kernels, reasons  # noqa: F401
from tests.support import DEVICE, identical, relative_error, slow
from tests.support.calls import Recorder
from tests.support.process import run_python
from tilewright.hf import compaction
from tilewright.hf.parts import block
from tilewright.hf.parts.recurrent_block import RecurrentBlock

pytestmark = pytest.mark.oldest
ROWS = ("ppaaaaaaaaaa", "...pppaaaa..")


def pair(family="qwen3_5_text", **options):
    """With one layer of each kind."""
    if family not in tiny.transformers.CONFIG_MAPPING:
        pytest.skip("this release of Transformers lacks it")
    stock = sweep.build(family, linear_num_key_heads=2).to(DEVICE).train()
    stock.model.layers, stock.config.use_cache = stock.model.layers[:2], False
    assert stock.config.layer_types[0] == "linear_attention" != stock.config.layer_types[1]
    return tw.hf.enable(copy.deepcopy(stock), **options), stock


def step(model, inputs):
    """Also gives the number of blocks."""
    logits = model(**inputs).logits[inputs.get("attention_mask", inputs["input_ids"]) > 0]
    return tiny.results(model, logits), nodes(logits).count("DecoderBlockBackward")


def padded():
    return {name: x for name, x in test_padding.batch(ROWS).items() if name != "labels"}


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_next", *slow("olmo_hybrid", "qwen3_5_moe_text", "lara_mini", "qwen4_text")]
)
def test_it_is_one_node_with_stocks_results(family):
    ours, stock = pair(family)
    found, blocks = step(ours, padded())
    tiny.assert_same(found, step(stock, padded())[0])
    assert blocks == (1 if family == "qwen4_text" else 2)  # Qwen4's attention has an indexer.


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_as_a_chain_of_operations_it_is_the_same(family):
    ours, stock = pair(family)
    with tw.backend("reference"), Recorder():
        tiny.assert_same(step(ours, padded())[0], step(stock, padded())[0])
    assert not any(reason.startswith(block.BY_PARTS) for reason in reasons(ours))


@pytest.mark.parametrize(
    ("family", "hooked", "expected"),
    [
        ("qwen3_5_text", "", 2),
        *slow(("qwen3_5_text", "linear_attn.norm", 1), ("qwen3_5_text", "input_layernorm", 2)),
        *slow(("qwen3_next", "", 2), ("qwen4_text", "", 1)),
    ],
)
def test_packed_and_checkpointed_with_the_block_or_a_part_of_it_or_without(family, hooked, expected):
    (ours, stock), tokens = pair(family), tiny.tokens(1, 9)
    ours.gradient_checkpointing_enable()
    if hooked:
        ours.model.layers[0].get_submodule(hooked).register_forward_hook(lambda *_: None)
    found, blocks = step(ours, {"input_ids": tokens, "position_ids": torch.arange(9, device=DEVICE)[None] % 5})
    apart = torch.cat([stock(x).logits[0] for x in tokens.split(5, 1)])
    tiny.assert_same(found, tiny.results(stock, apart))
    assert blocks == expected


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


@pytest.mark.parametrize(("family", "fp8"), slow(("qwen3_5_text", True), ("qwen3_next", False)))
def test_with_adapters_in_bfloat16_it_is_as_accurate_as_its_chain(family, fp8):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(pair(family)[1].bfloat16(), config).train()
    ours, truth = tw.hf.enable(copy.deepcopy(stock), fp8=fp8), step(stock.float(), padded())[0]
    found, blocks = step(ours, padded())
    with tw.backend("reference"):
        chained = step(ours, padded())[0]
    errors = [
        sum((x[name] - y).square().sum() for name, y in truth.items() if name != "logits") for x in (found, chained)
    ]
    assert blocks == 2 and errors[0] <= 2**2 * errors[1]


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *slow("qwen3_next", "olmo_hybrid", "qwen3_5_moe_text", "lara_mini", "qwen4_text")]
)
def test_generate_goes_through_the_block_with_its_cache_and_left_padding(family):
    ours, stock = pair(family)
    tokens, mask = tiny.tokens(2, 6), (torch.arange(6, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)).long()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(RecurrentBlock, "around", autospec=True, side_effect=RecurrentBlock.around) as around:
        found, expected = (torch.stack(x.eval().generate(tokens, **options).logits) for x in (ours, stock))
    assert relative_error(found, expected) < 1e-4 and around.call_count == 3


def test_a_second_backward_pass_gives_the_same_gradients():
    loss = (ours := pair()[0])(**padded()).logits.square().mean()
    weights = list(ours.model.layers[0].parameters())
    assert identical(*(torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2)))


def test_a_call_that_fills_a_cache_has_stocks_gradients():
    ours, stock = pair()
    tiny.assert_same(*(step(model, padded() | {"use_cache": True})[0] for model in (ours, stock)))
    assert not any(reason.startswith(block.BY_PARTS) for reason in reasons(ours))


BESIDE_FLA = """
import sys, types
def needs_a_gpu(*args, **kwargs):
    raise RuntimeError("FLA was called")
sys.modules["fla"] = fla = types.ModuleType("fla")
fla.ops = types.SimpleNamespace(gated_delta_rule=types.SimpleNamespace(chunk_gated_delta_rule=needs_a_gpu))
import tilewright as tw
from tests.hf import sweep
model = tw.hf.enable(sweep.build("qwen3_5_text"))
with tw.backend("reference"):
    sweep.step(model, sweep.batches()["plain"])
    print({row.reason for row in tw.hf.explain(model) if row.part == "whole layer"})
"""


@pytest.mark.slow
def test_it_is_a_block_where_fla_is_installed_too():
    done = run_python("-c", BESIDE_FLA)
    assert done.stdout == "{''}\n", done.stdout + done.stderr[-2000:]
