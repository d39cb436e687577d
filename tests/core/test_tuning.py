import json
import os
import warnings
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.core import backends, tuning
from tilewright.runtime.target import target_of

pytest.importorskip("triton")

GPU = target_of(DEVICE).name
KEY = "gemm/portable/16-bit/nn"
TABLE = json.loads((Path(__file__).parents[1] / "release/56c9e54/tuning-table.json").read_text()) | {"gpu": GPU}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "nothing")
    (tmp_path / "cache").mkdir()
    backends.warn_once.cache_clear()
    tuning.reload()
    yield tuning.user_table(GPU)
    tuning.reload()


def chosen_tile(rows=4096):
    with tw.backend("portable"):
        return tw.explain(tw.matmul, randn(rows, 64), randn(64, 4096)).config["tile"]


def test_later_calls_use_a_saved_table(path):
    assert chosen_tile() == (128, 128, 64)
    assert tuning.save(GPU, TABLE["entries"]) == path
    assert chosen_tile() == (64, 128, 64)
    assert list(path.parent.iterdir()) == [path]


def test_a_table_changes_no_bit_of_a_linear_layer():
    x, weight = randn(130, 200), randn(200, 136).T
    with tw.backend("portable"):
        before = tw.linear(x, weight)
        tuning.save(GPU, TABLE["entries"])
        assert torch.equal(tw.linear(x, weight), before)


def test_a_failed_save_keeps_the_old_table(path, monkeypatch):
    tuning.save(GPU, TABLE["entries"])
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tuning.save(GPU, {})
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def with_record(**changes):
    return json.dumps(TABLE | {"entries": {KEY: [TABLE["entries"][KEY][0] | changes]}}).encode()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\x00",
        b"[1, 2]",
        json.dumps(TABLE).encode()[:-20],
        json.dumps(TABLE | {"version": 99}).encode(),
        json.dumps(TABLE | {"gpu": "another GPU"}).encode(),
        json.dumps(TABLE | {"entries": {KEY: [{"rows": 64}]}}).encode(),
        with_record(rows=48),
        with_record(band=0),
        with_record(tflops=10**400),
        with_record(tflops=float("nan")),
        with_record(columns="128"),
        None,
    ],
)
def test_a_bad_table_gives_one_warning_and_the_built_in_rules(path, content):
    path.mkdir() if content is None else path.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [chosen_tile(4096), chosen_tile(8192)] == [(128, 128, 64)] * 2
    assert [str(path) in str(warning.message) for warning in caught] == [True]


def test_the_shipped_tables_are_valid(monkeypatch):
    monkeypatch.undo()
    paths = list(tuning.SHIPPED.glob("*.json"))
    assert paths
    for path in paths:
        gpu = json.loads(path.read_text())["gpu"]
        assert tuning.look_up(gpu, "gemm/hopper/16-bit/nt", dict)
