"""Blocks decode frozen weights to the bits that their own libraries give."""

import copy

import pytest
import torch

import tilewright as tw
from tests.hf import tiny
from tests.hf.test_blocks import blocks_in, on_the_portable_kernels, reasons  # noqa: F401
from tests.support import DEVICE, identical, relative_error

peft = pytest.importorskip("peft")
FOUR_BIT = {"nf4": {}, "fp4": {"quant_type": "fp4"}, "nf4-plain-scales": {"compress_statistics": False}}
FOUR_BIT["nf4-as-bfloat16"] = {"quant_storage": torch.bfloat16}


def in_4_bits(linear, **options):
    """The quantized layer, and its weight as its library decodes it."""
    bnb = pytest.importorskip("bitsandbytes")
    options = {"quant_type": "nf4", "compress_statistics": True} | options
    layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype, **options)
    layer.weight = bnb.nn.Params4bit(linear.weight.data.cpu(), module=layer, **options).to(DEVICE)
    return layer, bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).view_as(linear.weight)


def in_fp8(linear, block=(16, 32)):
    """With every finite code, and scales that differ."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    layer = FP8Linear(linear.in_features, linear.out_features, block).to(DEVICE).requires_grad_(False)
    codes = torch.randint(127, layer.weight.shape) + 128 * torch.randint(2, layer.weight.shape)
    layer.weight.data.view(torch.uint8).copy_(codes)
    scales = (
        layer.weight_scale_inv.data.uniform_(2e-4, 1e-3).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    )
    return layer, (layer.weight.float() * scales[: linear.out_features, : linear.in_features]).to(linear.weight.dtype)


def pair(kind, **options):
    """Both are enabled and have the same adapters. The second holds the decoded weights."""
    decoded = tiny.build("qwen3", num_hidden_layers=1, use_cache=False).bfloat16().train()
    stored = copy.deepcopy(decoded)
    stored.is_loaded_in_4bit = kind != "fp8"
    for name, linear in list(decoded.model.layers.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer, linear.weight.data = in_fp8(linear) if kind == "fp8" else in_4_bits(linear, **FOUR_BIT[kind])
            stored.model.layers.set_submodule(name, layer)

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
        for x in filter(lambda x: x.requires_grad, model.parameters()):
            x.data = 0.1 * torch.randn(x.shape, device=DEVICE)
        return tw.hf.enable(model, **options)

    return adapted(stored), adapted(decoded)


def step(model):
    out = model(tiny.tokens(), labels=tiny.tokens())
    return [out.logits, *torch.autograd.grad(out.loss, [x for x in model.parameters() if x.requires_grad])]


@pytest.mark.parametrize("kind", [*FOUR_BIT, "fp8"])
def test_a_step_has_the_bits_of_one_on_the_decoded_weights(kind):
    stored, decoded = pair(kind)
    assert blocks_in(stored) == 1 and set(reasons(stored)) == {""}
    assert identical(step(stored), step(decoded))


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_so_it_has_in_fp8_and_with_checkpointing(kind):
    models = pair(kind, fp8=True)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert identical(*map(step, models))


def test_generation_decodes_too():
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    assert identical(*(model.eval().generate(tiny.tokens(), **options).logits for model in pair("nf4")))


def test_no_decoded_weight_is_kept_for_the_backward_pass():
    stored, decoded = pair("nf4")
    shapes, kept = {x.shape for x in decoded.base_model.model.model.layers.parameters() if not x.requires_grad}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        stored.base_model.model.model(tiny.tokens())
    assert kept and not [x for x in kept if x.ndim == 2 and x.shape in shapes]


def test_with_a_hook_the_library_runs_its_own_code():
    stored, decoded = models = pair("nf4")
    for model in models:
        model.base_model.model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, x, y: 2 * y)
    assert blocks_in(stored) == 0 and relative_error(step(stored)[0], step(decoded)[0]) < 0.03


def test_scales_that_are_swapped_in_count_at_once():
    stored, decoded = pair("nf4-plain-scales")
    step(stored)
    state = stored.base_model.model.model.layers[0].mlp.up_proj.weight.quant_state
    state.absmax = 2 * state.absmax
    decoded.base_model.model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert identical(step(stored), step(decoded))


def with_fp8_experts(**options):
    """Both are enabled, and have adapters on attention. The second holds the decoded weights."""
    from transformers.integrations import finegrained_fp8, moe

    decoded = tiny.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=32, use_cache=False).bfloat16().train()
    stored, plain = copy.deepcopy(decoded), decoded.model.layers[0].mlp.experts
    kind = type("Experts", (finegrained_fp8.FP8Experts,), {"_apply_gate": finegrained_fp8.FP8Experts._apply_gate})
    kind = moe.use_experts_implementation(kind, experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    stored.model.layers[0].mlp.experts = experts = kind(stored.config, (16, 32)).to(DEVICE)
    for name in ("gate_up_proj", "down_proj"):
        weight, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data.uniform_(2e-4, 1e-3)
        weight.view(torch.uint8).copy_(torch.randint(127, weight.shape) + 128 * torch.randint(2, weight.shape))
        getattr(plain, name).data = (
            weight.float() * scales.repeat_interleave(16, 1).repeat_interleave(32, 2)
        ).bfloat16()

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return tw.hf.enable(peft.get_peft_model(model, config), **options)

    return adapted(stored), adapted(decoded)


@pytest.mark.oldest
@pytest.mark.parametrize(("name", "fp8"), [("portable", False), ("portable", True), ("reference", False)])
def test_experts_in_fp8_have_the_bits_of_the_decoded_ones_and_keep_no_copy(name, fp8):
    (stored, decoded), kept = with_fp8_experts(fp8=fp8), []
    with tw.backend(name):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            found = step(stored)
        assert identical(found, step(decoded))
    assert {x.dtype for x in kept if x.shape in ((4, 64, 64), (4, 64, 32))} == {torch.uint8}
    assert [row.runs_on for row in tw.hf.explain(stored) if row.part == "experts"] == ["tilewright"]
