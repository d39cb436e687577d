from pydoc_data.topics import topics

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


def losses_with_adapters(fp8, steps=200, length=256, unseen=16):
    """On unseen rows of Python's language reference, before and after training on one other row in each step."""
    peft, (model, tokenizer) = pytest.importorskip("peft"), smollm2()
    torch.manual_seed(0)
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"], device=DEVICE)
    rows = tokens[: (steps + unseen) * length].view(steps + unseen, 1, length)[torch.randperm(steps + unseen)]
    model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model = tw.hf.enable(model.train(), logits=False, fp8=True) if fp8 else model.train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 3e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)

    @torch.no_grad()
    def unseen_loss():
        return model(rows[steps:, 0], labels=rows[steps:, 0], use_cache=False).loss.item()

    before = unseen_loss()
    for row in rows[:steps]:
        model(row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return before, unseen_loss()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.downloads
def test_adapters_beside_fp8_reach_the_stock_models_loss():
    (before, after), (_, in_fp8) = map(losses_with_adapters, (False, True))
    assert after < 0.95 * before and in_fp8 == pytest.approx(after, rel=0.01)
