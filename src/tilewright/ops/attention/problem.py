"""What the API hands to a backend, and the shapes of what comes back."""

from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.checks import HALVES
from tilewright.core.extras import G
from tilewright.core.functions.program import parsed

CAPTURED = "captured"  # The extras that belong to the user's functions have names that begin with this.
SPLIT = 1024  # keys in each part, where a few queries' keys are split among programs
LONGEST = 2**28  # No sequence may be longer, so that a position plus a window still fits 32 bits.


class Tensors(NamedTuple):
    """Packed inputs come as one batch entry, `[1, H, T, D]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None  # [B or 1, H]
    mask: Tensor | None = None
    keep: Tensor | None = None  # A layout's kept blocks, as [B or 1, H or 1, R, C].
    key_start: Tensor | None = None  # [B or 1, Sq or 1]
    key_end: Tensor | None = None
    q_offsets: Tensor | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    seed: Tensor | None = None  # Dropout's seed is one int64.
    # With a paged cache, `k` and `v` are `[P, Hk, page, D]`.
    page_table: Tensor | None = None  # [B, most]
    key_lengths: Tensor | None = None
    extras: tuple[Tensor, ...] | None = None


class Backward(NamedTuple):
    grad: Tensor
    lse_grad: Tensor | None
    out: Tensor
    remainder: Tensor | None  # a byte of what rounding dropped from each element of `out`
    stats: Tensor  # [2, B, H, Sq]: each row's maximum, and the base-2 logarithm of its sum after subtracting that
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    q: G
    k: G
    v: G
    bias: G
    sinks: G
    extras: tuple[G, ...] = ()  # Of these, only the tensors that the user's functions capture can have one.


class Options(NamedTuple):
    scale: float | None  # see `scale_of`
    left: int | None
    right: int | None  # This is 0 for causal attention.
    q_offset: int | None
    block: int  # The layout's block size, or 0 without a layout.
    softcap: float | None
    dropout: float
    tile: torch.dtype
    accumulator: torch.dtype
    saved_dtype: torch.dtype  # The kernel writes the result in this type.
    out_dtype: torch.dtype = torch.float32
    deterministic: bool | None = None
    backend: str = ""
    for_backward: bool = True  # whether a backward pass may follow
    tf32: bool = False
    needs_grad: Gradients[bool] = Gradients(False, False, False, False, False)
    partial: bool = False  # `out` and `stats` cover more keys than these
    split: int = 0  # keys in each part of a sequence, if the forward pass cuts it
    extra_names: str = ""  # The names of the score terms whose arguments are among the extras.
    extra_numbers: tuple[float, ...] = ()
    score_mod: str = ""  # the text of a `Program`
    mask_mod: str = ""


Forward = tuple[Tensor, Tensor, Tensor, Tensor | None]  # the result, the LSE, `stats` and `remainder`


def keeps_remainder(options: Options) -> bool:
    return options.for_backward and options.saved_dtype in HALVES


def scale_of(t: Tensors, options: Options) -> float:
    return int(t.q.shape[3]) ** -0.5 if options.scale is None else options.scale


def sequence_count(t: Tensors) -> int:
    return t.q.shape[0] if t.cu_q is None else t.cu_q.shape[0] - 1


def key_count(t: Tensors) -> int:
    """The keys of one sequence, or of all if they are packed. With pages, it is the most that one can have."""
    if t.page_table is None:
        return t.k.shape[2]
    return t.k.shape[2] * t.page_table.shape[1] if t.k.shape[0] else 0


def terms_of(t: Tensors, options: Options) -> dict[str, Any]:
    """The score terms that are on, in the order in which they apply, each with its argument."""
    released = {"softcap": options.softcap, "bias": t.bias, "alibi": t.slopes}  # these have places in the schema
    terms = {name: x for name, x in released.items() if x is not None}
    terms |= {name: x for name, x in extras.named(t, options).items() if not name.startswith(CAPTURED)}
    return terms | ({"score_mod": options.score_mod} if options.score_mod else {})


def captured_by(t: Tensors, options: Options) -> tuple[list[Tensor], list[float]]:
    """The tensors and the numbers of the user's functions."""
    found = [x for name, x in extras.named(t, options).items() if name.startswith(CAPTURED)]
    return [x for x in found if hasattr(x, "shape")], [x for x in found if not hasattr(x, "shape")]


def first_captured(t: Tensors, options: Options) -> int:
    """The captured tensors are the last of the extras."""
    return len(t.extras or ()) - len(captured_by(t, options)[0])


def hides_blocks(t: Tensors, options: Options) -> bool:
    """Whether more than the band decides which blocks count, so that the kernels walk lists of them."""
    return t.mask is not None or t.keep is not None or t.key_start is not None or bool(options.mask_mod)


def is_light(t: Tensors, options: Options) -> bool:
    """Whether the scores leave the registers to the largest tiles."""
    return not terms_of(t, options) and t.seed is None and t.mask is None


def reads_by_key(options: Options) -> bool:
    """Whether a user's function indexes a tensor by the key, which takes an address for each of a thread's columns."""
    programs = [parsed(text) for text in (options.score_mod, options.mask_mod) if text]
    reads = [(x, i) for x in programs for i, node in enumerate(x.nodes) if node.operation == "read"]
    return any("key" in x.operations_in(i) for x, i in reads)


def is_plain(t: Tensors, options: Options) -> bool:
    """Whether a score is just a positive multiple of `q . k`. The kernels then never multiply it out, and the
    row maximum in `stats` is in units of `q . k`."""
    return not terms_of(t, options) and t.sinks is None and scale_of(t, options) > 1e-30


def laid_out_like(x: Tensor, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a dense `[B, H, S, width]` whose first three axes are ordered in memory like `x`'s."""
    strides = [1] * 4
    step: Any = width  # The width is symbolic under torch.compile.
    for axis in sorted((2, 1, 0), key=lambda axis: (not x.stride()[axis], x.stride()[axis])):
        strides[axis] = step
        step = step * (torch.sym_max if isinstance(x.shape[axis], torch.SymInt) else max)(x.shape[axis], 1)
    return (*x.shape[:3], width), tuple(strides)


def empty_like(x: Tensor, dtype: torch.dtype | None = None, width: int | None = None) -> Tensor:
    shape, strides = laid_out_like(x, x.shape[3] if width is None else width)
    return torch.empty_strided(shape, strides, dtype=dtype or x.dtype, device=x.device)
