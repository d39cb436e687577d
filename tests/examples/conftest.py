import importlib
import sys

import pytest

from tests.support.process import ROOT


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example, whose `run` then works in a folder that has a tiny model saved as "model"."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests.hf.tiny import VOCABULARY, build, transformers

    words = Tokenizer(models.WordLevel({chr(32 + i): i for i in range(VOCABULARY)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(tmp_path / "model")
    build("qwen3_moe", max_position_embeddings=64).save_pretrained(tmp_path / "model")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def load(name, *always):
        module = importlib.import_module(name)

        def run(options):
            monkeypatch.setattr(sys, "argv", [f"{name}.py", "--model", "model", *always, *options.split()])
            module.main()

        run.module = module
        return run

    return load
