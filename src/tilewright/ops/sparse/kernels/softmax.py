"""The softmax over each row's kept entries. A program owns a few rows and goes along them twice, the second time
through the cache, so a row may have any length."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common.elements import widened
from tilewright.ops.sparse import tables
from tilewright.ops.sparse.problem import Logits, Normalisation, Probabilities
from tilewright.runtime.arguments import Strided, optional, scalar, strided
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

HIDDEN = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Config:
    block: int
    rows: int = 4
    chunk: int = 512


class Lines(NamedTuple):
    starts: Pointer
    entries: Pointer
    heads: Int
    each: Int  # Each head has this many lines.


class Terms(NamedTuple):
    scale: Float
    first_bias: Strided | None
    second_bias: Strided | None
    third_bias: Strided | None
    mask: Strided | None
    key_mask: Strided | None
    q_offsets: Strided | None
    q_offset: Int  # None unless causal


class Strip(NamedTuple):
    """A program's rows."""

    batch: Int
    head: Int
    line: Int
    rows: Int  # The rows' places within their blocks.
    first: Int  # their entries lie side by side from here to `end`
    end: Int


def _launch(plan: Plan, kernel: Any, t: Logits | Probabilities, options: Normalisation, *arguments: Any) -> None:
    config = Config(int(t.values.shape[2]))
    heads, each, _ = t.keep.shape
    programs = t.values.shape[0] * heads * each * config.block // config.rows if t.values.numel() else 0
    assert t.tables is not None
    rows = tables.unpacked(t.tables, t.keep, t.values.shape[1], options.cuts).rows
    lines = Lines(rows.starts, rows.entries, heads, each)
    plan.launch(kernel, programs, lines, strided(t.values), *arguments, config, enable_fp_fusion=False)


def _scale(t: Logits | Probabilities, options: Normalisation) -> float:
    return scalar(options.scale, t.values.dtype)


def softmax(plan: Plan, t: Logits, options: Normalisation) -> Tensor:
    out = plan.empty(t.values.shape, t.values.dtype)
    masks = (None if x is None else strided(x.view(torch.uint8)) for x in (t.mask, t.key_mask))
    biases = map(optional, (t.first_bias, t.second_bias, t.third_bias))
    terms = Terms._make(
        (_scale(t, options), *biases, *masks, optional(t.q_offsets), options.q_offset if options.causal else None)
    )
    _launch(plan, softmax_kernel, t, options, strided(out), terms)
    return out


def softmax_backward(plan: Plan, t: Probabilities, options: Normalisation) -> tuple[Tensor, Tensor | None]:
    out = plan.empty(t.values.shape, t.values.dtype)
    unscaled = plan.empty(out.shape, sum_type(out.dtype)) if options.for_bias else None
    _launch(
        plan,
        softmax_backward_kernel,
        t,
        options,
        strided(t.grad),
        strided(out),
        optional(unscaled),
        _scale(t, options),
    )
    return out, unscaled


@triton.jit
def strip_of(lines: Lines, CONFIG: tl.constexpr) -> Strip:
    index, rows = (
        tl.program_id(0) // (CONFIG.block // CONFIG.rows),
        tl.program_id(0) % (CONFIG.block // CONFIG.rows) * CONFIG.rows + tl.arange(0, CONFIG.rows),
    )
    line = index % (lines.heads * lines.each)
    first, end = tl.load(lines.starts + line) * CONFIG.block, tl.load(lines.starts + line + 1) * CONFIG.block
    return Strip(index // (lines.heads * lines.each), line // lines.each, line % lines.each, rows[:, None], first, end)


@triton.jit
def at(values: Strided, strip: Strip, ks: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    start = values.pointer + strip.batch * values.strides[0] + strip.rows * values.strides[2]
    return start + (ks // CONFIG.block * values.strides[1] + ks % CONFIG.block * values.strides[3])


@triton.jit
def dense_at(dense: Strided, strip: Strip, queries: tl.tensor, keys: tl.tensor, inside: tl.tensor) -> tl.tensor:
    start = dense.pointer + strip.batch * dense.strides[0] + strip.head * dense.strides[1]
    return tl.load(start + queries * dense.strides[2] + keys * dense.strides[3], inside, other=0)


@triton.jit
def logits(lines: Lines, values: Strided, terms: Terms, strip: Strip, ks: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    inside = ks < strip.end
    result = widened(tl.load(at(values, strip, ks, CONFIG), inside, other=0.0)) * terms.scale
    queries = strip.line * CONFIG.block + strip.rows
    keys = tl.load(lines.entries + ks // CONFIG.block * 2 + 1, inside, other=0) * CONFIG.block + ks % CONFIG.block
    for i in tl.static_range(1, 4):
        if given(terms[i]):
            result += dense_at(terms[i], strip, queries, keys, inside).to(result.dtype)
    counts = inside
    for i in tl.static_range(4, 6):
        if given(terms[i]):
            counts = counts & (dense_at(terms[i], strip, queries, keys, inside) != 0)
    if given(terms.q_offsets):
        counts = counts & (
            keys - queries <= tl.load(terms.q_offsets.pointer + strip.batch * terms.q_offsets.strides[0])
        )
    elif terms.q_offset is not None:
        counts = counts & (keys - queries <= terms.q_offset)
    return tl.where(counts, result, HIDDEN)


@triton.jit
def softmax_kernel(lines: Lines, values: Strided, out: Strided, terms: Terms, CONFIG: tl.constexpr) -> None:
    strip, chunk = strip_of(lines, CONFIG), tl.arange(0, CONFIG.chunk)[None, :]
    total = widened(tl.zeros([CONFIG.rows, 1], values.pointer.dtype.element_ty))
    largest, shift = total + HIDDEN, total
    for first in range(strip.first, strip.end, CONFIG.chunk):
        found = logits(lines, values, terms, strip, tl.multiple_of(first, CONFIG.block) + chunk, CONFIG)
        before, largest = largest, tl.maximum(largest, tl.max(found, 1, keep_dims=True))
        shift = tl.where(largest == HIDDEN, 0.0, largest)
        total = total * tl.exp(before - shift) + tl.sum(tl.exp(found - shift), 1, keep_dims=True)
    factor = tl.where(total == 0, 0.0, 1 / total)
    for first in range(strip.first, strip.end, CONFIG.chunk):
        ks = tl.multiple_of(first, CONFIG.block) + chunk
        result = tl.exp(logits(lines, values, terms, strip, ks, CONFIG) - shift) * factor
        tl.store(at(out, strip, ks, CONFIG), result.to(out.pointer.dtype.element_ty), ks < strip.end)


@triton.jit
def softmax_backward_kernel(
    lines: Lines,
    values: Strided,
    grad: Strided,
    out: Strided,
    unscaled: Strided,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    strip, chunk = strip_of(lines, CONFIG), tl.arange(0, CONFIG.chunk)[None, :]
    products = widened(tl.zeros([CONFIG.rows, CONFIG.chunk], values.pointer.dtype.element_ty))
    for first in range(strip.first, strip.end, CONFIG.chunk):
        ks = tl.multiple_of(first, CONFIG.block) + chunk
        incoming = widened(tl.load(at(grad, strip, ks, CONFIG), ks < strip.end, other=0.0))
        products += incoming * widened(tl.load(at(values, strip, ks, CONFIG), ks < strip.end, other=0.0))
    delta = tl.sum(products, 1, keep_dims=True)
    for first in range(strip.first, strip.end, CONFIG.chunk):
        ks = tl.multiple_of(first, CONFIG.block) + chunk
        incoming = widened(tl.load(at(grad, strip, ks, CONFIG), ks < strip.end, other=0.0))
        result = (incoming - delta) * widened(tl.load(at(values, strip, ks, CONFIG), ks < strip.end, other=0.0))
        tl.store(at(out, strip, ks, CONFIG), (result * scale).to(out.pointer.dtype.element_ty), ks < strip.end)
        if given(unscaled):
            tl.store(at(unscaled, strip, ks, CONFIG), result, ks < strip.end)
