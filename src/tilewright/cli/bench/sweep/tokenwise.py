"""The sweep's norms, rotations, gates, losses, convolutions and recurrences."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.layer import rotated
from tilewright.cli.bench.peers import imported
from tilewright.cli.bench.recurrent import CHECKED, recurrences
from tilewright.cli.bench.sweep.attention import HEADS
from tilewright.cli.bench.sweep.work import HIDDEN, Draw, Drawn, Make, Work

VOCABULARIES = (30522, 32000, 50257, 100352, 128256, 151936, 262144)
LIGER = "liger_kernel.transformers"


def rms_norm(draw: Draw) -> Drawn:
    m, n = draw.tokens(), draw.size()

    def build(make: Make) -> Work:
        x, weight = make.input(m, n), make.input(n)
        return Work(lambda: tw.rms_norm(x, weight), {"eager": lambda: F.rms_norm(x, (n,), weight, 1e-6)})

    return f"{m}x{n}", build


def layer_norm(draw: Draw) -> Drawn:
    m, n = draw.tokens(), draw.size()

    def build(make: Make) -> Work:
        x, weight, bias = make.input(m, n), make.input(n), make.input(n)
        return Work(lambda: tw.layer_norm(x, weight, bias), {"eager": lambda: F.layer_norm(x, (n,), weight, bias)})

    return f"{m}x{n}", build


def rope(draw: Draw) -> Drawn:
    heads, key_heads = draw.choice(HEADS)
    d = draw.size((64, 96, 128, 256))
    m = draw.tokens()

    def build(make: Make) -> Work:
        q = make.heads(1, m, heads, d)
        k = make.heads(1, m, key_heads, d)
        cos, sin = make.constant(2, m, d // 2)
        return Work(lambda: tw.rope(q, k, cos, sin), {"eager": lambda: (rotated(q, cos, sin), rotated(k, cos, sin))})

    return f"{heads}:{key_heads}-{m}-d{d}", build


def gated(draw: Draw) -> Drawn:
    m, n = draw.tokens(), draw.size()

    def build(make: Make) -> Work:
        gate, up = make.input(m, n), make.input(m, n)
        return Work(lambda: tw.gated(gate, up), {"eager": lambda: F.silu(gate) * up})

    return f"{m}x{n}", build


def cross_entropy(draw: Draw) -> Drawn:
    m = draw.tokens(2048, 8192)
    vocabulary = draw.size(VOCABULARIES)

    def build(make: Make) -> Work:
        logits = make.input(m, vocabulary)
        target = make.integers(vocabulary, m)
        peers = {"eager": lambda: F.cross_entropy(logits.float(), target)}
        return Work(lambda: tw.cross_entropy(logits, target), peers)

    return f"{m}x{vocabulary}", build


def output_layer(draw: Draw, loss: str) -> Drawn:
    m = draw.tokens(2048, 8192)
    hidden = draw.size(HIDDEN)
    vocabulary = draw.size(VOCABULARIES)
    wider = draw.size(HIDDEN)

    def build(make: Make) -> Work:
        x = make.input(m, hidden)
        weight = make.weight(vocabulary, hidden)
        target = make.integers(vocabulary, m)

        def log_probs(x: Tensor = x, weight: Tensor = weight) -> Tensor:
            return F.linear(x, weight).float().log_softmax(1)

        if loss == "log-probs":
            peers = {"eager": lambda: log_probs().gather(1, target[:, None])[:, 0]}
            return Work(lambda: tw.linear_log_probs(x, weight, target).log_prob, peers)
        if loss == "cross-entropy":
            liger = {"Liger": lambda: imported(LIGER, "LigerFusedLinearCrossEntropyLoss")()(weight, x, target)}
            peers = {"eager": lambda: F.cross_entropy(F.linear(x, weight).float(), target)}
            return Work(lambda: tw.linear_cross_entropy(x, weight, target), peers, liger)
        teacher = make.constant(m, wider), make.constant(vocabulary, wider) / wider**0.5
        liger = {"Liger": lambda: imported(LIGER, "LigerFusedLinearJSD")(0.0)(x, weight, *teacher, None)}
        peers = {"eager": lambda: F.kl_div(log_probs(), log_probs(*teacher), reduction="batchmean", log_target=True)}
        return Work(lambda: tw.linear_distillation(x, weight, *teacher), peers, liger)

    return f"{m}x{vocabulary}x{hidden}{f'-from-{wider}' * (loss == 'distillation')}", build


def causal_conv(draw: Draw) -> Drawn:
    batch = draw.choice((1, 2, 8))
    m = draw.tokens(512, 8192)
    channels = draw.size()
    taps = draw.choice((2, 3, 4, 4))

    def build(make: Make) -> Work:
        x = make.input(batch, m, channels)
        weight = make.weight(channels, taps)

        def library() -> Any:
            return imported("causal_conv1d", "causal_conv1d_fn")(x.mT, weight, activation="silu").mT

        def plain() -> Tensor:
            return F.silu(F.conv1d(x.mT, weight[:, None], padding=taps - 1, groups=channels)[..., :m]).mT

        return Work(lambda: tw.causal_conv(x, weight, activation="silu"), {"eager": plain}, {"causal-conv1d": library})

    return f"b{batch}-{m}x{channels}-{taps}-taps", build


def recurrence(draw: Draw, kind: str) -> Drawn:
    """PyTorch has no way to write it that is worth timing."""
    batch = draw.choice((1, 2, 8))
    m = draw.tokens(1024, 8192)
    key_heads = draw.size((4, 8, 16))
    heads = key_heads * (1 if kind == "kda" else draw.choice((1, 2, 3, 4)))
    key_size, value_size = draw.size((64, 96, 128, 128)), draw.size((64, 128, 128, 192))

    def build(make: Make) -> Work:
        q, k = (make.weight(batch, m, key_heads, key_size) for _ in range(2))
        rates = make.constant(batch, m, heads, *[key_size] * (kind == "kda")).float()
        inputs = [q, k, make.input(batch, m, heads, value_size), make.leaf(F.logsigmoid(rates) / 16)]
        inputs += [] if kind == "mamba-2" else [make.leaf(make.constant(batch, m, heads).sigmoid())]
        ours, peers = recurrences(kind, (key_size, value_size))
        libraries = {name: partial(peer, *inputs) for name, peer in peers.items()}
        return Work(lambda: ours(*inputs), {}, libraries, checked=lambda: ours(*[x[:1, :CHECKED] for x in inputs]))

    return f"b{batch}-{key_heads}:{heads}-{m}-d{key_size}x{value_size}", build
