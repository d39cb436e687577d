"""A prefix that several rows have in common is computed once, and no result or gradient can tell."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.hf import sweep, tiny
from tests.support import DEVICE, slow
from tilewright.hf import compaction, marks
from tilewright.hf.parts import body

pytestmark = pytest.mark.oldest
BATCHES = {  # A letter is a token, and a dot is padding. Each has the number of tokens that differ.
    "one prompt": (("abcdefghijkl", "abcdefghmnop", "abcdefghqrst"), 20),
    "nested, and twice the same": (
        ("abcdefghijkl", "zyxwvutsrqpo", "abcdefmnopqr", "abcstuvwxyzz", "abcdefghijkl"),
        39,
    ),
    "right": (("abcdefghij..", "abcdefghmnop", "abcdefgh...."), 20),
    "left": (("..abcdefghij", "..abcdefghmn", "....abcdefgh"), 24),
    "middle": (("abc..defghij", "abc..defghmn", "..abcdefgh.."), 26),
}


@pytest.fixture(autouse=True)
def exact_counts(monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", 1)


def batch(rows):
    tokens = torch.tensor([[max(ord(x) - 90, 0) for x in row] for row in rows], device=DEVICE)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def pair(family="qwen3", logits=True, **changes):
    """The other computes the whole batch. Padding's values are our own, as everywhere."""
    whole = tw.hf.enable(tiny.build(family, use_cache=False, **changes).train(), logits=logits)
    return tw.hf.enable(copy.deepcopy(whole), logits=logits, share_prefixes=True), whole


def step(model, inputs, result="logits"):
    """Also gives the number of tokens that were computed."""
    with mock.patch.object(body.Body, "_marking", autospec=True, side_effect=body.Body._marking) as base:
        found = tiny.results(model, getattr(model(**inputs), result))
    return found, base.call_args.args[3]["input_ids"].numel()


def reasons(model):
    return [row.reason for row in tw.hf.explain(model) if row.part == "shared prefixes"]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("name", BATCHES)
def test_every_logit_and_gradient_is_the_whole_batchs(family, name):
    (ours, whole), (rows, count) = pair(family), BATCHES[name]
    found, computed = step(ours, batch(rows))
    tiny.assert_same(found, step(whole, batch(rows))[0])
    assert computed == count and reasons(ours) == [""]


@pytest.mark.parametrize("rows", [("abcdefgh", "abcdefxy"), ("abcdefgh", "stuvwxyz")])
@pytest.mark.parametrize("second", [1, 30])
def test_documents_that_transformers_cuts_at_a_jump_of_the_positions_stay_apart(rows, second):
    ours, tokens = pair()[0], batch(rows)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, *range(second, second + 4)]], device=DEVICE)
    alone = ours(tokens[:, 4:], position_ids=positions[:, 4:]).logits
    torch.testing.assert_close(ours(tokens, position_ids=positions).logits[:, 4:], alone, atol=1e-4, rtol=1e-4)


def test_a_mask_that_loses_the_shared_keys_stops_it(monkeypatch):
    (ours, whole), inputs = pair(), batch(BATCHES["one prompt"][0])
    monkeypatch.setattr(body, "marked", lambda config, *rest: marks.marked(None, *rest))
    found, computed = step(ours, inputs)
    tiny.assert_same(found, step(whole, inputs)[0])
    assert computed == 36 and "knows nothing of the shared keys" in reasons(ours)[0]


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_ids_that_half_precision_cannot_tell_apart_are_not_shared(name):
    ours, whole = pair(vocab_size=512)
    tokens = torch.tensor([[1, 2, 3, 4, 256, 5], [1, 2, 3, 4, 257, 5]], device=DEVICE)
    beside = torch.ones_like(tokens) if name == "attention_mask" else torch.arange(6, device=DEVICE)[None]
    inputs = {"input_ids": tokens, name: beside.bfloat16()}
    tiny.assert_same(step(ours, inputs)[0], step(whole, inputs)[0])


@pytest.mark.parametrize("name", ["nested, and twice the same", "right", "left"])
def test_a_loss_alone_also_drops_the_padding(name):
    stock, inputs = tiny.build("qwen3", "sdpa", use_cache=False).train(), batch(BATCHES[name][0])
    inputs["labels"] = inputs["input_ids"].where(
        (inputs["input_ids"] > 0) & (torch.arange(12, device=DEVICE) > 5), -100
    )
    found, computed = step(tw.hf.enable(copy.deepcopy(stock), logits=False, share_prefixes=True), inputs, "loss")
    tiny.assert_same(found, tiny.results(stock, stock(**inputs).loss))
    assert computed < BATCHES[name][1]


@pytest.mark.parametrize(("name", "checkpointing"), [("one prompt", True), ("right", False)])
def test_in_blocks_with_adapters(name, checkpointing, kernels, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(compaction, "GRAIN", 8)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    whole = peft.get_peft_model(tiny.build("gemma2", use_cache=False, num_hidden_layers=1, head_dim=64), config).train()
    ours, inputs = tw.hf.enable(copy.deepcopy(whole.bfloat16()), share_prefixes=True), batch(BATCHES[name][0])
    if checkpointing:
        ours.gradient_checkpointing_enable()
    with tw.backend("reference"):
        truth, rounded = (
            step(tw.hf.enable(copy.deepcopy(whole).to(x)), inputs)[0] for x in (torch.float32, torch.bfloat16)
        )
    found, computed = step(ours, inputs)
    assert computed == 24 and {row.reason for row in tw.hf.explain(ours) if row.part == "whole layer"} == {""}
    assert all((found[name] - x).norm() <= 2 * (rounded[name] - x).norm() for name, x in truth.items())


def test_hidden_states_and_router_logits_keep_their_shapes_and_values():
    inputs = batch(BATCHES["right"][0]) | {"output_hidden_states": True, "output_router_logits": True}
    found, expected = (model(**inputs) for model in pair("mixtral"))
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-4, atol=1e-4)


def test_equal_tokens_at_other_positions_are_not_shared():
    inputs = batch(BATCHES["one prompt"][0])
    inputs["position_ids"] = torch.arange(12, device=DEVICE) * torch.tensor([[1], [1], [2]], device=DEVICE)
    (found, computed), (expected, _) = (step(model, inputs) for model in pair())
    tiny.assert_same(found, expected)
    assert computed == 27


@pytest.mark.parametrize("reason", ["dropout", "cache", "hooks", "token_type_ids"])
def test_what_could_tell_the_rows_apart_stops_it(reason):
    ours, inputs = pair(attention_dropout=0.1 * (reason == "dropout"))[0], batch(BATCHES["one prompt"][0])
    inputs |= {"cache": {"use_cache": True}, "token_type_ids": {"token_type_ids": inputs["input_ids"]}}.get(reason, {})
    if reason == "hooks":
        ours.model.layers[1].register_forward_hook(lambda *_: None)
    assert step(ours, inputs)[1] == 36 and reason in reasons(ours)[0]


def test_dropout_stops_it_only_in_training_whenever_explain_was_asked():
    model, inputs = pair(attention_dropout=0.1)[0], batch(BATCHES["one prompt"][0])
    model(inputs["input_ids"], use_cache=True)
    tw.hf.explain(model.eval())
    assert [step(model.train(x), inputs)[1] for x in (True, False, True)] == [36, 20, 36]


@pytest.mark.parametrize(
    ("part", "result"), [("model.layers.0", "logits"), *slow(("model.layers.0.self_attn", "loss"), ("", "loss"))]
)
def test_a_part_that_is_compiled_gives_the_same_results(part, result):
    """The whole model is compiled around a graph break, which leaves some of our frames eager."""
    torch.compiler.reset()
    (ours, whole), inputs = pair(logits=result == "logits", num_hidden_layers=1), batch(BATCHES["right"][0])
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
    ours.get_submodule(part).compile(backend="eager")
    if not part:
        ours.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    tiny.assert_same(*(tiny.results(model, getattr(model(**inputs), result)) for model in (ours, whole)))


def test_a_hybrid_says_that_it_does_not_share():
    assert "not forked" in reasons(tw.hf.enable(sweep.build("qwen3_5_text"), share_prefixes=True))[0]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1, 2, 257]), min_size=5, max_size=5), min_size=2, max_size=6))
def test_each_prefix_is_computed_exactly_once(rows):
    tokens, prefixes = torch.tensor(rows), {tuple(row[: i + 1]) for row in rows for i in range(5)}
    with mock.patch.object(compaction, "FEWEST_SHARED", 0):
        ids = tokens.numpy()
        row = compaction.compacted(ids >= 0, ids >= 0, ids[..., None], tokens.device)
    assert (tokens.numel() if row is None else row.places.numel()) == len(prefixes)
    for place, source in enumerate([] if row is None else row.places[0, row.results.sources].tolist()):
        assert rows[place // 5][: place % 5 + 1] == rows[source // 5][: source % 5 + 1]
