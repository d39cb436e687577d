"""Tries `enable` on every causal language model in Transformers. `python -m tests.hf.sweep` writes docs/models.md."""

import copy
import inspect
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tilewright as tw
from tests.hf.tiny import transformers
from tilewright.hf import by_token
from tilewright.hf.parts import block
from tilewright.hf.switch import part_of

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
VOCABULARY, LENGTH, DOCUMENTS, MOST_PARAMETERS = 97, 16, (9, 7), 3e7
SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width d_embed "
    "max_position_embeddings n_positions mamba_d_ssm attention_hidden_size embedding_dim input_embedding_size "
    "output_embedding_size moe_latent_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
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
VISION = {"image_size": 16, "patch_size": 8, "depth": 1, "num_heads": 4, "out_hidden_size": 64}


class Outcome(NamedTuple):
    status: str  # "matches", "departs", "refused" or "not built"
    note: str = ""
    parts: str = ""
    packed: str = ""  # "apart", or "refused"
    blocks: str = ""  # "whole", "attention", or both


HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
HEADS_OF_16 = {"head_dim": 16}
SPECIAL = {  # what the rules above cannot know
    "bailing_hybrid": {"head_dim": 16, "num_experts": 4, "num_expert_group": 1, "num_experts_per_tok": 2, **HYBRID},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": HEADS_OF_16,
    "hunyuan_v1_moe": HEADS_OF_16,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": HEADS_OF_16,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The arguments of a tiny configuration of its class."""
    settings = {}
    for name, x in config.to_dict().items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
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
    if config.model_type.startswith("gemma4") and "head_dim" in settings:
        settings["global_head_dim"] = settings["head_dim"]
    return settings | ({"is_decoder": True} if "is_decoder" in vars(config) else {})


def build(family, attention="eager", **changes):
    settings = shrunk(transformers.AutoConfig.for_model(family)) | SPECIAL.get(family, {}) | changes
    options = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": torch.float32}

    def model():
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
        return transformers.AutoModelForCausalLM.from_config(config, **options)

    with torch.device("meta"):
        assert model().num_parameters() < MOST_PARAMETERS, "it stays large"
    torch.manual_seed(0)
    built = model()
    for parameter in built.parameters():  # large enough that a wrong score shows
        parameter.detach().add_(0.08 * torch.randn_like(parameter))
    return built


def multimodal(family):
    settings = shrunk(config := transformers.AutoConfig.for_model(family))
    text, vision = settings["text_config"], settings.get("vision_config", {})
    vision |= {name: x for name, x in VISION.items() if hasattr(config.vision_config, name)}
    if family.startswith("qwen"):
        text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    vision |= {"deepstack_visual_indexes": [0]} if family.startswith("qwen3_vl") else {}
    text |= {"hidden_size_per_layer_input": 0} if family == "gemma4" else {}
    settings |= {"mm_tokens_per_image": 4, "image_token_index": 96} if family == "gemma3" else {}
    built = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(family, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    for parameter in built.parameters():
        parameter.detach().add_(0.08 * torch.randn_like(parameter))
    return built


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


def one_by_one(model, inputs):
    """The step that a packed batch stands for, with each document as a row of its own."""
    if not takes_positions(model):  # they then run on through the row
        document = (inputs["position_ids"] == 0).cumsum(1)
        hidden = (document[:, :, None] != document[:, None]) | torch.ones(LENGTH, LENGTH).triu(1).bool()
        return step(model, inputs | {"attention_mask": hidden[:, None] * torch.finfo(torch.float32).min})
    rows = {name: [y for row in x for y in row.split(DOCUMENTS)] for name, x in inputs.items()}
    padded = {name: pad_sequence(x, True, -100 if name == "labels" else 3) for name, x in rows.items()}
    return step(model, padded | {"position_ids": torch.arange(max(DOCUMENTS)).expand(len(rows["labels"]), -1)})


def generate(model, inputs):
    prompts = {name: inputs[name][:, :-5] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    generated = model.eval().generate(**prompts, **options, output_logits=True, return_dict_in_generate=True)
    return (torch.stack(generated.logits),)


def attempt(function, *arguments):
    """`None` where Transformers itself fails."""
    try:
        found = function(*arguments)
    except Exception:
        return None
    return found if all(x.isfinite().all() for x in found) else None


def same(found, expected):
    return all((x - y).norm() <= 2e-4 * y.norm() for x, y in zip(found, expected, strict=True))


@torch.no_grad()
def logits_of(model, tokens, positions, more):
    return (model.eval()(tokens, position_ids=positions, **more).logits,)


def takes_positions(stock):
    if stock.config.model_type == "mamba2":  # It needs none, so a document is what it is alone.
        return True
    tokens, positions = (batches()["packed"][name] for name in ("input_ids", "position_ids"))
    return "position_ids" in inspect.signature(stock.get_decoder().forward).parameters or not same(
        *(logits_of(stock, tokens, x, {"use_cache": False}) for x in (positions, None))
    )


def packed_outcome(model, stock):
    """Tests the promise itself, since `eager` lets documents mix too: with and without a cache or a mask, changing the
    first document changes none of the second's logits. Where positions count, each also equals the document alone."""
    given, first, found = batches()["packed"], DOCUMENTS[0], set()
    tokens, positions = given["input_ids"], given["position_ids"]
    changed, offsets = tokens + (torch.arange(LENGTH) < first), torch.tensor([0, *DOCUMENTS * 2]).cumsum(0).int()
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": first, "max_length_k": first}
    for more in ({"use_cache": False}, {}, {"attention_mask": torch.ones_like(tokens)}, lengths):
        if "use_cache" not in more and attempt(logits_of, stock, tokens, None, {}) is None:
            continue
        try:
            x, y = (logits_of(model, x, positions, more)[0][:, first:] for x in (tokens, changed))
        except ValueError as error:
            assert "cannot keep packed documents apart" in str(error)
            found.add("refused")
            continue
        assert same([x], [y]), f"the documents mix, given {list(more)}"
        alone = logits_of(stock, tokens[:, first:], positions[:, first:], {"use_cache": False})
        assert not takes_positions(stock) or same([x], alone), f"a document differs from itself alone: {list(more)}"
        found.add("apart")
    return " or ".join(sorted(found))


def block_outcome(model, stock):
    if not any(isinstance(part_of(x), block.Block) for x in model.modules()):
        return ""
    padded = batches()["padded"]
    for function in (generate, step):
        expected = attempt(function, stock, padded)
        assert expected is None or same(function(model, padded), expected), f"{function.__name__} differs in blocks"
    reasons = {row.reason for row in tw.hf.explain(model) if row.part == block.NAME}
    found = ["whole"] * ("" in reasons) + ["attention"] * any(x.startswith(block.ONLY_ATTENTION) for x in reasons)
    return " or ".join(found)


def shares_prefixes(model, stock, options):
    """Also checks that the results are those of the whole batch, whether it does or not."""
    tokens = batches()["plain"]["input_ids"].repeat(2, 1)
    tokens[:, :6], tokens[2, -4:] = tokens[0, :6], 3
    real = torch.ones_like(tokens)
    real[3, -3:] = 0
    inputs = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real > 0, -100)}
    expected = attempt(step, stock, inputs)
    tw.hf.enable(model, **options, share_prefixes=True)
    assert expected is None or same(step(model, inputs), expected), "it differs with shared prefixes"
    return [row.reason for row in tw.hf.explain(model) if row.part == "shared prefixes"] == [""]


def enabled(family):
    """With as much as it takes; the options for that; and the refusal of its attention, if any."""
    model, options, refusal = build(family), {"logits": False}, ""
    while True:
        try:
            return tw.hf.enable(model, **options), options, refusal
        except ValueError as error:
            subject, _, cause = str(error).partition(": ")
            if "logits=False" in subject:
                del options["logits"]
            else:
                name = subject.split()[-1]
                assert options.get(name, True) and name in ("attention", "experts")
                options[name], refusal = False, cause.partition(". ")[0] if name == "attention" else refusal


def outcome(family):
    """Raises if what `enable` accepts then fails, or departs without a warning."""
    inputs = batches()
    try:
        sees_the_future = family == "moshi" and transformers.__version__.startswith("5.17.")  # in `eager`, unmasked
        stock = build(family, "sdpa" if sees_the_future else "eager")
        step(stock, inputs["plain"])
    except Exception as error:
        return Outcome("not built", repr(error))
    with warnings.catch_warnings(record=True, action="always") as caught:
        (ours, options, refusal), notes = enabled(family), {}
        packed = "" if refusal else packed_outcome(ours, stock)
        trials = [(step, inputs["plain"]), (step, inputs["padded"]), (generate, inputs["padded"])]
        for function, given in trials + [(step, inputs["packed"])] * ("refused" not in packed):
            expected = attempt(one_by_one if packed and "position_ids" in given else function, stock, given)
            if expected is None or same(found := function(ours, given), expected):
                continue
            assert any("pad on the right" in str(x.message) for x in caught), f"{function.__name__} differs"
            assert "attention_mask" in given and same(found, function(build(family, "sdpa"), given))
            notes["left padding"] = True
    if refusal:
        return Outcome("refused", refusal)
    with tw.backend("reference"), warnings.catch_warnings(action="ignore"):  # A forced backend runs blocks anywhere.
        blocks = block_outcome(ours, stock)
        parts = {row.part for row in tw.hf.explain(enabled(family)[0]) if row.runs_on != "PyTorch"}
        may_share = blocks or family in by_token.READ_DECODERS
        parts |= {"shared prefixes"} if may_share and shares_prefixes(ours, stock, options) else set()
    shown = sorted(parts - {"attention", "linear layer", "output layer with loss", block.NAME}, key=str.lower)
    remarks = ["needs `experts=False`"] * ("experts" in options) + ["keeps its logits"] * ("logits" not in options)
    remarks += ["ignores `position_ids`"] * (not takes_positions(stock))
    return Outcome("departs" if notes else "matches", "; ".join([*notes, *remarks]), ", ".join(shown), packed, blocks)


def page(outcomes):
    def having(*statuses):
        return {family: x for family, x in outcomes.items() if x.status in statuses}

    def names(families):
        return ", ".join(f"`{family}`" for family in families)

    accepted, refused = having("matches", "departs"), having("refused")
    rows = [f"| `{family}` | {x.parts} | {x.blocks} | {x.packed} | {x.note} |" for family, x in accepted.items()]
    causes = dict.fromkeys(x.note for x in refused.values())
    refusals = [f"- {names(y for y, x in refused.items() if x.note == cause)}: {cause}." for cause in causes]
    lines = [
        "# Transformers models",
        "",
        f"Every causal language model of Transformers {transformers.__version__} is built tiny, and compared with",
        "`eager` in float32: the loss and the gradients of plain, padded and packed batches, of one with shared "
        "prefixes, and generation.",
        "`python -m tests.hf.sweep` writes this page, and `make test-all` checks it.",
        "",
        f"## Accepted ({len(accepted)})",
        "",
        'All match. Those marked "left padding" let it reach the real tokens, and then match `sdpa` and not `eager`;',
        "`enable` warns. The second column leaves out attention and linear layers.",
        "",
        f"{sum(bool(x.blocks) for x in accepted.values())} run as [blocks](integrations.md#blocks): a whole layer, or "
        "its attention beside experts or other code.",
        "",
        'Packed documents are "apart" if changing the first changes none of the logits of the second, and each gives',
        "what it gives alone. That is tried with and without a cache, with a mask of ones, and with `cu_seq_lens_q`.",
        "In a model that ignores `position_ids`, they stay apart but their positions run on through the row.",
        "",
        "| Model type | Also switched | Block | Packed documents | Notes |",
        "|---|---|---|---|---|",
        *rows,
        "",
        f"## Refused by `enable` ({len(refused)})",
        "",
        "With `attention=False` each is accepted, and matches.",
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
