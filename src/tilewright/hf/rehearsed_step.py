"""What each part of an enabled model calls in one step, on tensors without memory. `rehearsal` says when."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.backends import forced_backend
from tilewright.core.rehearsal import both_passes
from tilewright.hf import adapters, experts, padding, recurrences
from tilewright.hf.blocks.watch import Stub
from tilewright.hf.blocks.weights import Setting
from tilewright.hf.masks import Keys
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import adapted_experts, block, linear, loss, mlp, norm, recurrent, rotary, shape_of, tensors_of
from tilewright.hf.parts.adapted_linear import AdaptedLinear
from tilewright.hf.parts.gated_norm import GatedNorm
from tilewright.hf.source import asks_for_attention
from tilewright.hf.switch import current_call, current_part, inner, part_of, stock, why_declined
from tilewright.ops.attention import api as attention
from tilewright.ops.block.api import block as whole_block
from tilewright.ops.block.api import block_around, block_around_recurrence
from tilewright.ops.block.problem import Attending, Layer, Rotation
from tilewright.ops.common.copies import Copies
from tilewright.ops.gemm import api as gemm
from tilewright.ops.gemm.lora import LoRA
from tilewright.ops.loss.api import OutputLayer, cross_entropy, linear_cross_entropy, log_probs_and_mean
from tilewright.ops.mlp.api import gated
from tilewright.ops.rowwise.api import rotate
from tilewright.runtime.torch_compat import bare_copy

# The long length has two of the loss's chunks. Attention and MLPs have other kernels for the short ones.
LONG, SHORT = 4160, (200, 64)

# Models scale their logits by one of these settings. A kernel depends only on whether that is 1.
SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")

LARGE = (block.Block, mlp.MLP)  # These parts' kernels take the longest to compile.


def block_of(layer: Any, autocast: torch.dtype | None) -> block.Found | None:
    """The block that the layer would run as, with meta tensors for its weights."""
    if not isinstance(part := part_of(layer), block.Block):
        return None
    weight = block.like_the_stream(layer)
    found = part.found(layer, Setting(weight.dtype, autocast, weight.device, forced_backend(), _like))
    return None if isinstance(found, str) else found


def has_loss(module: Module) -> bool:
    return isinstance(vars(module).get("_loss_function"), loss.Loss) or isinstance(part_of(module), loss.WithoutLogits)


def _like(weight: Any) -> Any:
    if weight is None:
        return None
    return torch.empty(shape_of(weight), dtype=weight.dtype, device="meta", requires_grad=weight.requires_grad)


def _lora_like(lora: LoRA | None) -> LoRA | None:
    return lora and lora._replace(a=_like(lora.a), b=_like(lora.b))


def _both_passes(function: Any, *tensors: Any, **options: Any) -> None:
    both_passes(function(*tensors, **options), (tensors, options))


@dataclass(frozen=True)
class Step:
    """A training step, or a step of generation, of one size."""

    model: Module
    batch: int
    length: int
    autocast: torch.dtype | None
    keys: Keys
    cases: list[str]  # The kinds of batch to rehearse: "plain", "padded", "packed" or "shared".
    generates: bool = False  # Whether attention reads a cache, and no loss follows.
    past: int = 0  # That cache holds this many tokens.

    def rehearse_all(self, modules: list[Module]) -> None:
        for module in modules:
            with contextlib.suppress(Exception):  # A model may name its sizes in any way.
                self.rehearse(module)

    def rehearse_other_lengths(self, modules: list[Module], cases: list[str]) -> None:
        replace(self, batch=1, length=LONG, cases=cases).rehearse_all(modules)
        by_length = [x for x in modules if asks_for_attention(type(x)) or isinstance(part_of(x), LARGE)]
        for length in SHORT:
            replace(self, batch=1, length=length, cases=cases).rehearse_all(by_length)
        self.rehearse_next_tokens(modules)

    def rehearse_next_tokens(self, modules: list[Module]) -> None:
        """Attention splits the keys of a long past."""
        for past in (SHORT[0], LONG) if self.generates else ():
            replace(self, length=1, past=past).rehearse_all(modules)

    def rehearse(self, module: Any) -> None:
        part = part_of(module)
        if isinstance(part, block.Block):
            self._block(module)
        elif isinstance(part, mlp.MLP):
            self._mlp(module, part)
        elif isinstance(part, (linear.Linear, AdaptedLinear)):
            self._linear(module)
        elif isinstance(part, norm.Norm):
            x = self._tokens(*shape_of(module.weight), dtype=module.weight.dtype)
            _both_passes(part.compute, x, _like(module.weight), _like(getattr(module, "bias", None)), 1e-6, x.dtype)
        elif isinstance(part, rotary.Rotary):
            self._rotation(module, part)
        elif isinstance(part, recurrent.Recurrent):
            self._mixer(module, part)
        elif hasattr(module, "_apply_gate"):
            self._experts(module)
        elif isinstance(part, adapted_experts.AdaptedExperts) and not isinstance(
            found := adapted_experts.read(module), str
        ):
            self._experts(found[0], adapted_experts.by_expert(found[0], list(map(_lora_like, found[1]))))
        if has_loss(module) and self.generates:  # Only each row's last token gets logits.
            replace(self, length=1)._linear(module.get_output_embeddings())
        elif has_loss(module):
            self._loss(module)
        if asks_for_attention(type(module)):
            self._attention(module)

    @functools.cached_property
    def _dtype(self) -> torch.dtype:
        return self.autocast or next(x.dtype for x in self.model.parameters() if x.is_floating_point())

    def _tokens(self, *axes: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        learns = dtype.is_floating_point and not self.generates
        return torch.empty((self.batch, self.length, *axes), dtype=dtype, device="meta", requires_grad=learns)

    def _is_ours(self, layer: Any) -> bool:
        pays = self.batch * self.length >= linear.FEWEST_ROWS or self.generates or bool(forced_backend())
        return part_of(layer).fp8 or (pays and not linear.why_slower(layer.weight, self.autocast))

    def _linear(self, module: Any) -> None:
        """Rehearses a linear layer, or PEFT's LoRA layer around one."""
        found = adapters.projection(module) if adapters.is_lora(module) else None
        layer, lora = found if isinstance(found, adapters.Projection) else (getattr(module, "base_layer", module), None)
        if isinstance(part_of(layer), linear.Linear) and self._is_ours(layer):
            x, options = self._tokens(shape_of(layer.weight)[1]), {"fp8": part_of(layer).fp8, "lora": _lora_like(lora)}
            _both_passes(gemm.linear, x, _like(layer.weight), _like(layer.bias), **options)

    def _mlp(self, module: Any, part: mlp.MLP) -> None:
        found, layers = part.read(module), [getattr(module, name) for name in part.projections]
        if isinstance(found, str) or not self._is_ours(found[-1].layer):
            _both_passes(gated, *(self._tokens(layers[-1].in_features) for _ in range(2)), activation=part.activation)
            for layer in layers:
                self._linear(layer)
            return
        weights, loras = [_like(x.layer.weight) for x in found], [_lora_like(x.lora) for x in found]
        _both_passes(part.fused, self._tokens(layers[-1].out_features), weights, loras, found[-1].is_fp8)

    def _block(self, layer: Any) -> None:
        if (found := block_of(layer, self.autocast)) is None:
            return
        wiring, weights, rotation = found.wiring, found.layer, None
        width, stream = inner(layer, wiring.design.projections[0]).in_features, block.like_the_stream(layer).dtype
        x = self._tokens(width, dtype=stream if wiring.design.attention.joins else None)
        if wiring.rotation:
            pairs, table = self._table(found.attention, wiring.rotation, wiring.design.head_size, stream)
            rotation = Rotation(table, table, pairs)
        if self.generates:
            self._around_a_cache(x, weights, rotation)
            return
        attending = Attending(self.keys.causal, self.keys.window, scale=wiring.scale, softcap=wiring.softcap)
        attending = attending._replace(dropout=wiring.dropout)
        cases = {
            "plain": attending,
            "padded": attending._replace(mask=self._padding),
            "packed": attending._replace(causal=False, window=self._packed_window, offsets=self._offsets),
        }
        copies = Copies(*[self._tokens(dtype=torch.int64).flatten() for _ in Copies._fields])
        cases["shared"] = cases["packed"]._replace(copies=copies, key_offsets=self._offsets)
        recomputes = layer.gradient_checkpointing and found.why_not_whole is None
        for case in self.cases:
            both_passes(whole_block(x, weights, rotation, cases[case], recomputes), (x, weights.tensors))

    def _around_a_cache(self, x: Tensor, layer: Layer, rotation: Rotation | None) -> None:
        """What runs in between is rehearsed with its own module."""
        if layer.design.recurrence is None:
            block_around(x, layer, rotation, lambda q, k, v: self._tokens(*q.shape[1::2]).transpose(1, 2))
        else:
            block_around_recurrence(x, layer, lambda _: self._tokens(layer.design.v.number * layer.design.v.step))

    @property
    def _of_keys(self) -> "Step":
        return replace(self, length=self.past + self.length)

    @property
    def _padding(self) -> Tensor:
        return self._of_keys._tokens(dtype=torch.bool)[:, None, None]

    @property
    def _offsets(self) -> Tensor:
        return torch.empty(3, dtype=torch.int32, device="meta")

    @property
    def _packed_window(self) -> attention.Window:
        return self.keys.window and self.keys.window[0], 0

    def _table(self, module: Any, form: rotary.Form, head_size: int, dtype: torch.dtype) -> tuple[int, Tensor]:
        """The number of pairs, and a table of cosines for them."""
        parameters = getattr(module.config, "rope_parameters", None) or {}
        pairs = int(head_size * parameters.get("partial_rotary_factor", 1)) // 2
        table = self._tokens(pairs if form.table == "pairs" else 2 * pairs, dtype=dtype)
        return pairs, table.detach()[..., :pairs] if form.table == "first half" else table.detach()

    def _experts(self, module: Any, lora: Any = None) -> None:
        twin = bare_copy(module)
        top_k = getattr(module.config, "num_experts_per_tok", 2)
        vars(twin).update(own := {name: _like(x) for name, x in tensors_of(module).items()})
        x = self._tokens(module.config.hidden_size)
        ids = self._tokens(top_k, dtype=torch.int64)
        weights = self._tokens(top_k)
        if experts.is_fused(module):
            inputs = [y.flatten(0, 1) for y in (x, ids, weights)]
            both_passes(experts.run_experts(twin, *inputs, lora=lora), (inputs, own, lora))

    def _mixer(self, module: Any, part: recurrent.Recurrent) -> None:
        """Runs the mixer's own code, which is a library's, on a twin without memory. Generation needs a real cache."""
        if self.generates or why_declined(module) or part.left:
            return
        leaves: list[Tensor] = []

        def projected(layer: Any, x: Tensor) -> Tensor:
            leaves.append(self._tokens(layer.out_features))
            return leaves[-1] + x.sum()  # The backward pass must reach the input too.

        def twin_of(child: Any) -> Any:
            if hasattr(child, "in_features"):
                return Stub(child, functools.partial(projected, child))
            twin: Any = bare_copy(child)
            own = {name: _like(x) for name, x in tensors_of(child).items()}
            vars(twin).update(own | {name: twin_of(x) for name, x in child.named_children()}, _hf_hook=None)
            leaves.extend(own.values())
            if isinstance(norm := current_part(child), GatedNorm):
                return Stub(twin, functools.partial(norm.compute, twin.variance_epsilon, twin.weight))
            assert not why_not_stock(child)
            return twin if child is module else Stub(twin, functools.partial(stock, twin))

        twin = twin_of(module)
        x = self._tokens(next(y.in_features for y in module.children() if hasattr(y, "in_features")))
        for case in self.cases:
            with recurrences.packed_by(self._offsets) if case == "packed" else contextlib.nullcontext():
                both_passes(part.forward(twin, x), leaves)

    def _rotation(self, module: Any, part: rotary.Rotary) -> None:
        form = part.forms[0][1]
        size = getattr(module, "qk_rope_head_dim", None) or module.head_dim
        x = self._tokens(2, size).transpose(1, 2)
        pairs, table = self._table(module, form, size, next(self.model.parameters()).dtype)
        _both_passes(rotate, x, table[:, None], table[:, None], pairs, form.interleaved)

    def _attention(self, module: Any) -> None:
        config = module.config
        heads = config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        size = getattr(module, "head_dim", None) or config.hidden_size // heads
        size = getattr(module, "qk_head_dim", size)  # Latent attention has other sizes for its keys and its values.
        sizes = size, getattr(module, "v_head_dim", size)
        q, k, v = self._tokens(heads, size), *(self._of_keys._tokens(key_heads, x) for x in sizes)
        options = {
            "causal": self.keys.causal,
            "window": self.keys.window,
            "sinks": _like(getattr(module, "sinks", None)),
        }
        options |= {"softcap": getattr(module, "attn_logit_softcapping", None)}
        options |= {"dropout": getattr(module, "attention_dropout", 0.0)}
        for case in self.cases:
            if case == "packed":
                packed = options | {"causal": False, "window": self._packed_window}
                _both_passes(attention.attention_varlen, *(x.flatten(0, 1) for x in (q, k, v)), self._offsets, **packed)
            else:
                mask = self._padding if case == "padded" else None
                _both_passes(attention.attention, *(x.transpose(1, 2) for x in (q, k, v)), mask=mask, **options)

    def _loss(self, model: Any) -> None:
        head = model.get_output_embeddings()
        x, weight, bias = self._tokens(head.in_features), _like(head.weight), _like(head.bias)
        target = self._tokens(dtype=torch.int64)
        config = model.config.get_text_config()
        softcap = getattr(config, "final_logit_softcapping", None)
        scale = next(filter(None, (getattr(config, name, None) for name in SCALES)), 1.0)
        if current_call.is_scoring:
            for with_mean in (False, True):
                found = log_probs_and_mean(
                    OutputLayer(x, weight, bias, scale, softcap), target, padding.IGNORED, with_mean
                )
                both_passes(found[0].log_prob, (x, weight, bias))
        elif isinstance(part_of(model), loss.WithoutLogits):
            _both_passes(linear_cross_entropy, x, weight, target, bias=bias, scale=scale, softcap=softcap)
        else:
            self._linear(head)
            _both_passes(cross_entropy, self._tokens(head.out_features), target)
