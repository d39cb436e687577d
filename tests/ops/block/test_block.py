"""The block's one node against the same layer in plain PyTorch, in float64."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support import DEVICE, identical, offsets_of, randn, relative_error
from tilewright.core import dispatch
from tilewright.core.seeds import draw_seed
from tilewright.ops.block.api import block, block_around
from tilewright.ops.block.problem import Adapter, Attending, Branch, Design, Heads, Layer, Norm, Rotation
from tilewright.runtime.torch_compat import tree_leaves, tree_map_only

HIDDEN, INNER, HEADS, KEY_HEADS, SIZE = (512, 1408, 4, 2, 128) if DEVICE.type == "cuda" else (48, 80, 4, 2, 16)
LENGTH = 333 if DEVICE.type == "cuda" else 19
CHOICES = {
    "llama": "before",
    "qwen2": "before bias",
    "qwen3": "before head-norms",
    "gemma": "before after head-norms offset softcap window",
    "gemma4": "before after head-norms keys-are-values",
    "olmo2": "after whole-norms",
    "glm": "before after bias partial interleaved fused-mlp",
    "granite": "before multiplier",
    "qwen3.5": "before head-norms gate partial",
    "gpt-oss": "before bias sinks no-mlp",
    "modernbert": "before centred fused fused-mlp",
    "bert": "of-sum centred bias plain-mlp unrotated",
    "only-attention": "fused unrotated no-mlp apart",
    "packed": "before packed",
    "padded": "before padded",
}


def design_of(has):
    def norm(word, name):
        return Norm(name, 1e-5, float(has("offset")), has("centred")) if has(word) else None

    def branch(last):
        before, after, of_sum = (norm(word, f"{last}.{word}") for word in ("before", "after", "of-sum"))
        return Branch(last, before, after, 0.0, 0.3 if has("multiplier") else 1.0, of_sum, not has("apart"))

    def heads(name, number, start):
        found = Heads("qkv", number, start * SIZE, SIZE) if has("fused") else Heads(name, number, 0, SIZE)
        own = norm("head-norms", f"{name}_norm") or norm("whole-norms", f"{name}_norm")
        return found._replace(norm=own, norm_spans_heads=has("whole-norms")) if name != "v" else found

    q, k, v = heads("q", HEADS, 0), heads("k", KEY_HEADS, HEADS), heads("v", KEY_HEADS, HEADS + KEY_HEADS)
    design = Design(SIZE, q, k, v, branch("out"), sinks="sinks" * has("sinks"), interleaved=has("interleaved"))
    if has("keys-are-values"):
        design = design._replace(v=k._replace(norm=Norm("v_norm", 1e-5)))
    if has("gate"):
        design = design._replace(q=q._replace(step=2 * SIZE), gate=Heads("q", HEADS, SIZE, 2 * SIZE))
    up = ("up",) if has("fused-mlp") or has("plain-mlp") else ("gate", "up")
    activation = "gelu" if has("plain-mlp") else "swiglu"
    return design if has("no-mlp") else design._replace(mlp=branch("down"), up=up, activation=activation)


def layer(choices, dtype=torch.bfloat16, stream=None, batch=2):
    has, stream = choices.split().__contains__, stream or dtype
    design = design_of(has)
    rows = {
        name: sum({x[:4]: x.number for x in design.heads.values() if x.layer == name}.values())
        for name in design.projections
    }
    shapes = {name: (number * SIZE, HIDDEN) for name, number in rows.items()} | {"out": (HIDDEN, HEADS * SIZE)}
    shapes |= dict.fromkeys(design.up, (INNER * (1 + has("fused-mlp")), HIDDEN))
    shapes |= {"down": (HIDDEN, INNER)} if design.mlp else {}
    tensors = {f"{name}.weight": randn(*shape, dtype=stream) * shape[1] ** -0.5 for name, shape in shapes.items()}
    biased = [] if not has("bias") else design.layers if len(design.up) == 1 else [*design.projections, "out"]
    biased = [name for name in biased if name != "k" or not has("unrotated")]  # Its gradient would be exactly 0.
    tensors |= {f"{name}.bias": 0.3 * randn(shapes[name][0], dtype=stream) for name in biased}
    widths = {x.norm.name: SIZE * (x.number if x.norm_spans_heads else 1) for x in (design.q, design.k) if x.norm}
    for norm in (x for x in design.norms if x.name != "v_norm"):
        tensors[f"{norm.name}.weight"] = 0.3 * randn(widths.get(norm.name, HIDDEN), dtype=stream) + 1 - norm.offset
        tensors |= {f"{norm.name}.bias": 0.3 * randn(HIDDEN, dtype=stream)} if norm.centred and has("bias") else {}
    tensors |= {"sinks": randn(HEADS, dtype=stream)} if design.sinks else {}
    angles = randn(1, LENGTH, pairs := SIZE // (4 if has("partial") else 2), dtype=torch.float32)
    attending = Attending(window=(7, 0) if has("window") else None, softcap=3.0 if has("softcap") else None)
    if has("packed"):
        attending = attending._replace(offsets=offsets_of(5, LENGTH - 5, *[LENGTH] * (batch - 1)))
    if has("padded"):
        attending = attending._replace(mask=torch.arange(LENGTH, device=DEVICE).expand(batch, 1, 1, -1) < LENGTH - 4)
    return (
        randn(batch, LENGTH, HIDDEN, dtype=stream, grad=True),
        Layer(design, tuple(tensors), tuple(x.requires_grad_() for x in tensors.values()), dtype),
        None if has("unrotated") else Rotation(angles.cos(), angles.sin(), pairs),
        attending,
    )


def adapted(arguments, ranks, dropout=0.0, frozen=True):
    """With float32 adapters of these ranks, by layer."""
    x, weights, *rest = arguments
    tensors = {name: y.requires_grad_(not frozen) for name, y in zip(weights.names, weights.tensors, strict=True)}
    for name, rank in ranks.items():
        rows, columns = tensors[f"{name}.weight"].shape
        tensors[f"{name}.lora_a"] = (randn(rank, columns, dtype=torch.float32) * columns**-0.5).requires_grad_()
        tensors[f"{name}.lora_b"] = (randn(rows, rank, dtype=torch.float32) * rank**-0.5).requires_grad_()
    design = weights.design._replace(
        adapters=tuple(Adapter(name, 0.3 + i / 10, dropout) for i, name in enumerate(ranks))
    )
    return x, weights._replace(design=design, names=tuple(tensors), tensors=tuple(tensors.values())), *rest


def plain_attention(q, k, v, a, sinks=None):
    k, v = (y.repeat_interleave(HEADS // KEY_HEADS, 1) for y in (k, v))
    scores, place = q @ k.mT * SIZE**-0.5, torch.arange(LENGTH, device=DEVICE)
    scores = scores if a.softcap is None else a.softcap * torch.tanh(scores / a.softcap)
    seen = (place[:, None] >= place) & (place[:, None] - place <= (a.window or (LENGTH,))[0])
    if a.offsets is not None:
        document = torch.bucketize(torch.arange(len(q) * LENGTH, device=DEVICE), a.offsets, right=True)
        seen = seen & (document.view(-1, 1, LENGTH, 1) == document.view(-1, 1, 1, LENGTH))
    scores = scores.masked_fill(~(seen if a.mask is None else seen & a.mask), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3)[..., :LENGTH] @ v


def plain(x, layer, rotation, attending, masks=(1, 1), adapters_masks=None):
    d, w = layer.design, dict(zip(layer.names, layer.tensors, strict=True))

    def linear(y, name):
        out = F.linear(y, w[f"{name}.weight"], w.get(f"{name}.bias"))
        for adapter in (z for z in d.adapters if z.layer == name):
            y = y if adapters_masks is None else y * adapters_masks[name] / (1 - adapter.dropout)
            out = out + adapter.scale * F.linear(F.linear(y, w[f"{name}.lora_a"]), w[f"{name}.lora_b"])
        return out

    def normed(y, norm):
        if norm is None:
            return y
        weight = w[f"{norm.name}.weight"] + norm.offset if f"{norm.name}.weight" in w else None
        if norm.centred:
            return F.layer_norm(y, y.shape[-1:], weight, w.get(f"{norm.name}.bias"), norm.eps)
        return F.rms_norm(y, y.shape[-1:], weight, norm.eps)

    def heads(h, rotated=False):
        y = linear(entered, h.layer)[..., h.start + h.step * torch.arange(h.number)[:, None] + torch.arange(SIZE)]
        y = (normed(y.flatten(2), h.norm).view(y.shape) if h.norm_spans_heads else normed(y, h.norm)).transpose(1, 2)
        if not rotated or rotation is None:
            return y
        first = torch.arange(rotation.pairs) * (1 + d.interleaved)
        second, out = first + (1 if d.interleaved else rotation.pairs), y.clone()
        cos, sin = (table.to(y.dtype) for table in rotation[:2])
        out[..., first] = y[..., first] * cos - y[..., second] * sin
        out[..., second] = y[..., second] * cos + y[..., first] * sin
        return out

    def joined(y, branch, mask):
        y = normed(linear(y, branch.last), branch.after) * mask * branch.multiplier
        return normed(x + y, branch.of_sum) if branch.joins else y

    entered = normed(x, d.attention.before)
    attended = plain_attention(heads(d.q, True), heads(d.k, True), heads(d.v), attending, w.get("sinks"))
    attended = attended if d.gate is None else attended * heads(d.gate).sigmoid()
    x = joined(attended.transpose(1, 2).flatten(2), d.attention, masks[0])
    if d.mlp is None:
        return x
    up = torch.cat([linear(normed(x, d.mlp.before), name) for name in d.up], 2)
    return joined(F.gelu(up) if d.activation == "gelu" else F.silu(up[..., :INNER]) * up[..., INNER:], d.mlp, masks[1])


def incoming_for(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)


def results(function, *arguments, **keywords):
    out = function(*arguments, **keywords)
    sources = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    return [out, *torch.autograd.grad(out, sources, incoming_for(out))]


def in_type(arguments, dtype):
    return tree_map_only(
        torch.Tensor,
        lambda x: x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x,
        arguments[:2],
    ) + tuple(arguments[2:])


def assert_as_accurate_as_pytorch(found, arguments, **more):
    truth, stock = (results(plain, *in_type(arguments, x), **more) for x in (torch.float64, torch.bfloat16))
    names = [name for name, x in zip(*arguments[1][1:3], strict=True) if x.requires_grad]
    for name, ours, theirs, right in zip(["out", "x", *names], found, stock, truth, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm(), name


@pytest.mark.parametrize("name", CHOICES)
def test_each_choice_is_as_accurate_as_pytorch(backend, name):
    found = results(block, *(arguments := layer(CHOICES[name])))
    assert backend == "reference" or name == "packed" or found[0].grad_fn.name() == "DecoderBlockBackward"
    assert_as_accurate_as_pytorch(found, arguments)


@pytest.mark.parametrize("name", ["qwen3", "olmo2", "bert"])
def test_float32_weights_and_a_float32_stream(kernels, name):
    found = results(block, *(arguments := layer(CHOICES[name], stream=torch.float32)))
    assert {x.dtype for x in found} == {torch.float32}
    assert_as_accurate_as_pytorch(found, arguments)


@pytest.mark.parametrize("name", ["qwen2", "gemma", "modernbert", "bert", "qwen3-frozen", "bert-adapted"])
def test_fp8_is_as_accurate_as_its_parts(kernels, name):
    name, _, kind = name.partition("-")
    x, weights, *rest = arguments = layer(CHOICES[name])
    if kind:
        x, weights, *rest = adapted(arguments, dict.fromkeys(weights.design.layers, 8), frozen=kind == "frozen")
    if kernels == "ampere" or (DEVICE.type == "cuda" and tw.runtime.target.target_of(DEVICE).arch < 89):
        pytest.skip("it has no FP8 products")
    found = results(block, x, weights._replace(fp8=True), *rest)
    with tw.backend("reference"):
        parts = results(block, x, weights._replace(fp8=True), *rest)
    truth = results(plain, *in_type((x, weights, *rest), torch.float64))
    assert relative_error(found[0], truth[0]) > 0.01
    names = [name for name, y in zip(weights.names, weights.tensors, strict=True) if y.requires_grad]
    for which, ours, theirs, right in zip(["out", "x", *names], found, parts, truth, strict=True):
        assert (ours - right).norm() <= 1.5 * (theirs - right).norm(), which


ALL = ("q", "k", "v", "out", "gate", "up", "down")
ADAPTED = {
    "all": ("qwen3", dict.fromkeys(ALL, 16)),
    "some": ("qwen2", {"q": 1, "v": 17, "up": 8}),
    "large": ("llama", {"k": 200, "out": 64, "gate": 40, "up": 70}),
    "fused": ("modernbert", {"qkv": 8, "up": 24, "down": 3}),
    "bert": ("bert", {"q": 8, "up": 8, "down": 8}),
}


@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_are_as_accurate_as_pytorch(backend, name):
    arguments = adapted(layer(CHOICES[ADAPTED[name][0]]), ADAPTED[name][1], frozen=name != "fused")
    assert_as_accurate_as_pytorch(found := results(block, *arguments), arguments)
    assert identical(found, results(block, *arguments, recomputes=True))


def test_adapters_that_start_at_zero_change_no_bit_and_still_learn(kernels):
    bare = layer(CHOICES["qwen3"])
    arguments = _, weights, *_ = adapted(bare, dict.fromkeys(ALL, 16))
    for b in (x for name, x in zip(weights.names, weights.tensors, strict=True) if name.endswith("lora_b")):
        b.detach().zero_()
    out, _, *grads = results(block, *arguments)
    assert torch.equal(out, block(*bare)) and [bool(x.any()) for x in grads] == [False, True] * len(ALL)


def mask_of(seed, stream, rate, columns):
    """The kernels' hash, in Python's integers."""
    word = 2**32 - 1

    def scramble(x, first, second):
        x = ((x + first) & word) * 0x7FEB352D & word
        x = (x ^ (x >> 15) ^ second & word) * 0x5BD1E995 & word
        return x ^ (x >> 16)

    low, high = seed & word, seed >> 32
    first, second = scramble(stream, high, low + 2), scramble(stream, low + 3, high)
    of_rows = np.array([scramble(i, first, second) | 1 for i in range(2 * LENGTH)], np.uint32)
    of_columns = np.array([scramble(i, second, first + 1) | 1 for i in range(columns)], np.uint32)
    return torch.tensor(of_rows[:, None] * of_columns >= int(rate * 2**31) * 2, device=DEVICE).view(2, LENGTH, columns)


def test_each_adapter_has_a_dropout_mask_of_its_own_in_both_passes(kernels):
    arguments = _, weights, *_ = adapted(layer(CHOICES["qwen3"]), dict.fromkeys(ALL, 16), dropout=0.25)
    torch.manual_seed(0)
    seed, shapes = int(draw_seed(DEVICE)), {name: x.shape for name, x in zip(*weights[1:3], strict=True)}
    masks = {
        name: mask_of(seed, 2 + i, 0.25, shapes[f"{name}.weight"][1]) for i, name in enumerate(weights.design.layers)
    }
    assert (
        abs(masks["q"].float().mean() - 0.75) < 0.04 and abs((masks["q"] & masks["k"]).float().mean() - 0.75**2) < 0.04
    )
    torch.manual_seed(0)
    assert_as_accurate_as_pytorch(results(block, *arguments), arguments, adapters_masks=masks)


def with_dropout(weights, attention, mlp):
    design = weights.design
    mlp = design.mlp and design.mlp._replace(dropout=mlp)
    return weights._replace(design=design._replace(attention=design.attention._replace(dropout=attention), mlp=mlp))


def test_each_branch_has_a_dropout_mask_of_its_own_in_both_passes(kernels):
    x, weights, *rest = layer("before bias plain-mlp unrotated", stream=torch.float32)
    masks = []
    for last, rates in (("out", (0.25, 0.0)), ("down", (0.0, 0.5))):
        ones = tuple(torch.full_like(y, name == f"{last}.bias") for name, y in zip(*weights[1:3], strict=True))
        torch.manual_seed(0)
        masks.append(block(0 * x.detach(), with_dropout(weights._replace(tensors=ones), *rates), *rest))
        kept = masks[-1] != 0
        assert abs(kept.float().mean() + sum(rates) - 1) < 0.04 and not torch.equal(kept[0], kept[1])
        torch.testing.assert_close(masks[-1], kept / (1 - sum(rates)))
    assert abs(torch.corrcoef(torch.stack(masks).flatten(1))[0, 1]) < 0.1
    torch.manual_seed(0)
    found = results(block, x, with_dropout(weights, 0.25, 0.5), *rest)
    truth = results(plain, x, weights, *rest, masks=masks)
    assert all(relative_error(*pair) < 2**-5 for pair in zip(found, truth, strict=True))


@pytest.mark.parametrize("name", ["qwen3", "gemma", "gpt-oss", "bert"])
def test_recomputing_keeps_only_the_input_and_changes_no_bit(kernels, name):
    x, weights, rotation, attending = layer(CHOICES[name])
    weights = with_dropout(weights, 0.1, 0.1) if name == "bert" else weights
    arguments, found, kept = (x, weights, rotation, attending._replace(dropout=0.2)), [], []
    for recomputes in (False, True):
        torch.manual_seed(0)
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda y: kept.append(y) or y, lambda y: y):
            found.append(results(block, *arguments, recomputes=recomputes))
    assert identical(*found)
    assert [y.numel() for y in kept if not any(y is given for given in tree_leaves(arguments))] == [1]  # The seed.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma", "bert", "packed"])
def test_what_is_kept_may_come_back_from_an_offload(kernels, name):
    arguments = layer(CHOICES[name])
    expected = results(block, *arguments)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.detach().contiguous().clone(), lambda y: y):
        assert all(relative_error(*pair) < 2**-7 for pair in zip(results(block, *arguments), expected, strict=True))


@pytest.mark.parametrize("needed", ["x", "out.before.weight", "k.weight", "v.bias", "out.weight", "up.weight"])
def test_one_gradient_alone_is_the_one_among_all(kernels, needed):
    arguments = x, weights, *_ = layer("before bias head-norms")
    source = x if needed == "x" else weights.tensors[weights.names.index(needed)]
    expected = torch.autograd.grad(block(*arguments).square().sum(), source)[0]
    tree_map_only(torch.Tensor, lambda y: y.requires_grad_(y is source), (x, weights))
    loss = block(*arguments).square().sum()
    first, second = (torch.autograd.grad(loss, source, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and relative_error(first, expected) < 2**-8


def test_frozen_weights_cost_no_kept_input(kernels):
    x, weights, *rest = layer(CHOICES["llama"])
    counts = []
    for trained in (True, False):
        out = block(x, tree_map_only(torch.Tensor, lambda y, on=trained: y.requires_grad_(on), weights), *rest)
        counts.append(sum(y is not None for y in out.grad_fn.saved_tensors))
    assert counts[1] == counts[0] - 2


class Additions(torch.profiler.profile):
    """Counts autograd's sums into `.grad`."""

    def __init__(self):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU])

    def count(self):
        return sum(
            x.name == "aten::add_" and "AccumulateGrad" in getattr(x.cpu_parent, "name", "") for x in self.events()
        )


@pytest.mark.parametrize(("name", "stream"), [("qwen3", torch.float32), ("gpt-oss", torch.bfloat16)])
def test_a_later_micro_batch_adds_to_each_grad_itself_with_autograds_bits(kernels, name, stream):
    arguments = x, weights, *rest = layer(CHOICES[name], stream=stream)
    expected = results(block, *arguments)[2:]
    for grad, weight in zip(expected, weights.tensors, strict=True):
        weight.grad = torch.randn_like(weight)
        grad += weight.grad
    out = block(x.detach(), weights, *rest)
    with Additions() as additions:
        out.backward(incoming_for(out))
    assert identical([weight.grad for weight in weights.tensors], expected) and additions.count() == 0


WATCHING = {
    "hook": lambda weight, node, note: weight.register_hook(note),
    "post-accumulate": lambda weight, node, note: weight.register_post_accumulate_grad_hook(note),
    "node-prehook": lambda weight, node, note: node.register_prehook(lambda grads: note(grads[0])),
    "node-hook": lambda weight, node, note: node.register_hook(lambda _, grads: note(grads[0])),
}


@pytest.mark.parametrize("how", [*WATCHING, "grad", "inputs"])
def test_whoever_watches_a_gradient_gets_autograds_own_accumulation(kernels, how):
    arguments = _, weights, *_ = layer(CHOICES["only-attention"])
    (first, second), seen = weights.tensors, []
    first.grad, second.grad = torch.zeros_like(first), torch.zeros_like(second)
    loss = block(*arguments).square().sum()
    expected = torch.autograd.grad(loss, second, retain_graph=True)[0]
    if how in WATCHING:
        WATCHING[how](second, torch.autograd.graph.get_gradient_edge(second).node, seen.append)
    if how != "grad":
        loss.backward(inputs=[second] if how == "inputs" else None)
    assert torch.equal(second.grad, expected * (how != "grad")) and first.grad.any() == (how in WATCHING)
    assert [y is not None for y in seen] == [True] * (how in WATCHING)


@pytest.mark.parametrize("name", ["qwen3", "packed"])
def test_stored_keys_and_values_pass_their_gradients_on(kernels, name):
    def with_keys(*arguments):
        stored = []
        out = block(*arguments, store=lambda *keys: stored.extend(keys))
        assert stored[0].shape == (2, KEY_HEADS, LENGTH, SIZE)
        return torch.cat([out, *(y.transpose(1, 2).flatten(2) for y in stored)], 2)

    found = results(with_keys, *(arguments := layer(CHOICES[name])))
    with tw.backend("reference"):
        expected = results(with_keys, *arguments)
    assert all(relative_error(*pair) < 2**-5 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_rows_bits_depend_neither_on_its_batch_nor_on_gradients_nor_on_who_attends(kernels, name):
    x, *rest = layer(CHOICES[name], batch=5)
    with torch.no_grad():
        assert torch.equal(block(x, *rest)[3:4], alone := block(x[3:4], *rest))
        assert torch.equal(block_around(x[3:4], *rest[:2], functools.partial(tw.attention, causal=True)), alone)
    assert torch.equal(block(x, *rest)[3:4], alone)


def test_a_standby_has_the_bits_of_the_fastest_kernels(kernels, monkeypatch):
    arguments, found = layer(CHOICES["qwen3"]), []
    for is_standby in (False, True):
        monkeypatch.setattr(dispatch, "Plan", functools.partial(dispatch.Plan, is_standby=is_standby))
        dispatch.forget_plans()
        found.append(results(block, *arguments))
    dispatch.forget_plans()
    assert identical(*found)


def test_a_second_derivative_raises(kernels):
    x, *rest = layer(CHOICES["llama"])
    (grad,) = torch.autograd.grad(block(x, *rest).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("name", ["qwen3", "olmo2"])
def test_a_strided_input_and_a_broadcast_gradient(kernels, name):
    x, *rest = layer(CHOICES[name])
    strided = x.detach().transpose(0, 2).contiguous().transpose(0, 2).requires_grad_()
    out, weight = block(x, *rest), rest[0].tensors[3]
    expected = torch.autograd.grad(out, (x, weight), torch.ones_like(out))
    found = torch.autograd.grad(block(strided, *rest).sum(), (strided, weight))
    assert all(relative_error(*pair) < 2**-7 for pair in zip(found, expected, strict=True))
