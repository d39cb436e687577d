"""Attention in plain PyTorch, a chunk of queries at a time, so that memory stays linear in the length.

It shares no mask or index code with the kernels, so that one mistake cannot pass in both.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.core.extras import by_name, leaves
from tilewright.core.functions.evaluation import Evaluation
from tilewright.core.functions.program import out_of_range, parsed
from tilewright.core.seeds import WORD, scramble
from tilewright.ops.attention.problem import (
    Backward,
    Forward,
    Gradients,
    Options,
    Tensors,
    captured_by,
    empty_like,
    first_captured,
    is_plain,
    keeps_remainder,
    scale_of,
    terms_of,
)

CHUNK_SCORES = 2**23  # A chunk has this many scores, or 16 times as many on a GPU.


class Chunk(NamedTuple):
    batches: slice
    rows: slice
    keys: slice
    sequences: Tensor  # [b, 1, 1, 1] their numbers
    queries: Tensor  # [m, 1] counted from their sequence's start
    offset: Tensor | int


def _chunks(t: Tensors, options: Options) -> Iterator[Chunk]:
    (batch, heads, q_len, _), k_len, device = t.q.shape, t.k.shape[2], t.q.device
    budget = CHUNK_SCORES * (1 if t.q.is_cpu else 16) // max(heads, 1)
    spans: list[tuple[slice, int, int, int, int]]
    if t.key_lengths is not None:
        lengths = t.key_lengths.tolist()
        bounds = [(0, q_len)] * batch if t.cu_q is None else itertools.pairwise(t.cu_q.tolist())
        spans = [(slice(b, b + 1), start, end, 0, lengths[b]) for b, (start, end) in enumerate(bounds)]
    elif t.cu_q is None:
        step = max(budget // max(q_len * k_len, 1), 1)
        spans = [(slice(b, min(b + step, batch)), 0, q_len, 0, k_len) for b in range(0, batch, step)]
    else:
        cu_q, cu_k = t.cu_q.tolist(), (t.cu_q if t.cu_k is None else t.cu_k).tolist()
        spans = [(slice(b, b + 1), cu_q[b], cu_q[b + 1], cu_k[b], cu_k[b + 1]) for b in range(len(cu_q) - 1)]
    for numbers, q_start, q_end, k_start, k_end in spans if heads else ():
        offset: Tensor | int = (k_end - k_start) - (q_end - q_start) if options.q_offset is None else options.q_offset
        if t.q_offsets is not None:
            offset = t.q_offsets[numbers].long().view(-1, 1, 1, 1)
        sequences = torch.arange(numbers.start, numbers.stop, device=device).view(-1, 1, 1, 1)
        height = max(budget // max(k_end - k_start, 1), 1)
        for first in range(q_start, q_end, height):
            rows = slice(first, min(first + height, q_end))
            queries = torch.arange(rows.start - q_start, rows.stop - q_start, device=device)[:, None]
            yield Chunk(
                numbers if t.cu_q is None else slice(1), rows, slice(k_start, k_end), sequences, queries, offset
            )


def _part(x: Tensor, chunk: Chunk) -> Tensor:
    """This chunk's part of a tensor that broadcasts to the scores."""
    return x[chunk.batches if x.shape[0] > 1 else slice(None), :, chunk.rows if x.shape[2] > 1 else slice(None)]


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    return x.reshape(x.shape[0], key_heads, x.shape[1] // key_heads * x.shape[2], x.shape[3])


def _times(x: Tensor, by_key_head: Tensor) -> Tensor:
    """Multiplies each query head of `x` by the matrix of its key head."""
    return (_by_key_head(x, by_key_head.shape[1]) @ by_key_head).view(*x.shape[:3], by_key_head.shape[3])


class Scores(NamedTuple):
    """What a term sees of a chunk."""

    values: Tensor
    ahead: Tensor  # each key's position less its query's
    chunk: Chunk
    functions: dict[str, Evaluation]  # The user's functions. Their inputs lack the score until it is known.


def _softcap(cap: float, scores: Scores) -> tuple[Tensor, Tensor]:
    capped = torch.tanh(scores.values / cap)
    return cap * capped, torch.cosh(scores.values / cap).pow(-2)


def _alibi(slopes: Tensor, scores: Scores) -> tuple[Tensor, float]:
    slopes = slopes[scores.chunk.sequences.flatten()] if slopes.shape[0] > 1 else slopes
    return scores.values - slopes.to(scores.values.dtype)[:, :, None, None] * scores.ahead.abs(), 1.0


def _score_mod(text: str, scores: Scores) -> tuple[Tensor, Tensor | float]:
    run = scores.functions["score_mod"]
    run.inputs = {**run.inputs, "score": scores.values}
    derivative = 1.0 if run.program.derivative is None else run(run.program.derivative)
    return run(run.program.value).expand_as(scores.values).clone(), derivative


def _functions(t: Tensors, options: Options, chunk: Chunk, q: Tensor, k: Tensor) -> dict[str, Evaluation]:
    heads = torch.arange(q.shape[1], device=q.device).view(-1, 1, 1)
    keys = torch.arange(k.shape[2], device=q.device)
    inputs = {"batch": chunk.sequences, "head": heads, "query": chunk.queries, "key": keys}
    texts = {"score_mod": options.score_mod, "mask_mod": options.mask_mod}
    return {name: Evaluation(parsed(x), inputs, *captured_by(t, options), q.dtype) for name, x in texts.items() if x}


def _add_to_captured(grads: dict[int, Tensor], run: Evaluation, score_grad: Tensor) -> None:
    for read, partial in run.program.partials:
        if (slot := run.program.nodes[read].slot) in grads:
            indices = torch.broadcast_tensors(*run.indices(read))
            terms = torch.where(score_grad == 0, 0, score_grad * run(partial)).sum_to_size(indices[0].shape)
            grads[slot].index_put_(indices, terms, accumulate=True)


# From a term's argument and the scores before it, to those after it and their derivative.
TERMS: dict[str, Callable[[Any, Scores], tuple[Tensor, Tensor | float]]] = {
    "softcap": _softcap,
    "bias": lambda bias, scores: (scores.values + _part(bias, scores.chunk).to(scores.values.dtype), 1.0),
    "alibi": _alibi,
    "self_bias": lambda amount, scores: (torch.where(scores.ahead == 0, scores.values + amount, scores.values), 1.0),
    "score_mod": _score_mod,
}


def _scores(
    t: Tensors, options: Options, chunk: Chunk, q: Tensor, k: Tensor
) -> tuple[Tensor, dict[str, Any], dict[str, Evaluation]]:
    """The scores, with -inf where a key does not count, each term's derivative, and the user's functions."""
    scores = _times(q, k.mT) * scale_of(t, options)
    derivatives = {}
    keys = torch.arange(k.shape[2], device=k.device)
    ahead = keys - (chunk.queries + chunk.offset)
    functions = _functions(t, options, chunk, q, k)
    for name, argument in terms_of(t, options).items():
        scores, derivatives[name] = TERMS[name](argument, Scores(scores, ahead, chunk, functions))
    if run := functions.get("mask_mod"):
        scores.masked_fill_(~run(run.program.value), -math.inf)
    if options.left is not None:
        scores.masked_fill_(ahead < -options.left, -math.inf)
    if options.right is not None:
        scores.masked_fill_(ahead > options.right, -math.inf)
    if t.mask is not None:
        scores.masked_fill_(_part(t.mask, chunk) == 0, -math.inf)
    if t.keep is not None:
        keep = t.keep[chunk.batches] if t.keep.shape[0] > 1 else t.keep
        scores.masked_fill_(~keep[:, :, chunk.queries // options.block, keys // options.block], -math.inf)
    if t.key_start is not None and t.key_end is not None:
        start, end = (_part(x[:, None, :, None], chunk) for x in (t.key_start, t.key_end))
        scores.masked_fill_((keys < start) | (keys >= end), -math.inf)
    return scores, derivatives, functions


def _softmax(t: Tensors, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities with the sink's in a last column, the row's maximum, and its sum after subtracting that."""
    sinks = scores.new_full((1,), -math.inf) if t.sinks is None else t.sinks.to(scores.dtype)
    scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    largest = scores.amax(3, keepdim=True)
    largest.masked_fill_(largest == -math.inf, 0)
    total = scores.sub_(largest).exp_().sum(3, keepdim=True)
    return scores.div_(total.masked_fill(total == 0, 1)), largest[..., 0], total[..., 0]


def _share(b: Backward, options: Options, rows: tuple[slice, ...], scores: Tensor) -> Tensor:
    """The same probabilities where these keys are only some of a row's, from its statistics."""
    t = b.inputs
    row_max = b.stats[0][rows]
    log_sum = b.stats[1][rows]
    scale = scale_of(t, options) if is_plain(t, options) else 1
    exponents = (scores / scale - row_max[..., None]) * (scale / math.log(2)) - log_sum[..., None]
    return torch.nn.functional.pad(exponents.exp2(), (0, 1))


def _dropout_factor(t: Tensors, options: Options, chunk: Chunk, like: Tensor) -> Tensor | float:
    """The kernels' hash in int64 arithmetic, so that a seed gives one mask on every backend."""
    if t.seed is None:
        return 1.0
    heads, keys = (torch.arange(like.shape[axis], device=like.device) for axis in (1, 3))
    low, high = t.seed & WORD, t.seed >> 32 & WORD
    first = scramble(heads.view(-1, 1, 1), scramble(chunk.sequences, low, high), low)
    second = scramble(heads.view(-1, 1, 1), scramble(chunk.sequences, high, low + 1), high)
    words = (scramble(chunk.queries, first, second) | 1) * (scramble(keys, second, first + 1) | 1) & WORD
    return (words >= 2 * int(options.dropout * 2**31)).to(like.dtype) / (1 - options.dropout)


def _operands(t: Tensors, options: Options, chunk: Chunk) -> list[Tensor]:
    if t.page_table is None:
        k, v = (x[chunk.batches, :, chunk.keys] for x in (t.k, t.v))
    else:
        keys = torch.arange(chunk.keys.stop, device=t.q.device)
        size = max(t.k.shape[2], 1)
        pages = t.page_table[chunk.sequences.flatten(), keys // size]
        k, v = (x[pages, :, keys % size].transpose(0, 1)[None] for x in (t.k, t.v))
    parts = t.q[chunk.batches, :, chunk.rows], k, v
    return [x.to(options.tile).to(reference_type(options.tile, x.device)) for x in parts]


def remainder_of(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The lowest byte of their float32 bits, after rounding those to seven more than `dtype` has."""
    step = int(torch.finfo(dtype).eps * 2**23) // 2**7
    return ((values.float().view(torch.int32) + step // 2) // step).to(torch.int8)


def check_reads(t: Tensors, options: Options) -> None:
    """Raises if a user's function reads outside a tensor, for a query and a key that nothing else hides."""
    for name, text in (("mask_mod", options.mask_mod), ("score_mod", options.score_mod)):
        if text and (fault := parsed(text).fault) is not None:
            for chunk in _chunks(t, options):
                q, k, _ = _operands(t, options, chunk)
                others = options._replace(mask_mod="") if name == "mask_mod" else options
                scores, _, functions = _scores(t, others, chunk, q, k)
                run = (_functions(t, options, chunk, q, k) | functions)[name]
                if (run(fault) & (scores != -math.inf)).any():
                    raise out_of_range(name)


def forward(t: Tensors, options: Options) -> Forward:
    out = empty_like(t.q, options.saved_dtype, t.v.shape[3]).zero_()
    remainder = empty_like(t.q, torch.int8, t.v.shape[3]).zero_() if keeps_remainder(options) else None
    lse = t.q.new_full(t.q.shape[:3], -math.inf, dtype=sum_type(t.q.dtype))
    stats = t.q.new_zeros(2, *lse.shape, dtype=sum_type(options.tile))
    for chunk in _chunks(t, options):
        q, k, v = _operands(t, options, chunk)
        probabilities, largest, total = _softmax(t, _scores(t, options, chunk, q, k)[0])
        probabilities = probabilities[..., :-1]
        rows = (chunk.batches, slice(None), chunk.rows)
        out[rows] = result = _times(probabilities * _dropout_factor(t, options, chunk, probabilities), v)
        if remainder is not None:
            remainder[rows] = remainder_of(result, out.dtype)
        lse[rows] = largest + total.log()
        stats[0][rows], stats[1][rows] = largest / (scale_of(t, options) if is_plain(t, options) else 1), total.log2()
    stats[1].masked_fill_(lse == -math.inf, math.inf)
    return out, lse, stats, remainder


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t, needs = b.inputs, options.needs_grad
    wide = reference_type(options.tile, t.q.device)
    key_heads = t.k.shape[1]
    dq, dk, dv = (empty_like(x, wide).zero_() for x in (t.q, t.k, t.v))
    dbias = t.bias.new_zeros(t.bias.shape, dtype=wide) if t.bias is not None and needs.bias else None
    dsinks = t.q.new_zeros(t.q.shape[1], dtype=wide)
    first = first_captured(t, options)
    captured = captured_by(t, options)[0]
    dcaptured = {i: x.new_zeros(x.shape, dtype=wide) for i, x in enumerate(captured) if needs.extras[first + i]}
    for chunk in _chunks(t, options):
        rows, keys = (chunk.batches, slice(None), chunk.rows), (chunk.batches, slice(None), chunk.keys)
        q, k, v = _operands(t, options, chunk)
        grad = b.grad[rows].to(wide)
        scores, derivatives, functions = _scores(t, options, chunk, q, k)
        softmax = _share(b, options, rows, scores) if options.partial else _softmax(t, scores)[0]
        probabilities, sink = softmax.split([k.shape[2], 1], 3)
        kept = _dropout_factor(t, options, chunk, probabilities)
        probability_grad = _times(grad, v.mT) * kept
        terms = grad * b.out[rows] if options.partial else probabilities * probability_grad
        delta = terms.sum(3, keepdim=True, dtype=wide)
        if b.lse_grad is not None:
            delta -= b.lse_grad[rows].to(wide)[..., None]
        score_grad = probabilities * (probability_grad - delta)
        dsinks -= (sink * delta).sum((0, 2, 3))
        for name, derivative in reversed(derivatives.items()):
            if name == "bias" and dbias is not None:
                _part(dbias, chunk).add_(score_grad.sum_to_size(_part(dbias, chunk).shape))
            if name == "score_mod":  # A score_mod may have no finite derivative where a key is hidden.
                _add_to_captured(dcaptured, functions[name], score_grad)
                derivative = torch.where(score_grad == 0, 0, derivative)
            score_grad *= derivative
        score_grad *= scale_of(t, options)
        dq[rows] = _times(score_grad, k)
        dk[keys] += _by_key_head(score_grad, key_heads).mT @ _by_key_head(q, key_heads)
        dv[keys] += _by_key_head(probabilities * kept, key_heads).mT @ _by_key_head(grad, key_heads)
    grads = dq, dk, dv, dbias, dsinks, *(dcaptured.get(i - first) for i in range(len(needs.extras)))
    each = zip(grads, (t.q, t.k, t.v, t.bias, t.sinks, *(t.extras or ())), leaves(needs), strict=True)
    return by_name(
        Gradients,
        [grad.to(x.dtype) if needed and grad is not None and x is not None else None for grad, x, needed in each],
    )
