"""Runs a plan on its GPU, in the CUDA context that the calling thread has there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime import driver
from tilewright.runtime.torch_compat import current_gpu


def on_gpu(index: int, run: Callable[..., Any], tensors: Sequence[Tensor | None]) -> Any:
    if current_gpu() != index:
        with torch.cuda.device(index):
            return on_gpu(index, run, tensors)
    if torch.version.hip or (context := driver.current_context()) == driver.primary_context(index):
        return run(*tensors)
    if context is None:  # A new thread has none until its device is set.
        torch.cuda.set_device(index)
    elif torch.cuda.current_stream().cuda_stream <= driver.PER_THREAD_STREAM:
        return _on_own_stream(run, tensors)
    return run(*tensors)


def _on_own_stream(run: Callable[..., Any], tensors: Sequence[Tensor | None]) -> Any:
    """PyTorch's allocator takes the default streams of all contexts for one. It would give the temporaries that one
    context's kernels still use to another. So the plan runs on a stream of this context's own."""
    default, own = torch.cuda.current_stream(), _stream_of(driver.context_number())
    own.wait_stream(default)
    try:
        with torch.cuda.stream(own):
            return run(*tensors)
    finally:
        default.wait_stream(own)


@functools.cache
def _stream_of(context: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(driver.new_stream())
