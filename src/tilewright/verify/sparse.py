"""Cases for the block-sparse operations."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.verify import attention
from tilewright.verify.accuracy import Case, Inputs, Maker

Keep = Callable[[Maker], Tensor]


def dense_of(values: Tensor, layout: tw.BlockLayout, fill: float = 0.0) -> Tensor:
    """`layout.unpack`, a block at a time."""
    keep = layout.keep.view(-1, *layout.keep.shape[-2:])
    side = layout.block
    dense = values.new_full((values.shape[0], keep.shape[0], keep.shape[1] * side, keep.shape[2] * side), fill)
    dense = dense + 0 * values[:, :0].sum()  # has a gradient even if no block is kept
    for block, (head, row, column) in zip(values.unbind(1), keep.nonzero().tolist(), strict=True):
        dense[:, head, row * side : (row + 1) * side, column * side : (column + 1) * side] = block
    return dense


def plain_sdd(a: Tensor, b: Tensor, layout: tw.BlockLayout) -> Tensor:
    return layout.pack(a @ b)


def plain_dsd(values: Tensor, layout: tw.BlockLayout, b: Tensor, transpose: bool) -> Tensor:
    return (dense_of(values, layout).mT if transpose else dense_of(values, layout)) @ b


def plain_dds(a: Tensor, values: Tensor, layout: tw.BlockLayout, transpose: bool) -> Tensor:
    return a @ (dense_of(values, layout).mT if transpose else dense_of(values, layout))


def plain_softmax(values: Tensor, layout: tw.BlockLayout, scale: float = 1.0, **options: Any) -> Tensor:
    logits = dense_of(values * scale, layout, -math.inf) + sum(options.get(name, 0) for name in ("bias", "key_bias"))
    rows, columns = (torch.arange(size, device=values.device) for size in logits.shape[2:])
    offset = torch.as_tensor(options.get("q_offset", len(columns) - len(rows)), device=values.device).view(-1, 1, 1, 1)
    allowed = (columns <= rows[:, None] + offset) | (not options.get("causal"))
    allowed = allowed & options.get("mask", True)
    if "key_mask" in options:
        allowed = allowed & options["key_mask"][:, None, None]
    logits = logits.masked_fill(~allowed, -math.inf)
    empty = (logits == -math.inf).all(3, keepdim=True)
    return layout.pack(logits.masked_fill(empty, 0).softmax(3).masked_fill(empty, 0))


def softmax_of_two_biases(values: Tensor, layout: tw.BlockLayout, **options: Any) -> Tensor:
    biases = tuple(options.pop(name) for name in ("bias", "key_bias") if name in options)
    return tw.sparse.softmax(values, layout, bias=biases, **options)


def scattered(*shape: int) -> Keep:
    """Half of the blocks, but none of the first head's second row or first column."""

    def keep(make: Maker) -> Tensor:
        drawn = make.integers(0, 2, *shape)
        first = drawn.view(-1, *shape[-2:])[0]
        first[1:2] = first[:, :1] = 0
        return drawn

    return keep


def skewed(side: int) -> Keep:
    return lambda make: tw.sparse.patterns.longformer(16 * side, 16, window=1, global_at=(1,), device=make.device).keep


def restricted(case: Case, block: int) -> Case:
    return case if block >= 64 else dataclasses.replace(case, backends=("portable", "reference"))


def product(
    name: str, mode: str, keep: Keep, block: int, size: int, batch: int = 2, transpose: bool = False, **rest: Any
) -> Case:
    """`size` is the one that the layout does not set. With `transpose`, the dense operands are transposed views too."""

    def inputs(make: Maker) -> Inputs:
        layout = tw.BlockLayout(keep(make), block)
        heads, rows, columns = layout.by_head(layout.keep.device).shape

        def dense(m: int, n: int) -> Tensor:
            return make(batch, heads, n, m).mT if transpose else make(batch, m, heads, n).transpose(1, 2)

        if mode == "sdd":
            return {"a": dense(rows * block, size), "b": dense(size, columns * block), "layout": layout}
        inner = (rows if transpose == (mode == "dsd") else columns) * block
        other = {"b": dense(inner, size)} if mode == "dsd" else {"a": dense(size, inner)}
        return {"values": make(batch, layout.nnz, block, block), "layout": layout, "transpose": transpose} | other

    plain: Callable[..., Tensor] = globals()[f"plain_{mode}"]
    return restricted(Case(f"sparse/{mode}-{name}", getattr(tw.sparse, mode), plain, inputs, **rest), block)


def softmax(
    name: str, keep: Keep, block: int, extras: Callable[[Maker, int, int], Inputs] = lambda *_: {}, **rest: Any
) -> Case:
    def inputs(make: Maker) -> Inputs:
        layout = tw.BlockLayout(keep(make), block)
        rows, columns = (size * block for size in layout.keep.shape[-2:])
        return {"values": 3 * make(2, layout.nnz, block, block), "layout": layout} | extras(make, rows, columns)

    return restricted(Case(f"sparse/softmax-{name}", softmax_of_two_biases, plain_softmax, inputs, **rest), block)


def every_term(make: Maker, rows: int, columns: int) -> Inputs:
    masks = {"mask": make.integers(0, 4, 2, 1, rows, columns) > 0, "key_mask": make.integers(0, 4, 2, columns) > 0}
    biases = {"bias": make(2, rows, columns), "key_bias": make(2, 1, 1, columns, dtype=torch.float32)}
    return masks | biases | {"scale": 0.7, "causal": True, "q_offset": make.integers(-10, 30, 2)}


def sparse_attention(name: str, shape: attention.Shape, block: int, axes: int, *extras: str, **rest: Any) -> Case:
    def layout(make: Maker, shape: attention.Shape) -> Inputs:
        sizes = (*shape[:2], -(-shape[3] // block), -(-shape[4] // block))[-axes:]
        return {"layout": tw.BlockLayout(scattered(*sizes)(make), block)}

    backends = tuple(x for x in Case.backends if x != "hopper" or block >= 64)
    return attention.dense(f"layout-{name}", shape, layout, *extras, backends=backends, **rest)


MODES = ("sdd", "dsd", "dds")

CASES = [
    *(
        product(str(block), mode, scattered(2, 3, 4), block, 40, essential=mode == "dsd")
        for mode in MODES
        for block in (16, 64)
    ),
    *(
        product(f"{block}-transposed", mode, scattered(3, 2), block, 72, 1, True)
        for mode in MODES
        for block in (32, 128)
    ),
    *(product("unaligned", mode, scattered(2, 3), 64, 21, 1, dtype=torch.float16) for mode in MODES),
    *(product("float32", mode, scattered(2, 2, 3), 16, 48, 3, True, dtype=torch.float32) for mode in MODES),
    *(product("empty", mode, lambda make: make.integers(0, 1, 2, 2), 64, 16) for mode in MODES),
    *(product("size-0", mode, scattered(2, 3), 64, 0) for mode in MODES),
    *(product("skewed", mode, skewed(16), 16, 24, 1) for mode in ("dsd", "dds")),
    *(product("skewed-64", mode, skewed(20), 64, 264, large=True) for mode in ("dsd", "dds")),
    product("float64", "dsd", scattered(2, 3), 128, 24, 1, dtype=torch.float64),
    product("long-sum", "sdd", lambda make: make.integers(1, 2, 1, 1), 64, 3000, 1),
    product("large", "dsd", scattered(2, 12, 16), 128, 1000, large=True, essential=True),
    softmax("plain", scattered(2, 3, 7), 64, essential=True),
    softmax("causal", scattered(2, 3), 128, lambda *_: {"causal": True}, dtype=torch.float16),
    softmax("every-term", scattered(2, 2, 3), 32, every_term, essential=True),
    softmax("float32", scattered(2, 3, 20), 16, every_term, dtype=torch.float32),
    softmax("float64", scattered(2, 2, 3), 16, every_term, dtype=torch.float64),
    softmax("65536-entries", lambda make: make.integers(1, 2, 1, 512), 128, large=True),
    sparse_attention("16", (1, 2, 1, 60, 75), 16, 3, essential=True),
    sparse_attention("32", (2, 2, 1, 70, 100), 32, 4, "causal"),
    sparse_attention("32-wide", (1, 2, 1, 70, 100), 32, 3, "dropout", d=104),
    sparse_attention("64", (1, 4, 2, 200, 260), 64, 3, d=128, essential=True),
    sparse_attention("128", (2, 2, 1, 300, 300), 128, 2, "causal", "lse"),
    sparse_attention("every-option", (2, 2, 1, 150, 200), 64, 4, *attention.OPTIONS),
    sparse_attention("long-64", attention.LONG, 64, 3, "causal", d=128, large=True),
    sparse_attention("long-128", attention.LONG, 128, 4, d=128, large=True),
]
