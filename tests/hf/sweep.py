"""Tries `enable` on every causal language model in Transformers. `python -m tests.hf.sweep` writes docs/models.md."""

import copy
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tilewright as tw
from tests.hf.tiny import transformers

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
VOCABULARY, LENGTH, DOCUMENTS, MOST_PARAMETERS = 97, 16, (9, 7), 3e7
SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width d_embed "
    "max_position_embeddings n_positions mamba_d_ssm attention_hidden_size embedding_dim input_embedding_size "
    "output_embedding_size moe_latent_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "dense_intermediate_size shared_intermediate_size",
    24: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size",
    16: "head_dim global_head_dim v_head_dim q_lora_rank kv_lora_rank o_lora_rank index_head_dim swa_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim kv_channels mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size laurel_rank",
    6: "sliding_window attention_chunk_size attention_window_size sliding_window_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "attention_heads decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace bos_token_id mamba_n_groups n_groups decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}


class Outcome(NamedTuple):
    status: str  # "matches", "departs", "refused" or "not built"
    note: str = ""
    parts: str = ""


def shrunk(config):
    """The arguments of a tiny configuration of its class."""
    settings = {}
    for name, x in config.to_dict().items():
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
        elif name in TINY and (type(x) is int or (x is None and name.endswith(("experts", "per_tok", "heads")))):
            settings[name] = TINY[name]
        elif isinstance(x, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name.endswith(("layer_types", "block_type")) and x:  # with each kind of layer
            settings[name] = (list(dict.fromkeys(x)) * 4)[:4]
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = TINY["qk_rope_head_dim"]
    if "mamba_n_heads" in vars(config):
        settings["mamba_n_heads"] = 4 if "mamba_d_ssm" in settings else 8
    return settings | {name: True for name in ("is_decoder",) if name in vars(config)}


def build(family):
    settings = shrunk(transformers.AutoConfig.for_model(family))
    config = transformers.AutoConfig.for_model(family, **settings)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).num_parameters()
    assert size < MOST_PARAMETERS, "it stays large"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    with torch.no_grad():  # large enough that a wrong score shows
        for parameter in model.parameters():
            parameter.add_(0.08 * torch.randn_like(parameter))
    return model


def batches():
    tokens = torch.randint(3, VOCABULARY - 7, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    real = torch.ones_like(tokens)
    real[0, -5:], real[1, :4] = 0, 0
    positions = torch.cat([torch.arange(n) for n in DOCUMENTS]).expand(2, -1)
    counted = (real * real.roll(1, 1)).bool()
    return {
        "plain": {"input_ids": tokens, "labels": tokens},
        "padded": {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(counted, -100)},
        "packed": {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, -100)},
    }


def step(model, inputs):
    model.train().zero_grad()
    torch.manual_seed(1)
    (loss := model(**inputs, use_cache=False).loss).backward()
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return loss.detach(), torch.cat([x.flatten() for x in grads])


def generate(model, inputs):
    prompts = {name: inputs[name][:, :-5] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return (
        torch.stack(
            model.eval().generate(**prompts, **options, output_logits=True, return_dict_in_generate=True).logits
        ),
    )


def attempt(function, *arguments):
    """`None` where Transformers itself fails."""
    try:
        found = function(*arguments)
    except Exception:
        return None
    return found if all(x.isfinite().all() for x in found) else None


def same(found, expected):
    return all((x - y).norm() <= 2e-4 * y.norm() for x, y in zip(found, expected, strict=True))


def enabled(stock):
    """With as much as it takes, and what it does not take."""
    for options in ({"logits": False}, {}, {"experts": False, "logits": False}, {"experts": False}):
        try:
            return tw.hf.enable(copy.deepcopy(stock), **options), options
        except ValueError as error:
            refusal = error
    raise refusal


def outcome(family):
    """Raises if the model is accepted, and then fails or departs without a warning."""
    inputs = batches()
    try:
        assert step(stock := build(family), inputs["plain"])[1].isfinite().all()
    except Exception as error:
        return Outcome("not built", repr(error))
    try:
        ours, options = enabled(stock)
    except ValueError as refusal:
        return Outcome("refused", str(refusal).partition(": ")[2].partition(". ")[0])
    notes = ["needs `experts=False`"] * ("experts" in options) + ["keeps its logits"] * ("logits" not in options)
    departs = False
    for name, function, given in [
        *((name, step, x) for name, x in inputs.items()),
        ("generation", generate, inputs["padded"]),
    ]:
        if (expected := attempt(function, stock, given)) is not None:
            with warnings.catch_warnings(record=True, action="always") as caught:
                found = function(ours, given)
            if not same(found, expected):
                assert any("packing=False" in str(x.message) for x in caught), f"{name} differs"
                assert same(function(tw.hf.enable(copy.deepcopy(ours), **options, packing=False), given), expected)
                departs = True
    with tw.backend("reference"):
        parts = dict.fromkeys(row.part for row in tw.hf.explain(ours) if row.runs_on != "PyTorch")
    shown = [part for part in parts if part not in ("attention", "linear layer", "output layer with loss")]
    return Outcome("departs" if departs else "matches", "; ".join(notes), ", ".join(sorted(shown, key=str.lower)))


def page(outcomes):
    def having(*statuses):
        return {family: x for family, x in outcomes.items() if x.status in statuses}

    def names(families):
        return ", ".join(f"`{family}`" for family in families)

    accepted, refused = having("matches", "departs"), having("refused")
    rows = [
        f"| `{family}` | {x.parts} | {'; '.join(filter(None, ['packing' * (x.status == 'departs'), x.note]))} |"
        for family, x in accepted.items()
    ]
    causes = dict.fromkeys(x.note for x in refused.values())
    refusals = [f"- {names(y for y, x in refused.items() if x.note == cause)}: {cause}." for cause in causes]
    lines = [
        "# Transformers models",
        "",
        f"Every causal language model of Transformers {transformers.__version__} is built tiny, and compared with `eager`",
        "in float32: the loss and the gradients of plain, padded and packed batches, and generation.",
        "`python -m tests.hf.sweep` writes this page, and `make test-all` checks it.",
        "",
        f"## Accepted ({len(accepted)})",
        "",
        'All match. Those marked "packing" keep packed documents apart where `eager` lets them mix, and warn once;',
        "`packing=False` turns that off. The second column leaves out attention and linear layers.",
        "",
        "| Model type | Also switched | Notes |",
        "|---|---|---|",
        *rows,
        "",
        f"## Refused by `enable` ({len(refused)})",
        "",
        *refusals,
        "",
        f"## Not tried ({len(having('not built'))})",
        "",
        f"The sweep cannot make a tiny one that trains: {names(having('not built'))}.",
    ]
    return "\n".join(lines) + "\n"


def noted(family):
    try:
        return outcome(family)
    except Exception as error:
        return Outcome("fails", f"{type(error).__name__}: {error}"[:300])


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with ProcessPoolExecutor() as pool:
        chosen = sys.argv[1:] or FAMILIES
        found = dict(zip(chosen, pool.map(noted, chosen), strict=True))
    for family, x in found.items():
        if x.status in ("fails", "not built"):
            print(f"{family} {x.status}: {x.note[:200]}")
    if not sys.argv[1:]:
        PAGE.write_text(page(found))
    raise SystemExit(any(x.status == "fails" for x in found.values()))
