"""Outputs and gradients on 2 and 4 ranks against one process."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.distributed.ranks import summed
from tests.support import relative_error
from tests.support.calls import Recorder, assert_fakes_are_true
from tilewright.core.dispatch import Entry

pytestmark = pytest.mark.xdist_group("ranks")
both_sizes = pytest.mark.parametrize("size", [2, 4])
both_strategies = pytest.mark.parametrize("strategy", ["ring", "ulysses"])

CASES = {
    "full": {},
    "causal": {"causal": True},
    "short-window": {"causal": True, "window": (3, 0)},
    "long-window": {"causal": True, "window": (20, None)},
    "two-sided-window": {"window": (2, 13)},
    "every-option": {"causal": True, "window": (17, 0), "scale": 0.7, "softcap": 2.0, "sinks": True},
    "sinks": {"causal": True, "sinks": True},
    "negative-scale": {"scale": -0.3},
    "one-key-head": {"causal": True, "heads": (8, 1)},
    "no-groups": {"causal": True, "heads": (12, 12)},
    "three-key-heads": {"causal": True, "heads": (12, 3)},
    "more-keys": {"causal": True, "lengths": (16, 40)},
    "more-queries": {"causal": True, "lengths": (40, 16), "sinks": True},
    "no-queries": {"lengths": (0, 16)},
    "no-keys": {"lengths": (16, 0)},
    "no-batch": {"batch": 0},
    "huge-scores": {"causal": True, "scale": 1e9},
}


def operands(batch=2, heads=(8, 4), lengths=(48, 48), sinks=False, dtype=torch.float64, **options):
    q = torch.randn(batch, lengths[0], heads[0], 16).transpose(1, 2)
    k, v = (torch.randn(batch, heads[1], lengths[1], width) for width in (16, 8))
    tensors = {"q": q, "k": k, "v": v} | ({"sinks": torch.randn(heads[0])} if sinks else {})
    return {name: x.to(dtype) for name, x in tensors.items()}, torch.randn(*q.shape[:3], 8).to(dtype), options


def both_passes(function, tensors, grad):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out = function(**leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach()} | dict(zip(leaves, grads, strict=True))


def across_ranks(group, strategy, tensors, grad, options, wrap=lambda function: function):
    where = {"group": group, "strategy": strategy}
    parts = {name: x if name == "sinks" else tw.distributed.shard(x, 2, **where) for name, x in tensors.items()}
    function = wrap(partial(tw.distributed.attention, **where, **options))
    found = both_passes(function, parts, tw.distributed.shard(grad, 2, **where))
    return {
        name: summed(x, group) if name == "sinks" else tw.distributed.unshard(x, 2, **where)
        for name, x in found.items()
    }


def equals_one_process(group, strategy, case):
    tensors, grad, options = operands(**CASES[case])
    found, expected = (
        across_ranks(group, strategy, tensors, grad, options),
        both_passes(partial(tw.attention, **options), tensors, grad),
    )
    for name, x in expected.items():  # the scale multiplies the rounding errors of dQ and dK
        scale = abs(options.get("scale", 1)) if name in ("q", "k") else 1
        torch.testing.assert_close(
            found[name], x, rtol=1e-10, atol=1e-12 * max(scale, 1), msg=lambda text, name=name: f"{name}: {text}"
        )


@both_sizes
@both_strategies
@pytest.mark.parametrize("case", CASES)
@pytest.mark.oldest
def test_equals_one_process(ranks, size, strategy, case):
    ranks.run(size, equals_one_process, strategy, case)


def as_accurate(group, strategy, backend, dtype, precision):
    tensors, grad, options = operands(1, (4, 2), sinks=True, dtype=dtype, causal=True, precision=precision)
    with tw.backend(backend):
        found = across_ranks(group, strategy, tensors, grad, options)
    alone = both_passes(partial(tw.attention, **options), tensors, grad)
    truth = both_passes(partial(tw.attention, causal=True), {name: x.double() for name, x in tensors.items()}, grad)
    for name, x in truth.items():
        assert found[name].dtype == alone[name].dtype
        allowed = (2 if name == "out" else 3) * relative_error(alone[name], x) + torch.finfo(dtype).eps * (
            name == "sinks"
        )
        assert relative_error(found[name], x) <= allowed, name


@both_strategies
@pytest.mark.parametrize(
    ("size", "backend", "dtype", "precision"),
    [
        (4, "reference", torch.bfloat16, None),
        (4, "reference", torch.bfloat16, tw.Precision(saved_output=torch.float32)),
        (2, "reference", torch.float32, tw.Precision(tile=torch.float16)),
        (2, "reference", torch.float16, tw.Precision(out=torch.float32)),
        (2, "portable", torch.bfloat16, None),
    ],
)
def test_rounds_no_worse_than_one_process(ranks, strategy, size, backend, dtype, precision):
    ranks.run(size, as_accurate, strategy, backend, dtype, precision)


def checkpointed(function):
    return lambda **tensors: checkpoint(function, use_reentrant=False, **tensors)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda **tensors: function(**tensors), fullgraph=True, dynamic=True, backend="aot_eager")


def wrapping_changes_no_bit(group, strategy, wrap):
    arguments = operands(dtype=torch.float32, heads=(8, 1), sinks=True, causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = across_ranks(group, strategy, *arguments, wrap), across_ranks(group, strategy, *arguments)
    assert found["out"].dtype == torch.bfloat16 and found["q"].dtype == torch.float32
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@both_strategies
@pytest.mark.parametrize("wrap", [checkpointed, compiled])
def test_checkpointing_and_a_full_graph_under_autocast(ranks, strategy, wrap):
    ranks.run(2, wrapping_changes_no_bit, strategy, wrap)


def fakes_are_true(group, strategy):
    for precision in (None, tw.Precision(saved_output=torch.float32)):
        tensors, grad, options = operands(dtype=torch.bfloat16, sinks=True, precision=precision)
        with Recorder() as recorder:
            both_passes(partial(tw.distributed.attention, group=group, strategy=strategy, **options), tensors, grad)
        assert len(recorder.calls) == 2
        assert_fakes_are_true(recorder.calls)


@both_strategies
def test_fake_results_have_the_real_shapes_and_strides(ranks, strategy):
    ranks.run(2, fakes_are_true, strategy)


def overlaps(group, strategy):
    """Notes how many transfers are under way whenever a kernel starts."""
    flying, under_way, run = set(), [], Entry.__call__

    def watched(work):
        handle = mock.Mock(wait=lambda: (work.wait(), flying.remove(handle)))
        flying.add(handle)
        return handle

    swap, exchange = dist.batch_isend_irecv, dist.all_to_all_single
    tensors, grad, _ = operands(heads=(16, 16))
    with (
        mock.patch.object(dist, "batch_isend_irecv", lambda operations: list(map(watched, swap(operations)))),
        mock.patch.object(dist, "all_to_all_single", lambda *args, **kwargs: watched(exchange(*args, **kwargs))),
        mock.patch.object(Entry, "__call__", lambda *args: (under_way.append(len(flying)), run(*args))[1]),
    ):
        both_passes(partial(tw.distributed.attention, group=group, strategy=strategy, causal=True), tensors, grad)
    assert len(under_way) == 8 and not flying
    assert under_way.count(0) == (strategy == "ring")  # the last step of its forward pass has nothing left to fetch


@both_strategies
def test_communication_overlaps_compute(ranks, strategy):
    ranks.run(4, overlaps, strategy)


def shards(group, strategy):
    rank, size, where = group.rank(), group.size(), {"group": group, "strategy": strategy}
    whole = torch.arange(4 * size).expand(3, -1)
    expected = [2 * rank, 2 * rank + 1, 4 * size - 2 - 2 * rank, 4 * size - 1 - 2 * rank]
    part = tw.distributed.shard(whole, -1, **where)
    assert part.tolist() == [expected if strategy == "ring" else list(range(4 * rank, 4 * rank + 4))] * 3
    assert torch.equal(tw.distributed.unshard(part, -1, **where), whole)
    leaf = part.float().requires_grad_()
    (tw.distributed.unshard(leaf, 1, **where) * whole * (rank + 1)).sum().backward()
    assert torch.equal(leaf.grad, part * (size * (size + 1) / 2))


@both_sizes
@both_strategies
def test_shard_and_unshard(ranks, size, strategy):
    ranks.run(size, shards, strategy)


def refusals(group):
    attend = partial(tw.distributed.attention, group=group)
    x, last = torch.randn(1, 4, 8, 16), group.rank() == group.size() - 1
    uneven, odd = x[:, :, : 7 if last else 8], x[:, :, :7]
    for call, message in [
        (partial(tw.distributed.shard, x[:, :, :6], 2, group=group), "6 does not divide into the . equal chunks"),
        (partial(tw.distributed.shard, odd, 2, group=group, strategy="ulysses"), "length of 7 does not divide"),
        (partial(tw.distributed.shard, x, 4, group=group), "dim is 4"),
        (partial(tw.distributed.unshard, uneven, 2, group=group), r"(?s)equal sizes.*\[1, 4, 8, 16\].*\[1, 4, 7, 16\]"),
        (partial(tw.distributed.unshard, odd, 2, group=group), "odd length of 7"),
        (partial(attend, odd, odd, odd), "q has an odd length of 7"),
        (partial(attend, uneven, uneven, uneven), "equal sizes"),
        (partial(attend, uneven, uneven, uneven, strategy="ulysses"), "equal sizes"),
        (partial(attend, x, x, x, causal=last), r"window \(None, 0\)"),
        (partial(attend, x[:, :3], x[:, :3], x[:, :3], strategy="ulysses"), "cannot divide 3 query heads"),
        (partial(attend, x, x, x, strategy="tree"), "strategy must be"),
        (partial(attend, x, x, x, softcap=-1.0), "softcap must be positive"),
        (partial(tw.backend("hopper")(attend), x, x, x), "hopper backend cannot serve"),
        (partial(tw.nn.MoE, 8, 8, 3, 1, group=group), "3 experts do not divide"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert tw.explain(attend, x, x, x).backend == "reference"
    equals_one_process(group, "ring", "causal")  # nothing was left in flight
    assert copy.deepcopy(tw.nn.MoE(8, 8, 4, 1, group=group)).group is group


@both_sizes
def test_bad_sizes_raise_on_every_rank(ranks, size):
    ranks.run(size, refusals)


def test_a_missing_process_group_is_named():
    x = torch.randn(1, 1, 2, 4)
    with pytest.raises(RuntimeError, match="init_process_group"):
        tw.distributed.attention(x, x, x)
