"""Has kernels compiled side by side, by other processes.

The workers only fill Triton's cache. Whoever needs a kernel still builds it, which is then quick, or else waits for the
worker that is at it, or compiles it without one. So a worker's failure costs time and nothing else, and the error is
raised where the kernel is needed.

They belong to a new Python process, `compile_server`. It imports none of the program's own code, so the program needs
no `__main__` guard, and it ends when the program does.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tilewright.runtime import waiting
from tilewright.runtime.binary import Binary, cache_is_empty

VARIABLE = "TILEWRIGHT_COMPILE_WORKERS"
MOST = 16  # By default there are no more workers than this, since each may take half a gigabyte.


def count() -> int:
    """The number of worker processes. With 0, each kernel is compiled by the thread that needs it, when it does."""
    given = os.environ.get(VARIABLE, "")
    if given and not given.isdecimal():
        raise ValueError(f"{VARIABLE} must be a number of processes, or 0, got {given!r}")
    return int(given) if given else min(len(os.sched_getaffinity(0)), MOST)


class _Server:
    """A job is a file in its folder, whose name it is told. It removes the file when the job has ended."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        self.owner = os.getpid()
        command = [sys.executable, "-m", "tilewright.runtime.compile_server", str(self.folder), str(count())]
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(  # In a session of its own, Ctrl-C does not reach it and its workers.
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,
        )

    def is_running(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def order(self, binary: Binary) -> None:
        assert self.process.stdin is not None
        (self.folder / binary.key).write_bytes(binary.pickled())
        self.process.stdin.write(f"{binary.key}\n".encode())


_server: _Server | None = None
_ordered: set[str] = set()
_ordering = threading.Lock()


def order(binaries: Iterable[Binary]) -> None:
    """Starts on those that are not in the cache, in this order, and returns at once."""
    with _ordering:
        for binary in binaries:
            if binary.key not in _ordered and not binary.is_cached() and count():
                _ordered.add(binary.key)
                with contextlib.suppress(OSError, pickle.PicklingError):
                    _running_server().order(binary)


def get_ready() -> None:
    """The server takes seconds to start. With an empty cache it is sure to be needed."""
    with _ordering, contextlib.suppress(OSError):
        if cache_is_empty():
            _running_server()


def _running_server() -> _Server:
    global _server
    if _server is None or not _server.is_running():
        _server = _Server()
    return _server


def build(binaries: Sequence[Binary]) -> None:
    """Compiles them all, the large ones side by side."""
    large = [x for x in dict.fromkeys(binaries) if x.is_large and not x.is_cached()]
    order(large[1:])
    for binary in binaries:
        binary.build()


def is_pending(binary: Binary) -> bool:
    """Whether it is waiting for a worker, or has one."""
    return _server is not None and (_server.folder / binary.key).exists() and _server.is_running()


def wait_for(
    needed: Sequence[Binary],
    later: Sequence[Binary] = (),
    patience: float = 0.0,
    prepare: Callable[[Binary], object] = lambda binary: None,
) -> None:
    """Waits for the standbys, which may be needed `later` and can serve now, or without any for the `needed` ones.

    Once those are there, it waits at most `patience` seconds more. Meanwhile it `prepare`s the needed ones that are.
    """
    pending = [x for x in {*needed, *later} if is_pending(x)]
    total, deadline, awaited, unprepared = len(pending), None, set(later or needed), set(needed)
    with waiting.announced(lambda: f"compiling kernels, {total - len(pending)} of {total} done"):
        while not awaited.isdisjoint(pending) and (deadline is None or time.monotonic() < deadline):
            if there := next((x for x in unprepared.difference(pending) if x.is_cached()), None):
                unprepared.remove(there)
                prepare(there)
            else:
                time.sleep(0.05)
            pending[:] = filter(is_pending, pending)
            if deadline is None and not any(x in pending for x in needed):
                deadline = time.monotonic() + patience
