"""Benchmark rows for the A100's and the RTX 4090's code. A newer GPU runs that code in place of its own.

PyTorch's FlashAttention-2 uses the same instructions on all of them, and so is a fair peer. cuBLAS does not.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewright as tw
from tilewright.cli.bench import attention, gemm
from tilewright.cli.bench.attention import EIGHT, Shape
from tilewright.cli.bench.contest import Contest, forward, random
from tilewright.cli.bench.peers import sdpa, varlen

# Each pass has its `deterministic`. FlashAttention-2's own default is False.
PASSES = {"forward": None, "backward": False, "repeatable": None}


def plain(shape: Shape, causal: bool, which: str, **options: Any) -> Contest:
    ours = partial(tw.attention, causal=causal, **options)
    return attention.contest(which, shape.flop(1 / (1 + causal)), shape.inputs(), ours, sdpa("FA2", is_causal=causal))


def packed(which: str, **options: Any) -> Contest:
    row = attention.packed(which, **options)
    return dataclasses.replace(row, peers={"varlen_attn": row.peers["varlen_attn"]})


def window(which: str, **options: Any) -> Contest:
    length, width = 16384, 1024
    offsets = torch.tensor([0, length], device="cuda").int()
    inputs = [random(length, 16, 128) for _ in range(3)]
    ours = partial(tw.attention_varlen, cu_seqlens_q=offsets, window=(width - 1, 0), **options)
    flop = Shape(1, length=length).flop(width / length * (1 - (width - 1) / (2 * length)))
    return attention.contest(which, flop, inputs, ours, varlen(offsets, length, width - 1))


def bias(which: str, **options: Any) -> Contest:
    def ours(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return tw.attention(q, k, v, bias=bias, **options)

    inputs = [*Shape().inputs(), random(1, 16, 4096, 4096)]
    return attention.contest(which, Shape().flop(), inputs, ours, sdpa("efficient"))


def on(chip: str, backend: str, row: Callable[..., Contest], which: str) -> Contest:
    return dataclasses.replace(row(which, deterministic=PASSES[which]), chip=chip, backend=backend)


def dense(m: int, n: int, k: int, which: str) -> Contest:
    from tilewright.cli.bench import plain_matmul

    a, b = gemm.factors(m, n, k, which)
    peers = {f"Triton, {tile[0]}x{tile[1]}": partial(plain_matmul.bind, a, b, *tile) for tile in plain_matmul.TILES}
    return Contest(2 * m * n * k, forward(tw.matmul, a, b), dict(peers), chip="8.0")


def grouped(experts: int, rows: int, k: int, n: int, which: str) -> Contest:
    """The peer is our dense product of as many rows."""
    peers = {"dense product": forward(tw.matmul, *gemm.factors(rows, n, k, which))}
    return dataclasses.replace(gemm.grouped(experts, rows, k, n, which), peers=peers, chip="8.0")


PLAIN = {name: partial(plain, *arguments) for name, arguments in EIGHT.items()}
OTHERS: dict[str, Callable[..., Contest]] = {
    "head-64": partial(plain, Shape(4, 32, 32, d=64, dv=64), True),
    "groups-8192-causal": partial(plain, Shape(2, 32, 8, 8192), True),
    "packed": packed,
    "window": window,
    "head-256": partial(plain, Shape(4, 8, 8, d=256, dv=256), True),
    "bias": bias,
}
ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"attention/{card}/{which}/{name}": partial(on, chip, backend, row, which)
        for card, chip, backend, passes, rows in (
            ("a100", "8.0", "ampere", PASSES, PLAIN | OTHERS),
            ("rtx-4090", "8.9", "ampere", ("forward", "backward"), PLAIN),
            ("portable", "8.0", "portable", ("forward", "backward"), PLAIN),
        )
        for which in passes
        for name, row in rows.items()
    },
    **{
        f"matmul/a100/{which}/{m}x{n}x{k}": partial(dense, m, n, k, which)
        for which in ("forward", "dx", "dw")
        for m, n, k in gemm.DENSE
    },
    **{
        f"grouped/a100/{which}/{e}-experts-{rows}x{n}x{k}": partial(grouped, e, rows, k, n, which)
        for which in ("forward", "dx", "dw")
        for e, rows, k, n in gemm.GROUPED
        if rows >= 1024 * e
    },
}
