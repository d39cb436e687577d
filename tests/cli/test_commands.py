import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

from tests.support import DEVICE
from tests.support.process import run_python
from tilewright.cli import check
from tilewright.cli.main import app

without_gpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="describes a machine without a GPU")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@without_gpu
def test_check_without_a_gpu_says_so_and_checks_the_reference():
    done = run_python("-m", "tilewright", "check")
    assert done.returncode == 0, done.stderr
    assert "No GPU was found" in done.stdout and " passed, 0 failed" in done.stdout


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
        (["bench", "convolution"], "no case's name contains 'convolution'"),
        (["bench", "--json", "no/such/folder/results.json"], "cannot write --json"),
        (["check", "--backend", "cudnn"], "--backend must be hopper or portable"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output and len(result.output.splitlines()) == 1


@pytest.mark.gpu
def test_bench_writes_its_rows(tmp_path):
    assert run("bench", "matmul/forward/2048", "--json", tmp_path / "results.json").exit_code == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert row["error"] < 1e-2
    assert row["ratio"] == row["milliseconds"]["cuBLAS"] / row["milliseconds"]["tilewright"]
