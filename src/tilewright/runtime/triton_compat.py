"""Every call into Triton's private compiler and launcher interfaces. Gluon's are in `gluon_compat`."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import torch
import triton
from triton._utils import canonicalize_dtype
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, code_generator

from tilewright.runtime import sources
from tilewright.runtime.target import TRITONS, Target, UnknownChip

VERSION: str = triton.__version__
TESTED = VERSION.startswith(tuple(f"{release}." for release in TRITONS))
# These releases assemble for Hopper with an older ptxas, which orders instructions differently.
OLDER_PTXAS = VERSION.startswith(("3.6.", "3.7.", "3.8."))

Path = tuple[int, ...]
T = TypeVar("T")
Compiled: TypeAlias = triton.compiler.CompiledKernel
Launcher = Callable[[int, int, tuple[Any, ...]], None]  # takes the programs, the stream and the flat arguments

_compiling = threading.Lock()


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A dataclass whose fields read as `constexpr`s. Bare values would fail wherever a kernel passes them on."""

    fields: object

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return triton.language.constexpr(getattr(self.fields, name))


def given(value: T | None) -> TypeGuard[T]:
    """`value is not None`, for kernels. Triton 3.6 cannot evaluate that for a tuple that holds a `None`."""
    constexpr = triton.language.constexpr
    return constexpr((value.value if isinstance(value, constexpr) else value) is not None)


given.__triton_builtin__ = True  # type: ignore[attr-defined]


def at_compile_time(function: Callable[..., int]) -> Callable[..., Any]:
    """Lets a kernel call plain Python on the structure of its arguments, for a number that is compiled in."""

    @functools.wraps(function)
    def called(*arguments: Any) -> Any:
        found = function(*arguments)
        return found if triton.knobs.runtime.interpret else triton.language.constexpr(found)

    called.__triton_builtin__ = True  # type: ignore[attr-defined]
    return called


@at_compile_time
def count_of(items: tuple[Any, ...]) -> int:
    """`len(items)`, which Triton 3.6 cannot evaluate for a tuple that holds a `None` either."""
    return len(items)


def type_name(dtype: torch.dtype) -> str:
    return str(canonicalize_dtype(dtype))


class Request(NamedTuple):
    """The arguments of `compile_kernel`."""

    kernel: Any
    target: Target
    types: tuple[Any, ...]
    constants: dict[Path, Any]
    divisors: dict[Path, int]
    options: dict[str, Any]


def is_kernel(value: object) -> bool:
    """Whether it is a Triton kernel, or a function that kernels call."""
    return isinstance(value, triton.runtime.JITFunction)


def identity() -> str:
    """A text that changes whenever the same request could give other machine code."""
    return f"{VERSION}-{sources.digest()}"


def cache_folder() -> str:
    return triton.knobs.cache.dir


def prepare_to_fork(request: Request, cache: str) -> None:
    """Triton remembers these hashes."""
    triton.knobs.cache.dir = cache
    triton.runtime.cache.triton_key()
    for function in filter(is_kernel, (request.kernel, *request.constants.values())):
        hash(function)


def compile_kernel(
    kernel: Any,
    target: Target,
    types: tuple[Any, ...],
    constants: dict[Path, Any],
    divisors: dict[Path, int],
    options: dict[str, Any],
) -> Any:
    """Compile down to machine code. This needs no GPU."""
    source_type = ASTSource
    gpu = GPUTarget("cuda", target.arch, 32)
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    if torch.version.hip:
        gpu = triton.runtime.driver.active.get_current_target()
    elif target.arch >= 100:
        _check_assembler(target)
    signature = dict(zip(kernel.arg_names, types, strict=True))
    constants = {path: _Fields(x) if dataclasses.is_dataclass(x) else x for path, x in constants.items()}
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    source = source_type(kernel, signature, constants, hints)
    key = hashlib.sha256(f"{source.hash()}-{sources.digest()}".encode()).hexdigest()
    source.hash = lambda: key
    options = {"enable_fp_fusion": True} | options  # Triton's own default changes in 3.10
    with _compiling, _writable_cache(), _sound_tuple_types(), _assembled_for(target.host_arch):
        try:
            return triton.compile(source, target=gpu, options=options)
        except ValueError as error:  # It would read as a fault in the user's arguments.
            raise RuntimeError(f"Triton cannot compile {kernel.__name__}: {error}") from error


@functools.cache
def _check_assembler(target: Target) -> None:
    """Raises if ptxas does not know the chip. This is asked before compiling, because LLVM would end the process."""
    from triton.backends.nvidia.compiler import get_ptxas

    if f"sm_{target.arch}" not in subprocess.check_output([get_ptxas(target.arch).path, "--help"], text=True):
        raise UnknownChip(
            f"Triton {VERSION}'s ptxas does not know compute capability {target.arch / 10}, which {target.name} has: "
            "upgrade PyTorch and its Triton, or set TRITON_PTXAS_BLACKWELL_PATH to a ptxas that does"
        )


@contextlib.contextmanager
def _assembled_for(arch: int) -> Iterator[None]:
    """Assembles the kernels that are compiled inside for this chip.

    They are cached apart, since the one that they were compiled for could not run them.
    """
    if not arch:
        yield
        return
    from triton.backends.nvidia.compiler import CUDABackend

    original = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: original(self, ptx, metadata, options, arch)
    try:
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, f"assembled-for-{arch}")
            yield
    finally:
        CUDABackend.make_cubin = original


@contextlib.contextmanager
def _writable_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = os.path.abspath(triton.knobs.cache.dir)
        path = os.path.abspath(error.filename or folder)
        if not (path.startswith(folder) or folder.startswith(path)):
            raise
        cure = "set TRITON_CACHE_DIR to a folder that can be written"
        raise OSError(error.errno, f"Triton cannot keep its kernels in {folder} ({error.strerror}): {cure}") from None


@contextlib.contextmanager
def _sound_tuple_types() -> Iterator[None]:
    """Triton 3.6 may fix a tuple's type before it fills in the constants of a tuple inside, which then read as None."""
    if not VERSION.startswith("3.6."):
        yield
        return
    function, tuple_value = code_generator.ASTFunction, triton.language.tuple
    original = function.deserialize

    def retyped(value: Any) -> Any:
        if not isinstance(value, tuple_value):
            return value
        items = [retyped(item) for item in value.values]
        return tuple_value(items, triton.language.tuple_type([item.type for item in items], value.type.fields))

    function.deserialize = lambda self, *arguments: retyped(original(self, *arguments))
    try:
        yield
    finally:
        function.deserialize = original


def _steady_cache_keys() -> None:
    """Makes our kernels' keys in Triton's cache independent of the order in which they are reached.

    Before Triton 3.8, a kernel's key in the cache depends on which of its callees have been hashed already. So a
    process that reached our kernels in a new order would compile them again. Other libraries' keys stay as they are.
    """
    finder = triton.runtime.jit.DependenciesFinder
    original = finder._update_hash

    def hashing_first(self: Any, callee: Any) -> None:
        if self.globals.get("__name__", "").startswith("tilewright."):
            hash(callee)
        original(self, callee)

    finder._update_hash = hashing_first


if VERSION.startswith(("3.6.", "3.7.")):
    _steady_cache_keys()


class Loaded(NamedTuple):
    owner: Compiled  # Triton 3.8 unloads the machine code when this is freed
    launch: Launcher


def load(compiled: Any, flat_types: tuple[str, ...]) -> Loaded:
    """Loads a kernel onto the current GPU."""
    flat = _flattened(compiled, flat_types)
    with _writable_cache():
        return Loaded(flat, _launcher(flat))


def build_launcher(compiled: Any, flat_types: tuple[str, ...]) -> None:
    """Triton 3.6 compiles a C function for each signature when it loads a kernel. This caches that, without a GPU."""
    if VERSION.startswith("3.6.") and not torch.version.hip:
        from triton.backends.nvidia.driver import CudaLauncher

        flat = _flattened(compiled, flat_types)
        CudaLauncher(flat.src, flat.metadata)


def _flattened(compiled: Any, flat_types: tuple[str, ...]) -> Any:
    """Triton's own launcher encodes every descriptor anew on every call, and in 3.6 cannot find one inside a tuple.

    Showing it the signature that the machine code has anyway, flat and with descriptors taken apart, avoids both.
    """
    flat = copy.copy(compiled)
    flat.src = SimpleNamespace(signature=dict(enumerate(flat_types)), constants={})
    if hasattr(flat.metadata, "tensordesc_meta"):
        flat.metadata = flat.metadata._replace(tensordesc_meta=None)
    return flat


def _launcher(compiled: Any) -> Launcher:
    """Calls the C function inside Triton's launcher, unless the kernel needs the scratch memory that the rest adds."""
    run, scratch = compiled.run, (None, None)
    metadata = (compiled.packed_metadata, None, None, None)  # without launch hooks
    known = TESTED and not torch.version.hip and not getattr(run, "gsan_enabled", False)
    if not known or run.global_scratch_size or run.profile_scratch_size:
        return lambda programs, stream, values: run(programs, 1, 1, stream, compiled.function, *metadata, *values)
    start = run.launch
    kernel = (compiled.function, run.launch_cooperative_grid, run.launch_pdl)
    if VERSION.startswith("3.6."):
        before = (*kernel, *scratch, *metadata)
        return lambda programs, stream, values: start(programs, 1, 1, stream, *before, *values)
    fixed = (*kernel, *metadata, *scratch, run.arg_annotations, run.kernel_signature)
    return lambda programs, stream, values: start(programs, 1, 1, stream, *fixed, values)


Encode = Callable[[int, tuple[int, ...], tuple[int, ...]], object]  # It takes an address, a shape and strides.


def encoder(compiled: Compiled, index: int) -> Encode:
    """What gives the hardware's form of one of a kernel's descriptors. A new length needs thousands in each step."""
    from triton.backends.nvidia import driver

    known = compiled.metadata.tensordesc_meta[index]
    if not TESTED:
        return functools.partial(_encode_as_triton_does, driver.make_tensordesc_arg, known)
    tools = triton.runtime.driver.active.utils
    fill = tools.fill_tma_descriptor if VERSION.startswith("3.6.") else tools.fill_tma_descriptor_tiled
    swizzle, size, block = known["swizzle"], known["elem_size"], known["block_size"]
    kind = driver.TMA_DTYPE_DEVICE_TO_HOST[known["elem_type"]]
    return lambda address, shape, strides: fill(address, swizzle, size, kind, block, shape, strides, 0)


def _encode_as_triton_does(
    make: Any, known: Any, address: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> object:
    base = SimpleNamespace(data_ptr=lambda: address)
    unused = (None,) * (make.__code__.co_argcount - 2)
    described = SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)
    return make(described, known, *unused)[0]
