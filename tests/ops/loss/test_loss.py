"""What the loss must do beyond being accurate on ordinary inputs."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.support import DEVICE, identical, randn, relative_error
from tilewright.core import dispatch
from tilewright.verify import loss as cases
from tilewright.verify.accuracy import failures
from tilewright.verify.cases import CASES

FORMS = {
    "mean": tw.linear_cross_entropy,
    "none": lambda *given: tw.linear_cross_entropy(*given, reduction="none"),
    "log-probs": lambda *given: sum(tw.linear_log_probs(*given)[:3]),
    "given": lambda x, weight, target: tw.cross_entropy(x[:, :1] * weight.detach()[:, 0] + 0 * weight[0, 0], target),
}
linear_forms = pytest.mark.parametrize("form", list(FORMS)[:3])


def inputs(tokens=12, size=300, dtype=torch.bfloat16):
    return randn(tokens, 16, dtype=dtype, grad=True), randn(size, 16, dtype=dtype, grad=True), targets(size, tokens)


def targets(size, *shape):
    return torch.randint(size, shape, device=DEVICE)


def both_passes(function, x, weight, target):
    out = function(x, weight, target)
    return out.detach(), *torch.autograd.grad(out.sum(), (x, weight))


@pytest.fixture
def small_chunks(kernels, monkeypatch):
    for name in ("CHUNK_TOKENS", "FROZEN_CHUNK_TOKENS", "WIDE_CHUNK_TOKENS"):
        monkeypatch.setattr(f"tilewright.ops.loss.kernels.layer.{name}", 128)
    dispatch.forget_plans()
    yield kernels
    dispatch.forget_plans()


@pytest.mark.parametrize("name", ["linear_cross_entropy/capped", "linear_log_probs/capped"])
def test_several_chunks(name, small_chunks):
    case = dataclasses.replace(CASES[name], inputs=cases.head((300, 24), 70, bias=1.0, master=True))
    assert failures(case, small_chunks, DEVICE) == []


@pytest.mark.slow
def test_several_chunks_with_a_number_for_each_token(small_chunks):
    head = cases.head((140, 24), 70)
    each = [cases.distillation("", (140, 24), 70, options={"reduction": "none"})]
    each += [
        cases.log_probs("", cases.adding(head, "scale", 140)),
        cases.linear("", cases.adding(head, "class_weight", 70)),
    ]
    assert [failures(case, small_chunks, DEVICE) for case in each] == [[]] * 3


@linear_forms
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_an_ignored_token_adds_nothing_whatever_it_holds(form, poison, backend):
    x, weight, target = inputs()
    target[3] = -100
    expected = both_passes(FORMS[form], x, weight, target)
    x.detach()[3] = poison
    assert identical(both_passes(FORMS[form], x, weight, target), expected)
    assert not expected[1][3].any()


def test_an_ignored_row_of_logits_may_hold_nan(backend):
    logits, target = randn(5, 70, grad=True), targets(70, 5)
    logits.detach()[3], target[3] = torch.nan, 7
    loss = tw.cross_entropy(logits, target, ignore_index=7)
    (grad,) = torch.autograd.grad(loss, logits)
    torch.testing.assert_close(loss, F.cross_entropy(logits.float(), target, ignore_index=7))
    assert grad.isfinite().all() and not grad[3].any()


@pytest.mark.parametrize("form", FORMS)
def test_if_all_are_ignored_the_loss_is_a_differentiable_zero(form, backend):
    x, weight, target = inputs()
    assert not any(y.any() for y in both_passes(FORMS[form], x, weight, target.fill_(-100)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_hidden_token_adds_nothing_to_distillation_and_the_teacher_gets_no_gradient(reduction, backend):
    (x, weight, _), (teacher_x, teacher_weight, _) = inputs(6), inputs(6)

    def distil(x, weight, mask):
        return tw.linear_distillation(x, weight, teacher_x, teacher_weight, mask=mask, beta=0.5, reduction=reduction)

    mask = torch.arange(6, device=DEVICE) != 3
    expected = both_passes(distil, x, weight, mask)
    x.detach()[3] = teacher_x.detach()[3] = torch.nan
    assert identical(both_passes(distil, x, weight, mask), expected)
    assert not any(y.any() for y in both_passes(distil, x, weight, mask & False))
    assert torch.autograd.grad(distil(x, weight, mask).sum(), teacher_weight, allow_unused=True) == (None,)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_are_pytorchs(reduction, smoothing, float32_backend):
    logits, target, weights = (
        randn(9, 70, dtype=torch.float32, grad=True),
        targets(70, 9),
        torch.rand(70, device=DEVICE),
    )
    target[2], options = -100, {"reduction": reduction, "label_smoothing": smoothing}
    ours = tw.cross_entropy(logits, target, class_weight=weights, **options)
    both = [
        (x, *torch.autograd.grad(x.sum(), logits)) for x in (ours, F.cross_entropy(logits, target, weights, **options))
    ]
    torch.testing.assert_close(*both)


def test_class_weights_that_cancel_still_smooth(float32_backend):
    logits, target = randn(9, 70, dtype=torch.float32, grad=True), targets(70, 9)
    weights, options = torch.arange(70, device=DEVICE) - 34.5, {"reduction": "none", "label_smoothing": 0.2}
    losses = (
        tw.cross_entropy(logits, target, class_weight=weights, **options),
        F.cross_entropy(logits, target, weights, **options),
    )
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.sum(), logits)) for x in losses])


def test_each_token_has_a_gradient_of_its_own(float32_backend):
    x, weight, target = inputs(2, dtype=torch.float32)
    losses = tw.linear_cross_entropy(x, weight, target, reduction="none")
    (found,) = torch.autograd.grad(losses, weight, torch.tensor([0.0, 1.0], device=DEVICE))
    torch.testing.assert_close(found, torch.autograd.grad(F.cross_entropy(x[1:] @ weight.T, target[1:]), weight)[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_backward_pass_may_run_twice(form, backend):
    x, weight, target = inputs()
    out = FORMS[form](x, weight, target)
    grad = torch.full_like(out, 3.0)
    first, second = (torch.autograd.grad(out, (x, weight), grad, retain_graph=True) for _ in range(2))
    assert identical(first, second) and (grad == 3).all()


def test_masked_classes(float32_backend):
    x, weight, target = inputs(size=700, dtype=torch.float32)
    bias = torch.where(torch.arange(700, device=DEVICE) < 600, -torch.inf, 0.0)
    target, kept = 600 + target % 100, weight[600:]
    for function in (tw.linear_cross_entropy, lambda *given, **more: sum(tw.linear_log_probs(*given, **more)[:3])):
        found = both_passes(lambda *given, function=function: function(*given, bias=bias), x, weight, target)
        loss, x_grad, kept_grad = both_passes(function, x, kept, target - 600)
        torch.testing.assert_close(found, (loss, x_grad, F.pad(kept_grad, (0, 0, 600, 0))), rtol=1e-5, atol=1e-4)


def test_a_z_loss_that_cancels_the_probabilities(float32_backend):
    """`1 + 2 * z_loss * lse` is 0 for the first token."""
    x, weight, target = inputs(dtype=torch.float32)
    z_loss = -0.5 / (x[0] @ weight.T).logsumexp(0).item()
    found = both_passes(lambda *given: tw.linear_cross_entropy(*given, z_loss=z_loss), x, weight, target)
    plain = both_passes(lambda *given: cases.plain_linear_loss(*given, z_loss=z_loss)["loss"], x, weight, target)
    torch.testing.assert_close(found, plain)


def test_top1_is_the_first_of_the_largest_logits(backend):
    x, weight, target = inputs(40, 700)
    weight.detach()[650:] = weight[:50]
    target[4] = -100
    expected = (x.double() @ weight[:650].double().T).argmax(1).masked_fill(target == -100, -1)
    assert torch.equal(tw.linear_log_probs(x, weight, target).top1, expected)


@pytest.mark.parametrize(("form", "products"), [("mean", 3), ("none", 4), ("log-probs", 4)])
def test_the_number_of_products(form, products):
    with FlopCounterMode(display=False) as counter:
        both_passes(FORMS[form], *inputs())
    assert counter.get_total_flops() == products * 2 * 12 * 300 * 16


def test_without_gradients_there_is_one_product():
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tw.linear_cross_entropy(*inputs())
    assert counter.get_total_flops() == 2 * 12 * 300 * 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "reduction must be"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"ignore_index": 1.5}, "ignore_index must be an integer"),
        ({"target": targets(5, 11)}, r"target must have shape x.shape\[:-1\] = \[12\]"),
        ({"target": randn(12)}, "target must be torch.int32 or torch.int64"),
        ({"weight": randn(16, 300)}, r"weight must have shape \[V, H\]"),
        ({"bias": randn(16)}, r"bias must have shape \[V\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.linear_cross_entropy(**dict(zip(("x", "weight", "target"), inputs(), strict=True)) | change)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@linear_forms
def test_more_than_two_to_the_32_logits_in_memory_that_does_not_grow(form):
    x, weight, target = inputs(2**16 + 8, 2**16)
    target[:-100] = -100
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), both_passes(FORMS[form], x, weight, target)
    assert torch.cuda.max_memory_allocated() - before < 1.2 * 4096 * 2**16 * 2
    alone = both_passes(FORMS[form], x[-100:], weight, target[-100:])
    assert relative_error(found[1][-100:], alone[1]) < 2**-8 and relative_error(found[2], alone[2]) < 2**-8


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_given_logits_past_two_to_the_32():
    logits = torch.zeros(2**16 + 8, 2**16, dtype=torch.bfloat16, device=DEVICE)
    logits[-8:], target = randn(8, 2**16), targets(2**16, len(logits))
    losses = tw.cross_entropy(logits.requires_grad_(), target, reduction="none")
    last = logits[-8:].detach().requires_grad_()
    expected = tw.cross_entropy(last, target[-8:], reduction="none")
    assert torch.equal(losses[-8:], expected)
    assert torch.equal(torch.autograd.grad(losses.sum(), logits)[0][-8:], torch.autograd.grad(expected.sum(), last)[0])


@pytest.mark.oldest
def test_a_compiled_loss_takes_the_same_single_pass():
    x, weight, graphs = randn(4, 16, grad=True), randn(8, 16, grad=True), []
    compiled = torch.compile(tw.linear_cross_entropy, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(x, weight, torch.arange(4, device=DEVICE))
    assert "summed_loss" in graphs[0].code
