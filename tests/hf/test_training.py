"""An enabled model under the trainers that people use, and on real weights."""

import copy
import pydoc_data.topics

import pytest
import torch

import tilewright as tw
from tests.hf.test_layers import labels
from tests.hf.test_models import families_reached
from tests.hf.test_real_weights import smollm2
from tests.hf.tiny import build, tokens, transformers
from tests.support import DEVICE


def logged_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_with_gradient_accumulation_and_checkpointing(tmp_path):
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens().tolist(), labels().tolist(), strict=True)] * 4
    settings = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=DEVICE.type == "cpu",
    )
    ours, stock = (
        transformers.Trainer(model, settings, transformers.default_data_collator, rows, rows[:2])
        for model in (tw.hf.enable(build("qwen3"), logits=False), build("qwen3"))
    )
    with families_reached() as reached:
        found = logged_losses(ours)
    assert {"loss", "rowwise", "mlp"} <= reached
    assert len(found) == 4 and found == pytest.approx(logged_losses(stock), rel=1e-3)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.timeout(1200)
def test_smollm2_follows_the_stock_loss_curve():
    stock, tokenizer = smollm2()
    on_gpu = DEVICE.type == "cuda"
    steps, length = (60, 1024) if on_gpu else (16, 128)
    text = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    rows = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][0, : steps * length].view(steps, 1, length)

    def curve(model):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), []
        for row in [*rows.to(DEVICE), rows[0].to(DEVICE)]:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=on_gpu):
                losses.append(model(row, labels=row).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).tolist()

    found = curve(tw.hf.enable(copy.deepcopy(stock), logits=False))
    assert found == pytest.approx(curve(stock), rel=3e-2 if on_gpu else 1e-3)
    assert found[-1] < 0.9 * found[0]  # the first row again
