"""Tiny random models of each family, and their batches."""

import copy

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE

transformers = pytest.importorskip("transformers")

VOCABULARY, LENGTH = 97, 20
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPS = LLAMA | {"num_key_value_heads": 2, "head_dim": 16}
TOP_2 = {"num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": GROUPS,
    "gemma2": GROUPS
    | {"sliding_window": 6, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9}
    | {"final_logit_softcapping": 2.5},
    "gpt_oss": GROUPS | TOP_2 | {"sliding_window": 6, "num_local_experts": 4},
    "deepseek_v3": LLAMA | TOP_2 | LATENT | ROUTED | {"num_key_value_heads": 4},
    "mixtral": GROUPS | TOP_2 | {"num_local_experts": 4, "sliding_window": 7},
    "qwen3_moe": GROUPS | TOP_2 | {"num_experts": 4, "moe_intermediate_size": 24},
    "olmoe": LLAMA | TOP_2 | {"num_experts": 4, "num_key_value_heads": 4},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "bert": LLAMA | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0},
}
# Families whose windows or chunks exist only in the mask, and one that never calls a backend.
OTHERS = {
    "phimoe": GROUPS | TOP_2 | {"num_local_experts": 4, "sliding_window": 5, "router_jitter_noise": 0.0},
    "qwen3": GROUPS | {"tie_word_embeddings": True},
    "gemma3_text": GROUPS | {"sliding_window": 6, "query_pre_attn_scalar": 9},
    "phi3": LLAMA | {"num_key_value_heads": 2},
    "granite": GROUPS | {"logits_scaling": 3.0},
    "cohere": LLAMA | {"num_key_value_heads": 2, "logit_scale": 0.4},
    "glm": GROUPS,
    "olmo2": GROUPS,
    "llama4_text": GROUPS | {"num_local_experts": 2, "intermediate_size_mlp": 48, "attention_chunk_size": 6},
    "deepseek_v32": FAMILIES["deepseek_v3"] | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 8},
    "starcoder2": GROUPS | {"residual_dropout": 0.0, "embedding_dropout": 0.0},
    "qwen3_5_text": GROUPS | {"layer_types": ["full_attention"] * 2},
    "gemma4_text": GROUPS
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "global_head_dim": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "modernbert": LLAMA | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "roberta": FAMILIES["bert"],
    "bloom": {"hidden_size": 64, "n_layer": 1, "n_head": 4},
}
DECODERS = [name for name in FAMILIES if name not in ("bert", "t5")]
HEADS = dict.fromkeys(("bert", "modernbert", "roberta"), "AutoModelForMaskedLM") | {"t5": "AutoModelForSeq2SeqLM"}


def build(family, attention="eager", experts="eager", **changes):
    """With weights large enough that a wrong score or bias shows in the logits."""
    settings = COMMON | (FAMILIES | OTHERS)[family] | changes | {"decoder_start_token_id": 1}
    model = getattr(transformers, HEADS.get(family, "AutoModelForCausalLM")).from_config(
        transformers.AutoConfig.for_model(family, **settings),
        attn_implementation=attention,
        experts_implementation=experts,
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" not in name.lower() and "ln_" not in name:
                size = 1.0 if name.endswith(("sinks", "relative_attention_bias.weight")) else 0.15
                parameter.copy_(size * torch.randn(parameter.shape, generator=generator))
            else:
                parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.to(DEVICE)


def pair(family, **changes):
    """The same model twice: ours, and eager."""
    eager = build(family, **changes)
    return tw.hf.enable(copy.deepcopy(eager), experts=family != "llama4_text"), eager


def tokens(rows=2, length=LENGTH):
    return torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def batch(family, padding="none"):
    """The model's arguments, and which of its logits mean something."""
    real = torch.ones(2, LENGTH, dtype=torch.bool, device=DEVICE)
    real[1, {"none": slice(0), "right": slice(-7, None), "left": slice(7), "middle": slice(4, 9)}[padding]] = False
    inputs = {"input_ids": tokens() * real} | ({} if padding == "none" else {"attention_mask": real.long()})
    if family == "t5":
        real = real[:, 3:-3]
        inputs |= {"decoder_input_ids": tokens(length=LENGTH - 6)}
        inputs |= {} if padding == "none" else {"decoder_attention_mask": real.long()}
    return inputs, real


def results(model, logits):
    """The logits, and each parameter's gradient for a fixed random sum of them."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    model.zero_grad()
    (logits * weights).sum().backward()
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
    return {"logits": logits.detach()} | grads


def run(model, inputs, real=..., wrap=lambda model: model):
    return results(model, wrap(model)(**inputs).logits[real])


def assert_same(found, expected):
    """To float32's rounding. A gradient that is 0 in theory is measured against the others."""
    typical = max(x.abs().max().item() for name, x in expected.items() if name != "logits")
    for name, x in expected.items():
        allowed = 2e-4 * x.abs().max().item() + (0 if name == "logits" else 1e-6 * typical)
        assert (found[name] - x).abs().max().item() <= allowed, name
