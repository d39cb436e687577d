"""The block-sparse operations in plain PyTorch, a row of blocks at a time. It reads `keep`, and none of the tables."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.ops.sparse.problem import Factors, Logits, Mode, Normalisation, Probabilities, product_shape


def _strips(keep: Tensor, block: int) -> Iterator[tuple[int, slice, Tensor, slice]]:
    """Yields each row of blocks that keeps any: its head, its rows, its kept columns, and its place in the values."""
    first = 0
    for head, rows in enumerate(keep.cpu()):
        for row, kept in enumerate(rows):
            columns = kept.repeat_interleave(block).nonzero()[:, 0]
            if count := len(columns) // block:
                yield head, slice(row * block, (row + 1) * block), columns.to(keep.device), slice(first, first + count)
                first += count


def _joined(blocks: Tensor) -> Tensor:
    """Blocks side by side, in a wider type."""
    return blocks.transpose(1, 2).flatten(2).to(reference_type(blocks.dtype, blocks.device))


def _divided(strip: Tensor) -> Tensor:
    return strip.unflatten(2, (strip.shape[2] // strip.shape[1], strip.shape[1])).transpose(1, 2)


def product(t: Factors, mode: Mode) -> Tensor:
    wide = reference_type(t.a.dtype, t.a.device)
    out = t.a.new_zeros(product_shape(t, mode), dtype=wide)
    for head, rows, columns, place in _strips(t.keep, mode.block):
        if mode.name == "sdd":
            out[:, place] = _divided(t.a[:, head, rows].to(wide) @ t.b[:, head][..., columns].to(wide))
            continue
        values, dense, result = (t.a, t.b, out) if mode.name == "dsd" else (t.b, t.a.mT, out.mT)
        if mode.transpose == (mode.name == "dsd"):
            result[:, head, columns] += _joined(values[:, place]).mT @ dense[:, head, rows].to(wide)
        else:
            result[:, head, rows] = _joined(values[:, place]) @ dense[:, head, columns].to(wide)
    return out.to(t.a.dtype)


def softmax(t: Logits, options: Normalisation) -> Tensor:
    block = t.values.shape[2]
    out = t.values.new_empty(t.values.shape)
    whole = (t.values.shape[0], t.keep.shape[0], t.keep.shape[1] * block, t.keep.shape[2] * block)
    offset = options.q_offset if t.q_offsets is None else t.q_offsets[:, None, None]
    for head, rows, columns, place in _strips(t.keep, block):
        logits = _joined(t.values[:, place]) * options.scale
        for bias in (t.first_bias, t.second_bias, t.third_bias):
            if bias is not None:
                logits += bias.expand(whole)[:, head, rows][..., columns].to(logits.dtype)
        for mask in (t.mask, t.key_mask):
            if mask is not None:
                logits.masked_fill_(mask.expand(whole)[:, head, rows][..., columns] == 0, -math.inf)
        if options.causal:
            logits.masked_fill_(columns > torch.arange(rows.start, rows.stop).to(columns)[:, None] + offset, -math.inf)
        out[:, place] = _divided(logits.softmax(2).masked_fill((logits == -math.inf).all(2, keepdim=True), 0))
    return out


def softmax_backward(t: Probabilities, options: Normalisation) -> tuple[Tensor, Tensor | None]:
    out = t.values.new_empty(t.values.shape, dtype=sum_type(t.values.dtype))
    for _, _, _, place in _strips(t.keep, t.values.shape[2]):
        probabilities, grad = _joined(t.values[:, place]), _joined(t.grad[:, place])
        out[:, place] = _divided(probabilities * (grad - (probabilities * grad).sum(2, keepdim=True)))
    return (out * options.scale).to(t.values.dtype), out if options.for_bias else None
