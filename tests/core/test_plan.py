import random

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.core.target import target_of

Plan = pytest.importorskip("tilewright.core.plan").Plan


def test_a_plan_replays_on_other_tensors_and_keeps_aliases_apart():
    x = randn(12)
    plan = Plan(target_of(DEVICE), (x[1:7], x[1:7]))
    first, second = plan.inputs
    out = plan.empty([3], x.dtype)
    plan.call(lambda a, b, result: torch.sub(a, b, out=result), first[3:], second[::2], out)
    plan.finish(out)
    a, b = randn(7)[1:], randn(7)[1:]
    assert torch.equal(plan.run((a, b)), a[3:] - b[::2])


@pytest.mark.parametrize("form", [lambda x: (x,), lambda x: (x, None), lambda x: (None, x, x[1:]), lambda x: (x, 3)])
def test_results_keep_their_form(form):
    x = randn(4)
    plan = Plan(target_of(DEVICE), (x,))
    out = plan.empty([4], x.dtype)
    plan.call(torch.Tensor.copy_, out, plan.inputs[0])
    plan.finish(form(out))
    found = plan.run((x,))
    assert type(found) is tuple
    torch.testing.assert_close(found, form(x), rtol=0, atol=0)


def test_a_tensor_that_the_plan_did_not_allocate_is_refused():
    plan = Plan(target_of(DEVICE), (randn(4, 4),))
    with pytest.raises(RuntimeError, match="views of its inputs"):
        plan.call(print, plan.inputs[0].T.contiguous())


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
