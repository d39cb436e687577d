"""What a kernel is planned for: one GPU, or Triton's interpreter."""

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch

TRITONS = ("3.6", "3.7", "3.8", "3.9")  # the releases that the kernels are tested under


@dataclass(frozen=True)
class Target:
    device: torch.device
    name: str
    arch: int  # compute capability, as in 90
    sms: int
    shared_memory: int  # the most bytes that one program may use
    interpreted: bool = False


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_version() -> str:
    return importlib.import_module("triton").__version__


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """`None` where no kernel can run."""
    if device.type in ("cpu", "cuda") and interpreting():
        return Target(device, "interpreter", 80, 6, 163 * 1024, interpreted=True)
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)
    return Target(device, gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_memory)
