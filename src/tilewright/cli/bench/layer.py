"""Benchmark rows for the loss, the gated MLP, a block, and the kernels that only stream memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import OURS, Contest, Prepare, backward, both_passes, forward, peak_bytes, random
from tilewright.cli.bench.peers import Peer, imported

TOKENS = 16384


def output_layer(hidden: int, vocabulary: int) -> Contest:
    inputs = [random(TOKENS, hidden), random(vocabulary, hidden) / hidden**0.5]
    target = torch.randint(vocabulary, (TOKENS,), device="cuda")
    grad = torch.ones((), device="cuda")

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        return imported("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss")()(weight, x, target)

    layers: dict[str, Peer] = {OURS: partial(tw.linear_cross_entropy, target=target)}
    layers |= {"compiled": torch.compile(eager), "Liger": liger}
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    memory = {name: partial(peak_bytes, prepare()) for name, prepare in passes.items()}
    return Contest(6 * TOKENS * hidden * vocabulary, passes.pop(OURS), passes, memory=dict(memory), rounds=4)


def distillation() -> Contest:
    inputs = [random(TOKENS, 1024), random(151936, 1024) / 32]
    grad = torch.ones((), device="cuda")
    teacher_x = random(TOKENS, 4096)
    teacher_weight = random(151936, 4096) / 64

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        return imported("liger_kernel.transformers", "LigerFusedLinearJSD")(0.0)(
            x, weight, teacher_x, teacher_weight, None
        )

    def trl(x: Tensor, weight: Tensor) -> Tensor:
        function = imported("trl.trainer.distillation_trainer", "_chunked_divergence_loss")
        return function(x, teacher_x, weight, teacher_weight, torch.ones(TOKENS, device="cuda"), 0.0)[0]

    layers: dict[str, Peer] = {"Liger": liger, "TRL": trl}
    layers[OURS] = partial(tw.linear_distillation, teacher_x=teacher_x, teacher_weight=teacher_weight)
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    return Contest(2 * TOKENS * 151936 * (3 * 1024 + 4096), passes.pop(OURS), passes, rounds=4)


def plain_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def mlp(hidden: int, inner: int) -> Contest:
    weights = [random(n, k) / k**0.5 for n, k in ((inner, hidden), (inner, hidden), (hidden, inner))]
    layers = {OURS: tw.gated_mlp, "eager": plain_mlp, "compiled": torch.compile(plain_mlp)}
    inputs = [random(TOKENS, hidden), *weights]
    grad = random(TOKENS, hidden)
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    return Contest(18 * TOKENS * hidden * inner, passes.pop(OURS), passes, rounds=6)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def plain_block(layer: Any, heads: tuple[int, int], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A `tw.nn.TransformerBlock` with norms of its query and key `heads`, in PyTorch."""

    def normed(y: Tensor, norm: Any) -> Tensor:
        return F.rms_norm(y, norm.normalized_shape, norm.weight, norm.eps)

    projected = F.linear(normed(x, layer.attention_norm), layer.qkv.weight)
    counts = [*heads, heads[1]]
    q, k, v = projected.unflatten(2, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
    q, k = rotated(normed(q, layer.q_norm), cos, sin), rotated(normed(k, layer.k_norm), cos, sin)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), layer.project.weight)
    gate, up = layer.mlp.up.weight.chunk(2)
    return x + plain_mlp(normed(x, layer.mlp_norm), gate, up, layer.mlp.down.weight)


def block(rows: int, length: int) -> Contest:
    """Times both passes of a `TransformerBlock` in Qwen3-0.6B's shape."""
    sizes = {"key_heads": 8, "head_size": 128, "head_norms": True}
    layer: Any = tw.nn.TransformerBlock(1024, 16, 3072, **sizes, device="cuda", dtype=torch.bfloat16)  # type: ignore[arg-type]
    (x, grad), (cos, sin) = random(2, rows, length, 1024), random(2, length, 64)

    def plain(x: Tensor) -> Tensor:
        return plain_block(layer, (16, 8), x, cos, sin)

    def passes(function: Callable[[Tensor], Tensor]) -> Prepare:
        return lambda: lambda: torch.autograd.grad(function(x), [x, *layer.parameters()], grad)

    x.requires_grad_()
    peers = {"eager": passes(plain), "compiled": passes(torch.compile(plain, dynamic=False))}
    return Contest(0, passes(partial(layer, cos=cos, sin=sin)), peers, "wall", rounds=6)


def beside_a_copy(function: Callable[..., Any], inputs: Sequence[Tensor], which: str, keeps: bool = True) -> Contest:
    """The copy moves as many bytes as the pass must. With `keeps`, the backward pass reads the inputs again."""
    out = function(*inputs)
    outs = out if isinstance(out, tuple) else (out,)
    read = sum(x.nbytes for x in inputs)
    moved = read + sum(x.nbytes for x in outs) + (read if keeps and which == "backward" else 0)
    ours = forward(function, *inputs)
    if which == "backward":
        ours = backward(function, inputs, [torch.randn_like(x) for x in outs])
    source = random(moved // 4)
    return Contest(0, ours, {"copy": forward(Tensor.copy_, torch.empty_like(source), source)}, rounds=6)


def rms_norm(which: str) -> Contest:
    return beside_a_copy(tw.rms_norm, [random(TOKENS, 4096), random(4096)], which)


def layer_norm(which: str) -> Contest:
    return beside_a_copy(tw.layer_norm, [random(TOKENS, 4096), *random(2, 4096)], which)


def rope(which: str, normed: bool = False) -> Contest:
    q, k = (random(2, TOKENS // 2, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = random(2, TOKENS // 2, 64)

    def ours(q: Tensor, k: Tensor, q_norm: Tensor | None = None, k_norm: Tensor | None = None) -> Any:
        return tw.rope(q, k, cos, sin, q_norm=q_norm, k_norm=k_norm)

    return beside_a_copy(ours, [q, k, *random(2 * normed, 128)], which, keeps=normed)


def gated(which: str) -> Contest:
    return beside_a_copy(tw.gated, [random(TOKENS, 14336), random(TOKENS, 14336)], which)


def cross_entropy(which: str) -> Contest:
    target = torch.randint(128256, (TOKENS,), device="cuda")
    return beside_a_copy(partial(tw.cross_entropy, target=target), [random(TOKENS, 128256)], which)


STREAMS: dict[str, Callable[[str], Contest]] = {
    "rms-norm": rms_norm,
    "layer-norm": layer_norm,
    "rope": rope,
    "rope-normed": partial(rope, normed=True),
    "gated": gated,
    "cross-entropy": cross_entropy,
}

ROWS: dict[str, Callable[[], Contest]] = {
    **{f"loss/{h}x{v}": partial(output_layer, h, v) for h, v in ((4096, 128256), (1024, 151936))},
    "loss/distillation": distillation,
    **{f"mlp/{h}x{i}": partial(mlp, h, i) for h, i in ((4096, 14336), (1024, 3072))},
    **{f"block/{rows}x{length}": partial(block, rows, length) for rows, length in ((2, 300), (8, 2048))},
    **{f"stream/{name}/{x}": partial(row, x) for name, row in STREAMS.items() for x in ("forward", "backward")},
}
