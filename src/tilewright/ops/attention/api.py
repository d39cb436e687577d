"""`attention` and `attention_varlen`."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.backends import forced_backend
from tilewright.core.checks import (
    FLOATS,
    INDICES,
    check_broadcast,
    check_q_offset,
    check_shape,
    check_tensor,
    integer,
    is_dtensor,
    may_be_differentiated,
    real,
)
from tilewright.core.functions.program import out_of_range
from tilewright.core.functions.translating import translated
from tilewright.core.layout import BlockLayout, check_layout
from tilewright.core.seeds import draw_seed
from tilewright.core.sharded import Argument, on_shards
from tilewright.ops.attention import operation
from tilewright.ops.attention.precision import Precision, Types, resolve
from tilewright.ops.attention.problem import CAPTURED, LONGEST, Options, Tensors, hides_blocks, sequence_count
from tilewright.runtime.integers import cdiv
from tilewright.runtime.torch_compat import never_compiled

LARGEST_HEAD = 512

Window = tuple[int | None, int | None]


class PackedOptions(TypedDict, total=False):
    """The keyword arguments, for type checkers. `attention` describes them."""

    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    self_bias: float | None
    sinks: Tensor | None
    dropout: float
    precision: Precision | None
    deterministic: bool | None


class BatchOptions(PackedOptions, total=False):
    q_offset: int | Tensor | None
    bias: Tensor | None
    mask: Tensor | None
    key_range: tuple[Tensor, Tensor] | None
    layout: BlockLayout | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[BatchOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[BatchOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[BatchOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    self_bias: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    key_range: tuple[Tensor, Tensor] | None = None,
    layout: BlockLayout | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout: float = 0.0,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scores) @ v`, without ever storing the scores.

    Query `i` stands at position `p = i + q_offset`. Its score for key `j` is `scale * (q[i] . k[j])`, then
    `softcap * tanh(score / softcap)`, plus `bias - alibi_slopes[h] * |p - j|`. A key counts only if `causal`, `window`,
    `mask`, `key_range`, `layout` and `mask_mod` all allow it. A query that sees no key gives 0.

    Args:
        q: `[B, H, Sq, D]`, with any strides.
        k: `[B, Hk, Sk, D]`. Query head `h` uses key head `h // (H // Hk)`.
        v: `[B, Hk, Sk, Dv]`. `D` and `Dv` are from 1 to 512.
        causal: Keys count where `j <= p`.
        window: `(left, right)`: keys count where `p - left <= j <= p + right`. `None` is no limit.
        q_offset: An integer or `[B]`. The default `Sk - Sq` lines the last query up with the last key.
        scale: By default `D ** -0.5`.
        softcap: A positive bound on the scaled scores.
        alibi_slopes: `[H]` or `[B, H]`. They get no gradient.
        self_bias: A number added, after the other terms, to each query's score for the key at its own position.
        bias: 4-D, broadcast to `[B, H, Sq, Sk]`. A score of `-inf` hides its key.
        sinks: `[H]`, one more logit in each softmax's denominator.
        mask: Boolean and 4-D, broadcast like `bias`. Keys count where it is true.
        key_range: `(start, end)`, integers broadcast to `[B, Sq]`. Keys count where `start <= j < end`.
        layout: Keys count where it keeps the block of `(i, j)`. The lengths need not fill its last blocks. It has
            one head, or one for each query head or key head.
        score_mod: `(score, b, h, i, j)` to a new score, after all the other terms: plain PyTorch on scalars, which
            may index the tensors that it captures. Those get gradients.
        mask_mod: `(b, h, i, j)` to a boolean, likewise. Keys count where it is true.
        dropout: The chance that a probability is dropped. Follows `torch.manual_seed`.
        precision: The types to compute in.
        deterministic: Make the gradients repeatable bit for bit, as the forward pass always is. `None` follows
            `torch.are_deterministic_algorithms_enabled()`.
        return_lse: Also return each row's natural log-sum-exp, `[B, H, Sq]`, which is differentiable.

    Returns:
        `[B, H, Sq, Dv]`, laid out in memory like `q`; with `return_lse`, that and the LSE.
    """
    if is_dtensor(q) or is_dtensor(k) or is_dtensor(v):
        return _on_shards(**locals())
    check_batches(q, k, v)
    if bias is not None or mask is not None:
        _check_matrices(q, k, bias, mask)
    start, end = (None, None) if key_range is None else _key_range(key_range, q)
    q_offset, q_offsets = check_q_offset(q_offset, q.shape[0], q)
    keep, block = (None, 0) if layout is None else (_keep(layout, q, k), layout.block)
    t = Tensors(q, k, v, bias, sinks, alibi_slopes, mask, keep, start, end, q_offsets)
    t, options = prepared(t, causal, window, scale, softcap, dropout, precision, deterministic, q_offset, block)
    t, options = _with_terms(t, options, self_bias=self_bias)
    if score_mod is None and mask_mod is None:
        out, lse = operation.attention(t, options)
    else:
        out, lse = _with_functions(t, options, score_mod, mask_mod)
    return (out, lse) if return_lse else out


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PackedOptions],
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[PackedOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: bool,
    **options: Unpack[PackedOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    self_bias: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of several sequences that are packed end to end.

    Args:
        q: `[T, H, D]`. Rows past the last offset give 0, an LSE of `-inf` and zero gradients.
        k: `[Tk, Hk, D]`.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets of the sequences, starting at 0. They stay on the device.
        cu_seqlens_k: The same for the keys, by default `cu_seqlens_q`.

    Returns:
        `[T, H, Dv]`; with `return_lse`, that and the LSE as `[H, T]`.
    """
    _check_operands(q, k, v, "[T, H, D]", 3)
    check_shape("k", k, "[Tk, Hk, D]", (None, None, q.shape[2]))
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, q)
    if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape [B + 1], got {list(cu_seqlens_q.shape)}")
    if cu_seqlens_k is not None:
        check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, q)
        check_shape("cu_seqlens_k", cu_seqlens_k, "[B + 1]", (cu_seqlens_q.shape[0],))
    q, k, v = q.transpose(0, 1).unsqueeze(0), k.transpose(0, 1).unsqueeze(0), v.transpose(0, 1).unsqueeze(0)
    t = Tensors(q, k, v, sinks=sinks, slopes=alibi_slopes, cu_q=cu_seqlens_q, cu_k=cu_seqlens_k)
    t, options = prepared(t, causal, window, scale, softcap, dropout, precision, deterministic)
    out, lse = operation.attention(*_with_terms(t, options, self_bias=self_bias))
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0)) if return_lse else out


def _with_terms(t: Tensors, options: Options, **terms: Tensor | float | None) -> tuple[Tensors, Options]:
    """Attaches the scores' terms as extras. Each is named after its file in `kernels/terms`."""
    for name, x in terms.items():
        if x is not None and not isinstance(x, Tensor):
            terms[name] = real(name, x, options.tile)
    return extras.attach(t, options, terms)


@never_compiled
def _with_functions(t: Tensors, options: Options, score_mod: object, mask_mod: object) -> Any:
    functions = {name: x for name, x in (("score_mod", score_mod), ("mask_mod", mask_mod)) if x is not None}
    found, tensors = translated(functions, t.q.device, (*t.q.shape[:3], t.k.shape[2]))
    # Every band holds the last query's last key, so a table that is too short for them is found on the host.
    if found.misses_last_pair and not hides_blocks(t, options) and t.q_offsets is None and options.q_offset is None:
        raise out_of_range(found.misses_last_pair)
    named: dict[str, Any] = {f"{CAPTURED}{i}": x for i, x in enumerate([*tensors, *found.numbers])}
    t, options = extras.attach(t, options, extras.named(t, options) | named)
    return operation.attention(t, options._replace(**found.texts))


def _on_shards(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    """Batches and heads may be split. A sequence is gathered."""
    for name in ("dropout", "key_range", "layout", "score_mod", "mask_mod"):
        if options[name]:
            raise ValueError(f"attention on DTensors does not take {name}: pass each rank's to_local() tensors")
    if not isinstance(v, Tensor) or not (q.ndim == k.ndim == v.ndim == 4):
        raise ValueError("q, k and v must have shape [B, H, S, D]")
    axes = ("batch", "head", None, None)
    labels = {"bias": axes, "mask": axes, "sinks": axes[1:2], "alibi_slopes": axes[:2], "q_offset": axes[:1]}
    tensors = {name: Argument(x, axes) for name, x in (("q", q), ("k", k), ("v", v))}
    tensors |= {name: Argument(options.pop(name), x) for name, x in labels.items() if isinstance(options[name], Tensor)}
    results = [(axes, (*q.shape[:3], v.shape[3])), (axes[:3], q.shape[:3])]
    whole_groups = {"head": k.shape[1] if k.shape[1] > 1 else q.shape[1]}
    return on_shards(lambda **shards: attention(**shards, **options), tensors, results, whole_groups)


def check_batches(q: Tensor, k: Tensor, v: Tensor, largest: int = LARGEST_HEAD) -> None:
    _check_operands(q, k, v, "[B, H, S, D]", 4, largest)
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        check_shape("k", k, "[B, Hk, Sk, D]", (q.shape[0], None, None, q.shape[3]))


def _check_operands(q: Tensor, k: Tensor, v: Tensor, axes: str, ndim: int, largest: int = LARGEST_HEAD) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS, None if x is q else q)
        if x.ndim != ndim:
            raise ValueError(f"{name} must have shape {axes}, got {list(x.shape)}")
    check_heads(q, k, v, largest)


def check_heads(q: Tensor, k: Tensor, v: Tensor, largest: int = LARGEST_HEAD) -> None:
    queries, keys, values = q.shape, k.shape, v.shape
    for name, shape in (("q", queries), ("k", keys), ("v", values)):
        if not 1 <= shape[-1] <= largest:
            raise ValueError(f"the head size of {name} must be from 1 to {largest}, got shape {list(shape)}")
    if keys[:-1] != values[:-1]:
        raise ValueError(f"k and v may differ only in their head size, got {list(keys)} and {list(values)}")
    if queries[1] % keys[1] if keys[1] else queries[1]:
        raise ValueError(f"the {keys[1]} heads of k must divide the {queries[1]} heads of q")


def _check_matrices(q: Tensor, k: Tensor, bias: Tensor | None, mask: Tensor | None) -> None:
    for name, value, dtypes in (("bias", bias, FLOATS), ("mask", mask, (torch.bool, torch.uint8))):
        if value is not None:
            check_tensor(name, value, dtypes, q)
            check_broadcast(name, value, "[B, H, Sq, Sk]", (*q.shape[:3], k.shape[2]))


def _key_range(key_range: tuple[Tensor, Tensor], q: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(key_range, (tuple, list)) or len(key_range) != 2:
        raise TypeError(f"key_range must be a pair of tensors (start, end), got {type(key_range).__name__}")
    bounds = []
    for name, bound in zip(("key_range's start", "key_range's end"), key_range, strict=True):
        check_tensor(name, bound, INDICES, q)
        bounds.append(bound[(None,) * (2 - bound.ndim)])
        check_broadcast(name, bounds[-1], "[B, Sq]", (q.shape[0], q.shape[2]))
    return bounds[0], bounds[1]


def _keep(layout: BlockLayout, q: Tensor, k: Tensor) -> Tensor:
    check_layout(layout)
    keep = layout.keep_on(q.device)
    block = layout.block
    keep = keep[(None,) * (4 - keep.ndim)]
    if 1 < keep.shape[1] == k.shape[1] < q.shape[1]:
        keep = keep.repeat_interleave(q.shape[1] // k.shape[1], 1)
    needed = (q.shape[0], q.shape[1], cdiv(q.shape[2], block), cdiv(k.shape[2], block))
    if keep.shape[2:] != needed[2:] or any(
        got != 1 and got != want for got, want in zip(keep.shape, needed, strict=True)
    ):
        raise ValueError(
            f"a layout of shape {list(layout.keep.shape)} with blocks of {block} does not fit q {list(q.shape)} "
            f"and k {list(k.shape)}, which need [B, H, R, C] = {list(needed)}"
        )
    return keep


def _band(causal: bool, window: Window | None) -> Window:
    if window is None:
        return None, 0 if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    left, right = [None if side is None else integer("each of window's entries", side) for side in window]
    if (left is not None and left < 0) or (right is not None and right < 0):
        raise ValueError(f"window's entries cannot be negative (None is no limit), got {window!r}")
    left, right = [None if side is None else min(side, 3 * LONGEST) for side in (left, right)]
    return left, 0 if causal else right


def _slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    check_tensor("alibi_slopes", slopes, FLOATS, q)
    if slopes.shape != (q.shape[1],) and slopes.shape != (batch, q.shape[1]):
        raise ValueError(f"alibi_slopes must be [H] or [B, H] = {[batch, q.shape[1]]}, got {list(slopes.shape)}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient: detach it, or pass learned slopes through bias")
    return slopes.unsqueeze(0) if slopes.ndim == 1 else slopes


def prepared(
    t: Tensors,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    precision: Precision | None,
    deterministic: bool | None,
    q_offset: int | None = None,
    block: int = 0,
) -> tuple[Tensors, Options]:
    """Checks the options that every form of attention has, applies autocast, and draws dropout's seed."""
    q, k, v, types = resolve(precision, t.q, t.k, t.v)
    if q is not t.q or k is not t.k or v is not t.v:
        t = t._replace(q=q, k=k, v=v)
    for_backward = may_be_differentiated(q, k, v, t.bias, t.sinks)
    settings = types, forced_backend(), for_backward, deterministic, q_offset, block
    options = options_for(causal, window, scale, softcap, dropout, *settings)
    if t.sinks is not None:
        check_tensor("sinks", t.sinks, FLOATS, q)
        check_shape("sinks", t.sinks, "[H]", (q.shape[1],))
    if t.slopes is not None:
        t = t._replace(slopes=_slopes(t.slopes, q, sequence_count(t)))
    return t._replace(seed=draw_seed(q.device)) if options.dropout > 0 else t, options


def options_for(
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    types: Types,
    backend: str,
    for_backward: bool,
    deterministic: bool | None = None,
    q_offset: int | None = None,
    block: int = 0,
) -> Options:
    tile, accumulator, out_dtype, saved_dtype = types
    if scale is not None:
        scale = real("scale", scale, tile)
    if softcap is not None and not (softcap := real("softcap", softcap, tile)) > 0:
        raise ValueError(f"softcap must be positive and finite (None is no cap), got {softcap}")
    if not 0 <= (dropout := real("dropout", dropout, tile)) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    left, right = _band(causal, window)
    settings = scale, left, right, q_offset, block, softcap, dropout, tile, accumulator, saved_dtype, out_dtype
    return Options(*settings, deterministic, backend, for_backward)
