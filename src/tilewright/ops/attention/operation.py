"""Attention's two registered operations, and the gradient that links them."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_offsets, sum_type
from tilewright.core.operation import Operation, spread_over
from tilewright.ops.attention import reference
from tilewright.ops.attention.problem import LONGEST, Options, Tensors, empty_like
from tilewright.runtime.plan import Plan
from tilewright.runtime.torch_compat import in_context_parallel


class Backend(dispatch.Backend[Tensors, Options], Protocol):
    def forward(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Tensor, Tensor, Tensor]: ...
    def backward(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Tensor | None, ...]: ...


def _hopper() -> Backend:
    from tilewright.ops.attention import hopper

    return hopper


def _portable() -> Backend:
    from tilewright.ops.attention import portable

    return portable


def _check_lengths(t: Tensors, options: Options) -> None:
    if (longest := max(t.q.shape[2], t.k.shape[2])) > LONGEST:
        raise ValueError(f"attention takes at most 2^28 queries or keys, got {longest}")


family = dispatch.Family("attention", hopper=_hopper, portable=_portable)
forward = family.entry(reference.forward, lambda backend: backend.forward, _check_lengths)
backward = family.entry(reference.backward, lambda backend: backend.backward)


def with_global_settings(options: Options) -> Options:
    """Read when a pass runs, and not when it is compiled."""
    if options.deterministic is None and torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return options._replace(tf32=True) if allows_tf32(options.tile) else options


def _forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The result, the LSE, the rows' statistics, and the unrounded result if that is to be kept."""
    if in_context_parallel():
        raise RuntimeError(
            "PyTorch's context_parallel() knows only its own attention, so each rank would see only its own keys: "
            "use tw.distributed.attention"
        )
    if t.cu_q is not None:
        check_offsets("cu_seqlens_q", t.cu_q, t.q.shape[2])
        check_offsets("cu_seqlens_k", t.cu_q if t.cu_k is None else t.cu_k, t.k.shape[2])
    out, lse, stats = forward(t, with_global_settings(options))
    if options.saved_dtype == options.out_dtype:
        return out, lse, stats, None
    return out.to(options.out_dtype), lse, stats, out


def _forward_fake(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    out, unrounded = (empty_like(t.q, dtype, t.v.shape[3]) for dtype in (options.out_dtype, options.saved_dtype))
    lse = t.q.new_empty(t.q.shape[:3], dtype=sum_type(t.q.dtype))
    stats = t.q.new_empty((2, *lse.shape), dtype=sum_type(options.tile))
    return out, lse, stats, None if options.saved_dtype == options.out_dtype else unrounded


def _backward(t: Tensors, options: Options) -> list[Tensor]:
    return [grad for grad in backward(t, with_global_settings(options)) if grad is not None]


def _backward_fake(t: Tensors, options: Options) -> list[Tensor]:
    grads = [*map(empty_like, (t.q, t.k, t.v)), *(x if x is None else x.new_empty(x.shape) for x in (t.bias, t.sinks))]
    return [grad for grad in itertools.compress(grads, options.wanted) if grad is not None]


def pairs_of(t: Tensors) -> int:
    """Of a query and a key. Like PyTorch's count, this ignores masks, and reads the offsets where it can."""
    if t.cu_q is None or type(t.cu_q) is not Tensor or t.cu_q.is_meta:
        return t.q.shape[:3].numel() * t.k.shape[2]
    return t.q.shape[1] * int((t.cu_q.diff().long() * (t.cu_q if t.cu_k is None else t.cu_k).diff()).sum())


def forward_flop(t: Tensors, options: object) -> int:
    return 2 * pairs_of(t) * (t.q.shape[3] + t.v.shape[3])


def backward_flop(t: Tensors, options: object) -> int:
    return 2 * pairs_of(t) * (3 * t.q.shape[3] + 2 * t.v.shape[3])


_TENSORS = "q k v bias sinks slopes mask keep key_start key_end q_offsets cu_q cu_k seed"
_OPTIONS = "scale left right q_offset block softcap dropout tile accumulator saved_dtype"
attention = Operation(
    "attention",
    f"{_TENSORS} {_OPTIONS} out_dtype deterministic backend | extra_names extra_numbers extras",
    _forward,
    _forward_fake,
    forward_flop,
)
attention_backward = Operation(
    "attention_backward",
    f"tensors {_OPTIONS} deterministic backend wanted | extra_names extra_numbers",
    _backward,
    _backward_fake,
    backward_flop,
)


def _save(t: Tensors, options: Options, results: Sequence[Tensor]) -> Tensors:
    out, _, stats, unrounded = results
    return t._replace(out=out if options.saved_dtype == options.out_dtype else unrounded, stats=stats)


def _gradients(
    t: Tensors, options: Options, grads: Sequence[Tensor | None], wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    grad, lse_grad = grads
    if any(wanted[5:]):
        raise RuntimeError(f"tilewright's attention gives no gradient to a tensor among {options.extra_names}")
    if grad is None:
        grad = empty_like(t.q, options.out_dtype, t.v.shape[3]).zero_()
    found = attention_backward(t._replace(grad=grad, lse_grad=lse_grad), options._replace(wanted=wanted[:5]))
    return spread_over(wanted, found)


attention.differentiate("q k v bias sinks", _save, _gradients, outputs=2)
