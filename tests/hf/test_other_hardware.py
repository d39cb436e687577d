"""An enabled model on a GPU without tuned kernels, and where a framework splits its sequences among ranks."""

import sys
import types
from unittest import mock

import peft
import pytest
import torch
import transformers

import tilewright as tw
from tests.hf import tiny
from tests.hf.test_blocks import nodes
from tests.hf.test_models import packed
from tests.support import DEVICE
from tests.support.calls import Recorder
from tilewright.core import backends
from tilewright.hf import untuned
from tilewright.runtime import target

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(("arch", "expected"), [(75, True), (80, False), (90, False), (100, True), (120, False)])
def test_which_gpus_have_no_tuned_kernels(arch, expected, monkeypatch):
    gpu = target.Target(torch.device("cuda", 0), f"sm_{arch}", arch, 100, 2**17)
    for module in (untuned, backends.targets):
        monkeypatch.setattr(module, "target_of", lambda device: gpu)
    assert untuned.is_untuned(gpu.device) == expected
    with tw.backend("portable"):
        assert not untuned.is_untuned(gpu.device)


def operations(ours, inputs, real=...):
    with mock.patch.object(untuned, "is_untuned", lambda device: True), Recorder() as recorder:
        found, report = tiny.run(ours, inputs, real), tw.hf.explain(ours)
    return found, {operation.__name__.partition(".")[0] for operation, _ in recorder.calls}, report


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "modernbert"])
def test_there_pytorch_keeps_attention_and_the_experts(family, padding):
    (ours, eager), (inputs, real) = tiny.pair(family), tiny.batch(family, padding)
    found, ran, report = operations(ours, inputs, real)
    tiny.assert_same(found, tiny.run(eager, inputs, real))
    assert "rope" in ran and not ran & {"attention", "moe"}
    assert all("no tuned kernels" in row.reason for row in report if row.part in ("attention", "experts"))


def test_there_packed_documents_still_stay_apart():
    ours, inputs = tiny.pair("llama")[0], packed("positions")
    found, ran, _ = operations(ours, inputs)
    tiny.assert_same(found, tiny.run(ours, inputs))
    assert "attention" in ran


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_frameworks_sequence_parallelism_is_refused(ranks, monkeypatch):
    def _ulysses_flash_attention_forward():
        pass

    ours, verl = tiny.pair("llama")[0], types.SimpleNamespace(get_ulysses_sequence_parallel_world_size=lambda: ranks)
    monkeypatch.setattr(
        "transformers.integrations.flash_attention._flash_attention_forward", _ulysses_flash_attention_forward
    )
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setitem(sys.modules, "verl.utils.ulysses", verl)
    if ranks == 1:
        assert ours(tiny.tokens()).logits.isfinite().all()
    else:
        with pytest.raises(ValueError, match="splits each sequence among the ranks"):
            ours(tiny.tokens())


@pytest.fixture
def on_an_a100(monkeypatch):
    monkeypatch.setattr("tilewright.hf.parts.linear._is_here", lambda backend, device: backend == "ampere")
    with tw.backend("portable"), mock.patch("tilewright.core.backends.forced_backend", str):
        yield


def wide_model(has_adapters):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": tiny.VOCABULARY}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).train()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if has_adapters else model


@pytest.mark.parametrize("has_adapters", [True, False])
def test_on_an_a100_layers_are_blocks_where_they_have_adapters(has_adapters, on_an_a100):
    logits = tw.hf.enable(wide_model(has_adapters))(tiny.tokens(1)).logits
    assert ("DecoderBlockBackward" in nodes(logits)) == has_adapters


@torch.no_grad()
def test_there_a_disabled_adapter_still_gives_the_bits_of_a_new_one(on_an_a100):
    new = (model := tw.hf.enable(wide_model(True)))(tiny.tokens(1)).logits
    with model.disable_adapter():
        assert torch.equal(model(tiny.tokens(1)).logits, new)


@torch.no_grad()
def test_and_so_does_a_trainers_separate_reference(on_an_a100, tmp_path):
    from tests.hf.test_trainers import trainer_of

    models = wide_model(True), wide_model(False)
    tw.hf.enable(trainer_of("DPO", tmp_path, models[0], {"ref_model": models[1]}))
    assert torch.equal(*(model.train()(tiny.tokens(1)).logits for model in models))
