"""`attention_indexed`."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, INDICES, check_shape, check_tensor, integer, may_be_differentiated, real
from tilewright.ops.attention.api import attention, check_batches
from tilewright.ops.attention.precision import resolve
from tilewright.ops.attention.problem import LONGEST
from tilewright.ops.indexed import operation
from tilewright.ops.indexed.problem import Options, Tensors

LARGEST_HEAD = 576
FULL_TILE = 16  # It takes this many query heads of one key head to fill a tile.
GATHER_COST = 96  # Gathering a key takes as long as the dense kernel needs for this many scores.


class IndexedOptions(TypedDict, total=False):
    """The keyword arguments, for type checkers."""

    block: int
    causal: bool
    scale: float | None
    sinks: Tensor | None
    deterministic: bool | None


@overload
def attention_indexed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[IndexedOptions],
) -> Tensor: ...
@overload
def attention_indexed(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, return_lse: Literal[True], **options: Unpack[IndexedOptions]
) -> tuple[Tensor, Tensor]: ...
def attention_indexed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block: int = 1,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` in which each query sees only the keys that `indices` lists for it. One with none gives 0.

    With 16 or more query heads for each key head, time and memory grow with the list and not with `Sk`. With fewer,
    the lists become a mask for the dense kernel where that is faster. The other options are `attention`'s.

    Args:
        q: `[B, H, Sq, D]`, with head sizes up to 576.
        k: `[B, Hk, Sk, D]`.
        v: `[B, Hk, Sk, Dv]`. It may be a view of `k`'s first channels, which are then read once.
        indices: `[B, Sq, n]` or `[B, Hk, Sq, n]` integers, in any order. Negative entries are padding, and the others
            in a row are distinct and lie within the keys.
        block: An entry `e` stands for the keys from `e * block` up to `(e + 1) * block`, or to the last key.
    """
    check_batches(q, k, v, LARGEST_HEAD)
    check_tensor("indices", indices, INDICES, q)
    per_head = (k.shape[1],) if indices.ndim == 4 and indices.shape[1] != 1 else (1,) * (indices.ndim == 4)
    check_shape("indices", indices, "[B, Sq, n] or [B, Hk, Sq, n]", (q.shape[0], *per_head, q.shape[2], None))
    if not 1 <= (block := integer("block", block)) <= LONGEST:
        raise ValueError(f"block must be from 1 to 2^28, got {block}")
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q)
        check_shape("sinks", sinks, "[H]", (q.shape[1],))
    q, k, v, (tile, *_) = resolve(None, q, k, v)
    scale = int(q.shape[3]) ** -0.5 if scale is None else real("scale", scale, tile)
    t = Tensors(q, k, v, indices if indices.ndim == 4 else indices[:, None], sinks)
    options = Options(
        scale, block, bool(causal), deterministic, forced_backend(), False, may_be_differentiated(q, k, v, sinks)
    )
    group = q.shape[1] // max(k.shape[1], 1)
    if (
        0 < group < FULL_TILE
        and max(q.shape[3], v.shape[3]) <= 256
        and k.shape[2] * group <= GATHER_COST * indices.shape[-1] * block
    ):
        mask = operation.as_mask(Tensors(q.detach(), k.detach(), v.detach(), t.indices), options)
        mask = mask.repeat_interleave(group, 1) if mask.shape[1] > 1 and group > 1 else mask
        return attention(
            q,
            k,
            v,
            causal=causal,
            scale=scale,
            sinks=sinks,
            mask=mask,
            deterministic=deterministic,
            return_lse=return_lse,
        )
    out, lse = operation.attention_indexed(t, options)
    return (out, lse) if return_lse else out
