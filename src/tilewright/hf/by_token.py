"""Decides whether a decoder's tokens may be rearranged, which skipping padding and sharing prefixes both do.

They may if tokens meet only in causal attention and in mixers that keep packed documents apart, if nothing but
`position_ids` says where a token is, and if no code of the user's could see the difference.
"""

import re
from typing import Any

from torch import nn
from torch.nn import Module

from tilewright.hf import names
from tilewright.hf.findings import remembered, runs_only_libraries_code
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import block, mixer, mlp, recurrent
from tilewright.hf.parts.gated_norm import GatedNorm
from tilewright.hf.parts.recurrent_block import RecurrentBlock
from tilewright.hf.source import asks_for_attention
from tilewright.hf.switch import MANAGERS, current_part, has_hooks_beside, inner, part_of, why_bypassed
from tilewright.hf.unchanged import inside
from tilewright.runtime.torch_compat import wrapped_layer

NOT_STOCK = "it has hooks, or code that is not Transformers' own"
RANDOM = re.compile("drop|jitter|noise")  # A module whose setting of such a name is not 0 draws for each token.
# Any other layer of PyTorch's may mix tokens, as a convolution, a batch norm or a softmax over the sequence does.
BY_TOKEN = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential)
ACTIVATIONS = (nn.SiLU, nn.GELU, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.Mish)

# A block's wiring shows that its layer qualifies. No probe could show that of the model types below, so their code
# was read instead, and the tests compare each with stock. Qwen4 is not among them, because its indexer would score
# every pair of tokens in the whole batch.
READ_DECODERS = {"apertus", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "deepseek_v3", "gemma4_text"}
READ_DECODERS |= {"glm4_moe_lite", "gpt_neox", "granite_swa", "granitemoe_swa", "granitemoeshared", "laguna"}
READ_DECODERS |= {"mimo_v2_flash", "ministral3", "olmo", "phi", "sarvam_mla", "stablelm", "youtu"}
READ_HYBRIDS = {"bamba", "falcon_h1", "granitemoehybrid", "kimi_linear", "lara_mini", "lfm2", "lfm2_moe", "nemotron_h"}
# These multimodal models embed each token, put any images' features in, and return what their language model does.
WRAPPERS = {"gemma3", "gemma4", "gemma4_unified", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
WRAPPERS |= {"qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}


def decoder_of(base: Any) -> Any:
    """The model that holds this base model's layers: a multimodal one's language model, or else the base itself."""
    return getattr(base, "language_model", base) if base.config.model_type in WRAPPERS else base


def why_not_by_token(base: Any) -> str | None:
    """Why this base model's tokens may not be rearranged, or `None` if they may."""
    for model in {base, decoder := decoder_of(base)}:
        if not hasattr(part_of(model), "has_mixers"):
            return "its attention is not tilewright's"
        if has_hooks_beside(model, *MANAGERS) or why_not_stock(model):
            return NOT_STOCK
    return remembered(base, "is by token", lambda: _why_not_plain(decoder) or "") or None


def why_not_shared(base: Any) -> str | None:
    """Why rows may not share a prefix. They would also share its dropout masks, and a mixer's state."""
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
    config, modules = decoder.config, list(inside(decoder))
    if config._attn_implementation not in (names.NAME, names.WITHOUT_PACKING):
        return "its attention is not tilewright's"
    is_causal = all(getattr(x, "is_causal", False) for x in modules if asks_for_attention(type(x)))
    if not is_causal or not getattr(config, "is_causal", True) or getattr(config, "attention_chunk_size", None):
        return "its attention is not causal, or is cut into chunks"
    mixers = mixer.find(decoder) if part_of(decoder).has_mixers else []
    was_read = config.model_type in READ_DECODERS | READ_HYBRIDS
    if reason := _why_not_mixers(mixers) if was_read else _why_not_blocks(decoder, mixers):
        return reason
    if any(re.search("dynamic|longrope", str(vars(x).get("rope_type"))) for x in modules):
        return "its rotation's frequencies follow the largest position"
    wrappers = [x for x in modules if wrapped_layer(x) is not None]  # These may hold a user's checkpoint function.
    if not runs_only_libraries_code(decoder, *MANAGERS) or any(map(why_not_stock, wrappers)):
        return NOT_STOCK
    told_of_documents = {x for module in mixers for x in module.children() if isinstance(x, nn.Conv1d)}
    home = type(decoder).forward.__module__
    mixing = next((x for x in modules if x not in told_of_documents and _may_mix(x, home)), None)
    return None if mixing is None else f"its {type(mixing).__name__} may mix tokens"


def _why_not_mixers(mixers: list[Module]) -> str | None:
    """A mixer's input is 0 in the padding on the left. Only without biases does that leave its state at 0 too."""
    parts = [None if why_bypassed(x) else current_part(x) for x in mixers]
    if not all(isinstance(part, recurrent.Recurrent) and not part.left for part in parts):
        return f"it has a {mixer.NAME} that is not tilewright's"
    layers = (x for module in mixers for x in inside(module) if hasattr(x, "in_features"))
    return f"its {mixer.NAME} has a bias" if any(getattr(x, "bias", None) is not None for x in layers) else None


def _why_not_blocks(decoder: Any, mixers: list[Module]) -> str | None:
    layers = block.layers_of(decoder)
    parts = [current_part(layer) for layer in layers]
    if len(mixers) != sum(isinstance(part, RecurrentBlock) for part in parts):
        return f"it has a {mixer.NAME} that is not in a block"
    if not parts or not all(map(_is_block_throughout, layers, parts)):
        return "its layers are not all blocks"
    # Other positions than a rotation's may be counted from the mask.
    of_tokens = set(decoder.get_input_embeddings().modules())  # PEFT may have given that a copy to train.
    has_table = any(isinstance(x, nn.Embedding) and x not in of_tokens for x in inside(decoder))
    if has_table or not any(x.largest.rotation for x in parts):
        return "its positions are not a rotation's"
    return _why_not_mixers(mixers)


def _may_mix(module: Module, home: str) -> bool:
    """Whether a library's module may mix tokens. Those of the model's `home` file are known, but a user may have put
    in any other."""
    if isinstance(module, nn.Embedding):  # With either setting, a token's row depends on which others are looked up.
        return module.scale_grad_by_freq or module.max_norm is not None
    if (forward := type(module).forward) is Module.forward or isinstance(current_part(module), GatedNorm):
        return False
    if forward.__module__.startswith("torch.nn.modules."):
        return not isinstance(module, (*BY_TOKEN, *ACTIVATIONS)) or len(getattr(module, "normalized_shape", ())) > 1
    return forward.__module__.startswith("transformers.models.") and forward.__module__ != home


def _is_block_throughout(layer: Module, part: object) -> bool:
    """Whether the layer is one block, or a block that is followed by an MLP or by experts."""
    if not isinstance(part, block.Block):
        return False
    if (rest := part.largest.rest) is None:
        return part.largest.design.mlp is not None
    return isinstance(part_of(after := inner(layer, rest.branch.last)), mlp.MLP) or _has_experts(after)


def _has_experts(module: Module) -> bool:
    """Whether one of its children is experts, perhaps inside PEFT's adapters."""
    return any(hasattr(getattr(x, "get_base_layer", lambda x=x: x)(), "_apply_gate") for x in module.children())
