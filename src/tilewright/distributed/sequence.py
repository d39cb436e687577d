"""`attention`, as a pair of registered operations, so that `torch.compile` need not see the communication."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import sum_type
from tilewright.core.operation import Operation, nothing
from tilewright.distributed import groups, ring, ulysses
from tilewright.distributed.groups import Group
from tilewright.distributed.sharding import chunks_of
from tilewright.ops.attention.api import Window, band_of, check_batches, check_scoring
from tilewright.ops.attention.operation import options_of
from tilewright.ops.attention.precision import Precision, resolve
from tilewright.ops.attention.problem import Tensors, empty_like


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group | None = None,
    strategy: str = "ring",
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    precision: Precision | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """This rank's part of `tilewright.attention` over the whole sequence. The other options are that function's.

    Args:
        q: `[B, H, Sq / n, D]`, cut by `shard(q, 2, group=group, strategy=strategy)`.
        k: `[B, Hk, Sk / n, D]`, likewise.
        v: `[B, Hk, Sk / n, Dv]`, likewise.
        group: The `n` ranks that share the sequence, by default all.
        strategy: `"ring"` passes keys and values around. `"ulysses"` trades the split of the sequence for one of the
            heads, and needs `n` to divide `H`.
        sinks: All `[H]`, on every rank. As for any replicated parameter, the ranks' gradients add up to the whole.
    """
    group = groups.resolve(group)
    ranks = group.size()
    chunks_of(strategy, 0, ranks)
    check_batches(q, k, v)
    check_scoring(q, scale, softcap, 0.0, sinks)
    left, right = band_of(causal, window)
    q, k, v, (tile, accumulator, out_dtype, saved_dtype) = resolve(precision, q, k, v)
    if strategy == "ulysses" and q.shape[1] % ranks == 0 and k.shape[1] % ranks:  # ranks then share a key head
        copies = ranks // math.gcd(ranks, int(k.shape[1]))
        k, v = (x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (k, v))
    settings = (scale, left, right, softcap, tile, accumulator, saved_dtype, deterministic, forced_backend())
    out: Tensor = _distributed_attention(q, k, v, sinks, out_dtype, *settings, strategy, group.group_name)[0]
    return out


@Operation
def _distributed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out_dtype: torch.dtype,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    tile: torch.dtype,
    accumulator: torch.dtype,
    saved_dtype: torch.dtype,
    deterministic: bool | None,
    backend: str,
    strategy: str,
    group_name: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the statistics, and what the backward pass gets in place of `q`, `k`, `v` and the result, if any."""
    t, group = Tensors(q, k, v, sinks=sinks), groups.named(group_name)
    facts = {"q": q, "k": k, "v": v, "sinks": sinks, "window": (left, right), "scale": scale, "softcap": softcap}
    groups.agree("attention", group, q.device, groups.describe(**facts, out=out_dtype, strategy=strategy))
    options = options_of(t, scale, left, right, None, 0, softcap, 0.0, tile, accumulator, saved_dtype)
    if strategy == "ulysses":
        return ulysses.forward(group, t, options, out_dtype, backend)
    out, stats = ring.forward(group, t, options, backend)
    unrounded = nothing(q) if saved_dtype == out_dtype else out.to(saved_dtype)
    return out.to(out_dtype, copy=saved_dtype != out_dtype), stats, nothing(q), nothing(k), nothing(v), unrounded


@_distributed_attention.fake
def _(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out_dtype: torch.dtype, *rest: Any) -> tuple[Tensor, ...]:
    tile, _, saved_dtype, _, _, strategy, _ = rest[-7:]
    out, stats = empty_like(q, out_dtype, v.shape[3]), q.new_empty((2, *q.shape[:3]), dtype=sum_type(tile))
    if strategy == "ulysses":
        return out, stats, *(x.new_empty(x.shape) for x in (q, k, v)), out.new_empty(out.shape, dtype=saved_dtype)
    unrounded = nothing(q) if saved_dtype == out_dtype else empty_like(q, saved_dtype, v.shape[3])
    return out, stats, nothing(q), nothing(k), nothing(v), unrounded


@Operation
def _distributed_attention_backward(
    tensors: list[Tensor | None],
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    tile: torch.dtype,
    accumulator: torch.dtype,
    saved_dtype: torch.dtype,
    deterministic: bool | None,
    backend: str,
    strategy: str,
    group_name: str,
) -> list[Tensor]:
    """All the gradients, whichever this rank needs: another may need the others, and all must send alike."""
    t = Tensors._make(tensors)
    options = options_of(t, scale, left, right, None, 0, softcap, 0.0, tile, accumulator, saved_dtype)._replace(
        deterministic=torch.are_deterministic_algorithms_enabled() if deterministic is None else deterministic,
        wanted=(True, True, True, False, t.sinks is not None),
    )
    return (ulysses if strategy == "ulysses" else ring).backward(groups.named(group_name), t, options, backend)


@_distributed_attention_backward.fake
def _(tensors: list[Tensor | None], *_: Any) -> list[Tensor]:
    t = Tensors._make(tensors)
    return [empty_like(x) for x in (t.q, t.k, t.v)] + ([] if t.sinks is None else [t.sinks.new_empty(t.sinks.shape)])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, stats, *operands, kept_out = output
    sinks, out_dtype, *ctx.settings = inputs[3:]
    saved_dtype, _, _, strategy, _ = inputs[-5:]
    if strategy == "ring":
        operands, kept_out = list(inputs[:3]), out if saved_dtype == out_dtype else kept_out
    ctx.save_for_backward(*operands, sinks, kept_out, stats)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.out_dtype = out_dtype


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, out, stats = ctx.saved_tensors
    grad = torch.zeros_like(out, dtype=ctx.out_dtype) if grad is None else grad
    tensors = Tensors(q, k, v, sinks=sinks, out=out, stats=stats, grad=grad)
    grads = _distributed_attention_backward(list(tensors), *ctx.settings)
    return tuple(grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


_distributed_attention.differentiate(_remember, _backward)
_distributed_attention_backward.refuse_gradients()
