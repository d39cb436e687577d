import pytest
import torch

import tilewright as tw
from tests.hf.tiny import transformers
from tests.support import DEVICE

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    except OSError as error:
        pytest.skip(f"cannot reach the Hub: {str(error).splitlines()[0]}")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
    return model.to(DEVICE), tokenizer


@pytest.mark.slow
@pytest.mark.downloads
@torch.no_grad()
def test_smollm2_gives_the_same_loss_and_the_same_greedy_text():
    model, tokenizer = smollm2()
    prompts = ["The capital of France is", "To multiply two matrices, take each row of the first and"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    follows_a_token = inputs["attention_mask"].cumsum(1) > 1

    def loss_and_text(model):
        loss = model(**inputs, labels=inputs["input_ids"].where(follows_a_token, -100)).loss.item()
        return loss, tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16, do_sample=False))

    loss, text = loss_and_text(model)
    assert "Paris" in text[0]
    assert loss_and_text(tw.hf.enable(model)) == (pytest.approx(loss, rel=1e-5), text)
