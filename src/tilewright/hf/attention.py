"""The function for Transformers' `AttentionInterface`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.hf import untuned
from tilewright.hf.batching import attend_to_cache
from tilewright.hf.chosen import attend_to_chosen
from tilewright.hf.compaction import CannotShare
from tilewright.hf.documents import Packed, refuse_documents, settle
from tilewright.hf.marks import Marks, current
from tilewright.hf.masks import Keys, Mask
from tilewright.hf.names import NAME
from tilewright.hf.parts import cache_in
from tilewright.ops.attention.api import attention, attention_varlen
from tilewright.ops.block.problem import Attending
from tilewright.ops.common.copies import copied_heads
from tilewright.runtime.arguments import as_4d

REFUSED = {
    "output_attentions": "it never stores the probabilities",
    "head_mask": "it never stores the probabilities",
    "block_table": "it reads the cache by read_index",
}


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, Sq, H, Dv]`. A mask has the last word on causality and windows."""
    for name, reason in REFUSED.items():
        if keywords.get(name) is not None and keywords[name] is not False:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which tilewright's attention cannot honour, because "
                f'{reason}: use attn_implementation="eager" for this call'
            )
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None}
    indexed = keywords.get("indices") is not None or keywords.get("block_indices") is not None
    options["sinks"], own_sinks = _sinks(module, query, s_aux, sinks)
    if indexed and (position_bias is not None or own_sinks is not None):
        raise ValueError(f"{type(module).__name__} chooses keys for each query, and cannot have a bias as well")
    if keywords.get("read_index") is not None:
        if position_bias is not None or own_sinks is not None or indexed:
            raise ValueError(f"tilewright's continuous batching cannot serve {type(module).__name__}: use generate")
        return attend_to_cache(module, query, key, value, keywords, **options), None
    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    positions = keywords.get("position_ids")
    bias = None if position_bias is None else as_4d(position_bias)
    if isinstance(attention_mask, Mask):
        mask = attention_mask
        _check_lengths(module, mask, shape)
    elif attention_mask is None:
        mask = Mask("", shape, _declared(module, shape, keywords), None, None)
    elif attention_mask.dtype == torch.bool:
        mask = Mask("", shape, Keys(mask=as_4d(attention_mask)), None, None)
        positions = None
    elif attention_mask.is_floating_point():
        mask = Mask("", shape, Keys(), None, None)
        positions = None
        bias = as_4d(attention_mask) if bias is None else bias + attention_mask
    else:
        raise TypeError(f"a 4-D attention_mask must be boolean or additive floats, got {attention_mask.dtype}")
    marks = _marks_of(module, mask, positions, keywords)
    if attention_mask is None and mask.keys.causal and all([x is None for x in marks]):
        refuse_documents(module, mask)
    found = settle(mask, marks, query.device, bias is None and not indexed, getattr(module, "config", None))
    options["dropout"] = dropout
    if marks.shared is not None:
        key, value = copied_heads(key, marks.shared.copies), copied_heads(value, marks.shared.copies)
    if indexed and isinstance(found, Keys):
        out = attend_to_chosen(module, query, key, value, Keys(**_on(query.device, found)), bias, keywords, **options)
        return out.transpose(1, 2).contiguous(), None
    is_plain = bias is None and own_sinks is None and options["sinks"] is None and not softcap
    if is_plain and isinstance(found, Keys) and untuned.is_untuned(query.device) and untuned.serves(found):
        out = untuned.attend(query, key, value, Keys(**_on(query.device, found)), scaling, dropout)
        return out.transpose(1, 2).contiguous(), None
    if isinstance(found, Packed):
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        out, lse = attention_varlen(
            q, k, v, *_offsets_on(q.device, found), window=found.window, return_lse=True, **options
        )
        out = out.unflatten(0, (shape[0], shape[2]))
        lse = lse.unflatten(1, (shape[0], shape[2])).transpose(0, 1)
    else:
        out, lse = attention(query, key, value, bias=bias, return_lse=True, **_on(query.device, found), **options)
        out = out.transpose(1, 2)
    if own_sinks is not None:
        out = (out * torch.sigmoid(lse[..., None] - own_sinks).transpose(1, 2)).to(out.dtype)
    return out.contiguous(), None


def attend_without_packing(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    keywords.pop("position_ids", None)
    return attend(module, query, key, value, attention_mask, **keywords)


def serves(name: str) -> bool:
    """Whether this backend's function is one of these. A user may register another under our name."""
    function = ALL_ATTENTION_FUNCTIONS.get_interface(name, None)
    return function is attend or function is attend_without_packing


def within_block(
    module: Any,
    x: Tensor,
    keywords: dict[str, Any],
    declared: tuple[tuple[str, Any], ...],
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> Attending | None:
    """What `attend` would do in a layer with these keywords, if a block's node can do it: there is no past."""
    mask = keywords.get("attention_mask")
    cache = cache_in(keywords)
    batch, length, _ = x.shape
    shape = batch, 1, length, length
    if mask is None and cache is None and not getattr(module, "is_causal", False):
        keys = _declared(module, shape, dict(declared))
        mask = None if keys.causal else Mask("", shape, keys, None, None)
    if not isinstance(mask, Mask) or mask.shape != shape:
        return None
    if mask.keys.mask_mod or isinstance(mask.keys.q_offset, Tensor) or mask.keys.q_offset != 0:
        return None
    if cache is not None and type(cache) is not DynamicCache:
        return None
    if mask.marks is None or torch.compiler.is_compiling():
        return _attending(module, mask, x, keywords, scale, softcap, dropout)
    if (key := (x.device, scale, softcap, dropout)) not in mask.for_blocks:
        mask.for_blocks[key] = _attending(module, mask, x, keywords, scale, softcap, dropout)
    found: Attending = mask.for_blocks[key]
    return found


def _attending(
    module: Any,
    mask: Mask,
    x: Tensor,
    keywords: dict[str, Any],
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> Attending:
    positions = keywords.get("position_ids") if module.config._attn_implementation == NAME else None
    marks = _marks_of(module, mask, positions, keywords)
    found = settle(mask, marks, x.device, True, module.config)
    copies = None if marks.shared is None else marks.shared.copies.to(x.device)
    if isinstance(found, Packed):
        offsets, key_offsets = _offsets_on(x.device, found)
        return Attending(False, found.window, None, None, offsets, scale, softcap, dropout, copies, key_offsets)
    key_range = found.key_range
    padding = None if found.mask is None else found.mask.to(x.device)
    key_range = key_range and (torch.atleast_2d(key_range[0].to(x.device)), torch.atleast_2d(key_range[1].to(x.device)))
    return Attending(found.causal, found.window, key_range, padding, None, scale, softcap, dropout, copies)


def around_block(
    module: Any,
    keywords: dict[str, Any],
    update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    scale: float | None,
    softcap: float | None,
    dropout: float,
    sinks: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """Updates the cache and attends, as the layer's own code would.

    A block calls this between its two plans wherever `within_block` declines.
    """
    k, v = update(k, v)
    function = attend if module.config._attn_implementation == NAME else attend_without_packing
    out = function(module, q, k, v, dropout=dropout, scaling=scale, softcap=softcap, s_aux=sinks, **keywords)[0]
    return out.transpose(1, 2)


def _marks_of(module: Module, mask: Mask, positions: object, keywords: dict[str, Any]) -> Marks:
    if mask.marks:
        return mask.marks
    if current.marks is not None and current.marks.shared is not None:
        raise CannotShare("its attention gets a mask that knows nothing of the shared keys")
    positions = positions if isinstance(positions, Tensor) and _is_causal(module, mask) else None
    return Marks(positions, keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k"))


def _sinks(module: Module, query: Tensor, *named: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Returns the sinks either as one for each head, or as one for each query. The other result is `None`."""
    given = [x for x in named if x is not None]
    if not given:
        return None, None
    if len(given) == 1 and given[0].shape == (*query.shape[:3], 1):
        return None, given[0]
    if len(given) == 1 and given[0].numel() == query.shape[1]:
        return given[0].flatten(), None
    raise ValueError(
        f"{type(module).__name__} passes sinks of shape {' and '.join(str(list(x.shape)) for x in given)}, but "
        f"tilewright's attention takes one for each of its {query.shape[1]} heads, or [B, H, Sq, 1]"
    )


def _offsets_on(device: torch.device, packed: Packed) -> tuple[Tensor, Tensor | None]:
    return packed.offsets.to(device), None if packed.key_offsets is None else packed.key_offsets.to(device)


def _on(device: torch.device, keys: Keys) -> dict[str, Any]:
    """A model that is spread over several GPUs makes its mask on the first."""
    moved = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in zip(Keys._fields, keys, strict=True)}
    return moved | {"key_range": keys.key_range and (keys.key_range[0].to(device), keys.key_range[1].to(device))}


def _check_lengths(module: Module, mask: Mask, shape: tuple[int, ...]) -> None:
    """A tensor of the wrong shape would not broadcast, but a band fits any lengths."""
    is_band = mask.keys.causal or mask.keys.window or mask.keys.key_range or mask.keys.mask_mod
    if is_band and mask.shape[2:] != shape[2:]:
        raise ValueError(
            f"{type(module).__name__} has {shape[2]} queries and {shape[3]} keys, but its mask was made for "
            f"{mask.shape[2]} and {mask.shape[3]}"
        )


def _declared(module: Module, shape: tuple[int, ...], keywords: dict[str, Any]) -> Keys:
    """Finds which keys count when there is no mask, from the layer's own flags."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    window = (window - 1, window - 1) if isinstance(window, int) else window
    return Keys(bool(causal), window, shape[3] - shape[2])


def _is_causal(module: Module, mask: Mask) -> bool:
    """An encoder's positions may start again within one input, as they do at BERT's second segment."""
    return mask.keys.causal or (not mask.keys.is_bidirectional() and getattr(module, "is_causal", True))
