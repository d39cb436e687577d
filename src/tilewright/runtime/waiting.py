"""Waiting for the compiler: processes that share a cache take turns at a kernel, and a long wait shows progress."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

PATIENCE = 4.0  # This many seconds may pass in silence.


@contextlib.contextmanager
def turn_at(lock: Path) -> Iterator[None]:
    """Whoever comes second then finds the kernel in the cache. The system frees the lock of a process that dies.

    A cache that is read-only, or on a file system without locks, serves without one.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(filelock.FileLock(lock))
        yield


@contextlib.contextmanager
def announced(progress: Callable[[], str]) -> Iterator[None]:
    """Reports the progress of a long wait, in whole lines.

    Those also suit a notebook, a log file, and several ranks on one terminal.
    """
    ended = threading.Event()

    def announce() -> None:
        while not ended.wait(PATIENCE):
            print(f"tilewright: {progress()} (later runs reuse the cache)", file=sys.stderr, flush=True)

    with contextlib.suppress(RuntimeError):  # Python starts no thread once the main one has ended.
        threading.Thread(target=announce, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
