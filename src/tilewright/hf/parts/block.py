"""A transformer block in FP8, whose norms leave their work to the quantizers of the projections after them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from tilewright.hf.parts import Stock, norm, part_of, rotary
from tilewright.hf.parts.deferred import Deferred, ask
from tilewright.runtime.torch_compat import has_hooks, tree_map_only

NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm")


@dataclass(frozen=True)
class Block:
    norms: tuple[str, ...]

    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Only Transformers' own code may meet a deferred result: a hook or an adapter expects a tensor."""
        if torch.compiler.is_compiling() or not all(_is_stock(x) for x in module.modules() if x is not module):
            return stock(*args, **kwargs)
        norms = [getattr(module, name) for name in self.norms]
        for each in norms:
            ask(each, True)
        try:
            return tree_map_only(Deferred, Deferred.computed, stock(*args, **kwargs))
        finally:
            for each in norms:
                ask(each, False)

    def why_not(self, module: Any, /) -> str | None:
        return None


def _is_stock(module: Module) -> bool:
    return type(module).__module__.startswith(("transformers.", "torch.nn.")) and not has_hooks(module)


def recognise(module: Module) -> Block | None:
    """Once its children are switched."""
    children = {name: part_of(child) for name, child in module.named_children()}
    norms = tuple(name for name in NORMS if isinstance(children.get(name), norm.Norm))
    is_block = isinstance(children.get("self_attn"), rotary.Rotary) and type(module).__module__.startswith(
        "transformers."
    )
    return Block(norms) if is_block and norms and part_of(module) is None else None
