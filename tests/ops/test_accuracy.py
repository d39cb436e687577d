"""Every case of every family, on every backend that this machine has."""

import dataclasses

import pytest
import torch

import tilewright as tw
from tests.conftest import AVAILABLE
from tests.support import DEVICE
from tilewright.verify import cases
from tilewright.verify.accuracy import TYPE_OPTIONS, Maker, differentiated, failures

CASES = list(cases.CASES.values())


def marks(case, backend):
    interpreted = backend == "portable" and DEVICE.type == "cpu"
    return [pytest.mark.gpu] * case.large + (
        [pytest.mark.oldest] if case.essential else [pytest.mark.slow] * interpreted
    )


RUNS = [
    pytest.param(case, backend, id=f"{case.name}-{backend}", marks=marks(case, backend))
    for case in CASES
    for backend in AVAILABLE
    if case.serves(backend, DEVICE)
]


@pytest.mark.parametrize(("case", "name"), RUNS)
def test_accuracy(case, name):
    assert failures(case, name, DEVICE) == []


@pytest.mark.parametrize("faulty_draw", range(3))
def test_a_fault_in_any_one_draw_breaks_the_rule(faulty_draw):
    case, calls = next(case for case in CASES if case.ours is tw.matmul and not case.large), []

    def ours(**inputs):
        calls.append(case.ours(**inputs))  # the truth's call comes first in each draw
        return calls[-1] * (1.1 if len(calls) == 2 * faulty_draw + 2 else 1)

    assert failures(case, "reference", DEVICE, draws=3) == []
    assert failures(dataclasses.replace(case, ours=ours), "reference", DEVICE, draws=3)[0].startswith("out is off")


@pytest.mark.parametrize("case", [case for case in CASES if not case.large], ids=lambda case: case.name)
def test_the_reference_equals_plain_pytorch_in_float64(case):
    inputs = case.inputs(Maker(case.dtype, DEVICE))
    inputs |= {name: value for name, value in case.options.items() if name not in TYPE_OPTIONS}
    with tw.backend("reference"):
        ours = differentiated(case.ours, inputs, torch.float64)
    torch.testing.assert_close(ours, differentiated(case.plain, inputs, torch.float64), rtol=1e-9, atol=1e-9)
