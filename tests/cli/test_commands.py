import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

import tilewright as tw
from tests.support import DEVICE
from tests.support.process import run_python
from tilewright.cli import check
from tilewright.cli.bench import command
from tilewright.cli.bench.contest import Result
from tilewright.cli.bench.labels import label
from tilewright.cli.main import app
from tilewright.runtime import target

without_gpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="describes a machine without a GPU")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.slow
@without_gpu
def test_check_without_a_gpu_says_so_and_checks_the_reference():
    done = run_python("-m", "tilewright", "check")
    assert done.returncode == 0, done.stderr
    assert "No GPU was found" in done.stdout and " passed, 0 failed" in done.stdout


@pytest.mark.oldest
@pytest.mark.timeout(900)
@pytest.mark.parametrize("filters", [["attention/bias-h", "matmul/split-3"], pytest.param([], marks=pytest.mark.slow)])
def test_check_passes_in_the_interpreter(filters):
    pytest.importorskip("triton")
    done = run_python("-m", "tilewright", "check", *filters, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok     portable" in done.stdout and "Warning" not in done.stderr


def test_the_version():
    assert run("--version").output == f"tilewright {tw.__version__}\n"


def test_check_reports_a_wrong_kernel(monkeypatch):
    case = check.CASES["matmul/nn"]
    wrong = dataclasses.replace(case, ours=lambda a, b: case.ours(a, b) * (1 if a.dtype == torch.float64 else 1.05))
    assert run("check", "matmul/nn").exit_code == 0
    monkeypatch.setitem(check.CASES, "matmul/nn", wrong)
    result = run("check", "matmul/nn")
    assert result.exit_code == 1
    assert "FAILED" in result.output and "out is off by" in result.output


@without_gpu
def test_bench_and_tune_without_a_gpu_say_so(tmp_path):
    result = run("bench", "moe/", "--json", tmp_path / "results.json")
    assert result.exit_code == 0 and "No GPU was found" in result.output and "moe/8-experts" in result.output
    assert json.loads((tmp_path / "results.json").read_text())["cases"] == []
    assert "nothing to tune" in run("tune").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "pooling"], "no case's name contains 'pooling'"),
        (["bench", "--json", "no/such/folder/results.json"], "cannot write --json"),
        (["bench", "--plot", "speed.txt"], "--plot must name a picture"),
        (["bench", "--plot", "no/such/folder/speed.png"], "cannot write --plot"),
        (["check", "--backend", "cudnn"], "--backend must be hopper, ampere or portable"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output and len(result.output.splitlines()) == 1


def test_bench_reports_and_draws_what_was_measured(tmp_path, monkeypatch):
    times = {"tilewright": 2.0, "slow": 8.0, "quick": 3.0}
    monkeypatch.setattr(command, "measure", lambda name, *_: Result(name, 4e11, 0.0, times, missing=["absent"]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("tilewright.cli.console.device", lambda: None)
    monkeypatch.setattr("tilewright.cli.console.target_of", lambda device: target.Target(device, "Some GPU", 90, 1, 0))
    result = run("bench", "moe/8-", "--plot", tmp_path / "speed.svg")
    assert result.exit_code == 0 and " 1.50         200  slow 50, quick 133" in result.output
    picture = (tmp_path / "speed.svg").read_text()
    assert all(text in picture for text in ("Mixture of experts", "1.50  quick", "Some GPU"))
    assert "missing, and may be faster: absent" in result.output


def test_every_row_has_its_own_label_in_words():
    labels = {label(name) for name in command.ROWS}
    assert len(labels) == len(command.ROWS) and not any("/" in text for text in labels)


@pytest.mark.gpu
def test_bench_writes_its_rows(tmp_path):
    assert run("bench", "matmul/forward/2048", "--without", "QuACK", "--json", tmp_path / "results.json").exit_code == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert row["error"] < 1e-2
    assert row["ratio"] == row["milliseconds"]["cuBLAS"] / row["milliseconds"]["tilewright"]
    assert row["missing"] == ["QuACK"] and row["host_milliseconds"]["tilewright"] > 0


@pytest.mark.parametrize(("arch", "checked"), [(80, False), (89, True)])
def test_check_leaves_out_fp8_on_a_gpu_that_has_none(monkeypatch, arch, checked):
    monkeypatch.setattr(target, "target_of", lambda device: target.Target(device, "a GPU", arch, 108, 0))
    monkeypatch.setattr(check, "_run", lambda run: [])
    monkeypatch.setattr(check, "_workers", lambda runs: 1)
    done = run("check", "linear/residual")
    assert done.exit_code == 0 and "linear/residual" in done.output and ("fp8/" in done.output) == checked
