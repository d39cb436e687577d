"""A block as a chain of the library's operations, which defines it.

This is what runs on the `reference` backend, and for whatever traces or intercepts operations, such as the compiler.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.block.problem import Attending, Branch, Design, Heads, Layer, Norm, Rotation
from tilewright.ops.conv.api import causal_conv
from tilewright.ops.gemm.api import linear
from tilewright.ops.gemm.lora import LoRA
from tilewright.ops.gemm.problem import GATES
from tilewright.ops.mlp.api import gated_mlp
from tilewright.ops.recurrent.api import delta_rule
from tilewright.ops.rowwise.api import layer_norm, rms_norm, rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # It takes Q, K and V, and like them gives `[B, H, S, D]`.
Mix = Callable[[dict[str, Tensor]], Tensor]  # It takes each projection's result, by name.


def block(x: Tensor, layer: Layer, rotation: Rotation | None, attend: Attend) -> Tensor:
    design = layer.design
    parts = _Parts(layer, rotation)
    assert not design.stored, "only a fused block decodes weights"
    entered = parts.normed(x, design.attention.before)
    projected = {name: parts.linear(entered, name) for name in design.projections}
    q, k = [parts.heads(projected, heads, rotated=True) for heads in (design.q, design.k)]
    attended = attend(q, k, parts.heads(projected, design.v))
    if design.gate is not None:
        attended = attended * torch.sigmoid(parts.heads(projected, design.gate))
    return parts.after_mixing(x, attended.transpose(1, 2).flatten(2))


def recurrent_block(x: Tensor, layer: Layer, attending: Attending) -> Tensor:
    given = dict(zip(layer.names, layer.tensors, strict=True))
    return around_recurrence(x, layer, lambda y: mixed(layer.design, y, given, attending.offsets), attending.mask)


def around_recurrence(x: Tensor, layer: Layer, mix: Mix, mask: Tensor | None = None) -> Tensor:
    design = layer.design
    parts = _Parts(layer, None)
    assert not design.stored, "only a fused block decodes weights"
    entered = parts.normed(x, design.attention.before)
    entered = entered if mask is None else (entered * mask[:, 0].mT).to(entered.dtype)
    return parts.after_mixing(x, mix({name: parts.linear(entered, name) for name in design.projections}))


def mixed(design: Design, projected: dict[str, Tensor], given: dict[str, Tensor], offsets: Tensor | None) -> Tensor:
    """Runs a recurrence, from the projections' results to the input of the layer that ends it."""
    own = design.recurrence
    assert own is not None and design.gate is not None
    for whole in own.interleaved:
        projected = projected | {name: y.flatten(2) for name, y in whole.views(projected[whole.layer]).items()}
    x = torch.cat([projected[name] for name in design.convolved], 2)
    taps = given[f"{own.conv}.weight"][:, 0]
    sizes = [(heads.number, heads.step) for heads in (design.q, design.k, design.v)]
    convolved = causal_conv(x, taps, activation="silu", cu_seqlens=offsets).split([n * size for n, size in sizes], 2)
    q, k, v = [y.unflatten(2, shape) for y, shape in zip(convolved, sizes, strict=True)]
    wide = sum_type(x.dtype)
    log_decay = -given[own.log_rate].to(wide).exp() * F.softplus(
        projected[own.forgetting].to(wide) + given[own.rate_bias]
    )
    beta = own.beta_scale * projected[own.beta].to(wide).sigmoid()
    out = delta_rule(q, k, v, log_decay, beta, normalize=True, cu_seqlens=offsets)
    gate = projected[design.gate.layer].reshape(out.shape)
    weight = given[f"{own.norm.name}.weight"]
    return rms_norm(out, weight, eps=own.norm.eps, gate=gate, gate_activation=own.gate_activation).flatten(2)


class _Parts:
    def __init__(self, layer: Layer, rotation: Rotation | None) -> None:
        self.layer = layer
        self.rotation = rotation
        self.given = dict(zip(layer.names, layer.tensors, strict=True))

    def linear(self, x: Tensor, name: str, activation: str | None = None) -> Tensor:
        weight = self.given[f"{name}.weight"]
        bias = self.given.get(f"{name}.bias")
        return linear(x, weight, bias, activation=activation, fp8=self.layer.fp8, lora=self.adapter(name))

    def adapter(self, name: str) -> LoRA | None:
        for x in self.layer.design.adapters:
            if x.layer == name:
                return LoRA(self.given[f"{name}.lora_a"], self.given[f"{name}.lora_b"], x.scale, x.dropout)
        return None

    def normed(self, x: Tensor, norm: Norm | None, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.layer.dtype
        if norm is None:
            return x.to(dtype)
        weight, bias = self.given.get(f"{norm.name}.weight"), self.given.get(f"{norm.name}.bias")
        if norm.centred:
            return layer_norm(x, weight, bias, eps=norm.eps, offset=norm.offset, out_dtype=dtype)
        return rms_norm(x, weight, eps=norm.eps, offset=norm.offset, out_dtype=dtype)

    def heads(self, projected: dict[str, Tensor], heads: Heads, rotated: bool = False) -> Tensor:
        design, norm = self.layer.design, heads.norm
        x = projected[heads.layer]
        first = heads.start % heads.step if heads.step > design.head_size else 0
        x = x.narrow(2, heads.start - first, heads.number * heads.step).unflatten(2, (heads.number, heads.step))
        x = x.narrow(3, first, design.head_size)
        if heads.norm_spans_heads:
            x = self.normed(x.flatten(2), norm).view(x.shape)
            norm = None
        x = x.transpose(1, 2)
        if not rotated or self.rotation is None:
            return self.normed(x, norm)
        tables = self.rotation.cos[:, None], self.rotation.sin[:, None], self.rotation.pairs, design.interleaved
        if norm is None or norm.centred or (weight := self.given.get(f"{norm.name}.weight")) is None:
            return rotate(self.normed(x, norm), *tables)
        return rotate(x, *tables, weight, norm.eps, norm.offset)

    def after_mixing(self, x: Tensor, mixed: Tensor) -> Tensor:
        design = self.layer.design
        x = self.joined(x, self.linear(mixed, design.attention.last), design.attention)
        if design.mlp is None:
            return x
        return self.joined(x, self.mlp(self.normed(x, design.mlp.before), design.mlp.last), design.mlp)

    def mlp(self, x: Tensor, down: str) -> Tensor:
        design = self.layer.design
        more = [f"{design.up[0]}.bias", f"{down}.bias", f"{design.up[0]}.lora_a"]
        if design.activation not in GATES or (len(design.up) == 1 and any([x in self.given for x in more])):
            return self.linear(self.linear(x, design.up[0], design.activation), down)
        *first, last = [self.given[f"{name}.weight"] for name in (*design.up, down)]
        gate, up = first if len(first) == 2 else first[0].chunk(2)
        lora = [self.adapter(name) for name in (design.up[0], design.up[-1], down)] if design.adapters else None
        return gated_mlp(x, gate, up, last, activation=design.activation, fp8=self.layer.fp8, lora=lora)

    def joined(self, x: Tensor, result: Tensor, branch: Branch) -> Tensor:
        result = self.normed(result, branch.after)
        result = F.dropout(result, branch.dropout) if branch.dropout else result
        if not branch.joins:
            return result
        return self.normed(torch.add(x, result, alpha=branch.multiplier), branch.of_sum, x.dtype)
