"""Attention's two registered operations, and the gradient that links them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_offsets, may_read, sum_type
from tilewright.core.operation import Operation, Saved
from tilewright.ops.attention import reference
from tilewright.ops.attention.problem import (
    CAPTURED,
    LONGEST,
    Backward,
    Forward,
    Gradients,
    Options,
    Tensors,
    empty_like,
    keeps_remainder,
    key_count,
)
from tilewright.runtime.plan import Plan
from tilewright.runtime.torch_compat import in_context_parallel


class Backend(dispatch.Backend[Tensors, Options], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> Forward: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> Gradients[Tensor | None]: ...


def _hopper() -> Backend:
    from tilewright.ops.attention import hopper

    return hopper


def _ampere() -> Backend:
    from tilewright.ops.attention import ampere

    return ampere


def _portable() -> Backend:
    from tilewright.ops.attention import portable

    return portable


def _check_lengths(t: Tensors, options: Options) -> None:
    if (longest := max(t.q.shape[2], key_count(t))) > LONGEST:
        raise ValueError(f"attention takes at most 2^28 queries or keys, got {longest}")


family = dispatch.Family("attention", hopper=_hopper, ampere=_ampere, portable=_portable)
forward = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
backward = family.entry(reference.backward, lambda backend: backend.backward)


def with_global_settings(options: Options) -> Options:
    """Read when a pass runs, and not when it is compiled."""
    if options.deterministic is None and torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return options._replace(tf32=True) if allows_tf32(options.tile) else options


def check_pages(t: Tensors, table_name: str = "page_table", lengths_name: str = "key_lengths") -> None:
    table = t.page_table
    lengths = t.key_lengths
    room = key_count(t)
    assert table is not None and lengths is not None
    if len(bad := lengths[(lengths < 0) | (lengths > room)]):
        raise ValueError(f"{lengths_name} holds {bad[0].item()}, and a row of {table_name} has room for {room} keys")
    used = table[torch.arange(table.shape[1], device=t.q.device) * t.k.shape[2] < lengths[:, None]]
    if len(bad := used[(used < 0) | (used >= t.k.shape[0])]):
        raise ValueError(
            f"{table_name} holds {bad[0].item()} within a sequence's length, and there are {len(t.k)} pages"
        )


def _check_values(t: Tensors, options: Options) -> None:
    if t.cu_q is not None:
        check_offsets("cu_seqlens_q", t.cu_q, t.q.shape[2], options.backend)
    if t.page_table is not None:
        check_pages(t)
    elif t.cu_q is not None:
        check_offsets("cu_seqlens_k", t.cu_q if t.cu_k is None else t.cu_k, t.k.shape[2], options.backend)
    reference.check_reads(t, options)


def _forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The result, the LSE and the rows' statistics; then the unrounded result or the remainder, if one is kept."""
    if in_context_parallel():
        raise RuntimeError(
            "PyTorch's context_parallel() knows only its own attention, so each rank would see only its own keys: "
            "use tw.distributed.attention"
        )
    has_values = t.cu_q is not None or t.page_table is not None or options.score_mod or options.mask_mod
    if has_values and may_read(t.q, options.backend):
        _check_values(t, options)
    out, lse, stats, remainder = forward(t, with_global_settings(options))
    if options.saved_dtype == options.out_dtype:
        return out, lse, stats, remainder
    return out.to(options.out_dtype), lse, stats, out


def _forward_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    out = empty_like(t.q, options.out_dtype, t.v.shape[3])
    lse = t.q.new_empty(t.q.shape[:3], dtype=sum_type(t.q.dtype))
    stats = t.q.new_empty((2, *lse.shape), dtype=sum_type(options.tile))
    if options.saved_dtype != options.out_dtype:
        return out, lse, stats, empty_like(t.q, options.saved_dtype, t.v.shape[3])
    return out, lse, stats, empty_like(t.q, torch.int8, t.v.shape[3]) if keeps_remainder(options) else None


def _paged(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return _forward(t, options._replace(for_backward=False))


def _backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    return backward(b, with_global_settings(options))


def _backward_fake(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    bias, sinks, *extras = (x if x is None else x.new_empty(x.shape) for x in (t.bias, t.sinks, *(t.extras or ())))
    return Gradients(empty_like(t.q), empty_like(t.k), empty_like(t.v), bias, sinks, tuple(extras))


def pairs_of(t: Tensors) -> int:
    """Counts the pairs of a query and a key.

    Like PyTorch's count, this ignores masks, and reads the offsets where it can.
    """
    if t.cu_q is None or t.page_table is not None or type(t.cu_q) is not Tensor or t.cu_q.is_meta:
        return t.q.shape[:3].numel() * key_count(t)
    return t.q.shape[1] * int((t.cu_q.diff().long() * (t.cu_q if t.cu_k is None else t.cu_k).diff()).sum())


def forward_flop(t: Tensors, options: object) -> int:
    return 2 * pairs_of(t) * (t.q.shape[3] + t.v.shape[3])


def backward_flop(b: Backward, options: object) -> int:
    t = b.inputs
    return 2 * pairs_of(t) * (3 * t.q.shape[3] + 2 * t.v.shape[3])


attention = Operation("attention", _forward, _forward_fake, forward_flop)
attention_paged = Operation(
    "attention_paged", _paged, lambda t, options: _forward_fake(t, options._replace(for_backward=False)), forward_flop
)
attention_backward = Operation("attention_backward", _backward, _backward_fake, backward_flop)


def _save(t: Tensors, options: Options, results: Sequence[Any]) -> Saved[Tensors]:
    out, _, stats, kept = results
    if options.saved_dtype != options.out_dtype:
        out, kept = kept, None
    return t, (out, kept if keeps_remainder(options) else None, stats)


def _gradients(
    t: Tensors, options: Options, kept: Sequence[Any], grads: Sequence[Tensor | None], needs: Gradients[bool]
) -> Gradients[Tensor | None]:
    (grad, lse_grad), (out, remainder, stats) = grads, kept
    for name in itertools.compress(options.extra_names.split(), needs.extras):
        if not name.startswith(CAPTURED):
            raise RuntimeError(f"tilewright's attention gives no gradient to {name}")
    if grad is None:
        grad = empty_like(t.q, options.out_dtype, t.v.shape[3]).zero_()
    return attention_backward(Backward(grad, lse_grad, out, remainder, stats, t), options._replace(needs_grad=needs))


def _no_gradients(*_: object) -> NoReturn:
    raise RuntimeError("attention on a paged cache has no backward pass: train with tw.attention or attention_varlen")


class _PagedGradients(NamedTuple):
    q: None
    k: None
    v: None
    sinks: None


attention_paged.differentiate(_PagedGradients, _no_gradients, lambda t, *_: (Tensors(t.q, t.q, t.q), ()), outputs=2)
attention.differentiate(Gradients, _gradients, _save, outputs=2)
