"""`attention_paged`."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from tilewright.core.checks import FLOATS, INDICES, check_shape, check_tensor
from tilewright.ops.attention import operation
from tilewright.ops.attention.api import Window, check_heads, prepared
from tilewright.ops.attention.problem import Tensors


class PagedOptions(TypedDict, total=False):
    """The keyword arguments, for type checkers."""

    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


@overload
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> Tensor: ...
@overload
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[Tensor, Tensor]: ...
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on keys and values that are read in place from a paged cache. It has no backward pass.

    A sequence's last query lines up with its last key. Entries of the table and slots of a page that lie past a
    sequence's length may hold anything. The options are `attention`'s.

    Args:
        q: `[T, H, D]`, packed.
        k_pages: `[P, page, Hk, D]`, for any page size.
        v_pages: `[P, page, Hk, Dv]`.
        page_table: `[B, most]` integers: each sequence's pages, in order.
        key_lengths: `[B]` integers. They count the queries' own keys, which must be in the cache already.
        cu_seqlens_q: `[B + 1]` offsets of the queries, starting at 0. Without them, each sequence has one.

    Returns:
        `[T, H, Dv]`; with `return_lse`, that and the LSE as `[H, T]`.
    """
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "[T, H, D]", (None,) * 3)
    q = q.unsqueeze(2) if cu_seqlens_q is None else q.transpose(0, 1).unsqueeze(0)
    t = paged(q, k_pages, v_pages, page_table, key_lengths, cu_seqlens_q)._replace(sinks=sinks, slopes=alibi_slopes)
    out, lse = operation.attention_paged(*prepared(t, causal, window, scale, softcap, 0.0, None, None))
    out = out.squeeze(2) if cu_seqlens_q is None else out.squeeze(0).transpose(0, 1)
    if not return_lse:
        return out
    return out, lse.squeeze(2).T if cu_seqlens_q is None else lse.squeeze(0)


def paged(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, page_table: Tensor, key_lengths: Tensor, cu_q: Tensor | None = None
) -> Tensors:
    """Checks the cache against `q [B, H, Sq, D]`."""
    for name, x in (("k_pages", k_pages), ("v_pages", v_pages)):
        check_tensor(name, x, FLOATS, q)
    check_shape("k_pages", k_pages, "[P, page, Hk, D]", (None, None, None, q.shape[3]))
    check_shape("v_pages", v_pages, "[P, page, Hk, Dv]", (*k_pages.shape[:3], None))
    k, v = k_pages.transpose(1, 2), v_pages.transpose(1, 2)
    check_heads(q, k, v)
    check_tensor("page_table", page_table, INDICES, q)
    check_shape("page_table", page_table, "[B, most]", (q.shape[0] if cu_q is None else None, None))
    check_tensor("key_lengths", key_lengths, INDICES, q)
    check_shape("key_lengths", key_lengths, "[B]", (page_table.shape[0],))
    if cu_q is not None:
        check_tensor("cu_seqlens_q", cu_q, INDICES, q)
        check_shape("cu_seqlens_q", cu_q, "[B + 1]", (page_table.shape[0] + 1,))
    return Tensors(q, k, v, cu_q=cu_q, page_table=page_table, key_lengths=key_lengths)
