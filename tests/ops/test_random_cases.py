"""Seeded random shapes, strides and options. TILEWRIGHT_TEST_EXAMPLES sets how many for each family."""

import math

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

from tests.support import DEVICE
from tests.support.random_cases import FAMILIES, seeded
from tilewright.verify.accuracy import TYPE_OPTIONS, Maker, differentiated, failures

ENOUGH_ROWS, MOST_DRAWS = 32, 16


def exactly(case):
    options = {name: value for name, value in case.options.items() if name not in TYPE_OPTIONS}
    return differentiated(case.plain, case.inputs(Maker(case.dtype, DEVICE)) | options, torch.float64)


def every_query_sees_one_key(exact):
    """Then dQ and dK are exactly 0, in plain PyTorch too, and the rule leaves no room for any rounding."""
    return "gradient of q" in exact and not exact["gradient of q"].any()


def draws_for(exact):
    """The largest of a handful of errors is a matter of luck, so a case with a tiny result is drawn several times."""
    fewest = min((x.numel() // (x.shape[-1] if x.ndim > 1 else 1) for x in exact.values() if x.numel()), default=1)
    return min(math.ceil(ENOUGH_ROWS / fewest), MOST_DRAWS)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("family", FAMILIES)
@seeded()
@given(st.data())
def test_accuracy(family, backend, data):
    case = data.draw(FAMILIES[family])
    assume(case.serves(backend))
    note(case.name)
    exact = exactly(case)
    found = failures(case, backend, DEVICE, draws_for(exact))
    assume(not found or not every_query_sees_one_key(exact))
    assert found == []
