"""Cases for a whole layer as one operation, through `tw.nn.TransformerBlock`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker
from tilewright.verify.gemm import PLAIN_ACTIVATIONS
from tilewright.verify.layer import plain_layer_norm, plain_norm, plain_rotation


def plain_block(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, **given: Tensor) -> Tensor:
    """`layer` has the settings, and its parameters are `given` by name."""

    def normed(y: Tensor, name: str) -> Tensor:
        if (norm := getattr(layer, name)) is None:
            return y
        if isinstance(norm, tw.nn.LayerNorm):
            return plain_layer_norm(y, given[f"{name}.weight"], given.get(f"{name}.bias"), norm.eps)
        return plain_norm(y, given[f"{name}.weight"], norm.eps)

    def linear(y: Tensor, name: str) -> Tensor:
        return F.linear(y, given[f"{name}.weight"], given.get(f"{name}.bias"))

    counts = [layer.heads, layer.key_heads, layer.key_heads]
    group = layer.heads // layer.key_heads
    q, k, v = (
        linear(normed(x, "attention_norm"), "qkv").unflatten(2, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
    )
    q, k = (plain_rotation(normed(y, name), cos, sin, False) for y, name in ((q, "q_norm"), (k, "k_norm")))
    scores = q @ k.repeat_interleave(group, 1).mT * layer.head_size**-0.5
    if layer.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    x = x + linear((scores.softmax(3) @ v.repeat_interleave(group, 1)).transpose(1, 2).flatten(2), "project")
    return x + linear(PLAIN_ACTIVATIONS[layer.mlp.up.activation](linear(normed(x, "mlp_norm"), "mlp.up")), "mlp.down")


def block(name: str, shape: tuple[int, int, int], heads: int, inner: int, settings: Inputs, **rest: Any) -> Case:
    def layer() -> tw.nn.TransformerBlock:
        return tw.nn.TransformerBlock(shape[2], heads, inner, **settings, device="meta")

    def inputs(make: Maker) -> Inputs:
        found = {key: make(*y.shape) for key, y in layer().named_parameters()}
        found = {key: y / y.shape[1] ** 0.5 if y.ndim == 2 else y / 4 + ("norm.w" in key) for key, y in found.items()}
        angles = 3 * make(shape[1], layer().head_size // 2)
        return found | {"x": make(*shape), "cos": angles.cos(), "sin": angles.sin()}

    def ours(x: Tensor, cos: Tensor, sin: Tensor, **given: Tensor) -> Any:
        return torch.func.functional_call(layer(), given, (x, cos, sin))

    return Case(f"block/{name}", ours, lambda **given: plain_block(layer(), **given), inputs, **rest)


DECODER: Inputs = {"key_heads": 1, "head_norms": True}
ENCODER: Inputs = {"activation": "gelu", "norm": "layer", "bias": True, "causal": False}
CASES = [
    block("decoder", (2, 35, 128), 2, 136, DECODER, essential=True),
    block("encoder", (2, 35, 64), 1, 72, ENCODER, dtype=torch.float16),
    block("recomputed", (1, 40, 48), 2, 40, {"recompute": True}, dtype=torch.float32),
    block("large", (2, 1100, 1024), 8, 2880, DECODER, large=True),
]
