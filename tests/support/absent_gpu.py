"""Compiles kernels for a GPU that this machine need not have, and reads the compiler's report on them."""

import contextlib
import io
import os
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend

from tilewright.core import backends, launch, target, triton_compat

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class Report(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    serialized: bool  # ptxas gave up on overlapping wgmma


@contextlib.contextmanager
def keeping_logs():
    """Puts what ptxas says into each kernel's metadata. Those kernels are cached apart from the ones without it."""
    assemble = CUDABackend.make_cubin

    def assemble_with_log(self, source, metadata, *rest):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            binary = assemble(self, source, metadata, *rest)
        metadata["ptxas_log"] = log.getvalue()
        return binary

    with mock.patch.object(CUDABackend, "make_cubin", assemble_with_log), knobs.nvidia.scope(), knobs.cache.scope():
        knobs.nvidia.dump_ptxas_log, knobs.cache.dir = True, os.path.join(knobs.cache.dir, "with-logs")
        yield


@contextlib.contextmanager
def absent_gpu(arch):
    """Operations on CPU tensors compile their kernels and launch none. Yields the list of kernels they reach."""
    gpu = target.Target(torch.device("cpu"), f"sm_{arch}", arch, 132, SHARED_MEMORY[arch])
    reached = []

    def note(self, slots):
        if self.binary.compiled not in reached:
            reached.append(self.binary.compiled)

    backends.forget_plans()
    with (
        mock.patch.object(target, "target_of", lambda device: gpu),
        mock.patch.object(launch.Launch, "__call__", note),
        keeping_logs(),
    ):
        try:
            yield reached
        finally:
            backends.forget_plans()


@contextlib.contextmanager
def planning_only(arch):
    """As `absent_gpu`, but nothing is compiled either. Yields the list of launches that would run."""
    launches, compiled = [], SimpleNamespace(metadata=SimpleNamespace(shared=0))
    with (
        absent_gpu(arch),
        mock.patch.multiple(triton_compat, compile_kernel=lambda *_: compiled, encoder=lambda *_: None),
        mock.patch.object(launch, "binaries", {}),
        mock.patch.object(launch.Launch, "__call__", lambda self, slots: launches.append((self, slots.copy()))),
    ):
        yield launches


def report(kernel):
    log = kernel.metadata.ptxas_log
    registers, spilled = (int(re.search(text, log)[1]) for text in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Report(kernel.name, registers, spilled, kernel.metadata.shared, bool(re.search(r"C751\d", log)))
