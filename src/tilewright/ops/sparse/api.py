"""`sdd`, `dsd`, `dds` and `softmax`. The letters say whether the result, the left and the right factor are sparse.

A layout of one head serves any number of heads, as if it were repeated. Values with a batch of 1 serve any batch.
"""

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, autocast_type, check_q_offset, check_tensor, real
from tilewright.core.layout import BlockLayout, check_layout
from tilewright.ops.gemm.checks import operand_type
from tilewright.ops.sparse import operation, tables
from tilewright.ops.sparse.problem import Factors, Logits, Mode, Normalisation

MASKS = (torch.bool, torch.uint8)


def sdd(a: Tensor, b: Tensor, layout: BlockLayout) -> Tensor:
    """The kept blocks of `a [B, H, M, K] @ b [B, H, K, N]`, as values `[B, nnz, block, block]`."""
    dtype = operand_type("a", a, "b", b, master_weight=False)
    layout = _repeated(layout, a)
    heads, rows, columns = _sides(layout, a, False)
    _check_dense(layout, "a", a, "[B, H, M, K]", (None, heads, rows, None))
    _check_dense(layout, "b", b, "[B, H, K, N]", (a.shape[0], heads, a.shape[3], columns))
    return _product(a, b, layout, dtype, "sdd", False)


def dsd(values: Tensor, layout: BlockLayout, b: Tensor, *, transpose: bool = False) -> Tensor:
    """The sparse matrix, or with `transpose` its transpose, times `b [B, H, K, N]`."""
    dtype = operand_type("values", values, "b", b, master_weight=False)
    layout = _repeated(layout, b)
    heads, _, columns = _sides(layout, b, transpose)
    layout.check_values(values)
    _check_dense(layout, "b", b, "[B, H, K, N]", (_batch_of(values), heads, columns, None))
    return _product(values, b, layout, dtype, "dsd", transpose)


def dds(a: Tensor, values: Tensor, layout: BlockLayout, *, transpose: bool = False) -> Tensor:
    """`a [B, H, M, K]` times the sparse matrix, or with `transpose` its transpose."""
    dtype = operand_type("a", a, "values", values, master_weight=False)
    layout = _repeated(layout, a)
    heads, rows, _ = _sides(layout, a, transpose)
    layout.check_values(values)
    _check_dense(layout, "a", a, "[B, H, M, K]", (_batch_of(values), heads, None, rows))
    return _product(a, values, layout, dtype, "dds", transpose)


def softmax(
    values: Tensor,
    layout: BlockLayout,
    *,
    scale: float = 1.0,
    bias: Tensor | tuple[Tensor, ...] | None = None,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    q_offset: int | Tensor | None = None,
) -> Tensor:
    """Normalise each row of a sparse `[B, H, M, N]` matrix over its kept entries. A wholly hidden row gives 0.

    Args:
        values: `[B, nnz, block, block]`.
        layout: Where they lie.
        scale: Multiplies the values first.
        bias: Dense, and broadcast to `[B, H, M, N]`; or up to three such tensors. Added next, with a gradient.
        mask: Boolean, broadcast likewise. Entries count where it is true.
        key_mask: Boolean `[B, N]`. Columns count where it is true.
        causal: Entry `(i, j)` counts where `j <= i + q_offset`.
        q_offset: An integer or `[B]`, by default `N - M`.
    """
    check_tensor("values", values, FLOATS)
    check_layout(layout)
    if values.ndim == 4 and layout.nnz and values.shape[1] > layout.nnz and values.shape[1] % layout.nnz == 0:
        layout = layout.for_heads(values.shape[1] // layout.nnz, values.device)
    heads, rows, columns = _sides(layout, values, False)
    layout.check_values(values)
    whole = (values.shape[0], heads, rows, columns)
    given = [] if bias is None else list(bias) if isinstance(bias, (tuple, list)) else [bias]
    if len(given) > 3:
        raise ValueError(f"bias may be up to three tensors, got {len(given)}")
    biases = [_broadcast(layout, "bias", x, FLOATS, values, whole) for x in given] + [None] * (3 - len(given))
    if mask is not None:
        mask = _broadcast(layout, "mask", mask, MASKS, values, whole)
    if key_mask is not None:
        check_tensor("key_mask", key_mask, MASKS, values)
        _check_dense(layout, "key_mask", key_mask, "[B, N]", (values.shape[0], columns))
        key_mask = key_mask[:, None, None]
    if q_offset is not None and not causal:
        raise ValueError("q_offset has no meaning without causal=True")
    q_offset, q_offsets = check_q_offset(q_offset, values.shape[0], values)
    values = values.to(autocast_type(values) or values.dtype)
    keep = layout.by_head(values.device)
    packed, cuts = _tables(layout, values.device)
    offset = columns - rows if q_offset is None else q_offset
    options = Normalisation(real("scale", scale, values.dtype), forced_backend(), causal, offset, cuts)
    return operation.softmax(
        Logits(values, keep, biases[0], biases[1], biases[2], mask, key_mask, q_offsets, packed), options
    )


def _tables(layout: BlockLayout, device: torch.device) -> tuple[Tensor, tables.Cuts]:
    keep = layout.by_head(device)
    if own := layout.derived("tables", device, lambda: tables.build(keep, layout.block, layout.nnz, may_read=True)):
        return own
    return operation.new_tables(operation.Kept(keep), operation.Counts(layout.block, layout.nnz)), ()


def _repeated(layout: BlockLayout, dense: Tensor) -> BlockLayout:
    check_layout(layout)
    return layout.for_heads(dense.shape[1], dense.device) if dense.ndim == 4 else layout


def _batch_of(values: Tensor) -> int | None:
    return None if values.shape[0] == 1 else values.shape[0]


def _sides(layout: BlockLayout, beside: Tensor, transpose: bool) -> tuple[int, int, int]:
    """The heads, rows and columns of the sparse matrix as it is used."""
    heads, rows, columns = layout.by_head(beside.device).shape
    return heads, (columns if transpose else rows) * layout.block, (rows if transpose else columns) * layout.block


def _check_dense(layout: BlockLayout, name: str, x: Tensor, meaning: str, shape: tuple[int | None, ...]) -> None:
    if x.ndim != len(shape) or any(want is not None and got != want for got, want in zip(x.shape, shape, strict=True)):
        raise layout.misfit(name, x, f"{meaning} = [{', '.join('*' if size is None else str(size) for size in shape)}]")


def _broadcast(
    layout: BlockLayout, name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], beside: Tensor, whole: tuple[int, ...]
) -> Tensor:
    check_tensor(name, x, dtypes, beside)
    widened = x[(None,) * (4 - x.ndim)]
    if x.ndim > 4 or any(got != 1 and got != want for got, want in zip(widened.shape, whole, strict=True)):
        raise layout.misfit(name, x, f"broadcast to [B, H, M, N] = {list(whole)}")
    return widened


def _product(a: Tensor, b: Tensor, layout: BlockLayout, dtype: torch.dtype, name: str, transpose: bool) -> Tensor:
    packed, cuts = _tables(layout, a.device)
    mode = Mode(name, layout.block, layout.nnz, bool(transpose), forced_backend(), cuts)
    return operation.product(Factors(a.to(dtype), b.to(dtype), layout.by_head(a.device), packed), mode)
