"""Indexed attention in plain PyTorch: a few queries at a time, with their keys gathered."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.ops.attention.problem import empty_like
from tilewright.ops.attention.reference import remainder_of
from tilewright.ops.indexed.problem import Backward, Forward, Options, Tensors, keeps_remainder

CHUNK_ELEMENTS = 2**24


class Chunk(NamedTuple):
    """Some queries with their chosen keys.

    Its tensors are `[B, Hk, queries, ...]`, and then have a group's heads or the chosen keys.
    """

    rows: slice
    places: tuple[Tensor, ...]  # These index the keys. A last key of zeros stands for the padding.
    q: Tensor
    k: Tensor
    v: Tensor
    probabilities: Tensor
    stats: Tensor


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    return x.unflatten(1, (key_heads, x.shape[1] // key_heads)).transpose(2, 3)


def _ungrouped(x: Tensor) -> Tensor:
    return x.transpose(2, 3).flatten(1, 2)


def _chunks(t: Tensors, options: Options) -> Iterator[Chunk]:
    (batch, key_heads, length, _), queries, device = t.k.shape, t.q.shape[2], t.q.device
    wide = reference_type(t.q.dtype, device)
    k, v = (torch.nn.functional.pad(x.to(wide), (0, 0, 0, 1)) for x in (t.k, t.v))
    each = batch * key_heads * t.indices.shape[3] * options.block * max(k.shape[3], v.shape[3])
    step = max(CHUNK_ELEMENTS // max(each, 1), 1)
    lanes = torch.arange(batch, device=device).view(-1, 1, 1, 1), torch.arange(key_heads, device=device).view(-1, 1, 1)
    for first in range(0, queries if t.q.numel() else 0, step):
        rows = slice(first, first + step)
        entries = t.indices[:, :, rows, :, None].long().clamp(-1, length)
        keys = (entries * options.block + torch.arange(options.block, device=device)).flatten(3)
        positions = torch.arange(queries, device=device)[rows, None] + length - queries
        counts = (keys >= 0) & (keys <= (positions if options.causal else length - 1))
        places = (*lanes, torch.where(counts, keys, length))
        q = _grouped(t.q[:, :, rows].to(wide), key_heads)
        scores = (q @ k[places].mT * options.scale).masked_fill(~counts[..., None, :], -math.inf)
        sinks = q.new_full((t.q.shape[1],), -math.inf) if t.sinks is None else t.sinks.to(wide)
        scores = torch.cat([scores, sinks.view(key_heads, 1, -1, 1).expand(*scores.shape[:4], 1)], 4)
        largest = scores.amax(4, keepdim=True)
        weights = (scores - largest.masked_fill_(largest == -math.inf, 0)).exp()
        total = weights.sum(4, keepdim=True)
        probabilities = (weights / total.masked_fill(total == 0, 1))[..., :-1]
        yield Chunk(rows, places, q, k[places], v[places], probabilities, torch.cat([largest, total.log()], 4))


def forward(t: Tensors, options: Options) -> Forward:
    out = empty_like(t.q, width=t.v.shape[3])
    stats = t.q.new_empty(2, *t.q.shape[:3], dtype=sum_type(t.q.dtype))
    remainder = empty_like(t.q, torch.int8, t.v.shape[3]) if keeps_remainder(t, options) else None
    for chunk in _chunks(t, options):
        out[:, :, chunk.rows] = result = _ungrouped(chunk.probabilities @ chunk.v)
        stats[..., chunk.rows] = _ungrouped(chunk.stats).movedim(3, 0)
        if remainder is not None:
            remainder[:, :, chunk.rows] = remainder_of(result, out.dtype)
    return out, stats, remainder


def backward(b: Backward, options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t = b.inputs
    wide = reference_type(t.q.dtype, t.q.device)
    key_heads = t.k.shape[1]
    dq = empty_like(t.q)
    deltas = t.q.new_empty(t.q.shape[:3], dtype=sum_type(t.q.dtype))
    dk, dv = (x.new_zeros(*x.shape[:2], x.shape[2] + 1, x.shape[3], dtype=wide) for x in (t.k, t.v))
    for chunk in _chunks(t, options):
        grad = _grouped(b.grad[:, :, chunk.rows].to(wide), key_heads)
        probability_grad = grad @ chunk.v.mT
        delta = (chunk.probabilities * probability_grad).sum(4, keepdim=True)
        if b.lse_grad is not None:
            delta -= _grouped(b.lse_grad[:, :, chunk.rows, None], key_heads)
        score_grad = chunk.probabilities * (probability_grad - delta) * options.scale
        dq[:, :, chunk.rows], deltas[:, :, chunk.rows] = _ungrouped(score_grad @ chunk.k), _ungrouped(delta)[..., 0]
        dk.index_put_(chunk.places, score_grad.mT @ chunk.q, accumulate=True)
        dv.index_put_(chunk.places, chunk.probabilities.mT @ grad, accumulate=True)
    return dq, t.k.new_empty(t.k.shape).copy_(dk[:, :, :-1]), t.v.new_empty(t.v.shape).copy_(dv[:, :, :-1]), deltas
