import json

import pytest

import tilewright as tw
from tests.cli.test_commands import run
from tests.hf import sweep, tiny


@pytest.fixture
def folder(tmp_path):
    tiny.build("qwen3", num_hidden_layers=3).config.save_pretrained(path := tmp_path / "[red]a $model$")
    return path


@pytest.mark.parametrize("options", [[], ["--lora", 2, "--checkpointing", "--fp8"]])
def test_it_needs_only_a_configuration_and_reports_everything(folder, options, tmp_path):
    files = "--json", tmp_path / "found.json", "--plot", tmp_path / "found.svg"
    done = run("compare", folder, "--layers", 2, "--length", 16, "--steps", 1, *options, *files)
    assert done.exit_code == 0, done.output
    assert "[red]a" in done.output and "2 layers" in done.output and "why not tilewright" in done.output
    found = json.loads(files[1].read_text())
    assert found["agree"] and found["stock"]["step_ms"] > 0 < found["tilewright"]["first_step_s"]
    assert 0 < found["gradients_difference"]["found"] < found["gradients_difference"]["allowed"] <= 0.3
    assert files[3].stat().st_size


@pytest.mark.parametrize(("family", "most"), [("gpt2", 24), ("roberta", 23), ("opt", 24), ("albert", 24)])
def test_a_row_is_no_longer_than_a_table_of_positions(family, most, tmp_path):
    """ALBERT also has no checkpointing."""
    config = tiny.transformers.AutoConfig.for_model(family)
    settings = sweep.shrunk(config) | {"max_position_embeddings": 24, "is_decoder": False}
    settings["activation_function"] = "gelu"  # In so small a model, one ReLU that flips moves the gradients by 2%.
    tiny.transformers.AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    done = run("compare", tmp_path, "--layers", 1, "--steps", 1)
    assert done.exit_code == 0 and f"2 x {most} tokens" in done.output, done.output
    done = run("compare", tmp_path, "--length", most + 1)
    assert done.exit_code == 2 and f"only {most} tokens" in done.output


def test_another_kind_of_model_is_refused(tmp_path):
    tiny.transformers.ViTConfig().save_pretrained(tmp_path)
    done = run("compare", tmp_path)
    assert done.exit_code == 2 and "neither a causal nor a masked" in done.output


def test_it_fails_if_the_results_differ(folder, monkeypatch):
    def faulty(model, **options):
        model.model.layers[0].register_forward_hook(lambda module, x, y: 1.2 * y)
        return model

    monkeypatch.setattr(tw.hf, "enable", faulty)
    done = run("compare", folder, "--length", 16, "--steps", 1)
    assert done.exit_code == 1 and "differ by more than rounding" in done.output


@pytest.mark.parametrize(
    ("options", "message"), [(["--layers", 9], "it has only 3"), (["--plot", "a.b"], "must end in")]
)
def test_a_bad_option_is_named_before_the_work(folder, options, message):
    done = run("compare", folder, *options)
    assert done.exit_code == 2 and message in done.output
