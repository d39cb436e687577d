"""One variant of a kernel: what the compiler is told, and the machine code, once that has been asked for."""

import contextlib
import functools
import hashlib
import importlib
import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tilewright.runtime import triton_compat, waiting
from tilewright.runtime.triton_compat import Request


class OutOfSharedMemory(RuntimeError):
    pass


class Binary:
    def __init__(self, request: Request, flat_types: tuple[str, ...]) -> None:
        self.request, self.flat_types = request, flat_types

    @functools.cached_property
    def key(self) -> str:
        """Names the request.

        The key is the same in every process, and takes far less time to find than Triton's own.
        """
        kernel, target, *rest = self.request
        described = (
            kernel.fn.__module__,
            kernel.fn.__name__,
            target.arch,
            target.host_arch,
            rest,
            triton_compat.identity(),
        )
        return hashlib.sha256(repr(described).encode()).hexdigest()

    @property
    def is_large(self) -> bool:
        """Whether it takes longer to compile than the workers take to start."""
        return triton_compat.is_kernel(self.request.kernel) and self.request.kernel.is_gluon()

    def is_cached(self) -> bool:
        """Whether building it will be quick. A wrong answer costs only time."""
        return "compiled" in vars(self) or self._mark().exists()

    def build(self) -> triton_compat.Compiled:
        """Compiles it, or reads it from Triton's cache. Processes that share that cache take turns."""
        if "compiled" not in vars(self):
            mark = self._mark()
            name = self.request.kernel.fn.__name__
            with waiting.announced(lambda: f"compiling {name}"), waiting.turn_at(mark.with_suffix(".lock")):
                self.compiled = triton_compat.compile_kernel(*self.request)
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    mark.touch()
        needed, limit = self.compiled.metadata.shared, self.request.target.shared_memory
        if needed > limit:
            raise OutOfSharedMemory(f"{needed} bytes of shared memory are needed, and the limit is {limit}")
        return self.compiled

    @functools.cached_property
    def loaded(self) -> triton_compat.Loaded:
        return triton_compat.load(self.build(), self.flat_types)

    def pickled(self) -> bytes:
        """Raises `PicklingError` if it holds a function that another process could not import."""
        _Pickler(file := io.BytesIO()).dump((triton_compat.cache_folder(), Binary(self.request, self.flat_types)))
        return file.getvalue()

    def _mark(self) -> Path:
        return _in_cache(self.key, "built")


class Group:
    """Binaries that are known in every process by a description. Listing them again would take seconds."""

    def __init__(self, described: object) -> None:
        self._list = _in_cache(hashlib.sha256(repr(described).encode()).hexdigest(), "group")

    def is_cached(self) -> bool:
        keys = self._list.read_text().split() if self._list.exists() else []
        return bool(keys) and all(_in_cache(key, "built").exists() for key in keys)

    def note(self, binaries: Iterable[Binary]) -> None:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            self._list.parent.mkdir(parents=True, exist_ok=True)
            self._list.write_text(" ".join({binary.key for binary in binaries}))


def cache_is_empty() -> bool:
    return not _in_cache("", "built").parent.exists()


def _in_cache(key: str, kind: str) -> Path:
    return Path(triton_compat.cache_folder(), "tilewright", f"{key}.{kind}")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not triton_compat.is_kernel(value):
            return NotImplemented
        name = value.__module__, value.__name__
        if not name[0].startswith("tilewright.") or not hasattr(importlib.import_module(name[0]), name[1]):
            raise pickle.PicklingError(f"{name[1]} was made at run time")
        return _imported, name


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
