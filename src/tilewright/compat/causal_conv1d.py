"""The functions of the causal-conv1d package, with its signatures and its `[B, C, T]` layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.conv.api import causal_conv


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are `[B, C, W - 1]`. `seq_idx` numbers each token's sequence, and is read on the host."""
    tokens = x.mT
    activation = _activation(activation)
    if seq_idx is not None:
        if initial_states is not None or return_final_states:
            raise ValueError("seq_idx cannot be used with initial_states or return_final_states")
        firsts = F.pad(seq_idx.diff(dim=1) != 0, (1, 0), value=True).flatten()
        offsets, row = F.pad(firsts, (0, 1), value=True).nonzero()[:, 0], tokens.flatten(0, 1)[None]
        out = causal_conv(row, weight, bias, activation=activation, cu_seqlens=offsets).view(tokens.shape)
        return out.masked_fill(seq_idx[..., None] < 0, 0).mT
    before = None if initial_states is None else initial_states.mT
    if not return_final_states:
        return causal_conv(tokens, weight, bias, activation=activation, initial_state=before).mT
    out, after = causal_conv(tokens, weight, bias, activation=activation, initial_state=before, return_state=True)
    return out.mT, after.mT if final_states_out is None else final_states_out.copy_(after.mT)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Takes `[B, C]` or `[B, C, T]`, and shifts it into `conv_state`, which holds at least the last `W - 1` inputs.

    With `cache_seqlens` the state is a ring, whose next place is that number. With `conv_state_indices` each row has
    that row of the state, and a negative one gives 0.
    """
    if x.ndim == 2:
        return causal_conv1d_update(
            x[..., None], conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
        )[..., 0]
    if conv_state_indices is not None:
        rows = (conv_state_indices >= 0).nonzero()[:, 0]
        slots = conv_state_indices[rows].long()
        seen = None if cache_seqlens is None else cache_seqlens[rows]
        out = causal_conv1d_update(x[rows], chosen := conv_state[slots], weight, bias, activation, seen)
        conv_state[slots] = chosen
        return torch.zeros_like(x).index_copy(0, rows, out)
    held = conv_state.shape[2]
    before = weight.shape[1] - 1
    if held < before:
        raise ValueError(f"conv_state must hold at least {before} inputs, got shape {list(conv_state.shape)}")

    def ring(first: int) -> Tensor:
        assert cache_seqlens is not None
        places = cache_seqlens[:, None, None] + first + torch.arange(held, device=x.device)
        return (places % held).expand(conv_state.shape)

    inputs = torch.cat([conv_state if cache_seqlens is None else conv_state.gather(2, ring(0)), x], 2).to(x.dtype)
    past = inputs[..., held - before : held].mT
    kept = inputs[..., x.shape[2] :].to(conv_state.dtype)
    out = causal_conv(x.mT, weight, bias, activation=_activation(activation), initial_state=past).mT
    if cache_seqlens is None:
        conv_state.copy_(kept)
    else:
        conv_state.scatter_(2, ring(x.shape[2]), kept)
    return out


def _activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name
