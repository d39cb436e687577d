"""A block is invisible: whatever a user can see or attach works as on stock, by the block or by the layer's parts."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import tilewright as tw
from tests.hf import tiny
from tests.support import DEVICE, relative_error, slow
from tilewright.hf.parts import block

WHOLE = ["llama", "qwen3", "gemma2", "gemma4_text", "phi3", "granite", "glm", "olmo2", "qwen3_5_text", "starcoder2"]
IN_PART = dict.fromkeys(["gpt_oss", "qwen3_moe", "olmoe"], "its mlp is not a plain MLP")
IN_PART["cohere"] = "its projections are not just Q, K, V and a gate"


@pytest.fixture(autouse=True)
def on_the_portable_kernels():
    """They multiply in float32, in which a model can be held to stock's results."""
    with tw.backend("portable"):
        yield


def pair(family="qwen3", **changes):
    changes |= {"residual_multiplier": 0.4} if family == "granite" else {}
    return [model.train() for model in tiny.pair(family, **changes)]


def nodes(result):
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def blocks_in(model, **inputs):
    return nodes(model(tiny.tokens(), **inputs).logits).count("DecoderBlockBackward")


def reasons(model):
    return {row.reason: row.modules for row in tw.hf.explain(model) if row.part == block.NAME}


def assert_as_stock(ours, stock, padding="none", **more):
    inputs, real = tiny.batch("llama", padding)
    tiny.assert_same(tiny.run(ours, inputs | more, real), tiny.run(stock, inputs | more, real))


@pytest.mark.parametrize(
    "family", [*WHOLE[:3], "bert", "qwen3_moe", *slow(*WHOLE[3:], "modernbert", "gpt_oss", "olmoe", "cohere")]
)
def test_a_layer_is_one_node_with_stocks_results(family):
    ours, stock = pair(family)
    assert blocks_in(ours) == 2
    assert set(reasons(ours)) == {"" if family not in IN_PART else block.ONLY_ATTENTION + IN_PART[family]}
    assert_as_stock(ours, stock, "middle", **{} if "bert" in family else {"use_cache": False})


def test_nothing_else_is_recorded_for_a_layer():
    short, long = (nodes(pair(num_hidden_layers=n)[0](tiny.tokens(), use_cache=False).logits) for n in (1, 3))
    added = [name for name in set(long) if long.count(name) > short.count(name)]
    assert sorted(added) == ["DecoderBlockBackward", "torch::autograd::AccumulateGrad"]


def test_packed_documents_and_a_cache():
    ours, stock = pair()
    positions = torch.cat([torch.arange(n) for n in (12, 8)]).expand(2, -1).to(DEVICE)
    assert_as_stock(ours, stock, position_ids=positions, use_cache=False)
    found = []
    for model in (ours, stock):
        first = model(tiny.tokens(), use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"
        found.append(tiny.results(model, model(tiny.tokens(length=3), **{name: first[name]}).logits))
    tiny.assert_same(*found)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("self_attn.q_proj", 1),
        ("mlp.act_fn", 2),
        *slow(("self_attn.k_norm", 1), ("self_attn", 1), ("input_layernorm", 2)),
    ],
)
def test_a_hook_counts_from_the_step_after_it_is_added_until_it_is_removed(name, left):
    ours, stock = models = pair()

    def doubled(module, inputs, out):
        return (2 * out[0], None) if isinstance(out, tuple) else 2 * out

    assert blocks_in(ours) == 2
    handles = [model.model.layers[1].get_submodule(name).register_forward_hook(doubled) for model in models]
    assert_as_stock(ours, stock)
    assert blocks_in(ours) == left and sum("hooks" in reason for reason in reasons(ours)) == 1
    for handle in handles:
        handle.remove()
    assert blocks_in(ours) == 2 and reasons(ours) == {"": 2}


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3", lambda layer: setattr(layer.self_attn, "scaling", 0.7)),
        *slow(
            ("qwen3", lambda layer: setattr(layer.self_attn, "q_norm", torch.nn.Identity())),
            ("qwen3", lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.1)),
            ("qwen3", lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh())),
            ("qwen3", lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU())),
            ("qwen3", lambda layer: setattr(layer, "mlp", torch.nn.Tanh())),
            ("qwen3", lambda layer: setattr(layer.self_attn.o_proj, "forward", torch.sin)),
            ("granite", lambda layer: setattr(layer, "residual_multiplier", 0.9)),
            ("phi3", lambda layer: setattr(layer.resid_mlp_dropout, "p", 1.0)),
        ),
    ],
)
def test_a_change_after_the_first_step_counts(family, change):
    ours, stock = models = pair(family)
    assert blocks_in(ours) == 2
    for model in models:
        change(model.model.layers[0])
    assert_as_stock(ours, stock)


@pytest.mark.filterwarnings("ignore:For backward hooks", "ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["full_backward_pre", *slow("forward_pre")])
def test_a_hook_for_all_modules_counts(kind):
    def doubled(module, values):
        return (2 * values[0],) if getattr(module, "out_features", None) == 48 else None

    ours, stock = pair(num_hidden_layers=1)
    assert blocks_in(ours) == 1
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(doubled):
        assert_as_stock(ours, stock)


def test_a_patch_of_the_layers_class_counts(monkeypatch):
    ours, stock = pair()
    kind = type(stock.model.layers[0])
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs) / 2))
    assert_as_stock(ours, stock)
    assert blocks_in(ours) == 0


def test_a_model_that_scales_queries_by_their_position_is_no_block():
    """The factor is exactly 1 at every position that a small input has."""
    config = tiny.transformers.AutoConfig.for_model("ministral3", **tiny.COMMON | tiny.GROUPS)
    model = tw.hf.enable(tiny.transformers.AutoModelForCausalLM.from_config(config).to(DEVICE))
    assert blocks_in(model) == 0 and all(reason.startswith(block.BY_PARTS) for reason in reasons(model))


def test_hidden_states_are_stocks_and_leave_the_blocks_in_place():
    ours, stock = pair()
    found, expected = (model(tiny.tokens(), output_hidden_states=True).hidden_states for model in (ours, stock))
    assert len(found) == 3 and all(relative_error(*both) < 1e-5 for both in zip(found, expected, strict=True))
    assert blocks_in(ours) == 2


def test_frozen_weights_accumulation_and_hooks_on_gradients():
    calls = []
    for model in (models := pair()):
        model.model.layers[0].requires_grad_(False)
        model.model.layers[1].input_layernorm.requires_grad_(False)
        weight = model.model.layers[1].self_attn.k_proj.weight
        weight.register_hook(lambda grad: calls.append(1) or 3 * grad)
        for length in (9, 14):
            model(tiny.tokens(length=length), labels=tiny.tokens(length=length)).loss.backward()
            weight.data.mul_(1.5)
    assert len(calls) == 4
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad is None) == (stock.grad is None)
        assert ours.grad is None or relative_error(ours.grad, stock.grad) < 1e-4


def test_float32_weights_under_autocast():
    ours, stock = pair()
    truth = tiny.run(stock, {"input_ids": tiny.tokens()})
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert blocks_in(ours) == 2
        found, theirs = (model(tiny.tokens(), output_hidden_states=True) for model in (ours, stock))
    assert [x.dtype for x in found.hidden_states] == [x.dtype for x in theirs.hidden_states]
    found, theirs = tiny.results(ours, found.logits), tiny.results(stock, theirs.logits)
    assert all((found[name] - x).norm() <= 2 * (theirs[name] - x).norm() for name, x in truth.items())


def kept_by(model):
    """The elements that autograd holds after a forward pass, without the weights."""
    kept = {}

    def note(x):
        kept[x.data_ptr()] = x.numel() * (not isinstance(x, torch.nn.Parameter))
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = model(tiny.tokens(), use_cache=False)
    return sum(kept.values()), result


@pytest.mark.parametrize(("family", "reentrant"), [("qwen3", False), *slow(("gemma2", True), ("qwen3_moe", False))])
def test_checkpointing(family, reentrant):
    ours, stock = pair(family)
    whole = kept_by(ours)[0]
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    kept, result = kept_by(ours)
    assert kept < whole / 2
    assert family == "qwen3_moe" or "CheckpointFunctionBackward" not in nodes(result.logits)
    assert_as_stock(ours, stock, "right", use_cache=False)
    for model in (ours, stock):
        model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, x, y: 2 * y)
    assert kept_by(ours)[0] < whole / 2
    assert_as_stock(ours, stock, use_cache=False)
    assert b"tilewright" not in pickle.dumps(tw.hf.disable(ours).model.layers[1])


def test_a_block_keeps_no_more_than_its_parts():
    ours, by_parts = pair()[0], pair()[0]
    for layer in by_parts.model.layers:
        layer.self_attn.register_forward_hook(lambda *_: None)
    assert kept_by(ours)[0] <= kept_by(by_parts)[0]


@pytest.mark.slow
def test_pytorchs_checkpoint_wrapper():
    ours, stock = pair()
    expected = tiny.run(stock, inputs := {"input_ids": tiny.tokens(), "use_cache": False})
    apply_activation_checkpointing(ours, check_fn=block.is_candidate)
    found = {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in tiny.run(ours, inputs).items()}
    tiny.assert_same(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "checkpointing"), [("qwen3", False), ("qwen3", True), ("cohere", False)])
def test_it_compiles_as_one_graph(family, checkpointing):
    ours, stock = pair(family)
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    expected = tiny.run(stock, inputs := {"input_ids": tiny.tokens(), "use_cache": False})
    tiny.assert_same(tiny.run(ours, inputs), expected)
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    tiny.assert_same(tiny.run(ours, inputs, wrap=compiled), expected)


@pytest.mark.parametrize("as_buffers", [False, *slow(True)])
def test_weights_that_are_not_parameters_count(as_buffers):
    ours, stock = pair("starcoder2", num_hidden_layers=1)
    for module in ours.model.layers.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            (module.register_buffer if as_buffers else module.__setattr__)(name, weight.detach())
    assert relative_error(ours(tiny.tokens()).logits, stock(tiny.tokens()).logits) < 1e-5
    assert blocks_in(ours) == 1


@pytest.mark.slow
def test_copies_are_blocks_of_their_own():
    ours, stock = pair()
    ours.gradient_checkpointing_enable()
    blocks_in(ours)
    twin = copy.deepcopy(ours)
    ours.model.layers[0].mlp.up_proj.weight.data.zero_()
    assert blocks_in(twin) == 2
    assert_as_stock(twin, stock, use_cache=False)


@pytest.mark.parametrize("family", ["qwen3", *slow("gemma4_text", "gpt_oss", "qwen3_5_text")])
def test_generation_runs_the_blocks_stages(family, monkeypatch):
    from tilewright.ops.block import operation

    calls, before = [], operation.before_attention
    monkeypatch.setattr(operation, "before_attention", lambda *given: calls.append(1) or before(*given))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = [torch.stack(x.eval().generate(**tiny.batch(family, "left")[0], **options).logits) for x in pair(family)]
    assert len(calls) == 2 * 3 and relative_error(*found) < 1e-5


def test_heads_that_are_pruned_through_data_after_the_first_step_count():
    ours, stock = models = pair("llama")
    assert blocks_in(ours) == 2
    for attention in (model.model.layers[0].self_attn for model in models):
        for name, rows in (("q_proj", 32), ("k_proj", 16), ("v_proj", 16)):
            attention.get_submodule(name).weight.data = attention.get_submodule(name).weight.data[:rows]
        attention.o_proj.weight.data = attention.o_proj.weight.data[:, :32]
    with torch.no_grad():
        assert relative_error(ours(tiny.tokens()).logits, stock(tiny.tokens()).logits) < 1e-5


@pytest.mark.slow
def test_gemma_4_with_shared_keys_an_input_for_each_layer_and_a_factor():
    changes = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    changes |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": tiny.VOCABULARY, "attention_k_eq_v": False}
    for width in (0, 8):
        ours, stock = models = pair("gemma4_text", hidden_size_per_layer_input=width, **changes)
        for model in models:
            model.model.layers[1].layer_scalar.fill_(0.7)
        assert blocks_in(ours, use_cache=False) == 2
        assert_as_stock(ours, stock, use_cache=False)


@pytest.mark.parametrize("family", ["vit", *slow("siglip_vision_model")])
def test_a_vision_tower_runs_as_blocks(family):
    config = tiny.transformers.AutoConfig.for_model(family, **tiny.LLAMA, image_size=16, patch_size=4)
    stock = tiny.transformers.AutoModel.from_config(config, attn_implementation="eager").to(DEVICE).train()
    for parameter in stock.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    ours, pixels = tw.hf.enable(copy.deepcopy(stock)), torch.randn(2, 3, 16, 16, device=DEVICE)
    assert nodes(ours(pixels).last_hidden_state).count("DecoderBlockBackward") == 2
    tiny.assert_same(*(tiny.results(model, model(pixels).last_hidden_state) for model in (ours, stock)))


def test_berts_hidden_states_at_padded_positions_are_stocks():
    found, expected = (model.bert(**tiny.batch("bert", "right")[0]).last_hidden_state for model in pair("bert"))
    assert nodes(found).count("DecoderBlockBackward") == 2 and relative_error(found, expected) < 1e-5


def test_each_dropout_follows_its_own_modules_mode():
    ours, stock = models = pair("bert", hidden_dropout_prob=0.3)
    for module in (x for model in models for x in model.modules() if isinstance(x, torch.nn.Dropout)):
        module.eval()
    assert_as_stock(ours, stock)
    ours.bert.encoder.layer[1].output.dropout.train()
    assert blocks_in(ours) == 2 and relative_error(ours(tiny.tokens()).logits, stock(tiny.tokens()).logits) > 0.05


@pytest.mark.parametrize("family", ["bert", *slow("modernbert", "roberta")])
@pytest.mark.filterwarnings("error")
def test_a_masked_language_model_keeps_its_loss_without_logits(family):
    ours, stock = pair(family)
    tw.hf.enable(ours, logits=False)
    tokens = tiny.tokens(length=80)
    results = [model(tokens, labels=tokens.where(tokens % 5 == 0, -100)) for model in (ours, stock)]
    assert results[0].logits is None
    assert {row.runs_on for row in tw.hf.explain(ours) if "loss" in row.part} == {"tilewright"}
    tiny.assert_same(*(tiny.results(model, x.loss) for model, x in zip((ours, stock), results, strict=True)))


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_so_it_does_as_a_copy_in_one_graph(family):
    ours, stock = pair(family)
    ours, tokens = pickle.loads(pickle.dumps(tw.hf.enable(ours, logits=False))), tiny.tokens()
    torch.compiler.reset()
    with tw.backend("reference"):
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(tokens, labels=tokens)
        assert found.logits is None
        tiny.assert_same(tiny.results(ours, found.loss), tiny.results(stock, stock(tokens, labels=tokens).loss))


@pytest.mark.parametrize("padded", [False, True])
def test_the_host_reads_no_value_of_a_batch_but_its_mask_and_labels(padded, monkeypatch):
    ours, stock = pair("gemma2", use_cache=False)
    inputs = tiny.batch("gemma2", "right" if padded else "none")[0]
    inputs["labels"] = inputs["input_ids"].where(inputs["input_ids"] > 0, -100)
    tw.hf.enable(ours, logits=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "all", lambda *_: pytest.fail("it waits for the GPU"))
        patch.setattr("tilewright.hf.documents.restarts_of", lambda *_: pytest.fail("it waits for the GPU"))
        loss = ours(**inputs).loss
    assert relative_error(loss, stock(**inputs).loss) < 1e-5


def test_a_model_that_has_run_is_freed_when_it_is_dropped():
    def run():
        ours = tw.hf.enable(tiny.build("qwen3", use_cache=False).train(), logits=False)
        ours(**tiny.batch("qwen3", "right")[0], labels=tiny.tokens()).loss.backward()
        return weakref.ref(ours.model.layers[0].mlp.up_proj)

    run()  # The first imports leave garbage of their own.
    gc.disable()
    try:
        assert run()() is None
    finally:
        gc.enable()
