import re

import pytest
import torch

from tests.hf.tiny import transformers

TEXT = "a b c d e f g\n\n\nh i j\n \nk l m n o p q r s t u v w\n" * 4


@pytest.fixture
def finetune(example, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return example("finetune", "--data", "text")


def test_it_learns_and_saves_a_model_that_loads_without_tilewright(finetune, capsys):
    finetune("--steps 12 --length 16 --batch 2 --learning-rate 1e-2 --output tuned")
    first, last = map(float, re.search(r"Loss (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert last < first / 2
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("model", "tuned"))
    assert after.config._attn_implementation == "sdpa" and not torch.equal(before.lm_head.weight, after.lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained("tuned").eos_token == "$"


@pytest.mark.parametrize("more", ["", "--4bit"])
def test_with_lora_it_saves_an_adapter_that_plain_peft_loads(finetune, capsys, more):
    peft, _ = pytest.importorskip("peft"), more and pytest.importorskip("bitsandbytes")
    finetune(f"--steps 12 --length 16 --batch 2 --learning-rate 1e-2 --lora 4 --output adapter {more}")
    first, last = map(float, re.search(r"Loss (\S+) -> (\S+)", capsys.readouterr().out).groups())
    tuned = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), "adapter")
    assert last < first and all(x.any() for name, x in tuned.named_parameters() if "lora_B" in name)


def test_packing_predicts_across_no_boundary(finetune):
    assert finetune.module.pack([[1, 2, 3], [4, 5, 6], [7]], 5) == [
        {"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 2, 0, 1], "labels": [-100, 2, 3, -100, 5]},
    ]
    assert finetune.module.pack([[1, 2, 3], [4, 5, 6, 7]], 5)[1] == (
        {"input_ids": [6, 7, 0, 0, 0], "position_ids": [0, 1, 0, 1, 2], "labels": [-100, 7, -100, -100, -100]}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data missing", "cannot read missing"),
        ("--model ./missing", "no such folder"),
        ("--output model", "model is not empty"),
        ("--output text/tuned", "cannot write text/tuned"),
        ("--length 65", "only 64 positions"),
    ],
)
def test_bad_options_get_one_line(finetune, options, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        finetune(options)


def test_a_run_that_has_diverged_is_not_saved(finetune, tmp_path):
    with pytest.raises(SystemExit, match="has diverged"):
        finetune("--steps 4 --length 16 --learning-rate 1e30 --output diverged")
    assert not any((tmp_path / "diverged").iterdir())
