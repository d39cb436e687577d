"""Tiles in shared memory, and the `cp.async` copies that fill them."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.runtime.arguments import misalignment
from tilewright.runtime.gluon_compat import async_load
from tilewright.runtime.integers import round_up
from tilewright.runtime.plan import Plan


def made_copyable(plan: Plan, x: Tensor) -> Tensor:
    """A thread copies 16 aligned bytes at a time. Other tensors are copied, and zeros then follow each row."""
    *outer, width = x.shape
    if not x.numel():  # nothing will read it
        return plan.empty([8], x.dtype).as_strided(x.shape, (8,) * len(outer) + (1,))
    aligned = all(size == 1 or step % 8 == 0 for size, step in zip(outer, x.stride(), strict=False))
    if aligned and not misalignment(x) and width % 8 == 0 and x.stride(-1) == 1:
        return x
    padded = plan.empty((*outer, round_up(width, 8)), x.dtype)
    if width % 8:
        plan.call(Tensor.zero_, padded.narrow(-1, width, -width % 8))
    plan.call(Tensor.copy_, padded.narrow(-1, 0, width), x)
    return padded.narrow(-1, 0, width)


@gluon.constexpr_function
def _swizzled(columns: int, bits: int) -> Any:
    """The eight rows that `ldmatrix` reads at once fall into different banks."""
    units = min(columns * bits // 128, 8)
    return gl.SwizzledSharedLayout(128 // bits, 8 // units, units, [1, 0])


@gluon.constexpr_function
def layout(columns: int, bits: int, warps: int) -> Any:
    """The layout for copies, in which each thread takes 16 bytes, and each eight threads 128 adjacent ones."""
    across = min(columns * bits // 128, 8)
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def allocate(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, SHAPE, _swizzled(SHAPE[len(SHAPE) - 1], DTYPE.primitive_bitwidth))


@gluon.jit
def indices(like: gl.base_value) -> tuple[gl.tensor, gl.tensor]:
    """A tile's rows and columns in that layout, shaped to broadcast against each other."""
    LAYOUT: gl.constexpr = layout(like.shape[1], like.dtype.primitive_bitwidth, gl.num_warps())
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def whole_units(width: gl.tensor) -> gl.tensor:
    """Rounds a width up to 8 elements.

    That shows the compiler that a copy's elements are all inside, or all outside.
    """
    return ((width + 7) >> 3) * 8


@gluon.jit
def fetch(
    tile: gl.shared_memory_descriptor, first: gl.tensor, stride: gl.tensor, height: gl.tensor, width: gl.tensor
) -> None:
    """Start copying the matrix at `first`. What lies outside its `height` and `width` arrives as zeros."""
    rows, columns = indices(tile)
    LAYOUT: gl.constexpr = rows.type.layout
    DOWN: gl.constexpr = LAYOUT.threads_per_warp[0] * gl.num_warps()
    ACROSS: gl.constexpr = LAYOUT.threads_per_warp[1] * LAYOUT.size_per_thread[1]
    # One offset for each thread, and others that all threads share. Written plainly, each copy would take a register.
    row, below = rows & (DOWN - 1), rows & -DOWN
    pointers = first + (row * stride + columns % ACROSS) + below * stride + columns // ACROSS * ACROSS
    async_load(tile, pointers, (row < height - below) & (columns < whole_units(width)), ".cg")
