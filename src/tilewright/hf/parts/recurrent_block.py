"""The part of a hybrid's layer whose block has the gated delta rule in the place of attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.hf.marks import current
from tilewright.hf.parts import block, cache_in, mixer
from tilewright.hf.parts.block import Block, Found, Ready
from tilewright.hf.parts.deferred import Proxy
from tilewright.hf.switch import part_of
from tilewright.ops.block.api import block_around_recurrence
from tilewright.ops.block.problem import Attending


class RecurrentBlock(Block):
    def own_code(self, forward: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return mixer.carrying(forward, layer, (self.largest.attention,), args, kwargs)

    def without(self, layer: Any, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.own_code(type(layer).forward, layer, *args, **kwargs)

    def for_mixer(self, found: Found, x: Tensor, keywords: dict[str, Any]) -> Ready | str:
        documents, mask = keywords.get(mixer.KEYWORD), keywords.get("attention_mask")
        if (has_cache := cache_in(keywords) is not None) and (found.wiring.cache is None or documents is not None):
            return "it was given a cache that a block does not know"
        if has_cache and torch.compiler.is_compiling():
            return "it was given a cache, and is being compiled"
        if documents is None and (current.is_packed or any([keywords.get(x) is not None for x in mixer.BOUNDARIES])):
            return "it was not told of the packed documents"
        if mask is not None and not (type(mask) is Tensor and mask.shape == x.shape[:2]):
            return "its mask is not one of padding"
        if has_cache:
            return Ready(found, x, keywords, None, None)
        offsets = None if documents is None else documents.offsets.to(x.device)
        if mask is not None:
            mask = mask.to(x.device).reshape(len(x) if offsets is None else 1, 1, 1, -1)
        return Ready(found, x, keywords, None, Attending(mask=mask, offsets=offsets))

    def around(self, ready: Ready) -> Tensor:
        return block_around_recurrence(ready.x, ready.found.layer, functools.partial(_mixed_by_own_code, ready))

    def renewed(self, layer: Any, /) -> Block | str:
        return block.recognise(layer, RecurrentBlock)


def _mixed_by_own_code(ready: Ready, projected: dict[str, Tensor]) -> Tensor:
    """The mixer's code keeps the cache. It gets ones for its input, so that its projections are left with its mask."""
    module, wiring = ready.found.attention, ready.found.wiring
    assert wiring.cache is not None
    ones = ready.x.new_ones((*ready.x.shape[:2], 1), dtype=ready.found.layer.dtype)
    layers: dict[str, Any] = {wiring.design.attention.last: lambda x: x}
    layers |= {name: lambda x, y=y: y if x is ones else (y * x).to(y.dtype) for name, y in projected.items()}
    proxy = Proxy(module, {name.rpartition(".")[2]: layer for name, layer in layers.items()})
    given = {wiring.cache.keyword: cache_in(ready.keywords), "attention_mask": ready.keywords.get("attention_mask")}
    return part_of(module).forward(proxy, ones, **given)
