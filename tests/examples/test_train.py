import bz2
import gzip
import importlib
import json
import lzma
import shutil
import sys
from unittest import mock

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.process import ROOT, run_python

TEXTS = {
    "cp1252": "Déjà vu : le garçon du café à côté de l’hôtel a écrit « très bon » sur le menu, qui coûte 5 €.\n"  # noqa: RUF001
    "L’été dernier, où étiez-vous ? Nous étions près de la forêt, même à Noël.\n",  # noqa: RUF001
    "cp1251": "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 2,  # noqa: RUF001
    "shift-jis": "吾輩は猫である。名前はまだ無い。\nどこで生れたかとんと見当がつかぬ。何でも薄暗い所で泣いていた。\n",
}
TEXTS |= dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"], TEXTS["cp1252"])


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("train")


@pytest.mark.slow
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(
    "options", [[], ["--experts", 8, "--sparse", "bigbird"], ["--hybrid"]], ids=["dense", "sparse-experts", "hybrid"]
)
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


def torchrun(processes):
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]


LATE_SHUTDOWN = """
import atexit, os, sys
sys.path.insert(0, "examples")
import train

atexit.register(os.abort)  # as a thread of gloo's does when it is late, which is a matter of chance
train.SAMPLE = 1
train.main()
"""


@pytest.mark.xdist_group("ranks")
@pytest.mark.slow
def test_a_finished_run_on_gloo_succeeds_whatever_happens_in_the_interpreters_shutdown(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(LATE_SHUTDOWN)
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python(*torchrun(2), script, "--steps", 1, **variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Sample:") == 1
    refused = run_python(*torchrun(2), "examples/train.py", "--resume", tmp_path / "absent", **variables)
    assert refused.returncode != 0 and "error:" in refused.stderr


@pytest.mark.xdist_group("ranks")
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_torchrun_follows_one_process_across_resumes(tmp_path):
    """On the CPU, with FSDP2 and both kinds of parallelism at once."""

    def losses(processes, *options):
        launcher = torchrun(processes) if processes > 1 else []
        command = (*launcher, "examples/train.py", "--experts", 8, "--json", tmp_path / "run.json")
        done = run_python(*command, *options, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Sample:") == 1 and "Warning" not in done.stderr
        return json.loads((tmp_path / "run.json").read_text())["losses"]

    folder = tmp_path / "run"
    losses(4, "--steps", 3, "--context-parallel", 2, "--expert-parallel", 2, "--save", folder)
    losses(2, "--steps", 6, "--expert-parallel", 2, "--resume", folder, "--save", folder)
    resumed = losses(1, "--steps", 9, "--resume", folder)
    assert resumed == pytest.approx(losses(1, "--steps", 9), rel=2e-4)  # each rank has a balance loss of its own


@pytest.fixture
def trained(train, monkeypatch, tmp_path):
    """Runs train.py in this process, on a model that is tiny on any machine, and returns the losses."""
    tiny = train.Run(train.Size(32, 1, 2, 1, 64, experts=4), 2, 32, 5, 1e-2)
    monkeypatch.setattr(train, "sized_for", lambda *_: tiny)
    monkeypatch.setattr(train, "SAMPLE", 1)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["train.py", "--json", *map(str, (tmp_path / "run.json", *options))])
        train.main()
        return json.loads((tmp_path / "run.json").read_text())["losses"]

    return run


def test_a_resumed_run_follows_the_unbroken_one(trained, tmp_path):
    trained("--steps", 5, "--save", tmp_path / "run", "--save-every", 2)
    resumed = trained("--steps", 14, "--resume", tmp_path / "run", "--save", tmp_path / "run")
    assert resumed == pytest.approx(trained("--steps", 14), rel=1e-6)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["step-14"]


def test_an_interrupted_save_keeps_the_last_good_one(trained, train, tmp_path):
    folder, digests = tmp_path / "run", train.checkpoint.digests
    trained("--steps", 3, "--save", folder)

    def interrupted(path):
        if path.name == train.checkpoint.DRAFT:
            raise KeyboardInterrupt
        return digests(path)

    with mock.patch.object(train.checkpoint, "digests", interrupted), pytest.raises(KeyboardInterrupt):
        trained("--steps", 6, "--resume", folder, "--save", folder)
    assert trained("--steps", 8, "--resume", folder, "--save", folder) == pytest.approx(trained("--steps", 8), rel=1e-6)


@pytest.mark.parametrize("spoiled", ["parameters", "moments"])
def test_a_run_that_has_diverged_keeps_the_last_good_checkpoint(trained, tmp_path, spoiled):
    trained("--steps", 3, "--save", folder := tmp_path / "run")

    def spoil(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        (weight if spoiled == "parameters" else optimizer.state[weight]["exp_avg"]).detach().fill_(float("nan"))

    with register_optimizer_step_post_hook(spoil), pytest.raises(SystemExit, match="diverged by step 4"):
        trained("--steps", 4, "--resume", folder, "--save", folder)
    assert trained("--steps", 5, "--resume", folder) == pytest.approx(trained("--steps", 5), rel=1e-6)


def test_saving_removes_nothing_of_the_users_and_nothing_before_the_new_run_is_on_disk(trained, train, tmp_path):
    trained("--steps", 2, "--save", folder := tmp_path / "run")
    kept, synced = [folder / name / "notes" for name in ("unfinished", "step-1", "step-2")], {}
    for path in kept:
        path.parent.mkdir(exist_ok=True), path.touch()
    old = folder / "step-2" / "run.json"
    with mock.patch.object(train.checkpoint, "sync", lambda path: synced.update({path.name: old.exists()})):
        trained("--steps", 3, "--resume", folder, "--save", folder)
    assert all(path.exists() for path in kept) and not old.exists()
    assert synced == dict.fromkeys(["run.json", train.checkpoint.DRAFT, "run"], True)


def test_the_results_overwrite_no_input(train, tmp_path):
    (data := tmp_path / "text").write_text("text")
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "step-1").mkdir()
    for path, cause in (("link", "would overwrite"), ("step-1/run.json", "into a checkpoint")):
        with pytest.raises(SystemExit, match=cause):
            train.check_results_file(mock.Mock(json=tmp_path / path, data=data, save=None, resume=tmp_path))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "options", "message"),
    [
        (lambda saved: shutil.rmtree(saved.parent), [], "there is no such folder"),
        (shutil.rmtree, [], "it holds no saved run"),
        (lambda saved: flip_a_byte(next(saved.glob("*.distcp"))), [], "distcp is damaged or missing"),
        (lambda saved: (saved / ".metadata").unlink(), [], "metadata is damaged or missing"),
        (lambda saved: (saved / "run.json").write_text("{"), [], "run.json is damaged or missing"),
        (str, ["--seed", 1], "its seed is 0, not 1"),
        (str, ["--steps", 2], "has had 2 steps already"),
    ],
)
def test_a_run_that_cannot_be_resumed_gets_one_line(trained, tmp_path, harm, options, message):
    trained("--steps", 2, "--save", tmp_path / "run")
    with pytest.raises(SystemExit, match="holds another run"):
        trained("--save", tmp_path / "run")
    harm(tmp_path / "run/step-2")
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        trained("--resume", tmp_path / "run", *options)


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
@pytest.mark.parametrize("encoding", TEXTS)
def test_every_encoding_and_line_ending_gives_the_same_tokens(train, tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXTS[encoding].replace("\n", newline).encode(encoding))
    assert bytes(train.load_tokens(tmp_path / "text", 8).tolist()).decode() == TEXTS[encoding]


def test_a_rarer_encoding_can_be_named(train, tmp_path):
    text = "Zażółć gęślą jaźń. Wszyscy ludzie rodzą się wolni i równi pod względem swej godności.\n"
    (tmp_path / "text").write_bytes(text.encode("cp1250"))
    assert train.read_text(tmp_path / "text", "cp1250") == text


@pytest.mark.parametrize(("name", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
@pytest.mark.parametrize("lines", [1, 30, 3000])
def test_a_compressed_file_is_named(train, tmp_path, name, pack, lines):
    (path := tmp_path / f"corpus.txt.{name}").write_bytes(
        pack("".join(f"Line {i * i}.\n" for i in range(lines)).encode())
    )
    with pytest.raises(SystemExit, match=r"is not text: it is binary data, and by its name (gzip|bzip2|xz)$"):
        train.read_text(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (b"notes.txt" + bytes(500), "is binary data"),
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
