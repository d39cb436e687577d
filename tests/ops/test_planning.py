"""What the host decides for an H100, checked without one: descriptors, compilations and limits."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

import tilewright as tw
from tests.support import DEVICE
from tests.support.random_cases import EXAMPLES, FAMILIES, seeded
from tilewright.core import dispatch
from tilewright.runtime.plan import Plan
from tilewright.verify.accuracy import Maker, differentiated

planning_only = pytest.importorskip("tests.support.absent_gpu").planning_only
passes = pytest.importorskip("tilewright.ops.attention.kernels.passes")
both_backends = pytest.mark.parametrize("name", ["hopper", "portable"])


def assert_tma_takes(descriptor, address, shape, strides):
    """The conditions of cuTensorMapEncodeTiled."""
    size = descriptor.base.element_size()
    assert address % 16 == 0 and len(shape) <= 5 and strides[-1] == 1
    assert all(0 < length <= 2**32 for length in shape)
    assert all(0 < step * size < 2**40 and step * size % 16 == 0 for step in strides[:-1])
    assert all(0 < side <= 256 for side in descriptor.block) and descriptor.block[-1] * size % 16 == 0


@pytest.mark.parametrize("family", FAMILIES)
@seeded(4 * EXAMPLES)
@given(st.data())
def test_every_layout_gets_legal_descriptors(family, data):
    case = data.draw(FAMILIES[family])
    assume(case.serves("hopper"))
    note(case.name)
    with planning_only(90) as launches, tw.backend("hopper"):
        differentiated(case.ours, case.inputs(Maker(case.dtype, "cpu")) | case.options)
    for launch in launches:
        for described in launch.descriptors:
            assert_tma_takes(*described)


@pytest.mark.parametrize(("width", "by_tma"), [(20, False), (24, True)])
def test_tma_stores_only_rows_of_whole_16_byte_units(width, by_tma):
    a, b, whole = (torch.empty(64, 64, dtype=torch.bfloat16) for _ in range(3))
    with planning_only(90) as launches, tw.backend("hopper"):
        tw.matmul(a, b[:, :width], out=whole[:, :width])
    (launch,) = launches
    described = [address for _, address, _, _ in launch.descriptors]
    assert (whole.data_ptr() in described) == by_tma


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def cuts(total, parts):
    return torch.tensor([0, *sorted(random.sample(range(total), parts - 1)), total])


def moe(n):
    return tw.moe(empty(n, 256), torch.randint(8, (n, 2)), empty(n, 2), empty(8, 512, 256), empty(8, 256, 256))


CHANGING = {
    "attention": lambda n: tw.attention(empty(1, 4, n, 128), empty(1, 2, n, 128), empty(1, 2, n, 128), causal=True),
    "packed": lambda n: tw.attention_varlen(*[empty(n, 2, 128)] * 3, cuts(n, n % 13 + 1), causal=True),
    "padded": lambda n: tw.attention(*[empty(2, 1, n, 64)] * 3, mask=torch.ones(2, 1, 1, n, dtype=torch.bool)),
    "linear": lambda n: tw.linear(empty(n, 256), empty(512, 256), activation="swiglu"),
    "grouped": lambda n: tw.grouped_linear(empty(n, 256), empty(8, 256, 256), cuts(n, 8)),
    "moe": moe,
}


@both_backends
@pytest.mark.parametrize("work", CHANGING)
def test_200_lengths_need_only_a_few_compilations(name, work):
    random.seed(0)
    kernels, most = set(), 0
    with planning_only(90) as launches, tw.backend(name):
        for length in random.sample(range(1000, 9001), 200):
            out = CHANGING[work](length)
            out.backward(torch.empty_like(out))
            most = max(most, len(launches))
            kernels |= {id(launch.binary) for launch in launches}
            launches.clear()
    assert 0 < len(kernels) <= 3 * most  # for each launch, a few tile shapes and alignments


def what_is_launched(work, length):
    random.seed(length)
    out = CHANGING[work](length)
    out.backward(torch.empty_like(out))


def without_addresses(launch):
    numbers = [x[1:] if isinstance(x, tuple) else x for x in launch.values if not (isinstance(x, int) and x > 2**24)]
    return id(launch.binary), launch.programs, numbers


@both_backends
@pytest.mark.parametrize("work", CHANGING)
def test_a_plan_for_other_lengths_launches_what_a_new_one_would(name, work):
    lengths, found = random.Random(0).sample(range(300, 5001), 25), []
    with planning_only(90) as launches, tw.backend(name):
        for forget in (lambda: None, dispatch.forget_plans):
            for length in lengths:
                forget()
                what_is_launched(work, length)
            found.append([without_addresses(launch) for launch in launches])
            launches.clear()
    assert found[0] == found[1]


@both_backends
def test_generation_plans_once(name):
    q, cache = (torch.empty(1, heads, n, 128, dtype=torch.bfloat16) for heads, n in ((8, 1), (2, 600)))
    with (
        planning_only(90),
        tw.backend(name),
        mock.patch.object(Plan, "finish", autospec=True, side_effect=Plan.finish) as spy,
    ):
        for n in range(300, 600):
            k = cache[:, :, :n].contiguous()
            tw.attention(q, k, k, causal=True, q_offset=n - 1)
    assert spy.call_count == 1


def wide(*shape, dtype=torch.bfloat16, device=DEVICE):
    """Any shape, in one element of memory."""
    return torch.zeros([1] * len(shape), dtype=dtype, device=device).expand(shape)


PAST = 2**29 + 8
ONE = torch.ones(1, 1, device=DEVICE)
OFFSETS = torch.tensor([0, 1], device=DEVICE)
TOO_LARGE = {
    "head-size": (lambda: tw.attention(*[wide(1, 1, 1, 513)] * 3), "from 1 to 512"),
    "keys": (lambda: tw.attention(wide(1, 1, 1, 8), *[wide(1, 1, 2**28 + 1, 8)] * 2), r"at most 2\^28"),
    "packed": (lambda: tw.attention_varlen(*[wide(2**28 + 1, 1, 8)] * 3, OFFSETS), r"at most 2\^28"),
    "matmul": (lambda: tw.matmul(wide(1, PAST), wide(PAST, 1)), r"limit is 2\^29"),
    "grouped": (lambda: tw.grouped_linear(wide(PAST, 8), wide(1, 8, 8), OFFSETS), r"limit is 2\^29"),
    "weight-grad": (lambda: tw.grouped_weight_grad(wide(PAST, 8), wide(PAST, 8), OFFSETS), r"limit is 2\^29"),
    "moe-rows": (
        lambda: tw.moe(wide(2**27, 8), wide(2**27, 8, dtype=torch.long), wide(2**27, 8), wide(1, 16, 8), wide(1, 8, 8)),
        r"tokens x top_k is .* limit is 2\^29",
    ),
    "moe-experts": (
        lambda: tw.moe(wide(1, 8), ONE.long(), ONE, wide(PAST, 16, 8), wide(PAST, 8, 8)),
        r"limit is 2\^29",
    ),
    "moe-width": (
        lambda: tw.moe(wide(1, 8), ONE.long(), ONE, wide(1, PAST, 8), wide(1, 8, PAST // 2)),
        r"limit is 2\^29",
    ),
    "sdd": (
        lambda: tw.sparse.sdd(wide(1, 1, 64, PAST), wide(1, 1, PAST, 64), tw.BlockLayout(ONE, 64)),
        r"limit is 2\^29",
    ),
}


@pytest.mark.parametrize("what", TOO_LARGE)
def test_a_size_past_a_limit_is_refused_before_any_memory_is_taken(backend, what):
    call, message = TOO_LARGE[what]
    with pytest.raises(ValueError, match=message):
        call()


@both_backends
def test_too_many_tiles_are_refused(name):
    x = wide(2**15, 2**15, 8, 8, device="cpu")
    for call in (lambda: tw.matmul(x, x), lambda: tw.attention(x, x, x)):
        with planning_only(90), tw.backend(name), pytest.raises(ValueError, match=r"tiles, and the limit is 2\^30"):
            call()
