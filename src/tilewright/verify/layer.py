"""Cases for norms, rotations, gates and the gated MLP."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker
from tilewright.verify.gemm import PLAIN_ACTIVATIONS


def plain_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (unit if weight is None else unit * (offset + weight.to(wide.dtype))).to(x.dtype)


def plain_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, offset: float = 0.0
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = plain_norm(wide - wide.mean(-1, keepdim=True), weight, eps, offset)
    return (scaled if bias is None else scaled + bias).to(x.dtype)


def plain_rotation(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos = cos.unsqueeze(-3)
    sin = sin.unsqueeze(-3)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    return torch.cat([torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2), x[..., 2 * pairs :]], -1)


def plain_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    **norm: float,
) -> dict[str, Tensor]:
    normed = {name: x if w is None else plain_norm(x, w, **norm) for name, x, w in (("q", q, q_norm), ("k", k, k_norm))}
    return {name: plain_rotation(x, cos, sin, interleaved) for name, x in normed.items()}


def plain_gated(gate: Tensor, up: Tensor, activation: str = "swiglu") -> Tensor:
    return PLAIN_ACTIVATIONS[activation](torch.cat([gate, up], -1))


def plain_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str = "swiglu") -> Tensor:
    return plain_gated(x @ gate.T, x @ up.T, activation) @ down.T


def norm(name: str, *shape: int, weight: torch.dtype | bool = True, transposed: bool = False, **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        x = make(*shape).transpose(1, 2) if transposed else make(*shape)
        return {"x": x} | ({"weight": make(shape[-1], dtype=None if weight is True else weight)} if weight else {})

    return Case(f"rms_norm/{name}", tw.rms_norm, plain_norm, inputs, **rest)


def norm_of_sum(name: str, *shape: int, residual: torch.dtype | None = None, **rest: Any) -> Case:
    def ours(**given: Any) -> dict[str, Tensor]:
        return dict(zip(("out", "sum"), tw.rms_norm(**given), strict=True))

    def plain(x: Tensor, weight: Tensor, residual: Tensor) -> dict[str, Tensor]:
        return {"out": plain_norm(x + residual, weight), "sum": x + residual}

    def inputs(make: Maker) -> Inputs:
        return {"x": make(*shape), "weight": make(shape[-1]), "residual": make(*shape, dtype=residual)}

    return Case(f"rms_norm/{name}", ours, plain, inputs, **rest)


def gated_norm(name: str, *shape: int, activation: str = "silu", weight: bool = True, **rest: Any) -> Case:
    def plain(x: Tensor, gate: Tensor, gate_activation: str, weight: Tensor | None = None) -> Tensor:
        return plain_norm(x, weight) * PLAIN_ACTIVATIONS[gate_activation](gate)

    def inputs(make: Maker) -> Inputs:
        x, gate = make(*shape[:-1], 2 * shape[-1]).chunk(2, -1)
        return {"x": x, "gate": gate} | ({"weight": make(shape[-1])} if weight else {})

    return Case(f"rms_norm/{name}", tw.rms_norm, plain, inputs, {"gate_activation": activation}, **rest)


def layer_norm(name: str, *shape: int, given: str = "weight bias", mean: float = 0.0, **rest: Any) -> Case:
    def ours(**inputs: Any) -> Tensor | dict[str, Tensor]:
        found = tw.layer_norm(**inputs)
        return dict(zip(("out", "sum"), found, strict=True)) if "residual" in inputs else found

    def plain(x: Tensor, residual: Tensor | None = None, **more: Any) -> Tensor | dict[str, Tensor]:
        if residual is None:
            return plain_layer_norm(x, **more)
        return {"out": plain_layer_norm(x + residual, **more), "sum": x + residual}

    def inputs(make: Maker) -> Inputs:
        others = {name: make(*shape) if name == "residual" else make(shape[-1]) for name in given.split()}
        return {"x": make(*shape) + mean} | others

    return Case(f"layer_norm/{name}", ours, plain, inputs, **rest)


def rope(
    name: str, length: int, heads: tuple[int, int], width: int, table: tuple[int, ...], norms: str = "", **rest: Any
) -> Case:
    """`table` is the shape of `cos` without the length."""

    def ours(**given: Any) -> dict[str, Tensor]:
        return dict(zip("qk", tw.rope(**given), strict=True))

    def inputs(make: Maker) -> Inputs:
        q = make(2, length, heads[0], width).transpose(1, 2)
        k = make(2, heads[1], length, width)
        angles = 3 * make(*table[:-1], length, table[-1])
        return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()} | {f"{x}_norm": make(width) for x in norms}

    return Case(f"rope/{name}", ours, plain_rope, inputs, **rest)


def gated(name: str, *shape: int, activation: str = "swiglu", **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        return dict(zip(("gate", "up"), make(2, *shape).movedim(0, -2).contiguous().unbind(-2), strict=True))

    return Case(f"gated/{name}", tw.gated, plain_gated, inputs, {"activation": activation}, **rest)


def mlp(
    name: str,
    shape: tuple[int, ...],
    inner: int,
    activation: str = "swiglu",
    master: bool = False,
    transposed: str = "",
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        def weight(name: str, rows: int, columns: int) -> Tensor:
            values = (make(columns, rows).T if name in transposed else make(rows, columns)) / max(columns, 1) ** 0.5
            return values.float() if master else values

        sizes = {"gate": (inner, shape[-1]), "up": (inner, shape[-1]), "down": (shape[-1], inner)}
        return {"x": make(*shape)} | {name: weight(name, *size) for name, size in sizes.items()}

    return Case(f"gated_mlp/{name}", tw.gated_mlp, plain_mlp, inputs, {"activation": activation}, **rest)


CASES = [
    norm("plain", 3, 50, 200, essential=True),
    norm("offset", 150, 72, weight=torch.float32, options={"offset": 1.0, "eps": 0.1}, dtype=torch.float16),
    norm("no-weight", 2, 2, 3, 5, 33, weight=False),
    norm("heads", 2, 20, 3, 64, transposed=True),
    norm("float32-result", 40, 64, options={"out_dtype": torch.float32}),
    norm("float32", 40, 4100, dtype=torch.float32),
    norm("float64", 40, 72, dtype=torch.float64),
    norm("vector", 72),
    norm("no-rows", 0, 16),
    norm("no-columns", 4, 0),
    norm("large", 4100, 5120, large=True),
    norm("widest", 300, 32768, large=True),
    norm_of_sum("residual", 2, 35, 136, essential=True),
    norm_of_sum("float32-residual", 70, 64, residual=torch.float32),
    gated_norm("gate", 2, 20, 3, 128, essential=True),
    gated_norm("sigmoid-gate", 50, 72, activation="sigmoid", weight=False, dtype=torch.float32),
    layer_norm("plain", 3, 50, 200, mean=3.0, essential=True),
    layer_norm("offset", 150, 72, given="weight", options={"offset": 1.0, "eps": 0.1}, dtype=torch.float16),
    layer_norm("only-a-bias", 2, 2, 3, 5, 33, given="bias"),
    layer_norm("residual", 2, 35, 136, given="weight bias residual"),
    layer_norm("far-from-zero", 40, 1100, mean=300.0, dtype=torch.float32),
    layer_norm("float64", 40, 72, dtype=torch.float64),
    layer_norm("no-rows", 0, 16),
    layer_norm("large", 4100, 768, large=True),
    rope("halves", 37, (4, 2), 64, (32,), essential=True),
    rope("normed", 37, (3, 1), 128, (2, 64), "qk", options={"offset": 1.0}, essential=True),
    rope("partial", 20, (2, 1), 128, (1, 16)),
    rope("interleaved", 20, (2, 2), 80, (2, 40), "k", options={"interleaved": True}, dtype=torch.float16),
    rope("interleaved-partial", 20, (2, 1), 37, (5,), "q", options={"interleaved": True}, dtype=torch.float32),
    rope("nothing-rotated", 5, (2, 1), 16, (0,), "qk"),
    rope("float64", 9, (2, 1), 24, (6,), "qk", dtype=torch.float64),
    rope("no-tokens", 0, (2, 1), 16, (8,), "qk"),
    rope("large", 2050, (16, 8), 128, (64,), "qk", large=True),
    gated("swiglu", 2, 35, 200, essential=True),
    gated("geglu", 70, 33, activation="geglu", dtype=torch.float16),
    gated("float32", 600, activation="geglu_tanh", dtype=torch.float32),
    gated("empty", 0, 8),
    mlp("swiglu", (2, 70, 72), 192, essential=True),
    mlp("between-seams", (150, 64), 136, "geglu_tanh", master=True, dtype=torch.float16),
    mlp("unaligned", (33, 37), 21, "geglu"),
    mlp("one-transposed", (40, 72), 80, transposed="up down"),
    mlp("transposed", (40, 72), 80, transposed="gate up"),
    mlp("float32", (40, 24), 40, dtype=torch.float32),
    mlp("float64", (24,), 40, dtype=torch.float64),
    mlp("no-tokens", (0, 16), 16),
    mlp("no-inner", (8, 16), 0),
    mlp("large", (4100, 1024), 2880, large=True),
    mlp("partial-last-wave", (1160, 4096), 3584, large=True),
]
