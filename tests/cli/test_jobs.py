"""The benchmark's training steps, on tiny models."""

import multiprocessing
import sys

import pytest

from tilewright.cli.bench import models
from tilewright.cli.bench.contest import LARGEST_ERROR, relative_error

STAND_IN = """
import peft, transformers

class FastLanguageModel:
    def from_pretrained(folder, max_seq_length, dtype, load_in_4bit, use_gradient_checkpointing):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="auto")
        return model, transformers.AutoTokenizer.from_pretrained(folder)

    def get_peft_model(model, use_gradient_checkpointing, **settings):
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    def for_training(model, use_gradient_checkpointing):
        model.train()
"""


def tiny(row):
    job = models.JOBS[row]
    pytest.importorskip("bitsandbytes" if job.four_bit else "peft" if job.rank else "transformers")
    more = {name: min(size, 16) if type(size) is int else size for name, size in job.shape.more.items()}
    layers = 4 if row == "job/hybrid" else 2  # Its fourth layer is the first with attention.
    shape = models.Shape(job.shape.family, layers, 64, 4, 2, 16, 64, more | {"pad_token_id": 0})
    return job._replace(shape=shape, rows=2, documents=(29, 10, 3)[: len(job.documents)], layers=layers)


@pytest.mark.parametrize("row", [x for x in models.JOBS if not x.endswith(("8b", "0.6b"))])
def test_the_model_rows_train_the_same_model_both_ways(row):
    contest = models.training_step(job := tiny(row))
    assert contest.ours()().item() == pytest.approx(contest.peers[job.stock]()().item(), abs=0.01)
    assert len(contest.checked()()) == 1 + ("num_experts_per_tok" in job.shape.more)
    assert relative_error(contest.checked) <= LARGEST_ERROR


def test_without_unsloth_it_counts_as_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "unsloth", None)
    with pytest.raises(ModuleNotFoundError):
        models.training_step(tiny("job/lora")).peers["Unsloth"]()


@pytest.mark.slow
def test_unsloth_trains_in_a_process_that_ends_with_its_row(tmp_path, monkeypatch):
    (tmp_path / "unsloth.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    others, contest = set(multiprocessing.active_children()), models.training_step(tiny("job/lora"))
    assert contest.peers["Unsloth"]()().item() == pytest.approx(contest.ours()().item(), abs=0.2)
    assert "unsloth" not in sys.modules
    (process,) = set(multiprocessing.active_children()) - others
    contest.close()
    assert not process.is_alive()
