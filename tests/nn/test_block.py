"""`TransformerBlock` is its children called one by one, whether or not it runs as one node."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support import DEVICE, gradients, identical, offsets_of, randn, relative_error

OPTIONS = {
    "llama": {"key_heads": 2},
    "qwen3": {"key_heads": 1, "head_size": 32, "head_norms": True, "window": (5, 0), "interleaved": True},
    "vit": {"activation": "gelu", "norm": "layer", "bias": True, "causal": False, "softcap": 4.0},
}


def built(mlp=40, **options):
    block = tw.nn.TransformerBlock(64, 4, mlp, **options, device=DEVICE)
    for parameter in block.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return block


def inputs(length=12):
    angles = randn(length, 8, dtype=torch.float32)
    return randn(2, length, 64, dtype=torch.float32, grad=True), angles.cos(), angles.sin()


def results(block, x, *tables, **more):
    out = block(x, *tables, **more)
    out = out[0] + out[1] if isinstance(out, tuple) else out
    return [out, *gradients(out, x, *block.parameters())]


def by_parts(block):
    twin = copy.deepcopy(block)
    twin.qkv.register_forward_hook(lambda *_: None)
    return twin


def assert_close(found, expected):
    assert all(relative_error(*pair) < 1e-4 for pair in zip(found, expected, strict=True))


@pytest.fixture(autouse=True)
def on_the_portable_kernels():
    with tw.backend("portable"):
        yield


def test_it_is_pytorchs_own_pre_norm_layer():
    theirs = torch.nn.TransformerEncoderLayer(64, 4, 40, 0.0, "gelu", batch_first=True, norm_first=True, device=DEVICE)
    ours = built(activation="gelu", norm="layer", bias=True, causal=False)
    names = {"attention_norm.": "norm1.", "mlp_norm.": "norm2.", "qkv.": "self_attn.in_proj_"}
    names |= {"project.": "self_attn.out_proj.", "mlp.up.": "linear1.", "mlp.down.": "linear2."}
    state = ours.state_dict()
    theirs.load_state_dict({new + end: state[old + end] for old, new in names.items() for end in ("weight", "bias")})
    x, real = inputs()[0], torch.arange(12, device=DEVICE) < torch.tensor([[12], [7]], device=DEVICE)
    assert relative_error(ours(x, mask=real), theirs(x, src_key_padding_mask=~real)) < 1e-5


@pytest.mark.parametrize("name", OPTIONS)
def test_one_node_gives_what_its_children_do(name):
    block, given = built(**OPTIONS[name]), inputs()
    assert block(*given).grad_fn.name() == "DecoderBlockBackward"
    assert_close(results(block, *given), results(by_parts(block), *given))


def test_packed_sequences_stay_apart():
    block, x = built(), inputs()[0]
    for form in (block, by_parts(block)):
        assert relative_error(form(x, cu_seqlens=offsets_of(5, 7, 12))[:1, 5:], block(x[:1, 5:])) < 1e-5


def test_experts_and_an_attention_of_ones_own():
    block, given = built(tw.nn.MoE(64, 16, 4, 2, device=DEVICE), key_heads=4), inputs()
    expected = results(by_parts(block), *given)
    assert_close(results(block, *given), expected)
    assert_close(results(block, *given, attend=lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)), expected)


@pytest.mark.parametrize("child", ["attention_norm", "project", "mlp", "mlp.down"])
def test_a_hook_on_a_child_counts(child):
    block, given = built(), inputs()
    for form in (forms := [block, by_parts(block)]):
        form.get_submodule(child).register_forward_hook(lambda module, x, y: 2 * y)
    assert relative_error(forms[0](*given), forms[1](*given)) < 1e-5


def test_pefts_adapters_count():
    peft = pytest.importorskip("peft")
    block, given = built(), inputs()
    before = block(*given)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["qkv", "down"], init_lora_weights=False), block)
    assert relative_error(block(*given), before) > 0.01


@pytest.mark.parametrize("hooked", [False, True])
def test_recomputing_changes_no_bit(hooked):
    block, given, found = built(dropout=0.2, attention_dropout=0.1), inputs(), []
    block = by_parts(block) if hooked else block
    for block.recompute in (False, True):
        torch.manual_seed(0)
        found.append(results(block, *given))
    assert identical(*found) and torch.equal(block.eval()(*given), block(*given))


def test_under_autocast_the_stream_stays_float32():
    block, given = built(), inputs()
    expected = block(*given)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = block(*given)
    assert found.dtype == torch.float32 and 1e-4 < relative_error(found, expected) < 2**-6


def test_no_tokens_and_no_memory():
    assert built()(*inputs(0)).shape == (2, 0, 64)
    with tw.backend("reference"):
        assert built().to("meta")(torch.empty(2, 9, 64, device="meta")).shape == (2, 9, 64)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_it_compiles_as_one_graph(recompute):
    block = built(**OPTIONS["qwen3"], recompute=recompute)
    compiled = copy.deepcopy(block)
    compiled.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for given in map(inputs, (12, 17)):
        assert_close(results(compiled, *given), results(block, *given))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: built(key_heads=3), "multiple of key_heads"),
        (lambda: built(head_size=1024), "head_size must be"),
        (lambda: built(norm="batch"), "norm must be"),
        (lambda: built(dropout=1.0), "dropout must be"),
        (lambda: built(activation="tanh"), "activation must be"),
        (lambda: built(window=(-1, 0))(*inputs()), "cannot be negative"),
        (lambda: built(window=3)(*inputs()), "must be a pair"),
        (lambda: built(eps=-1.0), "eps must not be"),
        (lambda: built()(inputs()[0][0]), "x must have shape"),
        (lambda: built()(*inputs()[:2]), "sin must be a tensor"),
        (lambda: built()(inputs(5)[0], *inputs()[1:]), "cos must have shape"),
        (lambda: built(head_size=8)(*inputs()), "cos has 8 columns"),
        (lambda: built()(*inputs(), mask=inputs()[0][..., 0]), "mask must be torch.bool"),
        (lambda: built()(*inputs(), cu_seqlens=offsets_of(24), attend=print), "at most one of"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
