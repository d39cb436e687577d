"""Unsloth as a peer. Importing it patches Transformers and PEFT for good, so it runs in a process of its own."""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

from tilewright.cli.bench.peers import imported
from tilewright.cli.bench.training import Job, Step, Training, built, peak

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]

_loaded: list[Step] = []  # In its process, this holds the one job's step.


class Unsloth:
    def __init__(self, job: Job, layers: int) -> None:
        self.job, self.layers = job, layers
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # It starts with its first task.

    def prepare(self) -> Step:
        if importlib.util.find_spec("unsloth") is None:
            raise ModuleNotFoundError("No module named 'unsloth'")
        with tempfile.TemporaryDirectory() as folder:
            built(self.job._replace(rank=0, four_bit=False), self.layers).save_pretrained(folder)
            _save_a_tokenizer(folder)
            torch.cuda.empty_cache()
            self._process.submit(_load, self.job, folder).result()
        return lambda: torch.tensor(self._process.submit(_step).result())

    def close(self) -> None:
        self._process.shutdown()

    def peak(self) -> int:
        return self._process.submit(_peak).result()


def _save_a_tokenizer(folder: str) -> None:
    """Unsloth loads no model without one."""
    tokenizers = importlib.import_module("tokenizers")
    by_byte = tokenizers.pre_tokenizers.ByteLevel
    special = ["<|endoftext|>", "<|im_end|>", "<|vision_pad|>"]
    vocabulary = {word: index for index, word in enumerate(special + sorted(by_byte.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = by_byte(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer = imported("transformers", "PreTrainedTokenizerFast")
    tokenizer(tokenizer_object=core, eos_token=special[1], pad_token=special[2]).save_pretrained(folder)


def _load(job: Job, folder: str) -> None:
    """Loads the model in Unsloth. It gets plain checkpointing, which is faster than its own kind that offloads."""
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_AUTO_INSTALL="0")
    os.environ["UNSLOTH_COMPILE_LOCATION"] = os.path.join(tempfile.gettempdir(), "unsloth_compiled_cache")
    with contextlib.redirect_stdout(sys.stderr):
        fast = imported("unsloth", "FastLanguageModel")
        kept = {"use_gradient_checkpointing": job.checkpointing}
        model, _ = fast.from_pretrained(
            folder, max_seq_length=sum(job.documents), dtype=job.dtype, load_in_4bit=job.four_bit, **kept
        )
        model = fast.get_peft_model(model, r=job.rank, lora_alpha=8, lora_dropout=0, target_modules=PROJECTIONS, **kept)
        fast.for_training(model, **kept)
    _loaded.append(Training(job, model, autocasts=True).stock())


def _step() -> float:
    return _loaded[0]().item()


def _peak() -> int:
    return peak(lambda: _loaded[0])
