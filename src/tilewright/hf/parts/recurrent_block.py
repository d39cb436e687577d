"""The part of a hybrid's layer whose block has the gated delta rule in the place of attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.hf.marks import current
from tilewright.hf.parts import block, cache_in, mixer
from tilewright.hf.parts.block import Block, Found, Ready
from tilewright.ops.block.problem import Attending


class RecurrentBlock(Block):
    def own_code(self, forward: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return mixer.carrying(forward, layer, (self.largest.attention,), args, kwargs)

    def without(self, layer: Any, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.own_code(type(layer).forward, layer, *args, **kwargs)

    def for_mixer(self, found: Found, x: Tensor, keywords: dict[str, Any]) -> Ready | str:
        documents, mask = keywords.get(mixer.KEYWORD), keywords.get("attention_mask")
        if cache_in(keywords) is not None:
            return "it was given a cache"
        if documents is None and (current.is_packed or any([keywords.get(x) is not None for x in mixer.BOUNDARIES])):
            return "it was not told of the packed documents"
        if mask is not None and not (type(mask) is Tensor and mask.shape == x.shape[:2]):
            return "its mask is not one of padding"
        offsets = None if documents is None else documents.offsets.to(x.device)
        if mask is not None:
            mask = mask.to(x.device).reshape(len(x) if offsets is None else 1, 1, 1, -1)
        return Ready(found, x, keywords, None, Attending(mask=mask, offsets=offsets))

    def renewed(self, layer: Any, /) -> Block | str:
        return block.recognise(layer, RecurrentBlock)
