"""The sweep's dense, grouped and block-sparse products, and the layers that are made of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.gemm import transformers_experts, uneven_offsets
from tilewright.cli.bench.layer import plain_mlp
from tilewright.cli.bench.sweep.work import HIDDEN, Draw, Drawn, Make, Work

EXPERTS, DENSITIES = (8, 16, 32, 64, 128), (0.05, 0.1, 0.2, 0.4, 0.7, 1.0)


def linear(draw: Draw, fewest: int = 512, most: int = 32768) -> Drawn:
    m = draw.tokens(fewest, most)
    n = draw.size()
    k = draw.size()

    def build(make: Make) -> Work:
        x = make.input(m, k)
        weight = make.weight(n, k)
        return Work(lambda: tw.linear(x, weight), {"cuBLAS": lambda: F.linear(x, weight)}, flop=2 * m * n * k)

    return f"{m}x{n}x{k}", build


def matmul(draw: Draw) -> Drawn:
    batch = draw.choice((1, 1, 4, 32))
    m = draw.tokens(256, 4096)
    n = draw.size(HIDDEN)
    k = draw.between(64, 16384)

    def build(make: Make) -> Work:
        a = make.weight(batch, m, k)
        b = make.input(batch, k, n)
        return Work(lambda: tw.matmul(a, b), {"cuBLAS": lambda: a @ b}, flop=2 * batch * m * n * k)

    return f"b{batch}-{m}x{n}x{k}", build


def lora(draw: Draw) -> Drawn:
    m = draw.tokens()
    n = draw.size()
    k = draw.size()
    rank = draw.choice((4, 8, 16, 32, 64, 128))

    def build(make: Make) -> Work:
        x = make.input(m, k)
        weight = make.constant(n, k) / k**0.5
        a = make.weight(rank, k)
        b = make.weight(n, rank)
        peers = {"cuBLAS": lambda: torch.addmm(F.linear(x, weight), F.linear(x, a), b.T, alpha=0.5)}
        return Work(lambda: tw.linear(x, weight, lora=tw.LoRA(a, b, 0.5)), peers)

    return f"{m}x{n}x{k}-rank-{rank}", build


def gated_mlp(draw: Draw) -> Drawn:
    m = draw.tokens()
    hidden = draw.size(HIDDEN)
    inner = draw.size()

    def build(make: Make) -> Work:
        inputs = (
            make.input(m, hidden),
            make.weight(inner, hidden),
            make.weight(inner, hidden),
            make.weight(hidden, inner),
        )
        return Work(lambda: tw.gated_mlp(*inputs), {"eager": lambda: plain_mlp(*inputs)}, flop=6 * m * hidden * inner)

    return f"{m}x{hidden}x{inner}", build


def grouped(draw: Draw, only_wgrad: bool = False) -> Drawn:
    experts = draw.size(EXPERTS)
    m = draw.tokens(8192, 131072)
    n = draw.size(HIDDEN)
    k = draw.size(HIDDEN)

    def build(make: Make) -> Work:
        offsets = uneven_offsets(experts, m, make.device)
        ends = offsets[1:].clone()
        flop = 2 * m * n * k
        if only_wgrad:
            x, grad = make.constant(m, k), make.constant(m, n)
            peers = {"grouped_mm": lambda: F.grouped_mm(grad.T, x, offs=ends)}
            return Work(lambda: tw.grouped_weight_grad(x, grad, offsets, out_dtype=x.dtype), peers, flop=flop)
        x = make.input(m, k)
        weight = make.weight(experts, n, k)
        peers = {"grouped_mm": lambda: F.grouped_mm(x, weight.mT, offs=ends)}
        return Work(lambda: tw.grouped_linear(x, weight, offsets), peers, flop=flop)

    return f"{experts}-experts-{m}x{n}x{k}", build


def moe(draw: Draw) -> Drawn:
    experts = draw.size(EXPERTS)
    m = draw.tokens()
    hidden = draw.size(HIDDEN)
    inner = draw.size(HIDDEN[:7])
    top_k = draw.choice((1, 2, 4, 8))

    def build(make: Make) -> Work:
        weights, ids = make.constant(m, experts).float().softmax(1).topk(top_k)
        x = make.input(m, hidden)
        weights = make.leaf(weights.to(make.dtype))
        up, down = make.weight(experts, 2 * inner, hidden), make.weight(experts, hidden, inner)
        theirs = transformers_experts(experts, top_k, hidden, inner)
        peers = {"Transformers": lambda: theirs(ids, x, weights, up, down)}
        return Work(lambda: tw.moe(x, ids, weights, up, down), peers, flop=6 * m * top_k * hidden * inner)

    return f"{experts}-experts-top{top_k}-{m}x{hidden}x{inner}", build


def kept_blocks(make: Make, rows: int, columns: int, density: float) -> Tensor:
    """Draws a random layout that keeps at least one block."""
    keep = torch.rand(rows, columns, device=make.device) < density
    keep[0, 0] = True
    return keep


def sparse(draw: Draw, mode: str) -> Drawn:
    """The peer works on the dense matrix, which it need not unpack or pack."""
    block = draw.choice((16, 32, 64, 128))
    density = draw.choice(DENSITIES)
    other = draw.tokens(2048, 8192)
    rows, columns = (max(draw.tokens(2048, 8192) // block, 1) for _ in range(2))
    m, n = rows * block, columns * block

    def build(make: Make) -> Work:
        layout = tw.BlockLayout(kept_blocks(make, rows, columns, density), block)
        flop = 2 * layout.nnz * block**2 * other
        if mode == "sdd":
            a = make.weight(1, 1, m, other)
            b = make.input(1, 1, n, other)
            return Work(lambda: tw.sparse.sdd(a, b.mT, layout), {"dense cuBLAS": lambda: a @ b.mT}, flop=flop)
        values = make.weight(1, layout.nnz, block, block)
        if mode == "softmax":
            scores = make.leaf(layout.unpack(values).where(layout.unpack(torch.ones_like(values)) > 0, -torch.inf))
            return Work(lambda: tw.sparse.softmax(values, layout), {"dense": lambda: scores.softmax(3)})
        dense = make.leaf(layout.unpack(values))
        if mode == "dsd":
            b = make.input(1, 1, n, other)
            return Work(lambda: tw.sparse.dsd(values, layout, b), {"dense cuBLAS": lambda: dense @ b}, flop=flop)
        a = make.input(1, 1, other, n)
        peers = {"dense cuBLAS": lambda: a @ dense.mT}
        return Work(lambda: tw.sparse.dds(a, values, layout, transpose=True), peers, flop=flop)

    return f"{m}x{n}{f'x{other}' * (mode != 'softmax')}-blocks-of-{block}-{density:.0%}", build
