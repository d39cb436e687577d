"""Benchmark rows for FP8. All but the bare products include the quantizing."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench import models
from tilewright.cli.bench.contest import Contest, backward, forward, random
from tilewright.cli.bench.peers import imported
from tilewright.core.backends import forced_backend
from tilewright.ops.gemm import candidates, reference_formats
from tilewright.ops.gemm.problem import BLOCK


def product(m: int, n: int, k: int, height: int) -> Contest:
    a, b = reference_formats.scaled(random(m, k)), reference_formats.scaled(random(n, k), height)

    def ours() -> Callable[[], Any]:
        if forced_backend() == "reference":
            return lambda: reference_formats.widened(a, torch.float32) @ reference_formats.widened(b, torch.float32).T
        return candidates.bind_fp8(a, b, height)

    def cublas() -> Callable[[], Any]:
        kinds = F.ScalingType
        scales = b.scales.T if height == 1 else b.scales[:, ::BLOCK].T.contiguous().T
        kind = kinds.BlockWise1x128 if height == 1 else kinds.BlockWise128x128
        return partial(F.scaled_mm, a.values, b.values.T, a.scales.T, kinds.BlockWise1x128, scales, kind)

    return Contest(2 * m * n * k, ours, {"cuBLAS": cublas})


def torchao_linear(weight: Tensor) -> Callable[[Tensor, Tensor], Any]:
    """Returns torchao's FP8 linear layer with a scale for each row. It is compiled, as torchao requires."""

    @functools.cache
    def layer() -> Any:
        plain = torch.nn.Sequential(torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta"))
        recipe = imported("torchao.float8", "Float8LinearConfig").from_recipe_name("rowwise")
        converted = imported("torchao.float8", "convert_to_float8_training")(plain, config=recipe)
        return torch.compile(lambda x, w: torch.func.functional_call(converted, {"0.weight": w}, x), dynamic=False)

    return lambda x, w: layer()(x, w)


def _passes(which: str, flop: int, layers: dict[str, Any], inputs: list[Tensor], grad: Tensor) -> Contest:
    """The forward pass keeps what the backward pass needs."""
    leaves = [x.requires_grad_() for x in inputs]
    ours, *peers = (forward(f, *leaves) if which == "forward" else backward(f, leaves, grad) for f in layers.values())
    return Contest(flop * (1 if which == "forward" else 2), ours, dict(zip(list(layers)[1:], peers, strict=True)))


def linear(m: int, n: int, k: int, which: str) -> Contest:
    weight = random(n, k) / k**0.5
    layers = {"ours": partial(tw.linear, fp8=True), "cuBLAS in bfloat16": F.linear, "torchao": torchao_linear(weight)}
    return _passes(which, 2 * m * n * k, layers, [random(m, k), weight], random(m, n))


def moe(tokens: int, experts: int, top_k: int, hidden: int, inner: int, which: str) -> Contest:
    scores = random(tokens, experts, dtype=torch.float32) + 0.25 * random(experts, dtype=torch.float32)
    weights, ids = scores.softmax(1).topk(top_k)
    up, down = random(experts, 2 * inner, hidden) / hidden**0.5, random(experts, hidden, inner) / inner**0.5
    layers = {
        name: lambda x, *rest, fp8=name == "ours": tw.moe(x, ids, *rest, fp8=fp8) for name in ("ours", "bfloat16")
    }
    inputs = [random(tokens, hidden), weights.bfloat16(), up, down]
    return _passes(which, 6 * tokens * top_k * hidden * inner, layers, inputs, random(tokens, hidden))


PASSES = ("forward", "backward")
ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"fp8/product/{height}x128/{m}x{n}x{k}": partial(product, m, n, k, height)
        for height in (BLOCK, 1)
        for m, n, k in ((8192,) * 3, (16384, 14336, 4096), (16384, 2048, 2048))
    },
    **{
        f"fp8/linear/{which}/16384x{n}x{k}": partial(linear, 16384, n, k, which)
        for which in PASSES
        for n, k in ((14336, 4096), (4096, 14336))
    },
    **{
        f"fp8/moe/{which}/{e}-experts-top{top}-{h}x{i}": partial(moe, 16384, e, top, h, i, which)
        for which in PASSES
        for e, top, h, i in ((128, 8, 2048, 768), (64, 8, 2048, 1024), (8, 2, 4096, 14336))
    },
    "fp8/step/llama-3-8b": partial(models.training_step, models.LLAMA_STEP, fp8=True),
    "fp8/step/lora-8b": partial(models.training_step, models.LORA_STEP, fp8=True),
}
