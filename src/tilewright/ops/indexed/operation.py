"""The registered operations and their gradient, and the family's backends."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import may_read, sum_type
from tilewright.core.dispatch import ServedBy
from tilewright.core.operation import Operation, Saved
from tilewright.ops.attention.problem import LONGEST, empty_like
from tilewright.ops.indexed import reference
from tilewright.ops.indexed.problem import (
    RULE,
    Backward,
    Forward,
    Gradients,
    Options,
    Tensors,
    bad_entries,
    block_count,
    keeps_remainder,
)
from tilewright.runtime.plan import Plan
from tilewright.runtime.torch_compat import assert_on_device


class Backend(dispatch.Backend[Tensors, Options], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> Forward: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...


def _hopper() -> Backend:
    from tilewright.ops.indexed import hopper

    return hopper


def _ampere() -> Backend:
    """A backend that hands every call on, since these GPUs have no Gluon kernel for indexed attention."""
    return cast(Backend, SimpleNamespace(why_not=lambda t, options: ServedBy("portable", "it has no indexed kernel")))


def _portable() -> Backend:
    from tilewright.ops.indexed import portable

    return portable


def _check_lengths(t: Tensors, options: Options) -> None:
    if (longest := max(t.q.shape[2], t.k.shape[2], max(t.indices.shape[3], 1) * options.block)) > LONGEST:
        raise ValueError(f"attention takes at most 2^28 queries or keys, got {longest}")


family = dispatch.Family("indexed", hopper=_hopper, ampere=_ampere, portable=_portable)
_forward_pass = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)


def _check_entries(t: Tensors, options: Options) -> None:
    if may_read(t.indices, options.backend) and (bad := bad_entries(t.indices, block_count(t, options))).any():
        entry = int(t.indices.sort().values[bad][0])
        found = f"{entry} twice" if entry < block_count(t, options) else f"{entry}, and there are {t.k.shape[2]} keys"
        raise ValueError(f"{RULE}, but one has {found}")


def _as_found(t: Tensors, options: Options) -> Options:
    shared = t.v.data_ptr() == t.k.data_ptr() and t.v.stride() == t.k.stride() and t.v.shape[3] <= t.k.shape[3]
    repeats = torch.are_deterministic_algorithms_enabled() if options.deterministic is None else options.deterministic
    return options._replace(shared=shared, deterministic=repeats)


def _forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    _check_entries(t, options)
    out, stats, remainder = _forward_pass(t, _as_found(t, options))
    return out, stats.sum(0), stats, remainder


def _forward_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    lse = t.q.new_empty(t.q.shape[:3], dtype=sum_type(t.q.dtype))
    remainder = empty_like(t.q, torch.int8, t.v.shape[3]) if keeps_remainder(t, options) else None
    return empty_like(t.q, width=t.v.shape[3]), lse, lse.new_empty(2, *lse.shape), remainder


def _backward(b: Backward, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, and each row's `dO . O` less the gradient of its LSE."""
    return _backward_pass(b, _as_found(b.inputs, options)._replace(in_backward=True))


def _backward_fake(b: Backward, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t = b.inputs
    delta = t.q.new_empty(t.q.shape[:3], dtype=sum_type(t.q.dtype))
    return empty_like(t.q), t.k.new_empty(t.k.shape), t.v.new_empty(t.v.shape), delta


def _as_mask(t: Tensors, options: Options) -> Tensor:
    _check_entries(t, options)
    keys = t.k.shape[2]
    blocks = block_count(t, options)
    chosen = t.indices.new_zeros((*t.indices.shape[:3], blocks + 1), dtype=torch.bool)
    chosen.scatter_(3, t.indices.long().clamp(-1, blocks) % (blocks + 1), True)
    assert_on_device(chosen[..., :-1].count_nonzero() == (t.indices >= 0).count_nonzero(), RULE)
    return chosen.index_select(3, torch.arange(keys, device=chosen.device) // options.block)


def _flop(t: Tensors, options: Options, heads: int = 1, values: int = 1) -> int:
    return (
        2 * t.q.shape[:3].numel() * t.indices.shape[3] * options.block * (heads * t.q.shape[3] + values * t.v.shape[3])
    )


attention_indexed = Operation("attention_indexed", _forward, _forward_fake, _flop)
attention_indexed_backward = Operation(
    "attention_indexed_backward", _backward, _backward_fake, lambda b, options: _flop(b.inputs, options, 3, 2)
)
as_mask = Operation(
    "indices_as_mask",
    _as_mask,
    lambda t, options: t.indices.new_empty((*t.indices.shape[:3], t.k.shape[2]), dtype=torch.bool),
)


def _save(t: Tensors, options: Options, results: Sequence[Tensor]) -> Saved[Tensors]:
    out, _, stats, remainder = results
    return t, (out, remainder if keeps_remainder(t, options) else None, stats)


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Any], grads: Sequence[Tensor | None], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    (grad, lse_grad), (out, remainder, stats) = grads, kept
    b = Backward(torch.zeros_like(out) if grad is None else grad, lse_grad, out, remainder, stats, t)
    q, k, v, delta = attention_indexed_backward(b, options)
    if t.sinks is None or not needs.sinks:
        return Gradients(q, k, v, None)
    shares = (t.sinks.to(delta.dtype)[:, None] - stats[0] - stats[1]).exp().nan_to_num(0)
    return Gradients(q, k, v, -(shares * delta).sum((0, 2)))


attention_indexed.differentiate(Gradients, _gradients, _save, outputs=2)
