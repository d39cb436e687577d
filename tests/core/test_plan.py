import random

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.runtime.plan import Plan, sizes_of
from tilewright.runtime.target import target_of

pytest.importorskip("triton")


def finished(plan, results, *tensors):
    return plan.finish(results)(*sizes_of(tensors))(*tensors)


def test_a_plan_replays_on_other_tensors_and_keeps_aliases_apart():
    x = randn(12)
    plan = Plan(target_of(DEVICE), (x[1:7], x[1:7]))
    first, second = plan.inputs
    half = first.shape[0] // 2
    out = plan.empty([half], x.dtype)
    plan.call(
        lambda a, b, result: torch.sub(a, b, out=result),
        first.narrow(0, half, half),
        second.unflatten(0, (half, 2))[:, 0],
        out,
    )
    a, b = randn(11)[1:], randn(11)[1:]
    assert torch.equal(finished(plan, out, a, b), a[5:] - b[::2])


@pytest.mark.parametrize("form", [lambda x: (x,), lambda x: (x, None), lambda x: (None, x, x[None]), lambda x: (x, 3)])
def test_results_keep_their_form(form):
    x = randn(4)
    plan = Plan(target_of(DEVICE), (x,))
    out = plan.empty([4], x.dtype)
    plan.call(torch.Tensor.copy_, out, plan.inputs[0])
    found = finished(plan, form(out), x)
    assert type(found) is tuple
    torch.testing.assert_close(found, form(x), rtol=0, atol=0)


def test_a_tensor_that_the_plan_did_not_allocate_is_refused():
    with pytest.raises(RuntimeError, match="views of its inputs"):
        Plan(target_of(DEVICE), (randn(4, 4),)).call(print, randn(4))


@pytest.mark.parametrize(
    "branch", [lambda n: n > 5, lambda n: n % 4, int, lambda n: n.bit_length(), lambda n: len(range(n))]
)
def test_a_plan_does_not_fit_sizes_that_would_take_another_branch(branch):
    plan = Plan(target_of(DEVICE), (randn(8),))
    bind = plan.finish(bool(branch(plan.inputs[0].shape[0])))
    assert bind(8, 1) is not None and bind(3, 1) is None


VIEWS = [
    lambda x: x.mT[:, None],
    lambda x: x[1, :, 2],
    lambda x: x.chunk(2, 2)[1].flatten(0, 1),
    lambda x: x[:, None].expand((2, 5, 3, 4)),
    lambda x: x.narrow(-1, 1, 2).unflatten(0, (1, 2)),
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_stand_in_gives_pytorchs_views(view):
    x = randn(2, 3, 4)
    plan = Plan(target_of(DEVICE), (x,))
    assert torch.equal(finished(plan, view(plan.inputs[0]), x), view(x))


def test_the_cache_tells_strides_and_alignments_apart(kernels):
    storage, b = randn(5000), randn(32, 16)
    views = [
        storage.as_strided((24, 32), strides, start)
        for strides in ((32, 1), (1, 24), (33, 1), (0, 1))
        for start in (0, 1, 8)
    ]
    expected = [tw.matmul(view.contiguous().clone(), b) for view in views]
    for i in random.Random(0).choices(range(len(views)), k=40):
        assert torch.equal(tw.matmul(views[i], b), expected[i])
