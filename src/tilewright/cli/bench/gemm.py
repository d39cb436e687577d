"""Benchmark rows for the dense and grouped products and the MoE layer."""

import functools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import OURS, Contest, Prepare, both_passes, forward, kept_bytes, random
from tilewright.cli.bench.peers import liger_swiglu, quack_matmul, quack_swiglu, sonic_moe


def factors(m: int, n: int, k: int, which: str) -> tuple[Tensor, Tensor]:
    """Makes the operands of one of the three products of a linear layer from `k` to `n` features over `m` tokens."""
    x, weight, grad = random(m, k), random(n, k), random(m, n)
    return {"forward": (x, weight.T), "dx": (grad, weight), "dw": (grad.T, x)}[which]


def dense(m: int, n: int, k: int, which: str) -> Contest:
    a, b = factors(m, n, k, which)
    ours = forward(tw.linear, a, b.T) if which == "forward" else forward(tw.matmul, a, b)
    return Contest(2 * m * n * k, ours, {"cuBLAS": forward(torch.mm, a, b), "QuACK": forward(quack_matmul, a, b)})


def host_time() -> Contest:
    a, b = random(128, 128), random(128, 128)
    return Contest(0, forward(tw.matmul, a, b), {"torch.mm": forward(torch.mm, a, b)}, clock="host")


def linear_host_time() -> Contest:
    inputs = [random(4, 128, 1024), random(1024, 1024)]
    grad = random(4, 128, 1024)
    return Contest(0, both_passes(tw.linear, inputs, grad), {"F.linear": both_passes(F.linear, inputs, grad)}, "host")


def long_sum(m: int, n: int, k: int) -> Contest:
    """Times a product with a very long K. It has a weight gradient's layout, which is where such sums occur."""
    a, b = random(k, m).T, random(k, n)
    return Contest(
        2 * m * n * k,
        forward(tw.matmul, a, b),
        {"cuBLAS": forward(torch.mm, a, b), "QuACK": forward(quack_matmul, a, b)},
    )


def batched(batch: int, side: int) -> Contest:
    a, b = random(batch, side, side), random(batch, side, side)
    return Contest(
        2 * batch * side**3,
        forward(tw.matmul, a, b),
        {"cuBLAS": forward(torch.bmm, a, b), "QuACK": forward(quack_matmul, a, b)},
    )


def accumulating(m: int, n: int, k: int) -> Contest:
    a, b = random(k, m).T, random(k, n)

    def into_zeros(add: Callable[[Tensor], Tensor]) -> Prepare:
        return lambda: partial(add, torch.zeros(m, n, device="cuda"))

    ours = into_zeros(lambda out: tw.matmul(a, b, out=out, accumulate=True))
    peer = into_zeros(lambda out: torch.addmm(out, a, b, out_dtype=torch.float32, out=out))
    return Contest(2 * m * n * k, ours, {"cuBLAS": peer})


def _swiglu(preact: Tensor) -> Tensor:
    gate, linear = preact.chunk(2, -1)
    return F.silu(gate) * linear


def swiglu(m: int, n: int, k: int) -> Contest:
    x, weight = random(m, k).requires_grad_(), (random(n, k) / k**0.5).requires_grad_()

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return _swiglu(F.linear(x, weight))

    layers = {"eager": eager, "compiled": torch.compile(eager), "Liger": liger_swiglu, "QuACK": quack_swiglu}
    peers = {name: forward(layer, x, weight) for name, layer in layers.items()}
    return Contest(2 * m * n * k, forward(tw.linear, x, weight, activation="swiglu"), peers)


def uneven_offsets(experts: int, rows: int, device: str = "cuda") -> Tensor:
    """Log-normal group sizes, with a sigma of 0.5."""
    shares = (0.5 * torch.randn(experts, generator=torch.Generator().manual_seed(0), dtype=torch.float64)).exp()
    return F.pad((shares.cumsum(0) / shares.sum() * rows).round(), (1, 0)).to(device, torch.int32)


def grouped(experts: int, rows: int, k: int, n: int, which: str) -> Contest:
    x = random(rows, k)
    weight = random(experts, n, k)
    grad = random(rows, n)
    offsets = uneven_offsets(experts, rows)
    dtype = torch.float32 if which == "dw-float32" else torch.bfloat16
    ours, operands = {
        "forward": (forward(tw.grouped_linear, x, weight, offsets), (x, weight.mT)),
        "dx": (forward(tw.grouped_linear, grad, weight.mT, offsets), (grad, weight)),
    }.get(which, (forward(tw.grouped_weight_grad, x, grad, offsets, out_dtype=dtype), (grad.T, x)))
    ragged = {"cu_seqlens_k" if "dw" in which else "cu_seqlens_m": offsets}
    peers = {"grouped_mm": forward(F.grouped_mm, *operands, offs=offsets[1:].clone())}
    return Contest(
        2 * rows * n * k, ours, peers | {"QuACK": forward(quack_matmul, *operands, out_dtype=dtype, **ragged)}
    )


def transformers_experts(experts: int, top_k: int, hidden: int, inner: int) -> Callable[..., Tensor]:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        num_experts=experts, num_experts_per_tok=top_k, hidden_size=hidden, moe_intermediate_size=inner
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)

    def call(ids: Tensor, x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        out: Tensor = torch.func.functional_call(layer, {"gate_up_proj": up, "down_proj": down}, (x, ids, weights))
        return out

    return call


def moe(tokens: int, experts: int, top_k: int, hidden: int, inner: int, only_forward: bool = False) -> Contest:
    scores = random(tokens, experts, dtype=torch.float32) + 0.25 * random(experts, dtype=torch.float32)
    weights, ids = scores.softmax(1).topk(top_k)
    up, down = random(experts, 2 * inner, hidden) / hidden**0.5, random(experts, hidden, inner) / inner**0.5
    inputs = [x.requires_grad_() for x in (random(tokens, hidden), weights.bfloat16(), up, down)]
    grad = random(tokens, hidden)
    layers: dict[str, Callable[..., Tensor]] = {OURS: lambda x, *rest: tw.moe(x, ids, *rest)}
    theirs = functools.cache(partial(transformers_experts, experts, top_k, hidden, inner))
    compiled = functools.cache(lambda: torch.compile(theirs()))
    layers |= {"Transformers": lambda *x: theirs()(ids, *x), "compiled": lambda *x: compiled()(ids, *x)}
    layers["SonicMoE"] = sonic_moe(ids)
    if only_forward:
        passes = {name: forward(layer, *inputs) for name, layer in layers.items()}
        return Contest(6 * tokens * top_k * hidden * inner, passes.pop(OURS), passes)
    passes = {name: both_passes(layer, inputs, grad) for name, layer in layers.items()}
    kept = {name: partial(kept_bytes, partial(layer, *inputs)) for name, layer in layers.items()}
    return Contest(18 * tokens * top_k * hidden * inner, passes.pop(OURS), passes, memory=dict(kept))


DENSE = [(4096,) * 3, (8192,) * 3, (16384, 14336, 4096), (16384, 4096, 14336), (16384, 3072, 768), (2048,) * 3]
SHORT = [(16384, 6144, 1024), (4096, 151936, 1024), (16384, 6144, 2048)]
GROUPED = [(8, 32768, 4096, 14336), (128, 131072, 2048, 1536), (128, 131072, 768, 2048), (64, 131072, 2048, 2048)]
GROUPED += [(128, 16384, 2048, 1536)]

ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"matmul/{which}/{m}x{n}x{k}": partial(dense, m, n, k, which)
        for which in ("forward", "dx", "dw")
        for m, n, k in DENSE
    },
    **{f"matmul/forward/{m}x{n}x{k}": partial(dense, m, n, k, "forward") for m, n, k in SHORT},
    "matmul/host-time": host_time,
    "linear/host-time": linear_host_time,
    "matmul/split/512x512x131072": partial(long_sum, 512, 512, 131072),
    "matmul/split/768x3072x65536": partial(long_sum, 768, 3072, 65536),
    "matmul/batched/64x1024": partial(batched, 64, 1024),
    "matmul/accumulate/4096x4096x16384": partial(accumulating, 4096, 4096, 16384),
    "linear/swiglu/16384x11264x2048": partial(swiglu, 16384, 11264, 2048),
    **{
        f"grouped/{which}/{e}-experts-{rows}x{n}x{k}": partial(grouped, e, rows, k, n, which)
        for which in ("forward", "dx", "dw", "dw-float32")
        for e, rows, k, n in GROUPED
    },
    "moe/128-experts-top8-2048x768": partial(moe, 16384, 128, 8, 2048, 768),
    "moe/forward/128-experts-top8-2048x768": partial(moe, 16384, 128, 8, 2048, 768, only_forward=True),
    "moe/64-experts-top8-2048x1024": partial(moe, 16384, 64, 8, 2048, 1024),
    "moe/8-experts-top2-4096x14336": partial(moe, 16384, 8, 2, 4096, 14336),
}
