"""Flash Linear Attention's gated delta rule and KDA, with its signatures.

Options that only tune its kernels are accepted and not needed. Context parallelism and intermediate states are refused.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.recurrent.api import recurrence
from tilewright.ops.recurrent.problem import Tensors

Results = tuple[Tensor, Tensor | None]
HINTS = {"chunk_size", "chunk_indices", "cu_seqlens_cpu", "disable_recompute", "safe_gate", "use_graph", "max_num_seqs"}


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Results:
    """`(result, final state or None)`."""
    for name, value in others.items():
        if name not in HINTS and value is not None and value is not False:
            raise ValueError(f"tilewright's delta rule does not take {name}")
    if use_gate_in_kernel and g is not None:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(sum_type(beta.dtype)).sigmoid() * (2 if allow_neg_eigval else 1)
    if initial_state is not None:
        initial_state = (initial_state.mT if state_v_first else initial_state).to(sum_type(v.dtype))
    t = Tensors(q, k, v, g, beta, initial_state, cu_seqlens)
    found = recurrence(t, scale, use_qk_l2norm_in_kernel, output_final_state)
    if isinstance(found, Tensor):
        return found, None
    return found[0], found[1].mT.contiguous() if state_v_first else found[1]


chunk_kda = chunk_gated_delta_rule  # The shape of `g` tells the two apart.


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Results:
    """The same. `gk` is a decay for each of a key's channels, and `gv` is refused."""
    if g is not None and gk is not None and kwargs.pop("use_gate_in_kernel", False):
        g = _log_decay(g, kwargs.get("A_log"), kwargs.get("dt_bias"), None)
    if gk is not None:
        g = gk if g is None else gk + g[..., None]
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    return chunk_gated_delta_rule(q, k, v, g, beta, *args, gv=gv, **kwargs)


def _log_decay(raw: Tensor, log_rate: Tensor | None, bias: Tensor | None, lowest: float | None) -> Tensor:
    raw = raw.to(wide := sum_type(raw.dtype))
    raw = raw if bias is None else raw + bias.view(raw.shape[2:])
    rate = 1.0 if log_rate is None else log_rate.to(wide).exp().view(-1, *[1] * (raw.ndim - 3))
    return -rate * F.softplus(raw) if lowest is None else lowest * torch.sigmoid(rate * raw)
