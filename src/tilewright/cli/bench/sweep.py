"""Benchmark rows on shapes that are drawn from a seed, over what real models use. Each times both passes."""

import math
import random as drawing
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import Contest, both_passes, random
from tilewright.cli.bench.gemm import uneven_offsets

HEADS = [(8, 8), (12, 12), (16, 16), (20, 20), (24, 24), (32, 32), (40, 40), (9, 3), (12, 2), (14, 2), (16, 8)]
HEADS += [(24, 8), (28, 4), (32, 8), (32, 4), (40, 8), (64, 8), (8, 1), (8, 4)]
HEAD_SIZES = (32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 128, 256)
WIDTHS = (576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880, 3072, 3584, 4096, 4864, 5120, 8960, 11008, 14336)
COUNTS = {"attention": 60, "linear": 40, "grouped": 20}

Row = tuple[str, Callable[[], Contest]]


def rows(seed: int) -> dict[str, Callable[[], Contest]]:
    found: dict[str, Callable[[], Contest]] = {}
    for draw_row in (attention, linear, grouped):
        draw = drawing.Random(f"{draw_row.__name__} {seed}")
        drawn = (draw_row(draw) for _ in range(COUNTS[draw_row.__name__]))
        found |= {f"sweep/{draw_row.__name__}/{name}": build for name, build in drawn}
    return found


def between(draw: drawing.Random, low: int, high: int) -> int:
    """Evenly in the logarithm. Half are multiples of 128."""
    size = round(math.exp(draw.uniform(math.log(low), math.log(high))))
    return max(size // 128 * 128, low) if draw.random() < 0.5 else size


def attention(draw: drawing.Random) -> Row:
    (heads, key_heads), d = draw.choice(HEADS), draw.choice(HEAD_SIZES)
    kind, queries = draw.choice(["causal"] * 5 + ["full"] * 3 + ["window", "cross"]), between(draw, 128, 8192)
    batch, keys = max(between(draw, 2048, 32768) // queries, 1), between(draw, 64, 1500) if kind == "cross" else queries
    width = min(draw.choice((128, 512, 1024, 4096)), keys) if kind == "window" else keys

    def build() -> Contest:
        shapes = (queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)
        *inputs, grad = [random(batch, *shape, d).transpose(1, 2) for shape in shapes]
        ours: dict[str, Any] = {"causal": kind in ("causal", "window")}
        theirs: dict[str, Any] = {"is_causal": ours["causal"], "enable_gqa": heads != key_heads}
        if width < keys:
            ours["window"] = (width - 1, 0)
            theirs |= {"is_causal": False, "attn_mask": grad.new_ones(keys, keys).bool().tril().triu(1 - width)}
        pairs = queries * keys if not ours["causal"] else width * (keys - width / 2)
        peers = {"SDPA": both_passes(partial(F.scaled_dot_product_attention, **theirs), inputs, grad)}
        return _brief(14 * batch * heads * pairs * d, both_passes(partial(tw.attention, **ours), inputs, grad), peers)

    return f"b{batch}-{heads}:{key_heads}-{queries}x{keys}-d{d}-{kind}{f'-{width}' * (width < keys)}", build


def linear(draw: drawing.Random) -> Row:
    m, n, k = between(draw, 512, 32768), draw.choice(WIDTHS), draw.choice(WIDTHS)

    def build() -> Contest:
        inputs, grad = [random(m, k), random(n, k)], random(m, n)
        return _brief(
            6 * m * n * k, both_passes(tw.linear, inputs, grad), {"cuBLAS": both_passes(F.linear, inputs, grad)}
        )

    return f"{m}x{n}x{k}", build


def grouped(draw: drawing.Random) -> Row:
    experts, m = draw.choice((8, 16, 32, 64, 128)), between(draw, 8192, 131072)
    n, k = draw.choice(WIDTHS[:13]), draw.choice(WIDTHS[:13])

    def build() -> Contest:
        inputs, grad, offsets = [random(m, k), random(experts, n, k)], random(m, n), uneven_offsets(experts, m)
        ends = offsets[1:].clone()

        def peer(x: Tensor, weight: Tensor) -> Tensor:
            return F.grouped_mm(x, weight.mT, offs=ends)

        ours = both_passes(partial(tw.grouped_linear, offsets=offsets), inputs, grad)
        return _brief(6 * m * n * k, ours, {"grouped_mm": both_passes(peer, inputs, grad)})

    return f"{experts}-experts-{m}x{n}x{k}", build


_brief = partial(Contest, rounds=6)
