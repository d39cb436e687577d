"""Attention's two registered operations, and the gradient that links them."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import Family
from tilewright.core.checks import allows_tf32, check_offsets, sum_type
from tilewright.core.operation import Operation, nothing
from tilewright.ops.attention.problem import DIFFERENTIABLE, INPUTS, Options, Tensors, empty_like, problem_of

LONGEST = 2**28  # so that a position plus a window still fits 32 bits

family = Family("tilewright.ops.attention", problem_of)


def options_of(t: Tensors, *settings: Any) -> Options:
    scale, left, right, q_offset, block, softcap, dropout, tile, accumulator, written = settings
    longest = max(t.q.shape[2], t.k.shape[2])
    if longest > LONGEST:
        raise ValueError(f"attention takes at most 2^28 queries or keys, got {longest}")
    if q_offset is not None and abs(q_offset) > 2 * LONGEST:
        raise ValueError(f"q_offset must be between -2^29 and 2^29, got {q_offset}")
    left, right = (None if side is None else min(side, 3 * LONGEST) for side in (left, right))
    scale = t.q.shape[3] ** -0.5 if scale is None else scale
    return Options(scale, left, right, q_offset, block, softcap, dropout, tile, accumulator, written, allows_tf32(tile))


@Operation
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    mask: Tensor | None,
    keep: Tensor | None,
    key_start: Tensor | None,
    key_end: Tensor | None,
    q_offsets: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    seed: Tensor | None,
    scale: float | None,
    left: int | None,
    right: int | None,
    q_offset: int | None,
    block: int,
    softcap: float | None,
    dropout: float,
    tile: torch.dtype,
    accumulator: torch.dtype,
    saved_dtype: torch.dtype,
    out_dtype: torch.dtype,
    deterministic: bool | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the LSE, the rows' statistics, and the unrounded result if that is to be kept."""
    t = Tensors(q, k, v, bias, sinks, slopes, mask, keep, key_start, key_end, q_offsets, cu_q, cu_k, seed)
    if cu_q is not None:
        check_offsets("cu_seqlens_q", cu_q, q.shape[2])
        check_offsets("cu_seqlens_k", cu_q if cu_k is None else cu_k, k.shape[2])
    options = options_of(t, scale, left, right, q_offset, block, softcap, dropout, tile, accumulator, saved_dtype)
    out, lse, stats = family.run("forward", backend, t, options)
    return (out, lse, stats, nothing(out)) if saved_dtype == out_dtype else (out.to(out_dtype), lse, stats, out)


@attention.fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tile, _, saved_dtype, out_dtype, _, _ = rest[-6:]
    out = empty_like(q, out_dtype, v.shape[3])
    lse, stats = q.new_empty(q.shape[:3], dtype=sum_type(q.dtype)), q.new_empty((2, *q.shape[:3]), dtype=sum_type(tile))
    return out, lse, stats, nothing(out) if saved_dtype == out_dtype else empty_like(q, saved_dtype, v.shape[3])


@Operation
def _attention_backward(
    tensors: list[Tensor | None],
    scale: float | None,
    left: int | None,
    right: int | None,
    q_offset: int | None,
    block: int,
    softcap: float | None,
    dropout: float,
    tile: torch.dtype,
    accumulator: torch.dtype,
    saved_dtype: torch.dtype,
    deterministic: bool | None,
    backend: str,
    wanted: list[bool],
) -> list[Tensor]:
    """Returns the gradients that are wanted, and only those."""
    t = Tensors._make(tensors)
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    options = options_of(t, scale, left, right, q_offset, block, softcap, dropout, tile, accumulator, saved_dtype)
    grads = family.run("backward", backend, t, options._replace(deterministic=deterministic, wanted=tuple(wanted)))
    return [grad for grad in grads if grad is not None]


@_attention_backward.fake
def _(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    wanted = [(i, x) for i, (x, want) in enumerate(zip(tensors, rest[-1], strict=False)) if want]
    return [empty_like(x) if i < 3 else x.new_empty(x.shape) for i, x in wanted]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, stats, unrounded = output
    *settings, ctx.out_dtype, deterministic, backend = inputs[INPUTS:]
    ctx.settings = (*settings, deterministic, backend)
    ctx.save_for_backward(*inputs[:INPUTS], out if settings[-1] == ctx.out_dtype else unrounded, stats)
    ctx.mark_non_differentiable(stats, unrounded)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:DIFFERENTIABLE])
    if grad is None:
        grad = torch.zeros_like(saved[INPUTS], dtype=ctx.out_dtype)
    found = iter(_attention_backward([*saved, grad, lse_grad], *ctx.settings, wanted))
    return *[next(found) if want else None for want in wanted], *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE)


attention.differentiate(_remember, _backward)
_attention_backward.refuse_gradients()
