"""Compiles kernels for a GPU that this machine need not have, and reads the compiler's report on them."""

import contextlib
import io
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend

from tilewright.core import dispatch
from tilewright.runtime import binary, launch, target, torch_compat, triton_compat, workers

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class Report(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    serialized: bool  # ptxas gave up on overlapping wgmma
    for_hopper: bool  # it has an instruction that older chips lack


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


def without_workers():
    return mock.patch.dict(os.environ, {workers.VARIABLE: "0"})


def allocate(shape, strides, dtype):
    """No kernel will fill it in, and PyTorch may take its integers for indices."""
    made = torch.empty_strided(shape, strides, dtype=dtype)
    return made.zero_() if dtype == torch.int32 else made


@contextlib.contextmanager
def pretending(arch, start, encode):
    gpu = target.Target(torch.device("cpu"), f"sm_{arch}", arch, 132, SHARED_MEMORY[arch])
    dispatch.forget_plans()
    with (
        mock.patch.object(target, "target_of", lambda device: gpu),
        mock.patch.object(launch.Launch, "start", start),
        mock.patch.object(torch_compat, "allocator", lambda device: allocate),
        mock.patch.object(triton_compat, "encoder", lambda compiled, index: encode),
    ):
        try:
            yield
        finally:
            dispatch.forget_plans()


@contextlib.contextmanager
def absent_gpu(arch):
    """Operations on CPU tensors compile their kernels and launch none. Yields the list of kernels they reach."""
    reached = []

    def note(self, *_):
        if (compiled := self.binary.build()) not in reached:
            reached.append(compiled)

    with pretending(arch, note, lambda *_: None), keeping_logs(), without_workers():
        yield reached


class Launched(NamedTuple):
    binary: binary.Binary
    programs: int
    values: tuple
    descriptors: list  # for each: what was planned, and its address, shape and strides in this call


@contextlib.contextmanager
def planning_only(arch):
    """As `absent_gpu`, but nothing is compiled either. Yields the list of launches that would run."""
    launches, compiled = [], SimpleNamespace(metadata=SimpleNamespace(shared=0))

    def note(self, programs, stream, values):
        pairs = zip(self.values, values, strict=True)
        descriptors = [(x.descriptor, *value) for x, value in pairs if isinstance(x, launch.Encoded)]
        launches.append(Launched(self.binary, programs, values, descriptors))

    with (
        pretending(arch, note, lambda *described: described),
        mock.patch.object(triton_compat, "compile_kernel", lambda *_: compiled),
        mock.patch.object(launch, "binaries", {}),
        mock.patch.object(binary.Binary, "_mark", lambda self: Path(os.devnull, "mark")),
        without_workers(),
    ):
        yield launches


def report(kernel):
    log = kernel.metadata.ptxas_log
    registers, spilled = (int(re.search(text, log)[1]) for text in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    for_hopper = bool(re.search(r"wgmma|cp\.async\.bulk|stmatrix|setmaxnreg|griddepcontrol", kernel.asm["ptx"]))
    return Report(kernel.name, registers, spilled, kernel.metadata.shared, bool(re.search(r"C751\d", log)), for_hopper)
