"""Cases for FP8. The truth and the yardstick both follow the recipe, so only the kernels' own error is left."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.verify import gemm, layer
from tilewright.verify.accuracy import Case
from tilewright.verify.gemm import PLAIN_ACTIVATIONS, UNEVEN


def rounded(x: Tensor, dtype: torch.dtype, height: int = 1) -> Tensor:
    """Rounds `x` to E4M3 and back, in blocks of `height` x 128."""
    magnitudes = F.pad(x.float().abs(), (0, 128, 0, height))
    peaks = F.max_pool2d(magnitudes[None], (height, 128))[0].clamp(min=2.0**-116)
    peaks = peaks.repeat_interleave(height, 0).repeat_interleave(128, 1)[: x.shape[0], : x.shape[1]]
    values = (x.float() * (torch.full_like(peaks, 448) / peaks)).to(torch.float8_e4m3fn)
    return (values.double() * (peaks * (1 / 448)).double()).to(dtype)


class Product(torch.autograd.Function):
    """`x @ weight.T * share`. The backward pass has `again` for `x`, and as in a fused expert `share` joins that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, again: Tensor, weight: Tensor, share: Tensor) -> Tensor:
        ctx.save_for_backward(again, weight, share)
        return rounded(x, x.dtype) @ rounded(weight, x.dtype, 128).T * share

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, weight, share = ctx.saved_tensors
        through = rounded(grad, x.dtype) @ rounded(weight, x.dtype, 128)
        weight_grad = rounded(grad.T, x.dtype) @ rounded((x * share).T, x.dtype).T
        return through * share, None, weight_grad, (through * x).sum(1, keepdim=True)


class Activation(torch.autograd.Function):
    """An activation whose derivative is taken at the quantized pre-activation.

    Its second result is its value there, and has no gradient.
    """

    @staticmethod
    def forward(ctx: Any, pre: Tensor, name: str) -> tuple[Tensor, Tensor]:
        halves = pre.tensor_split(2 if "glu" in name else 1, 1)
        ctx.kept = torch.cat([rounded(half, pre.dtype) for half in halves], 1)
        ctx.function = PLAIN_ACTIVATIONS[name]
        return ctx.function(pre), ctx.function(ctx.kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return torch.autograd.functional.vjp(ctx.function, ctx.kept, grad)[1], None


def first_layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> tuple[Tensor, Tensor]:
    """The result, and the same as the backward pass rebuilds it."""
    rows = x[None].flatten(0, -2)
    halves = weight.tensor_split(2 if "glu" in str(activation) else 1)
    pre = torch.cat([Product.apply(rows, rows, half, rows.new_ones(len(rows), 1)) for half in halves], 1)
    pre = pre if bias is None else pre + bias
    if isinstance(activation, str):
        return Activation.apply(pre, activation)
    return (activation(pre) if activation else pre,) * 2


def plain_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, residual: Any = 0, fp8: bool = True
) -> Tensor:
    out, _ = first_layer(x, weight, bias, activation)
    return out.view(*x.shape[:-1], out.shape[1]) + residual


def plain_grouped(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor, activation: Any, fp8: bool) -> Tensor:
    bounds = list(itertools.pairwise(offsets.tolist()))
    parts = [plain_linear(x[i:j], weight[e], bias[e], activation) for e, (i, j) in enumerate(bounds)]
    return F.pad(torch.cat(parts), (0, 0, 0, x.shape[0] - bounds[-1][1]))


def plain_mlp(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str = "swiglu", fp8: bool = True
) -> Tensor:
    hidden, again = first_layer(x, torch.cat([gate, up]), None, activation)
    return Product.apply(hidden, again, down, hidden.new_ones(len(hidden), 1)).view(x.shape)


def plain_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Any,
    fp8: bool,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    total = torch.zeros_like(x)
    for e in range(up.shape[0]):
        tokens, choices = (expert_ids == e).nonzero(as_tuple=True)
        hidden, again = first_layer(x[tokens], up[e], None if up_bias is None else up_bias[e], activation)
        share = expert_weights[tokens, choices, None]
        values = (
            plain_linear(hidden, down[e]) * share
            if callable(activation)
            else Product.apply(hidden, again, down[e], share)
        )
        total = total.index_add(0, tokens, values if down_bias is None else values + down_bias[e] * share)
    return total


def in_fp8(case: Case) -> Case:
    plain = {"linear": plain_linear, "grouped": plain_grouped, "gated_mlp": plain_mlp, "moe": plain_moe}
    return dataclasses.replace(
        case,
        name=f"fp8/{case.name}",
        plain=plain[case.name.partition("/")[0]],  # type: ignore[arg-type]
        options=case.options | {"fp8": True},
        backends=("hopper", "portable", "reference"),
    )


CASES = [
    in_fp8(case)
    for case in (
        gemm.linear("plain", (2, 150, 264), 136, essential=True),
        gemm.linear("unaligned-gate", (37, 131), 278, "swiglu", master=True, dtype=torch.float16),
        gemm.with_residual(gemm.linear("residual", (70, 72), 136, "gelu"), 70, 136),
        gemm.linear("no-rows", (0, 16), 24),
        gemm.linear("large", (4100, 1024), 2832, large=True),
        gemm.linear("split", (16500, 256), 256, master=True, large=True),
        gemm.grouped("uneven", UNEVEN, 30, 136, 144, essential=True),
        gemm.grouped("transposed-gate", UNEVEN, 0, 72, 80, "geglu", transposed=True),
        gemm.grouped("large", (162, 0, 2577, 446, 0, 83), 200, 2048, 768, master=True, large=True),
        layer.mlp("swiglu", (150, 136), 264, essential=True),
        layer.mlp("unaligned", (2, 19, 36), 21),
        layer.mlp("large", (4100, 1024), 3072, large=True),
        gemm.moe("swiglu", 150, 4, 2, 136, 144, essential=True),
        gemm.moe("biased-sigmoid", 70, 4, 3, 64, 72, "sigmoid", bias=True, master=True),
        gemm.moe("callable", 70, 4, 2, 72, 40, gemm.interleaved_gate, transposed=True),
        gemm.moe("large", 4100, 8, 4, 1024, 768, large=True),
    )
]
