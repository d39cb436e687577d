"""A block, for callers that have checked its input."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core import backends
from tilewright.core.backends import state
from tilewright.core.checks import allows_tf32, check_offsets, sum_type
from tilewright.core.rehearsal import both_passes, on_meta
from tilewright.core.seeds import draw_seed
from tilewright.ops.attention import api as attention
from tilewright.ops.attention import operation as attention_operation
from tilewright.ops.attention.problem import Options as AttentionOptions
from tilewright.ops.attention.problem import Tensors
from tilewright.ops.block import chained, operation
from tilewright.ops.block.problem import Attended, Attending, Inputs, Layer, Options, Rotation
from tilewright.ops.common.copies import copied_heads
from tilewright.ops.rowwise.problem import WIDEST
from tilewright.runtime.torch_compat import (
    in_context_parallel,
    in_forward_mode,
    is_intercepted,
    memory_is_value,
    unobserved,
)

Store = Callable[[Tensor, Tensor], object]


def block(
    x: Tensor,
    layer: Layer,
    rotation: Rotation | None,
    attending: Attending,
    recomputes: bool = False,
    store: Store | None = None,
) -> Tensor:
    """The layer's result for `x`, which is `[B, S, hidden]`.

    With `recomputes` it keeps only `x` for the backward pass, if it `is_fused`. `store` is given the keys and values.
    """
    if attending.offsets is not None and (batch := x.shape[0]) != 1:
        rotation = rotation and Rotation(
            _as_one_row(rotation.cos, batch), _as_one_row(rotation.sin, batch), rotation[2]
        )
        store = store and functools.partial(_store_by_row, store, batch)
        return block(x.flatten(0, 1)[None], layer, rotation, attending, recomputes, store).view(x.shape)
    if not torch.compiler.is_compiling() and state.rehearsal is not None and not x.is_meta:  # They are fake tensors.
        with unobserved():
            given = on_meta((x, layer, rotation, attending, recomputes))
            both_passes(block(*given), given)
        return x.clone() if x.requires_grad else x.clone().requires_grad_()
    if not is_fused(x, layer):
        if layer.design.recurrence is not None:
            return chained.recurrent_block(x, layer, attending)
        return chained.block(x, layer, rotation, functools.partial(attend, attending, sinks_of(layer), store=store))
    if attending.offsets is not None:
        check_offsets("cu_seqlens", attending.offsets, x.shape[1])
    needs_grad = tuple([y.requires_grad for y in layer.tensors])
    is_recorded = torch.is_grad_enabled() and (x.requires_grad or any(needs_grad))
    settings = attending.causal, attending.window, attending.scale, attending.softcap, attending.dropout
    of_attention = attention_operation.with_global_settings(
        _options_of(*settings, layer.dtype, state.forced, is_recorded)
    )
    keeps = is_recorded and not recomputes
    options = _options(layer, rotation, of_attention, needs_grad if keeps else (), keeps, store is not None)
    masks = attending.mask, *(attending.key_range or (None, None)), attending.offsets, attending.key_offsets
    copies = attending.copies or (None, None, None)
    t = Inputs._make((x, *_tables(rotation), _seed(x, layer, attending.dropout), *masks, *copies, layer.tensors))
    if is_recorded:
        out, *keys = operation.block(t, options) if store else [operation.block(t, options)]
    else:
        out, _, keys = operation.forward(t, options)
    if store:
        store(*keys)
    return out


def block_around(x: Tensor, layer: Layer, rotation: Rotation | None, own: chained.Attend) -> Tensor:
    """The same with the caller's own attention, such as one that reads a cache."""
    return _around(x, layer, rotation, own, functools.partial(chained.block, x, layer, rotation))


def block_around_recurrence(x: Tensor, layer: Layer, own: chained.Mix) -> Tensor:
    """Like `block_around`, for a recurrence: `own` leads from the projections' results to the last layer's input."""
    names, heads = layer.design.projections, layer.design.v.number

    def mix(*projected: Tensor) -> Tensor:
        return own(dict(zip(names, projected, strict=True))).unflatten(2, (heads, -1)).transpose(1, 2)

    def chain(mix: Callable[..., Tensor]) -> Tensor:
        return chained.around_recurrence(x, layer, lambda y: mix(*y.values()).transpose(1, 2).flatten(2))

    return _around(x, layer, None, mix, chain)


def _around(
    x: Tensor, layer: Layer, rotation: Rotation | None, own: Callable[..., Tensor], chain: Callable[[Any], Tensor]
) -> Tensor:
    is_recorded = torch.is_grad_enabled() and any([y.requires_grad for y in (x, *layer.tensors)])
    if is_recorded or not is_fused(x, layer):
        return chain(own)
    options = _options(layer, rotation)
    t = Inputs(x, *_tables(rotation), _seed(x, layer), extras=layer.tensors)
    heads, kept = operation.before_attention(t, options)
    if (attended := own(*heads)).requires_grad:  # A cache has brought in a past that needs gradients.
        return chain(lambda *_: attended)
    t = Inputs(x, seed=t.seed, extras=layer.tensors + kept.tensors)
    out: Tensor = operation.after_attention(Attended(attended, t), options._replace(names=layer.names + kept.names))
    return out


def is_fused(x: Tensor, layer: Layer) -> bool:
    """Whether the block's plans can run, which neither PyTorch's dispatcher nor anything that watches it would see."""
    if torch.compiler.is_compiling() or is_intercepted() or in_forward_mode() or state.explaining:
        return False
    if not x.numel() or in_context_parallel() or x.shape[2] > WIDEST:
        return False
    if x.is_meta:
        return state.rehearsal is not None
    device, forced = x.device, state.forced
    if not all([memory_is_value(y) and y.device == device for y in (x, *layer.tensors)]):
        return False
    return forced != "reference" and not backends.why_not_here(forced or "portable", device, bool(forced))


def _options(layer: Layer, rotation: Rotation | None, *more: object) -> Options:
    settings = (
        layer.design,
        layer.names,
        layer.dtype,
        layer.fp8,
        allows_tf32(layer.dtype),
        rotation[2] if rotation else 0,
    )
    return Options(state.forced, *settings, *more)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _options_of(
    causal: bool,
    window: attention.Window | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    dtype: torch.dtype,
    backend: str,
    for_backward: bool,
) -> AttentionOptions:
    types = dtype, sum_type(dtype), dtype, dtype
    return attention.options_for(causal, window, scale, softcap, dropout, types, backend, for_backward)


def _tables(rotation: Rotation | None) -> tuple[Tensor | None, Tensor | None]:
    return (rotation.cos, rotation.sin) if rotation else (None, None)


def _seed(x: Tensor, layer: Layer, dropout: float = 0.0) -> Tensor | None:
    """Draws the one seed that serves all of the block's dropouts, if it has any."""
    design = layer.design
    drops = dropout or design.attention.dropout or (design.mlp and design.mlp.dropout)
    drops = drops or any([x.dropout for x in design.adapters])
    return draw_seed(x.device) if drops else None


def attend(a: Attending, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor, store: Store | None = None) -> Tensor:
    """Attention as an operation of its own."""
    if store:
        store(k, v)
    if a.offsets is not None and (batch := q.shape[0]) != 1:
        q, k, v = [x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v)]
        return _by_row(attend(a, sinks, q, k, v), batch)
    if a.copies is not None:
        k, v = copied_heads(k, a.copies), copied_heads(v, a.copies)
    start, end = a.key_range or (None, None)
    t = Tensors(q, k, v, sinks=sinks, mask=a.mask, key_start=start, key_end=end, cu_q=a.offsets, cu_k=a.key_offsets)
    out: Tensor = attention_operation.attention(
        *attention.prepared(t, a.causal, a.window, a.scale, a.softcap, a.dropout, None, None)
    )[0]
    return out


def sinks_of(layer: Layer) -> Tensor | None:
    return layer.tensors[layer.names.index(layer.design.sinks)] if layer.design.sinks else None


def _as_one_row(table: Tensor, batch: int) -> Tensor:
    return table.expand(batch, -1, -1).flatten(0, 1)[None]


def _store_by_row(store: Store, batch: int, *keys: Tensor) -> None:
    store(*[_by_row(x, batch) for x in keys])


def _by_row(heads: Tensor, batch: int) -> Tensor:
    return heads[0].unflatten(1, (batch, -1)).transpose(0, 1)
