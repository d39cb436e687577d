"""What a user's mypy sees."""

import pytest

from tests.support.process import run_python

PROGRAM = """
from typing import assert_type

from torch import Tensor, nn

import tilewright as tw


def use(x: Tensor, model: nn.Sequential) -> None:
    assert_type(tw.attention(x, x, x, causal=True), Tensor)
    assert_type(tw.attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(tw.attention_varlen(x, x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(tw.rms_norm(x), Tensor)
    assert_type(tw.rms_norm(x, residual=x), tuple[Tensor, Tensor])
    assert_type(tw.linear_log_probs(x, x, x).entropy, Tensor)
    assert_type(tw.hf.enable(model), nn.Sequential)
    tw.attention(x, x, x, casual=True)  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_results_have_types_and_a_misspelt_option_is_caught():
    pytest.importorskip("mypy")
    done = run_python("-m", "mypy", "--config-file=", "--follow-imports=silent", "--warn-unused-ignores", "-c", PROGRAM)
    assert done.returncode == 0, done.stdout
