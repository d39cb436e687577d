"""The softmax over each row's kept entries. A program owns a few rows and goes along them twice, the second time
through the cache, so a row may have any length."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Double, Strided, optional, strided
from tilewright.core.checks import sum_type
from tilewright.core.plan import Plan
from tilewright.core.triton_compat import given
from tilewright.ops.gemm.rowwise import widened
from tilewright.ops.sparse.problem import Logits, Normalisation

HIDDEN = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Form:
    block: int
    rows: int = 4
    chunk: int = 512


class Lines(NamedTuple):
    starts: Any
    entries: Any
    heads: Any
    each: Any  # lines in a head


class Terms(NamedTuple):
    scale: Any
    first_bias: Any
    second_bias: Any
    third_bias: Any
    mask: Any
    key_mask: Any
    q_offsets: Any
    q_offset: Any  # None unless causal


class Strip(NamedTuple):
    """A program's rows."""

    batch: Any
    head: Any
    line: Any
    rows: Any  # within their blocks
    first: Any  # their entries lie side by side from here to `end`
    end: Any


def _launch(plan: Plan, kernel: Any, t: Logits, *arguments: Any) -> None:
    form, (heads, each, _) = Form(t.values.shape[2]), t.keep.shape
    programs = t.values.shape[0] * heads * each * form.block // form.rows if t.values.numel() else 0
    lines = Lines(t.starts, t.entries, heads, each)
    plan.launch(kernel, programs, lines, strided(t.values), *arguments, form, enable_fp_fusion=False)


def _scale(t: Logits, options: Normalisation) -> float:
    return Double(options.scale) if t.values.dtype == torch.float64 else options.scale


def softmax(plan: Plan, t: Logits, options: Normalisation) -> Tensor:
    out = plan.empty(t.values.shape, t.values.dtype)
    masks = (None if x is None else strided(x.view(torch.uint8)) for x in (t.mask, t.key_mask))
    biases = map(optional, (t.first_bias, t.second_bias, t.third_bias))
    terms = Terms._make(
        (_scale(t, options), *biases, *masks, optional(t.q_offsets), options.q_offset if options.causal else None)
    )
    _launch(plan, softmax_kernel, t, strided(out), terms)
    return out


def softmax_backward(plan: Plan, t: Logits, options: Normalisation) -> tuple[Tensor, Tensor | None]:
    out = plan.empty(t.values.shape, t.values.dtype)
    unscaled = plan.empty(out.shape, sum_type(out.dtype)) if options.for_bias else None
    _launch(plan, softmax_backward_kernel, t, optional(t.grad), strided(out), optional(unscaled), _scale(t, options))
    return out, unscaled


@triton.jit
def strip_of(lines: Lines, F: tl.constexpr) -> Strip:
    index, rows = (
        tl.program_id(0) // (F.block // F.rows),
        tl.program_id(0) % (F.block // F.rows) * F.rows + tl.arange(0, F.rows),
    )
    line = index % (lines.heads * lines.each)
    first, end = tl.load(lines.starts + line) * F.block, tl.load(lines.starts + line + 1) * F.block
    return Strip(index // (lines.heads * lines.each), line // lines.each, line % lines.each, rows[:, None], first, end)


@triton.jit
def at(values: Strided, strip: Strip, ks: tl.tensor, F: tl.constexpr) -> tl.tensor:
    start = values.pointer + strip.batch * values.strides[0] + strip.rows * values.strides[2]
    return start + (ks // F.block * values.strides[1] + ks % F.block * values.strides[3])


@triton.jit
def dense_at(dense: Strided, strip: Strip, queries: tl.tensor, keys: tl.tensor, inside: tl.tensor) -> tl.tensor:
    start = dense.pointer + strip.batch * dense.strides[0] + strip.head * dense.strides[1]
    return tl.load(start + queries * dense.strides[2] + keys * dense.strides[3], inside, other=0)


@triton.jit
def logits(lines: Lines, values: Strided, terms: Terms, strip: Strip, ks: tl.tensor, F: tl.constexpr) -> tl.tensor:
    inside = ks < strip.end
    result = widened(tl.load(at(values, strip, ks, F), inside, other=0.0)) * terms.scale
    queries = strip.line * F.block + strip.rows
    keys = tl.load(lines.entries + ks // F.block * 2 + 1, inside, other=0) * F.block + ks % F.block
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
def softmax_kernel(lines: Lines, values: Strided, out: Strided, terms: Terms, F: tl.constexpr) -> None:
    strip, chunk = strip_of(lines, F), tl.arange(0, F.chunk)[None, :]
    total = widened(tl.zeros([F.rows, 1], values.pointer.dtype.element_ty))
    largest, shift = total + HIDDEN, total
    for first in range(strip.first, strip.end, F.chunk):
        found = logits(lines, values, terms, strip, tl.multiple_of(first, F.block) + chunk, F)
        before, largest = largest, tl.maximum(largest, tl.max(found, 1, keep_dims=True))
        shift = tl.where(largest == HIDDEN, 0.0, largest)
        total = total * tl.exp(before - shift) + tl.sum(tl.exp(found - shift), 1, keep_dims=True)
    factor = tl.where(total == 0, 0.0, 1 / total)
    for first in range(strip.first, strip.end, F.chunk):
        ks = tl.multiple_of(first, F.block) + chunk
        result = tl.exp(logits(lines, values, terms, strip, ks, F) - shift) * factor
        tl.store(at(out, strip, ks, F), result.to(out.pointer.dtype.element_ty), ks < strip.end)


@triton.jit
def softmax_backward_kernel(
    lines: Lines, values: Strided, grad: Strided, out: Strided, unscaled: Strided, scale: tl.tensor, F: tl.constexpr
) -> None:
    strip, chunk = strip_of(lines, F), tl.arange(0, F.chunk)[None, :]
    products = widened(tl.zeros([F.rows, F.chunk], values.pointer.dtype.element_ty))
    for first in range(strip.first, strip.end, F.chunk):
        ks = tl.multiple_of(first, F.block) + chunk
        incoming = widened(tl.load(at(grad, strip, ks, F), ks < strip.end, other=0.0))
        products += incoming * widened(tl.load(at(values, strip, ks, F), ks < strip.end, other=0.0))
    delta = tl.sum(products, 1, keep_dims=True)
    for first in range(strip.first, strip.end, F.chunk):
        ks = tl.multiple_of(first, F.block) + chunk
        incoming = widened(tl.load(at(grad, strip, ks, F), ks < strip.end, other=0.0))
        result = (incoming - delta) * widened(tl.load(at(values, strip, ks, F), ks < strip.end, other=0.0))
        tl.store(at(out, strip, ks, F), (result * scale).to(out.pointer.dtype.element_ty), ks < strip.end)
        if given(unscaled):
            tl.store(at(unscaled, strip, ks, F), result, ks < strip.end)
