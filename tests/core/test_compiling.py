import contextlib
import time
from pathlib import Path

import pytest

from tests.support.process import run_python

pytest.importorskip("triton")

from tilewright.runtime import waiting, workers

RANKS = """
import concurrent.futures, multiprocessing, os, sys, torch, triton, tilewright as tw
from tests.support import absent_gpu

def rank(_):
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    with absent_gpu.pretending(90, lambda *_: None, lambda *_: None):
        together.wait()
        tw.rms_norm(torch.empty(4, 64), torch.empty(64))
    return hits

together = (context := multiprocessing.get_context("fork")).Barrier(3)
with concurrent.futures.ProcessPoolExecutor(3, context) as pool:
    print(sorted(pool.map(rank, range(3))))
"""


@pytest.mark.compiles
def test_ranks_that_share_a_cache_compile_a_kernel_once(tmp_path):
    done = run_python("-c", RANKS, TRITON_CACHE_DIR=str(tmp_path), TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.strip() == "[[False], [True], [True]]", done.stderr


def test_only_a_long_wait_is_announced_and_an_interrupt_ends_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "PATIENCE", 0.2)
    with pytest.raises(KeyboardInterrupt), waiting.announced(lambda: "short"), waiting.turn_at(tmp_path / "key"):
        raise KeyboardInterrupt
    with waiting.announced(lambda: "long"), waiting.turn_at(tmp_path / "key"):
        time.sleep(0.7)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) > 1 and all("long" in line for line in lines)


UNGUARDED = """
import os, signal, sys, threading, torch, triton, tilewright as tw
from tests.support import absent_gpu
from tilewright.runtime import workers

print("started")
hits, x = [], torch.empty(64, 64, dtype=torch.bfloat16, requires_grad=True)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
layer = lambda x: tw.rms_norm(tw.linear(x, x))
with absent_gpu.pretending(90, lambda *_: None, lambda *_: None):
    if "interrupted" in sys.argv:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        workers.wait_for = lambda *_: print(workers._server.process.pid) or os.kill(os.getpid(), signal.SIGINT)
    tw.precompile(layer, x)
    layer(x).backward(x)
print(len(hits), all(hits))
"""


def run_script(folder, *arguments):
    (script := folder / "script.py").write_text(UNGUARDED)
    (folder / "tmp").mkdir()
    variables = {"TRITON_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder / "tmp"), workers.VARIABLE: "2"}
    return run_python(script, *arguments, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="", **variables)


@pytest.mark.compiles
@pytest.mark.oldest
@pytest.mark.slow
def test_workers_compile_for_a_script_without_a_main_guard(tmp_path):
    done = run_script(tmp_path)
    assert done.stdout.splitlines() == ["started", "4 True"], done.stderr


@pytest.mark.compiles
@pytest.mark.slow
def test_an_interrupt_leaves_no_process_and_no_job(tmp_path):
    done = run_script(tmp_path, "interrupted")
    assert done.stderr.count("Traceback") == 1 and "KeyboardInterrupt" in done.stderr
    group, deadline = int(done.stdout.split()[1]), time.monotonic() + 60
    while time.monotonic() < deadline and any(running_in(group)):
        time.sleep(0.2)
    assert not any(running_in(group)) and not list((tmp_path / "tmp").glob("tilewright-*"))


def running_in(group):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # A process may end at any time.
            state, _, own_group, *_ = path.read_text().rpartition(")")[2].split()
            yield int(own_group) == group and state != "Z"


def test_a_bad_number_of_workers_is_named(monkeypatch):
    monkeypatch.setenv(workers.VARIABLE, "many")
    with pytest.raises(ValueError, match="TILEWRIGHT_COMPILE_WORKERS must be a number of processes"):
        workers.count()
