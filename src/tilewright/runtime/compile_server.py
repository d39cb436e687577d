"""The process behind `workers`: `python -m tilewright.runtime.compile_server FOLDER WORKERS`.

It forks a worker for each job, so that PyTorch and Triton are imported only once. It never touches a GPU. It ends, with
its workers, when its input is closed or after a while without work.
"""

import collections
import contextlib
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from tilewright.runtime import triton_compat
from tilewright.runtime.binary import Binary

IDLE_SECONDS = 60
NICENESS = 10  # The program's own threads, which launch kernels and load data, go first.


def serve(folder: Path, workers: int) -> None:
    queue = collections.deque[Path]()
    running = dict[int, tuple[BaseProcess, Path]]()
    unread = b""
    while ready := wait([sys.stdin.fileno(), *running], None if running else IDLE_SECONDS):
        if sys.stdin.fileno() in ready:
            if not (more := os.read(sys.stdin.fileno(), 2**16)):
                return
            *names, unread = (unread + more).split(b"\n")
            queue.extend(folder / name.decode() for name in names)
        for sentinel in running.keys() & ready:
            worker, job = running.pop(sentinel)
            worker.join()
            job.unlink()
        while queue and len(running) < workers:
            worker = start(job := queue.popleft())
            running[worker.sentinel] = worker, job


def start(job: Path) -> BaseProcess:
    """What all workers need is done here, once: importing the kernels' modules, and hashing them and Triton."""
    cache, binary = pickle.loads(job.read_bytes())
    triton_compat.prepare_to_fork(binary.request, cache)
    worker = multiprocessing.get_context("fork").Process(target=work, args=(binary,))
    worker.start()
    return worker


def work(binary: Binary) -> None:
    triton_compat.build_launcher(binary.build(), binary.flat_types)


if __name__ == "__main__":
    os.nice(NICENESS)
    gc.disable()  # The compiler makes many small objects, and a worker does not live long.
    try:
        serve(Path(sys.argv[1]), int(sys.argv[2]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(os.getpid(), signal.SIGKILL)  # This is the whole of its session, with each worker's ptxas.
