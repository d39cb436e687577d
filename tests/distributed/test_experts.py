"""Expert parallelism on 2 and 4 ranks against one process."""

from functools import partial
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.distributed.ranks import summed
from tilewright.distributed.groups import Transfers

pytestmark = pytest.mark.xdist_group("ranks")
both_sizes = pytest.mark.parametrize("size", [2, 4])

EXPERTS, HIDDEN = 8, 16
CASES = {
    "even": {},
    "uneven": {"tokens": (5, 300, 1, 12)},
    "a-rank-has-no-token": {"tokens": (0, 9, 4, 0)},
    "no-tokens-at-all": {"tokens": (0, 0, 0, 0)},
    "a-rank-gets-no-token": {"ids": (0, 2)},
    "ids-out-of-range": {"ids": (-3, EXPERTS + 3)},
    "one-expert-each": {"held": 1},
    "three-experts-each": {"held": 3},
    "fp8": {"fp8": True},
    "biases": {"biases": True, "activation": "geglu"},
    "callable": {"ids": (4, 8), "activation": partial(torch.nn.functional.glu, dim=-1)},
}


def equals_one_process(group, case, dtype=torch.float64, backend="reference"):
    rank, size = group.rank(), group.size()
    experts = CASES[case].get("held", EXPERTS // size) * size
    options = {"tokens": (7, 7, 7, 7), "ids": (0, experts), "biases": False} | CASES[case]
    options.pop("held", None)
    counts, ids = options.pop("tokens")[:size], options.pop("ids")
    ids, grad = torch.randint(*ids, (sum(counts), 3)), torch.randn(sum(counts), HIDDEN, dtype=dtype)
    by_token = {"x": (sum(counts), HIDDEN), "expert_weights": ids.shape}
    by_expert = {"up": (experts, 24, HIDDEN), "down": (experts, HIDDEN, 12)}
    by_expert |= {"up_bias": (EXPERTS, 24), "down_bias": (EXPERTS, HIDDEN)} if options.pop("biases") else {}
    whole = {
        name: (torch.randn(shape, dtype=dtype) / 2).requires_grad_() for name, shape in (by_token | by_expert).items()
    }
    expected = tw.moe(expert_ids=ids, **whole, **options)
    expected.backward(grad)

    def own(name, x):
        return x.detach().chunk(size)[rank] if name in by_expert else x.detach().split(counts)[rank]

    local = {name: own(name, x).requires_grad_() for name, x in whole.items()}
    with tw.backend(backend):
        out = tw.distributed.moe(expert_ids=own("ids", ids), group=group, **local, **options)
    out.backward(own("grad", grad))
    torch.testing.assert_close(out, own("out", expected))
    for name, x in whole.items():
        if "fp8" in options:  # the routing weights join the gradient before it is quantized, and not after
            assert (local[name].grad - own(name, x.grad)).norm() < 0.1 * own(name, x.grad).norm(), name
            continue
        torch.testing.assert_close(local[name].grad, own(name, x.grad), msg=lambda text, name=name: f"{name}: {text}")


@both_sizes
@pytest.mark.parametrize("case", CASES)
@pytest.mark.oldest
def test_equals_one_process(ranks, size, case):
    ranks.run(size, equals_one_process, case)


@pytest.mark.parametrize("case", ["a-rank-gets-no-token", "a-rank-has-no-token"])
def test_the_kernels_serve_it(ranks, case):
    ranks.run(2, equals_one_process, case, torch.float32, "portable")


def order_of_events(group):
    events, exchange, finish = [], torch.distributed.all_to_all_single, Transfers.finish
    x, up, down = (torch.randn(shape, requires_grad=True) for shape in ((30, 8), (2, 8, 8), (2, 8, 8)))

    def noting(name, function):
        return lambda *args, **kwargs: events.append(name) or function(*args, **kwargs)

    def activation(pre):
        pre.register_hook(lambda grad: events.append("products"))
        return noting("products", torch.relu)(pre)

    with (
        mock.patch.object(torch.distributed, "all_to_all_single", noting("start", exchange)),
        mock.patch.object(Transfers, "finish", noting("wait", finish)),
    ):
        out = tw.distributed.moe(
            x, torch.randint(4, (30, 2)), torch.ones(30, 2), up, down, group=group, activation=activation
        )
        out.sum().backward()
    under_way = [
        events[:i].count("start") - events[:i].count("wait") for i, name in enumerate(events) if name == "products"
    ]
    assert len(under_way) == 4 and min(under_way) > 0, events


def test_an_exchange_is_under_way_during_all_products_of_both_passes(ranks):
    ranks.run(2, order_of_events)


def module_equals_one_process(group, compile_it):
    rank, size = group.rank(), group.size()
    layers = []
    for where in (None, group):
        torch.manual_seed(1)
        layers.append(tw.nn.MoE(HIDDEN, 16, EXPERTS, 2, group=where))
    whole, part = layers
    x = torch.randn(size, 10, HIDDEN)
    expected = whole(x)[0]
    out = (torch.compile(part, backend="aot_eager") if compile_it else part)(x[rank])[0]
    torch.testing.assert_close(out, expected[rank])
    for result in (out, expected):
        result.square().sum().backward()
    torch.testing.assert_close(summed(part.router.weight.grad, group), whole.router.weight.grad)
    torch.testing.assert_close(part.up.grad, whole.up.grad.chunk(size)[rank])
    with torch.autocast("cpu", torch.bfloat16):
        assert part(x[rank])[0].dtype == torch.bfloat16


@pytest.mark.parametrize(("size", "compile_it"), [(2, False), (4, False), (2, True)])
def test_the_module_starts_and_runs_as_in_one_process(ranks, size, compile_it):
    ranks.run(size, module_equals_one_process, compile_it)


def refusals(group):
    last = group.rank() == group.size() - 1
    x, ids, weights = torch.randn(5, 8), torch.zeros(5, 2, dtype=torch.long), torch.ones(5, 2)
    up, down, run = torch.randn(3, 8, 8), torch.randn(3, 8, 4), partial(tw.distributed.moe, group=group)
    with pytest.raises(ValueError, match=r"(?s)equal sizes.*up \[3, 8, 8\].*up \[2, 8, 8\]"):
        run(x, ids, weights, up[last:], down[last:])
    with pytest.raises(ValueError, match="expert_ids must have shape"):  # one rank's mistake reaches them all
        run(x, ids[last:], weights, up, down)
    with pytest.raises(TypeError, match="expert_ids must be"):
        run(x, weights, weights, up, down)
    with pytest.raises(ValueError, match=r"(?s)gradients of nothing.*gradients of x"):
        run(x.requires_grad_(last), ids, weights, up, down)
    equals_one_process(group, "even")


@both_sizes
def test_bad_sizes_raise_on_every_rank(ranks, size):
    ranks.run(size, refusals)
