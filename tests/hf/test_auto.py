"""`tilewright.hf.auto` changes a whole process, so each test has its own."""

import pytest

from tests.hf.tiny import build
from tests.support.process import run_python
from tilewright.hf import environment

BUILDS = """
import sys, tempfile, warnings
import transformers as tf
{first}
def backend(model): return model.config._attn_implementation
loaded = tf.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(backend(loaded), backend(tf.AutoModel.from_config(loaded.config)), backend(type(loaded)(loaded.config)))
with warnings.catch_warnings(record=True, action="always") as caught:
    print(*(backend(tf.BloomModel(tf.BloomConfig(vocab_size=8, hidden_size=8))) for _ in range(2)))
print(sum("leaves a model as it is" in str(x.message) for x in caught))
rows = [dict.fromkeys(("input_ids", "labels"), [3, 4, 5])] * 2
settings = tf.TrainingArguments(tempfile.mkdtemp(), max_steps=1, use_cpu=True, report_to="none", save_strategy="no")
(trainer := tf.Trainer(loaded, settings, train_dataset=rows)).remove_callback(tf.ProgressCallback)
trainer.train()
import tilewright as tw
print(*(row.runs_on for row in tw.hf.explain(trainer) if row.part == "output layer with loss"))
"""
LAUNCHER = "import subprocess, sys; sys.exit(subprocess.run([sys.executable, *sys.argv[1:]]).returncode)"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["import", "launcher"])
def test_every_model_and_trainer_is_enabled_and_a_refused_one_warns_once(way, tmp_path):
    build("llama").save_pretrained(tmp_path)
    (script := tmp_path / "script.py").write_text(BUILDS.format(first="import tilewright.hf.auto" * (way == "import")))
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    runner = ["-m", "tilewright.hf.auto", tmp_path / "launcher.py"] * (way == "launcher")
    done = run_python(*runner, script, tmp_path, TILEWRIGHT_ENABLE="packing=false, fp8=0")
    *words, last = done.stdout.split()
    assert [*words[:6], last] == [*["tilewright_without_packing"] * 3, "eager", "eager", "1", "tilewright"], done.stderr


@pytest.mark.slow
def test_the_runner_passes_on_arguments_and_the_exit_code_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.mark = 'kept'")
    (tmp_path / "program.py").write_text(
        "import sys; print(sys.mark, 'torch' in sys.modules, *sys.argv[1:]); sys.exit(3)"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        done = run_python("-m", "tilewright.hf.auto", "-m", "program", "--help", "two words")
    assert (done.stdout, done.returncode) == ("kept False --help two words\n", 3), done.stderr


@pytest.mark.parametrize("text", ["logit=false", "fp8", "fp8=maybe"])
def test_a_bad_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ENABLE", text)
    with pytest.raises(ValueError, match=f"TILEWRIGHT_ENABLE takes .* got '{text}'"):
        environment.settings()
