"""Functions of `torch.nn.functional`, with their signatures and conventions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import FLOATS, INDICES, check_shape, check_tensor
from tilewright.ops.attention.api import attention
from tilewright.ops.gemm.api import grouped_linear, grouped_weight_grad, matmul


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replaces PyTorch's function of this name.

    As there, `is_causal` lines up the first query with the first key, and every leading axis broadcasts.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x, FLOATS, query)
        if x.ndim < 2 + enable_gqa:
            raise ValueError(f"{name} must have at least {2 + enable_gqa} axes, got shape {list(x.shape)}")
    q_offset: int | None = 0
    # That class of torch.nn.attention.bias holds no data.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        q_offset = 0 if attn_mask.variant.name == "UPPER_LEFT" else None  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    ndim = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[(None,) * (max(ndim, 4) - x.ndim)] for x in (query, key, value))
    key_heads = math.lcm(k.shape[-3], v.shape[-3]) if k.shape[-3] != v.shape[-3] else k.shape[-3]
    heads = key_heads if q.shape[-3] == 1 else q.shape[-3]
    if not enable_gqa and any(x.shape[-3] != 1 and x.shape[-3] != heads for x in (k, v)):
        raise ValueError(f"query has {heads} heads, key {k.shape[-3]} and value {v.shape[-3]}: pass enable_gqa=True")
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (_four_axes(_with_heads(x, count), batch) for x, count in ((q, heads), (k, key_heads), (v, key_heads)))
    mask = bias = None
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask, (torch.bool, *FLOATS), query)
        attn_mask = attn_mask[(None,) * (len(batch) + 3 - attn_mask.ndim)]
        attn_mask = attn_mask.flatten(0, -4) if math.prod(attn_mask.shape[:-3]) == 1 else _four_axes(attn_mask, batch)
        mask, bias = (attn_mask, None) if attn_mask.dtype == torch.bool else (None, attn_mask)
    dropout = 0.0 if dropout_p == 1 else dropout_p
    out: Tensor = attention(
        q, k, v, causal=is_causal, q_offset=q_offset, scale=scale, bias=bias, mask=mask, dropout=dropout
    )
    out = out.reshape((*batch, *out.shape[1:])[-ndim:])
    return out * 0 if dropout_p == 1 else out


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.expand(*x.shape[:-3], heads, -1, -1) if x.shape[-3] == 1 else x.repeat_interleave(heads // x.shape[-3], -3)


def _four_axes(x: Tensor, batch: torch.Size) -> Tensor:
    return x if x.ndim == 4 and x.shape[:1] == batch else x.expand(*batch, -1, -1, -1).flatten(0, -4)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Replaces PyTorch's function of this name, where `offs` holds each group's end.

    Beyond it: any strides and float type, `out_dtype`, a `bias [G, N]` for `[M, K] @ [G, K, N]`, and zeros past the
    last offset.
    """
    check_tensor("mat_a", mat_a, FLOATS)
    check_tensor("mat_b", mat_b, FLOATS, mat_a)
    form = (mat_a.ndim, mat_b.ndim)
    shapes = f"{list(mat_a.shape)} and {list(mat_b.shape)}"
    if not (2 <= mat_a.ndim <= 3 and 2 <= mat_b.ndim <= 3) or mat_a.shape[-1] != mat_b.shape[-2]:
        raise ValueError(f"mat_a must be [M, K] or [G, M, K], and mat_b [K, N] or [G, K, N], got {shapes}")
    if bias is not None and form != (2, 3):
        raise ValueError(f"bias is taken only for [M, K] @ [G, K, N], got {shapes}")
    if (offs is None) != (form == (3, 3)):
        raise ValueError(f"offs must be given exactly when an operand is 2-D, got {shapes}")
    if offs is None:
        check_shape("mat_b", mat_b, "[G, K, N]", (mat_a.shape[0], None, None))
        return matmul(mat_a, mat_b, out_dtype=out_dtype)
    check_tensor("offs", offs, INDICES, mat_a)
    check_shape("offs", offs, "[G]", (None if form == (2, 2) else (mat_a if form == (3, 2) else mat_b).shape[0],))
    offsets = F.pad(offs, (1, 0))
    if form == (2, 3):
        return grouped_linear(mat_a, mat_b.mT, offsets, bias, out_dtype=out_dtype)
    if form == (3, 2):
        return grouped_linear(mat_b.T, mat_a, offsets, out_dtype=out_dtype).T.contiguous()
    return grouped_weight_grad(mat_b, mat_a.T, offsets, out_dtype=out_dtype or mat_a.dtype)
