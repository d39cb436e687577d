"""Our forms of the functions by which Transformers' hybrid models convolve and scan, and inputs to tell them by.

Each returns `NotImplemented` for a call that it cannot serve, and the library's own function then gets that.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.hf.parts import probe
from tilewright.ops.conv.api import causal_conv
from tilewright.ops.conv.problem import MOST_TAPS
from tilewright.ops.recurrent.api import recurrence
from tilewright.ops.recurrent.problem import LARGEST_HEAD, Tensors

ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


class _Packing(threading.local):
    def __init__(self) -> None:
        self.offsets: Tensor | None = None


packing = _Packing()


@contextlib.contextmanager
def packed_by(offsets: Tensor) -> Iterator[None]:
    """Inside, these functions keep documents apart. The offsets count through the rows of the batch."""
    outer, packing.offsets = packing.offsets, offsets
    try:
        yield
    finally:
        packing.offsets = outer


def _offsets_beside(x: Tensor) -> Tensor | None:
    return None if packing.offsets is None else packing.offsets.to(x.device)


def _as_packed(x: Tensor) -> Tensor:
    return x if packing.offsets is None else x.flatten(0, 1)[None]


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Any:
    if dilation != 1 or activation not in ACTIVATIONS or weight.shape[1] > MOST_TAPS:
        return NotImplemented
    x = hidden_states.mT
    options = {"activation": ACTIVATIONS[activation], "cu_seqlens": _offsets_beside(hidden_states)}
    return causal_conv(_as_packed(x), weight, bias, **options).view(x.shape).mT  # type: ignore[call-overload]


def _convolve_next(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Any:
    if activation not in ACTIVATIONS or weight.shape[1] > MOST_TAPS:
        return NotImplemented
    inputs = torch.cat([conv_state, hidden_states], 2).to(hidden_states.dtype)
    held = conv_state.shape[2]
    conv_state.copy_(inputs[..., inputs.shape[2] - held :])
    return causal_conv(inputs.mT, weight, bias, activation=ACTIVATIONS[activation])[:, held:].mT


def _recur(t: Tensors, scale: float | None, normalize: bool, returns_state: bool) -> Any:
    """The result, and the final state or `None`."""
    if max(t.k.shape[3], t.v.shape[3]) > LARGEST_HEAD or not t.q.dtype == t.k.dtype == t.v.dtype:
        return NotImplemented
    state = None if t.initial_state is None else t.initial_state.to(sum_type(t.v.dtype))
    by_token: Any = [None if x is None else _as_packed(x) for x in t[:5]]
    found = recurrence(Tensors(*by_token, state, _offsets_beside(t.v)), scale, normalize, returns_state)  # type: ignore[call-arg]
    out, state = (found, None) if isinstance(found, Tensor) else found
    return out.view(t.v.shape).to(t.v.dtype), state


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    return _recur(Tensors(query, key, value, g, beta, initial_state), None, use_qk_l2norm_in_kernel, output_final_state)


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    """C is the query, B the key and `x * dt` the value. Its states are the transposes of ours."""
    step = dt.to(sum_type(dt.dtype)) if dt_bias is None else dt.to(sum_type(dt.dtype)) + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    values = (x * step[..., None]).to(x.dtype)
    state = None if initial_states is None else initial_states.mT
    if (
        found := _recur(Tensors(C, B, values, A * step, None, state), 1.0, False, return_final_states)
    ) is NotImplemented:
        return found
    out = found[0] if D is None else torch.addcmul(found[0], x, D[:, None].to(x.dtype))
    return (out, found[1].mT.contiguous()) if return_final_states else out


def _mamba2_next(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    """One token, which updates the state in place. Its callers expand what each head has once to all its channels."""
    if D is None or dt_bias is None or torch.is_grad_enabled():
        return NotImplemented
    if any([dt.stride(2), *A.stride()[1:], D.stride(1), dt_bias.stride(1)]):
        return NotImplemented
    options: dict[str, Any] = {
        "D": D[:, 0],
        "dt_bias": dt_bias[:, 0],
        "dt_softplus": dt_softplus,
        "dt_limit": (-math.inf, math.inf),
    }
    token = x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None]
    found = _mamba2(*token, **options, initial_states=state, return_final_states=True)
    if found is NotImplemented:
        return found
    state.copy_(found[1])
    return found[0][:, 0] if z is None else (found[0][:, 0] * F.silu(z)).to(x.dtype)


def _unfused(*_: Any, **__: Any) -> None:
    """Stands in for mamba_ssm's kernel for a whole Mamba-2 layer. Its `None` tells the layer that there is none."""


def _try_convolution(function: Callable[..., Any]) -> list[Tensor] | None:
    return probe.outcome(
        functools.partial(function, activation="silu"), probe.random(2, 6, 9), probe.random(6, 4), probe.random(6)
    )


def _try_next_convolution(function: Callable[..., Any]) -> list[Tensor] | None:
    with torch.no_grad():
        state = probe.random(2, 6, 4)
        return [function(probe.random(2, 6, 1), state, probe.random(6, 4), probe.random(6), "silu"), state]


def _try_delta_rule(channels: tuple[int, ...], function: Callable[..., Any]) -> list[Tensor] | None:
    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Any:
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return function(q, k, v, g=-g.sigmoid(), beta=beta.sigmoid(), **options)

    shapes = (8,), (8,), (6,), channels, ()
    return probe.outcome(call, *[probe.random(1, 5, 3, *x) for x in shapes], probe.random(1, 3, 8, 6))


def _try_mamba2(function: Callable[..., Any]) -> list[Tensor] | None:
    def call(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, state: Tensor, of_heads: Tensor) -> Any:
        options = {"D": of_heads[1], "dt_bias": of_heads[2], "dt_softplus": True, "dt_limit": (0.1, 1.5)}
        rates = -of_heads[0].sigmoid()
        return function(x, dt, rates, b, c, chunk_size=4, initial_states=state, return_final_states=True, **options)

    shapes = (1, 5, 4, 6), (1, 5, 4), (1, 5, 2, 8), (1, 5, 2, 8), (1, 4, 6, 8), (3, 4)
    return probe.outcome(call, *[probe.random(*x) for x in shapes])


def _try_next_mamba2(function: Callable[..., Any]) -> list[Tensor] | None:
    with torch.no_grad():
        state, x, (b, c) = probe.random(2, 4, 6, 8), probe.random(2, 4, 6), probe.random(2, 2, 2, 8)
        dt = probe.random(2, 4, 1).expand_as(x)
        skip, bias = probe.random(2, 4, 1).expand(-1, -1, 6)
        rates = probe.random(4, 1, 1).sigmoid().neg().expand(-1, 6, 8)
        step = functools.partial(function, state, x, dt, rates, b, c, skip, dt_bias=bias, dt_softplus=True)
        return [step(), step(z=probe.random(2, 4, 6)), state]


class Form(NamedTuple):
    ours: Callable[..., Any]
    tried: Callable[[Callable[..., Any]], list[Tensor] | None] | None  # It gives a function's results on small inputs.


_DELTA_RULE, _KDA = (Form(_delta_rule, functools.partial(_try_delta_rule, x)) for x in ((), (8,)))
FORMS = {
    "causal_conv1d_fn": Form(_convolve, _try_convolution),
    "causal_conv1d_update": Form(_convolve_next, _try_next_convolution),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "torch_recurrent_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _KDA,
    "recurrent_kimi_delta_attention": _KDA,
    "mamba2_chunk_scan": Form(_mamba2, _try_mamba2),
    "mamba2_selective_state_update": Form(_mamba2_next, _try_next_mamba2),
    "mamba2_split_conv1d_scan_combined": Form(_unfused, None),
}
