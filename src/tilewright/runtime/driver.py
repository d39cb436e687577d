"""The few calls of the CUDA driver that PyTorch does not expose."""

import ctypes
import functools
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

PER_THREAD_STREAM = 2  # the handles 0 and 1 are a context's default stream
NON_BLOCKING = 1


@functools.cache
def _cuda() -> ctypes.PyDLL:
    """The driver's library. Its calls keep the interpreter's lock, being too short to be worth giving that up."""
    return ctypes.PyDLL("libcuda.so.1")


class _Answer(threading.local):
    """Making these anew would take longer than the call."""

    def __init__(self) -> None:
        self.context = c_void_p()
        self.ask = functools.partial(_cuda().cuCtxGetCurrent, byref(self.context))


@functools.cache
def _answer() -> _Answer:
    return _Answer()


def current_context() -> int | None:
    """`None` in a thread that has not used the GPU yet."""
    (answer := _answer()).ask()
    return answer.context.value


@functools.cache
def primary_context(device: int) -> int | None:
    """The one that PyTorch works in, unless a thread has entered another, such as a green context."""
    _cuda().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), device)
    return context.value


def context_number() -> int:
    """The current context's number. Unlike its handle, no later context gets the same."""
    _cuda().cuCtxGetId(None, byref(number := c_uint64()))
    return number.value


def new_stream() -> int:
    """The handle of one that belongs to the current context."""
    if status := _cuda().cuStreamCreate(byref(stream := c_void_p()), NON_BLOCKING):
        raise RuntimeError(f"CUDA could not create a stream in this thread's context: error {status}")
    return stream.value or 0


def stream_identity(handle: int) -> object:
    """A handle alone does not identify a stream: each context has its default streams, and each thread has one."""
    if handle > PER_THREAD_STREAM:
        return handle
    return current_context(), threading.get_ident() if handle == PER_THREAD_STREAM else None


def zeroed_words(count: int, stream: int) -> int | None:
    """The address of new 32-bit words that belong to none of PyTorch's memory pools, or `None` if there is no room."""
    if _cuda().cuMemAlloc_v2(byref(address := c_uint64()), c_size_t(4 * count)):
        return None
    return None if _cuda().cuMemsetD32Async(address, 0, c_size_t(count), c_void_p(stream)) else address.value
