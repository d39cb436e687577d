"""What tells where packed documents start, and how that gets from a model's arguments to its masks."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.hf.compaction import SharedKeys
from tilewright.runtime.torch_compat import is_capturing, is_traced

VOUCHED = "_tilewright_vouched_for"


class Marks(NamedTuple):
    """The keywords that may tell where documents start."""

    position_ids: Tensor | None
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None
    shared: SharedKeys | None = None  # With shared prefixes, the offsets are only those of the queries.


class _Current(threading.local):
    """The call of a model that this thread is in. Many models do not pass their positions on to attention."""

    def __init__(self) -> None:
        self.config: object = None
        self.marks: Marks | None = None
        self.is_packed = False  # whether its mixers must be told of the documents


current = _Current()


@contextlib.contextmanager
def marked(config: object, marks: Marks, is_packed: bool) -> Iterator[None]:
    outer = current.config, current.marks, current.is_packed
    current.config, current.marks, current.is_packed = config, marks, is_packed
    try:
        yield
    finally:
        current.config, current.marks, current.is_packed = outer


def may_read(tensor: Tensor) -> bool:
    """Whether a branch on its values is possible: not while compiling, tracing or capturing a CUDA graph."""
    if torch.compiler.is_compiling() or tensor.is_meta or is_traced() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    return not (tensor.is_cuda and is_capturing())


def vouched_for(x: Tensor) -> Tensor:
    """Marks a mask of ones, or the offsets of a row's documents, that we have made. Nothing then waits to read it.

    Compiled code cannot see the mark, so no result may depend on it.
    """
    vars(x)[VOUCHED] = True
    return x


def is_vouched_for(x: object) -> bool:
    return not torch.compiler.is_compiling() and isinstance(x, Tensor) and VOUCHED in vars(x)


def no_padding(tokens: Tensor) -> Tensor:
    """Makes a mask of ones. Without a mask, Transformers would wait for the GPU to search the positions for cuts."""
    return vouched_for(torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device))


def restarts_of(positions: Tensor, real: Tensor | None) -> Tensor:
    """A document starts wherever a row's lowest position comes again. Padding has no position, whatever it says."""
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real.to(positions.device)
    lowest = torch.where(real, positions, positions.amax()).amin(1, keepdim=True)
    return real & (positions == lowest) & (real.cumsum(1) > 1)


_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the models' configurations


def has_warned(config: object) -> bool:
    return id(config) in _warned


def warn_of_cuts(config: object) -> None:
    """Warns, once for each model, that documents are kept apart where Transformers would not do so."""
    if not has_warned(config):
        if config is not None:
            _warned[id(config)] = config
        warnings.warn(
            "position_ids start again within a row, so tilewright keeps those documents apart, where Transformers' own "
            "backends would let them see each other. If they are one document, use tw.hf.enable(model, packing=False)",
            UserWarning,
            stacklevel=2,
        )


@torch.library.custom_op("tilewright::warned_of", mutates_args=())
def warned_of(start: Tensor, cut: Tensor) -> Tensor:
    """The same warning from a compiled graph, which keeps the operation because it uses the copy of `start`."""
    if may_read(cut) and cut.any():
        warn_of_cuts(None)
    return start.clone()


warned_of.register_fake(lambda start, cut: torch.empty_like(start))
