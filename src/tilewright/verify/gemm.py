"""Cases for the dense and grouped products and the MoE layer."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker

PLAIN_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
    "swiglu": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
    "geglu": lambda x: F.gelu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
    "geglu_tanh": lambda x: F.gelu(x[..., : x.shape[-1] // 2], approximate="tanh") * x[..., x.shape[-1] // 2 :],
}


def plain_matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: Any = None, split_k: int = 1) -> Tensor:
    function = activation if callable(activation) else PLAIN_ACTIVATIONS[activation]
    result: Tensor = function(a @ b if bias is None else a @ b + bias)
    return result


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None) -> Tensor:
    return plain_matmul(x, weight.T, bias, activation)


def plain_residual(residual: Tensor, **rest: Any) -> Tensor:
    return plain_linear(**rest) + residual


def plain_grouped(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, activation: Any = None
) -> Tensor:
    bounds = list(itertools.pairwise(offsets.tolist()))
    parts = [
        plain_linear(x[i:j], weight[e], None if bias is None else bias[e], activation)
        for e, (i, j) in enumerate(bounds)
    ]
    return F.pad(torch.cat(parts), (0, 0, 0, x.shape[0] - bounds[-1][1]))


def plain_weight_grad(x: Tensor, grad_output: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([grad_output[i:j].T @ x[i:j] for i, j in itertools.pairwise(offsets.tolist())])


def plain_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Any = "swiglu",
) -> Tensor:
    """Every expert on every token."""
    total = torch.zeros_like(x)
    for e in range(up.shape[0]):
        hidden = plain_linear(x, up[e], None if up_bias is None else up_bias[e], activation)
        share = (expert_weights * (expert_ids == e)).sum(1, keepdim=True)
        total = total + share * plain_linear(hidden, down[e], None if down_bias is None else down_bias[e])
    return total


def matmul(name: str, m: int, n: int, k: int, layout: str = "nn", bias: bool = False, **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        a = make(m, k) if layout[0] == "n" else make(k, m).T
        b = make(k, n) if layout[1] == "n" else make(n, k).T
        return {"a": a, "b": b / max(k, 1) ** 0.5} | ({"bias": make(n, dtype=torch.float32)} if bias else {})

    return Case(f"matmul/{name}", tw.matmul, plain_matmul, inputs, **rest)


def matmul_of(name: str, operands: Callable[[Maker], tuple[Tensor, Tensor]], **rest: Any) -> Case:
    return Case(
        f"matmul/{name}", tw.matmul, plain_matmul, lambda make: dict(zip("ab", operands(make), strict=True)), **rest
    )


def linear(
    name: str, shape: tuple[int, ...], n: int, activation: str | None = None, master: bool = False, **rest: Any
) -> Case:
    def inputs(make: Maker) -> Inputs:
        weight = make(n, shape[-1]) / shape[-1] ** 0.5
        return {"x": make(*shape), "weight": weight.float() if master else weight, "bias": make(n)}

    return Case(f"linear/{name}", tw.linear, plain_linear, inputs, {"activation": activation}, **rest)


def with_residual(case: Case, *shape: int, dtype: torch.dtype | None = None) -> Case:
    def inputs(make: Maker) -> Inputs:
        return case.inputs(make) | {"residual": make(*shape, dtype=dtype)}

    return dataclasses.replace(case, plain=plain_residual, inputs=inputs)


def grouped(
    name: str,
    sizes: tuple[int, ...],
    padding: int,
    k: int,
    n: int,
    activation: str | None = None,
    master: bool = False,
    transposed: bool = False,
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        weight = (make(len(sizes), k, n).mT if transposed else make(len(sizes), n, k)) / k**0.5
        x = make(sum(sizes) + padding, k)
        offsets = make.offsets(*sizes, dtype=torch.int64 if transposed else torch.int32)
        return {"x": x, "weight": weight.float() if master else weight, "offsets": offsets, "bias": make(len(sizes), n)}

    return Case(f"grouped/{name}", tw.grouped_linear, plain_grouped, inputs, {"activation": activation}, **rest)


def weight_grad(name: str, sizes: tuple[int, ...], padding: int, k: int, n: int, **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        rows = sum(sizes) + padding
        return {"x": make(rows, k), "grad_output": make(rows, n), "offsets": make.offsets(*sizes)}

    return Case(f"grouped/{name}", tw.grouped_weight_grad, plain_weight_grad, inputs, **rest)


def moe(
    name: str,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    inner: int,
    activation: Any = "swiglu",
    *,
    bias: bool = False,
    master: bool = False,
    transposed: bool = False,
    **rest: Any,
) -> Case:
    """Ids run from -1 to `experts`, so some are out of range and some repeat. Expert 1 gets no token."""
    width = inner * (2 if callable(activation) or "glu" in activation else 1)

    def inputs(make: Maker) -> Inputs:
        def weight(rows: int, columns: int) -> Tensor:
            values = (make(experts, columns, rows).mT if transposed else make(experts, rows, columns)) / columns**0.5
            return values.float() if master else values

        ids = make.integers(-1, experts + 1, tokens, top_k)
        routing = {"expert_ids": torch.where(ids == 1, 0, ids), "expert_weights": make(tokens, top_k)}
        biases = {"up_bias": make(experts, width), "down_bias": make(experts, hidden)} if bias else {}
        return (
            {"x": make(tokens, hidden), "up": weight(width, hidden), "down": weight(hidden, inner)} | routing | biases
        )

    return Case(f"moe/{name}", tw.moe, plain_moe, inputs, {"activation": activation}, **rest)


def interleaved_gate(pre: Tensor) -> Tensor:
    return F.silu(pre[:, ::2]) * pre[:, 1::2]


UNEVEN = (0, 162, 1, 0, 70, 0)

CASES = [
    *(matmul(layout, 136, 200, 152, layout, essential=layout == "nn") for layout in ("nn", "nt", "tn", "tt")),
    *(
        matmul(f"large-{x}", 2056, 2504, 328, x, bias=True, large=True, essential=x == "nt")
        for x in ("nn", "nt", "tn", "tt")
    ),
    matmul("unaligned", 33, 51, 77, "nt", bias=True, dtype=torch.float16, essential=True),
    matmul("one-element", 1, 1, 1),
    matmul("one-row", 1, 72, 64, "nt"),
    matmul("one-column", 72, 1, 64, "tn"),
    matmul("outer-product", 40, 24, 1),
    matmul("no-rows", 0, 16, 24),
    matmul("no-columns", 16, 0, 24),
    matmul("no-depth", 16, 24, 0, bias=True),
    matmul("float32-result", 72, 136, 96, options={"out_dtype": torch.float32}),
    matmul("float32", 70, 90, 100, "nt", bias=True, dtype=torch.float32, essential=True),
    matmul("float64", 70, 90, 100, "tn", dtype=torch.float64, options={"activation": "gelu"}),
    matmul("split-3", 72, 136, 456, bias=True, options={"split_k": 3, "activation": "gelu_tanh"}, essential=True),
    matmul("split-gated", 72, 144, 456, bias=True, options={"split_k": 2, "activation": "swiglu"}),
    matmul("split-more-than-steps", 16, 16, 100, options={"split_k": 50}),
    matmul("split-by-shape", 64, 256, 4000, "tn"),
    matmul("split-into-pieces", 3072, 768, 16384, "tn", large=True),
    matmul("partial-last-wave", 1429, 2880, 4864, "nt", bias=True, large=True, essential=True),
    matmul("gated-unaligned-half", 40, 36, 64, options={"activation": "geglu"}),
    matmul_of("batched", lambda make: (make(3, 40, 72), make(3, 72, 48)), essential=True),
    matmul_of("broadcast", lambda make: (make(2, 1, 40, 72), make(3, 48, 72).mT)),
    matmul_of("three-batch-axes", lambda make: (make(2, 1, 2, 8, 16), make(1, 3, 1, 16, 24))),
    matmul_of("heads", lambda make: (make(2, 40, 3, 32).transpose(1, 2), make(2, 24, 3, 32).permute(0, 2, 3, 1))),
    matmul_of("matrix-times-batch", lambda make: (make(40, 32), make(3, 32, 24))),
    matmul_of("offset-and-strided", lambda make: (make(40, 65)[:, 1:], make(128, 96)[::2, ::2])),
    matmul_of("expanded", lambda make: (make(1, 64).expand(40, 64), make(64, 1).expand(64, 24))),
    *(linear(str(name), (2, 35, 72), 160, name, essential=name == "swiglu") for name in PLAIN_ACTIVATIONS),
    with_residual(linear("residual", (2, 70, 72), 136, essential=True), 2, 70, 136),
    with_residual(linear("gated-float32-residual", (72,), 144, "swiglu"), 72, dtype=torch.float32),
    linear("few-rows", (3, 1024), 4096, large=True),
    matmul("few-rows", 16, 4096, 1024, large=True),
    linear("vector", (72,), 40),
    linear("float32-weight", (150, 72), 136, master=True, dtype=torch.float16),
    linear("float32-gated", (50, 40), 72, "geglu", dtype=torch.float32),
    linear("large-swiglu", (4100, 256), 2832, "swiglu", master=True, large=True),
    grouped("uneven", UNEVEN, 30, 72, 136, essential=True),
    grouped("gated", UNEVEN, 30, 64, 144, "swiglu", master=True),
    grouped("sigmoid-padding", (3, 5), 140, 32, 40, "sigmoid", dtype=torch.float16),
    grouped("transposed", UNEVEN, 0, 72, 80, "geglu", transposed=True),
    grouped("unaligned", (20, 0, 45), 3, 37, 21),
    grouped("all-empty", (0, 0), 10, 16, 16),
    grouped("no-rows", (0, 0), 0, 16, 16),
    grouped("float32", UNEVEN, 5, 24, 40, "relu", dtype=torch.float32),
    grouped("float64", (30, 0, 41), 5, 24, 40, dtype=torch.float64),
    grouped("large", (162, 0, 2577, 446, 0, 83), 200, 2048, 768, master=True, large=True),
    weight_grad("weight-grad", UNEVEN, 30, 72, 136),
    weight_grad("odd-tile-counts", (384, 256), 0, 1408, 1408, large=True),
    moe("swiglu", 70, 4, 2, 72, 80, essential=True),
    moe("biased-gelu", 70, 4, 3, 64, 72, "gelu", bias=True, master=True, dtype=torch.float16),
    moe("transposed", 70, 3, 2, 72, 40, "geglu", transposed=True),
    moe("unaligned", 30, 3, 2, 36, 21, bias=True),
    moe("halves-meet-within-16-bytes", 30, 3, 2, 16, 20),
    moe("one-of-each", 1, 1, 1, 1, 1),
    moe("callable", 70, 4, 2, 72, 40, interleaved_gate, bias=True, essential=True),
    moe("no-tokens", 0, 3, 2, 16, 16),
    moe("float32", 40, 3, 2, 24, 40, bias=True, dtype=torch.float32),
    moe("float64", 40, 3, 2, 24, 40, "relu2", dtype=torch.float64),
    moe("wide", 600, 3, 2, 128, 4096, large=True),
    moe("large", 4100, 8, 4, 1024, 768, master=True, large=True),
]
