"""The accuracy rule rejects small faults that comparing the largest errors lets through."""

import dataclasses

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE
from tilewright.verify import attention, gemm
from tilewright.verify.accuracy import failures

ATTENTION = attention.dense("", (1, 2, 2, 300, 1000), "lse")
LONG = attention.dense("", (10, 1, 1, 1000, 1000), "causal", d=32)


def complaints(case, fault):
    """The truth is computed by the same function, in float64."""

    def faulty(**inputs):
        return (case.ours if next(iter(inputs.values())).dtype == torch.float64 else fault)(**inputs)

    assert failures(case, "reference", DEVICE) == []
    return "\n".join(failures(dataclasses.replace(case, ours=faulty), "reference", DEVICE))


@pytest.mark.parametrize(
    "case", [attention.dense("", attention.SMALL, "causal"), gemm.linear("", (200, 72), 160, "swiglu")]
)
def test_a_result_one_percent_too_large(case):
    found = complaints(case, lambda **inputs: case.ours(**inputs) * 1.01)
    assert any(line.startswith("out") and "slope" in line for line in found.splitlines())


@pytest.mark.parametrize("excess", [0.1, 0.002])
def test_an_lse_that_is_too_high(excess):
    def fault(**inputs):
        out, lse = tw.attention(**inputs)
        return out, lse + excess

    assert complaints(ATTENTION, fault).startswith("lse is off")


def test_a_dropped_last_key():
    found = complaints(ATTENTION, lambda q, k, v, **rest: tw.attention(q, k[:, :, :-1], v[:, :, :-1], **rest))
    assert "in root mean square" in found and "lse is off" in found


def test_one_wrong_row_in_ten_thousand():
    def fault(**inputs):
        kept = torch.ones(10, 1, 1000, 1, device=DEVICE, dtype=torch.bfloat16)
        kept[7, 0, 999] = 0.5  # among the smallest rows of a causal result
        return tw.attention(**inputs) * kept

    assert any(line.startswith("out") and "worst row" in line for line in complaints(LONG, fault).splitlines())


@pytest.mark.parametrize("keys", [9, 37, 129, 700])
def test_the_float32_reference_meets_the_rule_on_a_single_query(keys):
    for d in range(8, 136, 8):
        assert failures(attention.dense("", (1, 1, 1, 1, keys), d=d, dtype=torch.float32), "reference", DEVICE) == []
