"""Fine-tune a Transformers language model on a text file, with its documents packed into full rows.

Blank lines separate the documents. Their positions restart at 0, which is all that tilewright needs to keep them apart.
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
from options import at_least
from pretrained import add_options, check_finite, check_output, load, transformers
from text import read_text

import tilewright as tw

IGNORED = -100  # as a label


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="text to train on (default: Python's language reference)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of that text, such as cp1250 (default: detected)")
    parser.add_argument("--steps", type=at_least(1), metavar="N", help="default: one pass over the text; 10 on a CPU")
    parser.add_argument("--length", type=at_least(2), metavar="N", help="tokens in a row (default: 2048; 256 on a CPU)")
    parser.add_argument("--batch", type=at_least(1), default=1, metavar="N", help="rows in a step on each device")
    parser.add_argument("--lora", type=at_least(1), metavar="RANK", help="train and save only adapters of this rank")
    parser.add_argument("--4bit", dest="four_bit", action="store_true", help="with --lora: freeze the weights in NF4")
    parser.add_argument("--learning-rate", type=float, default=5e-5, metavar="RATE")
    arguments = parser.parse_args()
    if arguments.four_bit and not arguments.lora:
        parser.error("--4bit needs --lora RANK, because weights in 4 bits cannot be trained themselves")
    return arguments


def pack(documents: list[list[int]], length: int) -> list[dict[str, list[int]]]:
    """Rows of exactly `length`. A document that does not fit goes on in the next row; only the last row is padded."""
    tokens, positions = [], []
    for document in documents:
        for i, token in enumerate(document):
            positions.append(positions[-1] + 1 if i and len(tokens) % length else 0)
            tokens.append(token)
    # Nothing in its own document comes before a first token, so it is not predicted.
    labels = [token if position else IGNORED for token, position in zip(tokens, positions, strict=True)]
    spare = -len(tokens) % length
    columns = {"input_ids": tokens + [0] * spare, "position_ids": positions + list(range(spare))}
    columns["labels"] = labels + [IGNORED] * spare
    rows = [{name: x[i : i + length] for name, x in columns.items()} for i in range(0, len(tokens), length)]
    return [row for row in rows if max(row["labels"]) != IGNORED]


def main() -> None:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    paragraphs = [
        text.strip("\n") for text in re.split(r"\n\s*\n", read_text(arguments.data, arguments.encoding)) if text.strip()
    ]
    if arguments.output:
        check_output(arguments.output)
    torch.manual_seed(arguments.seed)
    model, tokenizer = load(arguments.model, arguments.lora, arguments.four_bit)
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**28
    length = arguments.length or min(2048 if on_gpu else 256, longest)
    if length > longest:
        raise SystemExit(f"error: --length is {length}, but {arguments.model} has only {longest} positions")
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    rows = pack([ids + end for ids in tokenizer(paragraphs, verbose=False)["input_ids"]], length)
    if not rows:
        raise SystemExit(f"error: {arguments.data} is too short: no document in it has two tokens")
    print(f"{len(paragraphs):,} documents in {len(rows):,} rows of {length:,} tokens")
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            output_dir=scratch,
            max_steps=arguments.steps or (-1 if on_gpu else 10),
            num_train_epochs=1,
            per_device_train_batch_size=arguments.batch,
            learning_rate=arguments.learning_rate,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            seed=arguments.seed,
        )
        trainer = transformers.Trainer(model, settings, transformers.default_data_collator, rows)
        if trainer.is_world_process_zero():
            print(tw.hf.explain(model))
        trainer.train()
        check_finite(model)
        if arguments.output:
            trainer.save_model(str(arguments.output))
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        if arguments.output:
            tokenizer.save_pretrained(arguments.output)
        print(f"Saved in {arguments.output}" if arguments.output else "Not saved: pass --output FOLDER to keep it")


if __name__ == "__main__":
    main()
