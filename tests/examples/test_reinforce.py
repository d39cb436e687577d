import re

import pytest
import torch

import tilewright as tw
from tests.hf.tiny import build, tokens, transformers


@pytest.fixture
def reinforce(example):
    return example("reinforce")


def test_the_reward_rises_and_the_model_is_saved(reinforce, capsys):
    transformers.AutoModelForCausalLM.from_config(build("llama").config).save_pretrained("model")  # one that explores
    reinforce("--steps 16 --group 32 --learning-rate 1e-2 --output tuned")
    first, last = map(float, re.search(r"Reward (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert first < 0.3 and last > 0.45
    assert transformers.AutoModelForCausalLM.from_pretrained("tuned").config._attn_implementation == "sdpa"


def test_padding_on_either_side_changes_no_log_probability(reinforce):
    model, ids = build("llama"), tokens(1, 10)
    expected = model(ids[:, 2:8]).logits.log_softmax(2)[0, 2:5].gather(1, ids[0, 5:8, None])[:, 0]
    real = torch.tensor([[False] * 2 + [True] * 6 + [False] * 2], device=ids.device)
    found = reinforce.module.log_probs(tw.hf.enable(model), ids, real, 5)
    torch.testing.assert_close(found[0], torch.nn.functional.pad(expected, (0, 2)), rtol=1e-4, atol=1e-4)


def test_the_rule(reinforce):
    answers = [("3 + 4 = 7.", True), ("7 or 17", True), ("It is 7, as", False), ("", False)]
    assert [reinforce.module.reward(*answer, 7) for answer in answers] == [1, 0.5, 0.5, 0]


def test_a_model_that_scales_its_logits_gets_one_line(reinforce):
    build("granite", logits_scaling=8.0).save_pretrained("model")
    with pytest.raises(SystemExit, match=r"^error: model scales or caps its logits"):
        reinforce("")
