"""FLA's and causal-conv1d's interfaces, against the formulas in their manuals."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests import support
from tests.support import DEVICE
from tilewright.compat import fla
from tilewright.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from tilewright.verify.recurrent import plain_recurrence

randn = partial(support.randn, dtype=torch.float64)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda"])
def test_flas_raw_gates_and_transposed_states(name):
    channels = [8] * (name == "chunk_kda")
    q, k, v, state = *randn(2, 2, 5, 1, 8), randn(2, 5, 2, 6), randn(2, 2, 6, 8)
    g, beta, log_rate, bias = randn(2, 5, 2, *channels), randn(2, 5, 2), randn(2), randn(2, *channels)
    log_decay = -log_rate.exp().view(2, *[1] * len(channels)) * F.softplus(g + bias)
    expected = plain_recurrence(q, k, v, log_decay, 2 * beta.sigmoid(), state.mT, normalize=True)
    options = {"use_gate_in_kernel": True, "A_log": log_rate, "dt_bias": bias.flatten(), "state_v_first": True}
    options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "use_qk_l2norm_in_kernel": True}
    out, final = getattr(fla, name)(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **options)
    assert_close((out, final.mT), expected)
    assert getattr(fla, name)(q, k, v, g=log_decay, beta=beta)[1] is None
    with pytest.raises(ValueError, match="does not take cp_context"):
        getattr(fla, name)(q, k, v, g=g, beta=beta, cp_context=object())


def convolved(x, weight):
    return F.silu(F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight)))


def test_a_convolution_of_numbered_sequences_and_with_states():
    x, weight = randn(2, 5, 9), randn(5, 4)
    numbers = torch.tensor([[0] * 4 + [1] * 5] * 2, device=DEVICE)
    apart = torch.cat([convolved(part, weight) for part in x.split([4, 5], 2)], 2)
    assert_close(causal_conv1d_fn(x, weight, seq_idx=numbers, activation="swish"), apart)
    out, final = causal_conv1d_fn(x[..., 3:], weight, None, None, x[..., :3], True, activation="silu")
    assert_close((out, final), (convolved(x, weight)[..., 3:], x[..., -3:]))


@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("held", [3, 5])
def test_updates_equal_one_convolution(held, is_ring):
    x, weight, states = randn(2, 5, 9), randn(5, 4), 0 * randn(4, 5, held)
    slots, found = torch.tensor([3, 1], device=DEVICE), []
    for start, end in ((0, 1), (1, 7), (7, 9)):
        seen = torch.full((2,), start, device=DEVICE) if is_ring else None
        found.append(causal_conv1d_update(x[..., start:end], states, weight, None, "silu", seen, slots))
    assert_close(torch.cat(found, 2), convolved(x, weight))
    assert_close(states[slots], x[..., -held:].roll(9 * is_ring, 2))
    assert not states[::2].any()
