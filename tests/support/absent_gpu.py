"""Compiles kernels for a GPU that this machine need not have, and reads the compiler's report on them."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton

from tilewright.core import backends, launch, target

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


class Report(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    serialized: bool  # ptxas gave up on overlapping wgmma


@contextlib.contextmanager
def absent_gpu(arch):
    """Operations on CPU tensors compile their kernels and launch none. Yields the list of kernels they reach."""
    gpu = target.Target(torch.device("cpu"), f"sm_{arch}", arch, 132, SHARED_MEMORY[arch])
    reached = []

    def note(self, slots):
        if self.binary.compiled not in reached:
            reached.append(self.binary.compiled)

    backends.forget_plans()
    with mock.patch.object(target, "target_of", lambda device: gpu), mock.patch.object(launch.Launch, "__call__", note):
        yield reached
    backends.forget_plans()


def report(kernel):
    cached = Path(next(iter(kernel.metadata_group.values()))).with_name("ptxas.log")
    if not cached.exists():
        ptx = kernel.asm["ptx"]
        ptxas = TOOLS / ("ptxas-blackwell" if kernel.metadata.target.arch >= 100 else "ptxas")
        flags = ["-v", "--gpu-name=" + re.search(r"\.target (\w+)", ptx)[1]]
        flags += [] if kernel.metadata.enable_fp_fusion else ["--fmad=false"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.ptx").write_text(ptx)
            done = subprocess.run([ptxas, *flags, "k.ptx"], cwd=folder, capture_output=True, text=True, check=True)
        cached.write_text(done.stderr)
    log = cached.read_text()
    registers, spilled = (int(re.search(text, log)[1]) for text in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Report(kernel.name, registers, spilled, kernel.metadata.shared, bool(re.search(r"C751\d", log)))
