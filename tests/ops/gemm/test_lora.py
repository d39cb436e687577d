"""`tw.LoRA` in each function that takes it, against the same sums in plain PyTorch, in float64."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support import DEVICE, identical, offsets_of, randn, relative_error
from tilewright.ops.gemm.checks import why_no_fp8
from tilewright.runtime.torch_compat import tree_leaves, tree_map_only

HIDDEN, INNER, SIZES = (520, 1416, (700, 0, 131, 1)) if DEVICE.type == "cuda" else (40, 24, (13, 0, 5, 1))
EXPERTS, TOKENS = len(SIZES), sum(SIZES) + 3  # The last rows have no expert.


def weight(*shape, dtype=torch.bfloat16, grad=False):
    return (randn(*shape, dtype=dtype) * shape[-1] ** -0.5).requires_grad_(grad)


def adapter(like, rank, dropout=0.0, dtype=torch.float32):
    if not rank:
        return None
    *experts, rows, columns = like.shape
    a, b = weight(*experts, rank, columns, dtype=dtype, grad=True), weight(*experts, rows, rank, dtype=dtype, grad=True)
    return tw.LoRA(a, b, 0.7, dropout)


def product(x, w, lora, expert=...):
    return x @ w[expert].T + (0 if lora is None else lora.scale * (x @ lora.a[expert].T) @ lora.b[expert].T)


def swiglu(x):
    return F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def plain_linear(x, w, bias, activation, residual, lora):
    return swiglu(product(x, w, lora) + bias) + residual


def plain_mlp(x, gate, up, down, lora):
    return product(F.silu(product(x, gate, lora[0])) * product(x, up, lora[1]), down, lora[2])


def plain_grouped(x, w, offsets, lora):
    spans = itertools.pairwise(offsets.tolist())
    return F.pad(torch.cat([product(x[a:b], w, lora, e) for e, (a, b) in enumerate(spans)]), (0, 0, 0, 3))


def plain_moe(x, ids, shares, up, down, lora):
    each = (product(swiglu(product(x, up, lora[0], e)), down, lora[1], e) for e in range(EXPERTS))
    return sum(y * (shares * (ids == e)).sum(1, keepdim=True) for e, y in enumerate(each))


def call(name, ranks, dropout=0.0, frozen=True, dtype=torch.bfloat16):
    """Our function, the plain one, their arguments and their keywords."""
    x, new = randn(TOKENS, HIDDEN, dtype=dtype, grad=True), functools.partial(weight, dtype=dtype, grad=not frozen)

    def adapters(*weights):
        wide = torch.promote_types(dtype, torch.float32)
        return [adapter(w, rank, dropout, wide) for w, rank in zip(weights, ranks, strict=False)]

    if name == "linear":
        w, residual = new(2 * INNER, HIDDEN), randn(TOKENS, INNER, dtype=dtype, grad=True)
        keywords = {"activation": "swiglu", "residual": residual, "lora": adapters(w)[0]}
        return tw.linear, plain_linear, (x, w, new(2 * INNER)), keywords
    if name == "mlp":
        weights = new(INNER, HIDDEN), new(INNER, HIDDEN), new(HIDDEN, INNER)
        return tw.gated_mlp, plain_mlp, (x, *weights), {"lora": adapters(*weights)}
    if name == "grouped":
        w = new(EXPERTS, INNER, HIDDEN)
        return tw.grouped_linear, plain_grouped, (x, w, offsets_of(*SIZES)), {"lora": adapters(w)[0]}
    ids = torch.tensor([0, 0, 2, 3, EXPERTS], device=DEVICE)[torch.randint(5, (TOKENS, 2), device=DEVICE)]
    weights = new(EXPERTS, 2 * INNER, HIDDEN), new(EXPERTS, HIDDEN, INNER)
    return tw.moe, plain_moe, (x, ids, randn(TOKENS, 2, dtype=dtype, grad=True), *weights), {"lora": adapters(*weights)}


def results(function, arguments, keywords, dtype=None, **more):
    def converted(x):
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if dtype and x.is_floating_point() else x

    arguments, keywords = tree_map_only(torch.Tensor, converted, (arguments, keywords))
    torch.manual_seed(0)
    out = function(*arguments, **keywords, **more)
    sources = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor) and x.requires_grad]
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, sources, incoming)]


def skip_without_fp8(backend):
    if backend == "ampere" or why_no_fp8(DEVICE):
        pytest.skip("it has no FP8 products")


FUNCTIONS = ("linear", "mlp", "grouped", "moe")
CASES = [(name, (16, 8, 17), True) for name in FUNCTIONS]
CASES += [("linear", (256,), False), ("mlp", (0, 1, 0), False), ("grouped", (70,), False), ("moe", (0, 3), False)]


@pytest.mark.parametrize(("name", "ranks", "frozen"), CASES, ids=str)
def test_it_is_as_accurate_as_pytorch_and_repeats(backend, name, ranks, frozen):
    ours, plain, *given = call(name, ranks, frozen=frozen)
    found, stock, truth = results(ours, *given), *(results(plain, *given, x) for x in (torch.bfloat16, torch.float64))
    for index, (own, theirs, right) in enumerate(zip(found, stock, truth, strict=True)):
        assert (own - right).norm() <= 2 * (theirs - right).norm(), index
        assert right.ndim < 3 or not own[1].any(), "an expert without rows has a gradient of exactly 0"
    assert identical(found, results(ours, *given))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("fp8", [False, True])
def test_an_adapter_that_starts_at_zero_changes_no_bit_and_still_learns(kernels, name, fp8):
    if fp8:
        skip_without_fp8(kernels)
    ours, _, arguments, keywords = call(name, (16, 8, 17))
    adapters = [keywords["lora"]] if name in ("linear", "grouped") else keywords["lora"]
    for x in adapters:
        x.b.detach().zero_()
    out, *grads = results(ours, arguments, keywords, fp8=fp8)
    assert torch.equal(out, ours(*arguments, **keywords | {"lora": None}, fp8=fp8))
    assert [bool(x.any()) for x in grads[-2 * len(adapters) :]] == [False, True] * len(adapters)


@pytest.mark.parametrize("name", ["linear", "grouped"])
def test_beside_fp8_the_adapter_keeps_the_accuracy_of_bfloat16(backend, name):
    skip_without_fp8(backend)
    ours, plain, (x, w, more), keywords = call(name, (40,))
    given = (x, torch.zeros_like(w), more), {"lora": keywords["lora"]}
    plain = plain if name == "grouped" else lambda x, w, bias, lora: product(x, w, lora) + bias
    stock, truth = (results(plain, *given, dtype) for dtype in (torch.bfloat16, torch.float64))
    for own, theirs, right in zip(results(ours, *given, fp8=True), stock, truth, strict=True):
        assert (own - right).norm() <= 2 * (theirs - right).norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_fp8_it_is_as_accurate_as_the_reference(kernels, name):
    skip_without_fp8(kernels)
    ours, plain, *given = call(name, (16, 8, 17))
    found, truth = results(ours, *given, fp8=True), results(plain, *given, torch.float64)
    with tw.backend("reference"):
        expected = results(ours, *given, fp8=True)
    for index, (own, theirs, right) in enumerate(zip(found, expected, truth, strict=True)):
        assert (own - right).norm() <= 1.5 * (theirs - right).norm() <= 0.15 * right.norm(), index


def test_dropout_hides_that_share_of_x_in_both_passes(backend):
    x, eye = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True), torch.eye(64, device=DEVICE)
    out = tw.linear(x, 0 * eye, lora=tw.LoRA(eye, eye, 0.75, 0.25))
    assert set(out.unique().tolist()) == {0, 1} and abs(out.float().mean() - 0.75) < 0.03
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(tw.linear(x, 0 * eye, lora=tw.LoRA(eye, eye, 0.75, 0.25)), out)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_with_dropout_the_references_gradients_are_those_of_its_result(name):
    ours, _, *given = call(name, (3, 2, 4), dropout=0.3, dtype=torch.float64)
    with tw.backend("reference"):
        out, *grads = results(ours, *given)
        sources = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
        steps = [1e-7 * torch.randn_like(x) for x in sources]
        for x, step in zip(sources, steps, strict=True):
            x.detach().add_(step)
        change = results(ours, *given)[0] - out
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    assert (
        relative_error(sum((x * y).sum() for x, y in zip(grads, steps, strict=True)), (change * incoming).sum()) < 1e-3
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_seed_gives_the_same_masks_on_every_backend(kernels, name):
    ours, _, *given = call(name, (16, 8, 17), dropout=0.3)
    found = results(ours, *given)
    with tw.backend("reference"):
        assert max(map(relative_error, found, results(ours, *given))) < 0.03


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.oldest
def test_it_compiles_without_a_break(name):
    """On a GPU a compiled call draws its seeds from a generator of its own, and so gets other masks."""
    ours, _, *given = call(name, (4, 0, 3), dropout=0.1 * (DEVICE.type == "cpu"))
    torch.compiler.reset()
    assert identical(results(torch.compile(ours, backend="aot_eager", fullgraph=True), *given), results(ours, *given))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_tokens_give_gradients_of_zero(backend, name):
    ours, _, arguments, keywords = call(name, (16, 8, 17))
    given = tree_map_only(torch.Tensor, lambda x: x[:0] if len(x) == TOKENS else x, (arguments, keywords))
    given = ((*given[0][:2], 0 * arguments[2]), given[1]) if name == "grouped" else given
    assert not any(x.any() for x in results(ours, *given))


def test_only_the_factor_that_needs_a_gradient_gets_one(backend):
    x, w = randn(TOKENS, HIDDEN), weight(INNER, HIDDEN)
    lora = adapter(w, 8)
    both = results(tw.linear, (x, w), {"lora": lora, "activation": "gelu"})
    for index, frozen in enumerate((lora._replace(b=lora.b.detach()), lora._replace(a=lora.a.detach()))):
        assert torch.equal(results(tw.linear, (x, w), {"lora": frozen, "activation": "gelu"})[1], both[1 + index])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: tuple(x), TypeError, "must be a tw.LoRA"),
        (lambda x: x._replace(a=x.a.T), ValueError, r"lora.a must have shape \[r, in\]"),
        (lambda x: x._replace(b=x.b[:, :2]), ValueError, r"lora.b must have shape \[out, r\]"),
        (lambda x: x._replace(a=x.a.half()), TypeError, "lora.a is torch.float16"),
        (lambda x: x._replace(a=x.a.repeat(65, 1), b=x.b.repeat(1, 65)), ValueError, "from 1 to 256, got 260"),
        (lambda x: x._replace(dropout=1.0), ValueError, "below 1"),
        (lambda x: x._replace(scale=float("nan")), ValueError, "finite"),
    ],
)
def test_a_bad_adapter_is_refused(change, error, words):
    x, w = randn(3, HIDDEN), weight(INNER, HIDDEN)
    with pytest.raises(error, match=words):
        tw.linear(x, w, lora=change(adapter(w, 4)))
    with pytest.raises(TypeError, match="for each of gate, up, down"):
        tw.gated_mlp(x, w, w, w.T, lora=adapter(w, 4))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_input_is_kept_for_a_frozen_weight(backend, name):
    ours, _, arguments, keywords = call(name, (1, 1, 1), frozen=False)
    keywords["lora"], kept = None, []
    expected = results(ours, arguments, keywords)[:2]
    frozen = arguments[0], *(x.detach() for x in arguments[1:])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()) or x, lambda x: x):
        assert identical(results(ours, frozen, keywords)[:2], expected)
    assert kept and arguments[0].data_ptr() not in kept
