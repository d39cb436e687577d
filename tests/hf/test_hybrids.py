"""Hybrid models on our recurrences and convolutions, which serve where a backend is forced."""

import copy
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.hf import sweep
from tests.hf.test_packing import alone, batch, hybrid
from tests.hf.tiny import assert_same, results, run, transformers
from tests.support import DEVICE, slow
from tests.support.calls import Recorder
from tilewright.hf.source import hands_on_its_keywords

pytestmark = pytest.mark.oldest
FEW = ["qwen3_5_text", "kimi_linear", "bamba", "lfm2_moe"]
OTHERS = "qwen3_next qwen3_5_moe_text olmo_hybrid lara_mini bailing_hybrid nemotron_h granitemoehybrid falcon_h1"
OTHERS += " zamba2 qwen4_text"
# In Transformers 5.17, Mamba-2's own model drops what marks packed documents, and so needs `attention=False`.
PURE = ["mamba2"] if hands_on_its_keywords(transformers.Mamba2ForCausalLM.forward) else []
EVERY = [*FEW, *slow(*PURE, *(x for x in OTHERS.split() if x in transformers.CONFIG_MAPPING))]


@pytest.fixture(autouse=True)
def forced():
    with tw.backend("portable" if DEVICE.type == "cuda" else "reference"):
        yield


def rows_of(model, part):
    return {(row.runs_on, row.reason) for row in tw.hf.explain(model) if row.part == part}


@pytest.mark.parametrize("family", EVERY)
def test_a_padded_step_and_generation_equal_stocks(family):
    ours, stock = hybrid(family)
    given = {name: x.to(DEVICE) for name, x in sweep.batches()["padded"].items() if name != "labels"}
    real = given["attention_mask"].bool()
    with Recorder() as recorder:
        found = results(ours, ours(**given).logits[real])
    assert_same(found, results(stock, stock(**given).logits[real]))
    ran = {operation.__name__.partition(".")[0] for operation, _ in recorder.calls}
    assert "causal_conv_backward" in ran and ("recurrence_backward" in ran) == (family != "lfm2_moe")
    assert {x for x, _ in rows_of(ours, "recurrence or convolution") | rows_of(ours, "gated norm")} == {"tilewright"}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with Recorder() as recorder:
        mine, theirs = (x.eval().generate(given["input_ids"][:, :6], **options).logits for x in (ours, stock))
    torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-3)
    lengths = {args[0].shape[1] for operation, args in recorder.calls if operation.__name__.startswith("recurrence.")}
    assert lengths == (set() if family == "lfm2_moe" else {6, 1})


@pytest.mark.parametrize("family", [*FEW, "jamba", *slow(*PURE)])
def test_packed_documents_equal_each_on_its_own_also_when_checkpointed(family):
    ours, stock = hybrid(family)
    ours.gradient_checkpointing_enable()
    assert_same(results(ours, ours(**batch("offsets")).logits.flatten(0, 1)), results(stock, alone(stock)))


def test_a_packed_row_is_one_call_without_padding():
    ours, counts = hybrid("qwen3_5_text")[0], []
    for given in (batch(), {"input_ids": batch()["input_ids"], "use_cache": False}):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            ours(**given)
        counts.append(counter.get_flop_counts()["Global"][torch.ops.tilewright.recurrence])
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("layers", [True, False])
def test_trls_packing_of_a_single_document(layers):
    ours, stock = hybrid("qwen3_5_text")
    tokens, offsets = batch()["input_ids"][:1, :20], torch.tensor([0, 20], dtype=torch.int32, device=DEVICE)
    marks = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "seq_idx": 0 * tokens.int(), "use_cache": False}
    found = tw.hf.enable(ours, layers=layers)(tokens, **marks).logits
    torch.testing.assert_close(found, stock(tokens).logits, rtol=1e-3, atol=1e-3)


def test_a_users_recurrence_is_not_replaced(monkeypatch):
    ours, stock = hybrid("qwen3_5_text")
    source = sys.modules[type(stock).__module__]
    theirs, tokens = source.torch_chunk_gated_delta_rule, batch()["input_ids"][:, :12]
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", lambda q, k, v, **more: theirs(k, q, v, **more))
    torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits, rtol=1e-3, atol=1e-3)
    assert all("not Transformers'" in reason for _, reason in rows_of(ours, "recurrence or convolution"))


@pytest.mark.parametrize("family", slow("nemotron_h", "falcon_h1"))
@pytest.mark.parametrize("changes", [{}, {"mamba_norm_before_gate": False}])
def test_mambas_norm_in_groups(family, changes):
    stock = sweep.build(family, n_groups=2, mamba_n_groups=2, mamba_rms_norm=True, **changes).to(DEVICE).train()
    ours, given = tw.hf.enable(copy.deepcopy(stock)), {"input_ids": batch()["input_ids"][:, :12]}
    assert_same(run(ours, given), run(stock, given))
    assert rows_of(ours, "gated norm") == {("tilewright", "")}


def test_a_copy_runs_the_same_and_the_gated_norm_is_ours():
    ours = hybrid("qwen3_5_text")[0]
    twin, tokens = copy.deepcopy(ours), batch()["input_ids"][:, :12]
    assert torch.equal(twin(tokens).logits, ours(tokens).logits)
    assert rows_of(twin, "gated norm") == {("tilewright", "")}
