"""The sweep's modules of `tw.nn`, each beside the same layer in PyTorch."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.gemm import transformers_experts
from tilewright.cli.bench.layer import plain_block, plain_mlp
from tilewright.cli.bench.sweep.attention import HEADS
from tilewright.cli.bench.sweep.products import DENSITIES, EXPERTS, kept_blocks
from tilewright.cli.bench.sweep.work import HIDDEN, Draw, Drawn, Make, Work


def like_pytorchs(draw: Draw, name: str) -> Drawn:
    """Draws a case for a module that has the arguments and the state dict of the one in `torch.nn`."""
    m, *sizes = draw.tokens(), *[draw.size() for _ in range(2 if name == "Linear" else 1)]

    def build(make: Make) -> Work:
        x, (ours, theirs) = make.input(m, sizes[0]), (make.module(getattr(x, name)(*sizes)) for x in (tw.nn, torch.nn))
        theirs.load_state_dict(ours.state_dict())
        return Work(lambda: ours(x), {"eager": lambda: theirs(x)})

    return "x".join(map(str, (m, *sizes))), build


def activated_linear(draw: Draw) -> Drawn:
    m = draw.tokens()
    n = draw.size()
    k = draw.size(HIDDEN)

    def build(make: Make) -> Work:
        x = make.input(m, k)
        layer = make.module(tw.nn.ActivatedLinear(k, n, activation="gelu"))
        peers = {"eager": lambda: F.gelu(F.linear(x, layer.weight, cast(Tensor, layer.bias)))}
        return Work(lambda: layer(x), peers, flop=2 * m * n * k)

    return f"{m}x{n}x{k}", build


def gated_mlp(draw: Draw) -> Drawn:
    m = draw.tokens()
    hidden = draw.size(HIDDEN)
    inner = draw.size()

    def build(make: Make) -> Work:
        x = make.input(m, hidden)
        layer = make.module(tw.nn.GatedMLP(hidden, inner))

        def plain() -> Tensor:
            gate, up = layer.up.weight.chunk(2)
            return plain_mlp(x, gate, up, layer.down.weight)

        return Work(lambda: layer(x), {"eager": plain}, flop=6 * m * hidden * inner)

    return f"{m}x{hidden}x{inner}", build


def moe(draw: Draw) -> Drawn:
    experts = draw.size(EXPERTS)
    m = draw.tokens()
    hidden = draw.size(HIDDEN)
    inner = draw.size(HIDDEN[:7])
    top_k = draw.choice((2, 4, 8))

    def build(make: Make) -> Work:
        x = make.input(m, hidden)
        layer = make.module(tw.nn.MoE(hidden, inner, experts, top_k, device=make.device))
        theirs = transformers_experts(experts, top_k, hidden, inner)

        def plain() -> tuple[Tensor, Tensor]:
            ids, weights, balance_loss = layer.route(x)
            return theirs(ids, x, weights.to(x.dtype), layer.up, layer.down), balance_loss

        return Work(lambda: layer(x), {"Transformers": plain}, flop=6 * m * top_k * hidden * inner)

    return f"{experts}-experts-top{top_k}-{m}x{hidden}x{inner}", build


def sparse_linear(draw: Draw) -> Drawn:
    m = draw.tokens()
    block = draw.choice((16, 32, 64, 128))
    density = draw.choice(DENSITIES)
    rows, columns = (max(draw.size() // block, 1) for _ in range(2))

    def build(make: Make) -> Work:
        layout = tw.BlockLayout(kept_blocks(make, rows, columns, density), block)
        x = make.input(m, columns * block)
        layer = make.module(tw.nn.SparseLinear(layout))
        dense = make.leaf(layout.unpack(layer.values[None])[0, 0])
        return Work(lambda: layer(x), {"dense cuBLAS": lambda: F.linear(x, dense, layer.bias)})

    return f"{m}x{rows * block}x{columns * block}-blocks-of-{block}-{density:.0%}", build


def transformer_block(draw: Draw) -> Drawn:
    heads, key_heads = draw.choice(HEADS)
    d = draw.size((64, 128))
    hidden = draw.size(HIDDEN)
    inner = draw.size()
    length = draw.tokens(256, 4096)
    batch = max(draw.tokens() // length, 1)

    def build(make: Make) -> Work:
        layer = make.module(
            tw.nn.TransformerBlock(hidden, heads, inner, key_heads=key_heads, head_size=d, head_norms=True)
        )
        x = make.input(batch, length, hidden)
        cos, sin = make.constant(2, length, d // 2)
        peers = {"eager": lambda: plain_block(layer, (heads, key_heads), x, cos, sin)}
        return Work(lambda: layer(x, cos, sin), peers)

    return f"b{batch}-{length}x{hidden}x{inner}-{heads}:{key_heads}-d{d}", build
