import importlib
import json
import sys

import pytest

from tests.support.process import ROOT, run_python

TEXT = "Déjà vu: a naïve café’s “menu” costs €5.\nAnd a second line.\n"  # noqa: RUF001


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("train")


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("options", [[], ["--experts", 8, "--sparse", "bigbird"]], ids=["dense", "sparse-experts"])
def test_the_loss_curve_follows_stock_pytorchs(tmp_path, options):
    curves = []
    for kernels in ("tilewright", "torch"):
        done = run_python(
            "examples/train.py", "--steps", 20, "--kernels", kernels, "--json", tmp_path / "run.json", *options
        )
        assert done.returncode == 0, done.stderr
        assert "peak memory" in done.stdout and "Sample:" in done.stdout
        result = json.loads((tmp_path / "run.json").read_text())
        assert len(result["losses"]) == 20 and result["tokens_per_second"] > 0
        curves.append(result["losses"])
    assert curves[0] == pytest.approx(curves[1], rel=0.01)
    assert curves[0][-1] < 0.6 * curves[0][0]


@pytest.mark.xdist_group("ranks")
def test_torchrun_follows_one_process(tmp_path):
    """On the CPU, with FSDP2 and both kinds of parallelism at once."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    curves = []
    for before, after in (([], []), (launcher, ["--context-parallel", 2, "--expert-parallel", 2])):
        options = ["--steps", 6, "--experts", 8, "--json", tmp_path / "run.json", *after]
        done = run_python(*before, "examples/train.py", *options, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Sample:") == 1 and "Warning" not in done.stderr
        curves.append(json.loads((tmp_path / "run.json").read_text())["losses"])
    assert curves[1] == pytest.approx(curves[0], rel=2e-4)  # each rank has a balance loss of its own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--context-parallel 3", "needs a multiple of 3 processes, not 4"),
        ("--expert-parallel 2", "needs --experts to be a multiple of 2"),
        ("--expert-parallel 4 --experts 6", "needs --experts to be a multiple of 4"),
        ("--context-parallel 2 --sparse bigbird", "cannot split block-sparse"),
        ("--context-parallel 2 --kernels torch", "needs tilewright's kernels"),
    ],
)
def test_parallelism_that_does_not_fit_gets_one_line(train, monkeypatch, options, message):
    monkeypatch.setattr(train.parallel, "process_count", lambda: 4)
    monkeypatch.setattr(sys, "argv", ["train.py", *options.split()])
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        train.main()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_encoding_and_line_ending_gives_the_same_tokens(train, tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert bytes(train.load_tokens(tmp_path / "text", 8).tolist()) == TEXT.encode()


def test_an_unknown_encoding_loses_no_distinction(train, tmp_path):
    raw = "日本語のテキストです。".encode("shift-jis")
    (tmp_path / "text").write_bytes(raw)
    assert train.read_text(tmp_path / "text").encode("latin-1") == raw


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (b"abc", "too short: it has 3 bytes"),
    ],
)
def test_a_bad_data_file_gets_one_line(train, tmp_path, monkeypatch, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["train.py", "--data", str(tmp_path / "text")])
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        train.main()
