"""Benchmark rows for the loss, the gated MLP, and the kernels that only stream memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import OURS, Contest, backward, both_passes, forward, peak_bytes, random
from tilewright.cli.bench.peers import Peer, imported

TOKENS = 16384


def output_layer(hidden: int, vocabulary: int) -> Contest:
    inputs = [random(TOKENS, hidden), random(vocabulary, hidden) / hidden**0.5]
    target, grad = torch.randint(vocabulary, (TOKENS,), device="cuda"), torch.ones((), device="cuda")

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        return imported("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss")()(weight, x, target)

    layers: dict[str, Peer] = {OURS: partial(tw.linear_cross_entropy, target=target)}
    layers |= {"compiled": torch.compile(eager), "Liger": liger}
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    memory = {name: partial(peak_bytes, prepare()) for name, prepare in passes.items()}
    return Contest(6 * TOKENS * hidden * vocabulary, passes.pop(OURS), passes, memory=dict(memory), rounds=4)


def plain_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def mlp(hidden: int, inner: int) -> Contest:
    weights = [random(n, k) / k**0.5 for n, k in ((inner, hidden), (inner, hidden), (hidden, inner))]
    layers = {OURS: tw.gated_mlp, "eager": plain_mlp, "compiled": torch.compile(plain_mlp)}
    inputs, grad = [random(TOKENS, hidden), *weights], random(TOKENS, hidden)
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    return Contest(18 * TOKENS * hidden * inner, passes.pop(OURS), passes, rounds=6)


def beside_a_copy(function: Callable[..., Any], inputs: Sequence[Tensor], which: str, keeps: bool = True) -> Contest:
    """The copy moves as many bytes as the pass must. With `keeps`, the backward pass reads the inputs again."""
    out = function(*inputs)
    outs, read = out if isinstance(out, tuple) else (out,), sum(x.nbytes for x in inputs)
    moved = read + sum(x.nbytes for x in outs) + (read if keeps and which == "backward" else 0)
    ours = forward(function, *inputs)
    if which == "backward":
        ours = backward(function, inputs, [torch.randn_like(x) for x in outs])
    source = random(moved // 4)
    return Contest(0, ours, {"copy": forward(Tensor.copy_, torch.empty_like(source), source)}, rounds=6)


def rms_norm(which: str) -> Contest:
    return beside_a_copy(tw.rms_norm, [random(TOKENS, 4096), random(4096)], which)


def rope(which: str, normed: bool = False) -> Contest:
    q, k = (random(2, TOKENS // 2, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = random(2, TOKENS // 2, 64)

    def rotated(q: Tensor, k: Tensor, q_norm: Tensor | None = None, k_norm: Tensor | None = None) -> Any:
        return tw.rope(q, k, cos, sin, q_norm=q_norm, k_norm=k_norm)

    return beside_a_copy(rotated, [q, k, *random(2 * normed, 128)], which, keeps=normed)


def gated(which: str) -> Contest:
    return beside_a_copy(tw.gated, [random(TOKENS, 14336), random(TOKENS, 14336)], which)


def cross_entropy(which: str) -> Contest:
    target = torch.randint(128256, (TOKENS,), device="cuda")
    return beside_a_copy(partial(tw.cross_entropy, target=target), [random(TOKENS, 128256)], which)


STREAMS: dict[str, Callable[[str], Contest]] = {
    "rms-norm": rms_norm,
    "rope": rope,
    "rope-normed": partial(rope, normed=True),
    "gated": gated,
    "cross-entropy": cross_entropy,
}

ROWS: dict[str, Callable[[], Contest]] = {
    **{f"loss/{h}x{v}": partial(output_layer, h, v) for h, v in ((4096, 128256), (1024, 151936))},
    **{f"mlp/{h}x{i}": partial(mlp, h, i) for h, i in ((4096, 14336), (1024, 3072))},
    **{f"stream/{name}/{x}": partial(row, x) for name, row in STREAMS.items() for x in ("forward", "backward")},
}
