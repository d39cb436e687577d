"""Whether a decoder is only causal attention and functions of single tokens, so that its tokens may be rearranged."""

import re
from typing import Any

from torch import nn
from torch.nn import Module

from tilewright.hf import names
from tilewright.hf.findings import remembered, runs_only_libraries_code
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import block, mixer, mlp
from tilewright.hf.parts.recurrent_block import RecurrentBlock
from tilewright.hf.switch import MANAGERS, current_part, has_hooks_beside, inner, part_of
from tilewright.hf.unchanged import inside

NOT_STOCK = "it has hooks, or code that is not Transformers' own"
RANDOM = re.compile("drop|jitter|noise")  # A module whose setting of such a name is not 0 draws for each token.
# Any other layer of PyTorch's may mix tokens, as a convolution, a batch norm or a softmax over the sequence does.
BY_TOKEN = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential)
ACTIVATIONS = (nn.SiLU, nn.GELU, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.Mish)
# Given only text, these multimodal models embed each token and call their language model. No probe could show that.
WRAPPERS = {"gemma3", "gemma4", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
WRAPPERS |= {"qwen3_5", "qwen3_5_moe"}


def decoder_of(base: Any) -> Any:
    """The model that holds its layers."""
    return getattr(base, "language_model", base) if base.config.model_type in WRAPPERS else base


def why_not_by_token(base: Any) -> str | None:
    """Why its layers may be more than that, or a user's code could tell."""
    for model in {base, decoder := decoder_of(base)}:
        if not hasattr(part_of(model), "has_mixers"):
            return "its attention is not tilewright's"
        if has_hooks_beside(model, *MANAGERS) or why_not_stock(model):
            return NOT_STOCK
    return remembered(base, "is by token", lambda: _why_not_plain(decoder) or "") or None


def why_not_shared(base: Any) -> str | None:
    if getattr(part_of(decoder_of(base)), "has_mixers", False):
        return f"it has a {mixer.NAME}, whose state is not forked"
    drops = why_not_by_token(base) or remembered(
        base, "draws", lambda: "it has dropout" * any(map(_draws, inside(decoder_of(base))))
    )
    return drops or None


def _draws(module: Module) -> bool:
    rates = (x for name, x in vars(module).items() if isinstance(x, float) and (name == "p" or RANDOM.search(name)))
    return module.training and any(rates)


def _why_not_plain(decoder: Any) -> str | None:
    mixers = mixer.find(decoder) if part_of(decoder).has_mixers else []
    if len(mixers) != sum(isinstance(current_part(x), RecurrentBlock) for x in block.layers_of(decoder)):
        return f"it has a {mixer.NAME} that is not in a block"
    if decoder.config._attn_implementation not in (names.NAME, names.WITHOUT_PACKING):
        return "its attention is not tilewright's"
    parts = [current_part(layer) for layer in block.layers_of(decoder)]
    is_causal = getattr(decoder.config, "is_causal", True) and not getattr(decoder.config, "attention_chunk_size", None)
    if not is_causal or not parts or not all(map(_is_causal_and_by_token, block.layers_of(decoder), parts)):
        return "its layers are not all blocks of causal attention"
    # Other positions than a rotation's may be counted from the mask.
    if sum(isinstance(x, nn.Embedding) for x in inside(decoder)) != 1 or not any(x.largest.rotation for x in parts):
        return "its positions are not a rotation's"
    if any("dynamic" in x or "longrope" in x for x in _kinds_of_rotation(decoder)):
        return "its rotation's frequencies follow the largest position"
    if not runs_only_libraries_code(decoder, *MANAGERS):
        return NOT_STOCK
    told_of_documents = {x for module in mixers for x in module.children() if isinstance(x, nn.Conv1d)}
    home = type(decoder).forward.__module__
    mixing = next((x for x in inside(decoder) if x not in told_of_documents and _may_mix(x, home)), None)
    return None if mixing is None else f"its {type(mixing).__name__} may mix tokens"


def _may_mix(module: Module, home: str) -> bool:
    """Of a library's module. Those of the model's own file are known, but a user may have put in any other."""
    if isinstance(module, nn.Embedding):  # With either setting, a token's row depends on which others are looked up.
        return module.scale_grad_by_freq or module.max_norm is not None
    if (forward := type(module).forward) is Module.forward:
        return False
    if forward.__module__.startswith("torch.nn.modules."):
        return not isinstance(module, (*BY_TOKEN, *ACTIVATIONS)) or len(getattr(module, "normalized_shape", ())) > 1
    return forward.__module__.startswith("transformers.models.") and forward.__module__ != home


def _is_causal_and_by_token(layer: Module, part: object) -> bool:
    if not isinstance(part, block.Block):
        return False
    if not isinstance(part, RecurrentBlock) and not getattr(inner(layer, part.largest.attention), "is_causal", False):
        return False
    if (rest := part.largest.rest) is None:
        return part.largest.design.mlp is not None
    return isinstance(part_of(after := inner(layer, rest.branch.last)), mlp.MLP) or _routes(after)


def _routes(module: Module) -> bool:
    """PEFT's adapters wrap the experts."""
    return any(hasattr(getattr(x, "get_base_layer", lambda x=x: x)(), "_apply_gate") for x in module.children())


def _kinds_of_rotation(decoder: Module) -> list[str]:
    return [str(child.__dict__.get("rope_type", "")) for child in decoder.children()]
