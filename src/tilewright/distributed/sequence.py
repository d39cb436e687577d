"""`attention`, as a pair of registered operations, so that `torch.compile` need not see the communication."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.core.operation import Operation, Saved
from tilewright.distributed import groups, ring, ulysses
from tilewright.distributed.groups import Group
from tilewright.distributed.sharding import chunks_of
from tilewright.ops.attention.api import Window, check_batches, prepared
from tilewright.ops.attention.operation import backward_flop, forward_flop, with_global_settings
from tilewright.ops.attention.precision import Precision
from tilewright.ops.attention.problem import Backward, Gradients, Options, Tensors, empty_like, keeps_remainder
from tilewright.runtime.torch_compat import process_group_named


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
    t, options = prepared(Tensors(q, k, v, sinks=sinks), causal, window, scale, softcap, 0.0, precision, deterministic)
    if strategy == "ulysses" and q.shape[1] % ranks == 0 and k.shape[1] % ranks:  # ranks then share a key head
        copies = ranks // math.gcd(ranks, int(k.shape[1]))
        k, v = (x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (t.k, t.v))
        t = t._replace(k=k, v=v)
    if keeps_remainder(options):  # the ring has the unrounded result anyway, and Ulysses keeps a copy of its own
        options = options._replace(saved_dtype=torch.float32)
    shared = [getattr(options, name) for name in Settings._fields[2:]]
    return _attention(t, Settings(strategy, group.group_name, *shared))


class Settings(NamedTuple):
    """The options of attention over several ranks. After the first two, they are fields of attention's `Options`."""

    strategy: str
    group_name: str
    scale: float | None
    left: int | None
    right: int | None
    softcap: float | None
    tile: torch.dtype
    accumulator: torch.dtype
    saved_dtype: torch.dtype
    deterministic: bool | None
    backend: str
    out_dtype: torch.dtype = torch.float32


def _options(settings: Settings) -> Options:
    shared = {name: getattr(settings, name) for name in Settings._fields[2:]}
    return with_global_settings(Options(q_offset=None, block=0, dropout=0.0, for_backward=False, **shared))


# The result, the statistics, and what the backward pass gets in place of `q`, `k`, `v` and the result, if anything.
Results = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def _forward(t: Tensors, s: Settings) -> Results:
    group = process_group_named(s.group_name)
    facts = {"q": t.q, "k": t.k, "v": t.v, "sinks": t.sinks, "window": (s.left, s.right), "scale": s.scale}
    description = groups.describe(**facts, softcap=s.softcap, out=s.out_dtype, strategy=s.strategy)
    groups.agree("attention", group, t.q.device, description)
    if s.strategy == "ulysses":
        return ulysses.forward(group, t, _options(s))
    out, stats = ring.forward(group, t, _options(s))
    unrounded = None if s.saved_dtype == s.out_dtype else out.to(s.saved_dtype)
    return out.to(s.out_dtype, copy=unrounded is not None), stats, None, None, None, unrounded


def _forward_fake(t: Tensors, s: Settings) -> Results:
    out = empty_like(t.q, s.out_dtype, t.v.shape[3])
    stats = t.q.new_empty((2, *t.q.shape[:3]), dtype=sum_type(s.tile))
    if s.strategy == "ulysses":
        q, k, v = (x.new_empty(x.shape) for x in (t.q, t.k, t.v))
        return out, stats, q, k, v, out.new_empty(out.shape, dtype=s.saved_dtype)
    unrounded = None if s.saved_dtype == s.out_dtype else empty_like(t.q, s.saved_dtype, t.v.shape[3])
    return out, stats, None, None, None, unrounded


class _Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None


def _backward(b: Backward, s: Settings) -> list[Tensor]:
    """Computes all the gradients, whichever this rank needs: another may need the others, and all must send alike."""
    options = _options(s)._replace(needs_grad=Gradients(True, True, True, False, b.inputs.sinks is not None))
    return (ulysses if s.strategy == "ulysses" else ring).backward(process_group_named(s.group_name), b, options)


def _backward_fake(b: Backward, s: Settings) -> list[Tensor]:
    t = b.inputs
    return [empty_like(x) for x in (t.q, t.k, t.v)] + ([] if t.sinks is None else [t.sinks.new_empty(t.sinks.shape)])


def _save(t: Tensors, s: Settings, results: Sequence[Tensor]) -> Saved[Tensors]:
    out, stats, q, k, v, kept = results
    if s.strategy == "ulysses":
        return t._replace(q=q, k=k, v=v), (kept, stats)
    return t, (out if s.saved_dtype == s.out_dtype else kept, stats)


def _gradients(t: Tensors, s: Settings, kept: Sequence[Tensor], grads: Sequence[Tensor], needs: object) -> _Gradients:
    out, stats = kept
    return _Gradients(*_attention_backward(Backward(grads[0], None, out, None, stats, t), s))


_attention = Operation(
    "distributed_attention",
    _forward,
    _forward_fake,
    lambda t, s: forward_flop(t, s) * process_group_named(s.group_name).size(),
    rehearses=False,
)
_attention_backward = Operation(
    "distributed_attention_backward",
    _backward,
    _backward_fake,
    lambda b, s: backward_flop(b, s) * process_group_named(s.group_name).size(),
    rehearses=False,
)
_attention.differentiate(_Gradients, _gradients, _save)
