"""Benchmark rows on shapes that are drawn from a seed, over what real models use.

A `Series` draws many shapes of one kind. Each public operation and module also has a series named `every-<kind>`, with
a shape for each of the `VARIANTS`. A row times both passes, if it has two and its series does not say otherwise.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.cli.bench.contest import Contest, Prepare
from tilewright.cli.bench.sweep import attention, modules, products, tokenwise
from tilewright.cli.bench.sweep.work import Call, Draw, Kind, Make, Work

Passes = Literal["forward", "backward", "both"]

KINDS: dict[str, Kind] = {
    "attention": attention.attention,
    "attention_varlen": attention.attention_varlen,
    "attention_paged": attention.attention_paged,
    "attention_indexed": attention.attention_indexed,
    "attention-layout": attention.sparse_attention,
    "matmul": products.matmul,
    "linear": products.linear,
    "linear-lora": products.lora,
    "gated_mlp": products.gated_mlp,
    "grouped_linear": products.grouped,
    "grouped_weight_grad": partial(products.grouped, only_wgrad=True),
    "moe": products.moe,
    **{f"sparse.{mode}": partial(products.sparse, mode=mode) for mode in ("dsd", "dds", "sdd", "softmax")},
    "rms_norm": tokenwise.rms_norm,
    "layer_norm": tokenwise.layer_norm,
    "rope": tokenwise.rope,
    "gated": tokenwise.gated,
    "cross_entropy": tokenwise.cross_entropy,
    "linear_cross_entropy": partial(tokenwise.output_layer, loss="cross-entropy"),
    "linear_log_probs": partial(tokenwise.output_layer, loss="log-probs"),
    "linear_distillation": partial(tokenwise.output_layer, loss="distillation"),
    "causal_conv": tokenwise.causal_conv,
    "delta_rule": partial(tokenwise.recurrence, kind="delta-rule"),
    "delta_rule-kda": partial(tokenwise.recurrence, kind="kda"),
    "linear_attention": partial(tokenwise.recurrence, kind="mamba-2"),
    **{f"nn.{name}": partial(modules.like_pytorchs, name=name) for name in ("Linear", "RMSNorm", "LayerNorm")},
    "nn.ActivatedLinear": modules.activated_linear,
    "nn.GatedMLP": modules.gated_mlp,
    "nn.MoE": modules.moe,
    "nn.SparseLinear": modules.sparse_linear,
    "nn.TransformerBlock": modules.transformer_block,
}


class Variant(NamedTuple):
    dtype: torch.dtype
    is_small: bool  # A small one goes by the wall clock.
    is_compiled: bool

    def __str__(self) -> str:
        return f"-{str(self.dtype).removeprefix('torch.')}{'-small' * self.is_small}{'-compiled' * self.is_compiled}"


TYPES = torch.bfloat16, torch.float16, torch.float32
VARIANTS = [Variant(*x) for x in itertools.product(TYPES, (False, True), (False, True))]


class Series(NamedTuple):
    """A run of drawn shapes of one kind, in bfloat16, with neither us nor the peers compiled."""

    kind: Kind
    shapes: int
    passes: Passes = "both"
    as_a100: bool = False  # Our code is then that chip's, and the peer is FlashAttention-2.


SERIES = {
    "attention": Series(attention.attention, 60),
    "linear": Series(products.linear, 40),
    "grouped": Series(products.grouped, 20),
    "few-tokens": Series(partial(products.linear, fewest=256, most=2048), 30, "forward"),
    "a100-backward": Series(attention.as_flash_attention_2, 20, "backward", as_a100=True),
}


def rows(seed: int) -> dict[str, Callable[[], Contest]]:
    return dict(itertools.chain(_of_series(seed), _of_variants(seed)))


def _of_series(seed: int) -> Iterator[tuple[str, Callable[[], Contest]]]:
    for name, series in SERIES.items():
        draw = Draw(f"{name} {seed}")
        for sizes, build in [series.kind(draw) for _ in range(series.shapes)]:
            yield f"sweep/{name}/{sizes}", partial(_in_series, build, series)


def _of_variants(seed: int) -> Iterator[tuple[str, Callable[[], Contest]]]:
    for name, kind in KINDS.items():
        draw = Draw(f"every {name} {seed}")
        for variant in VARIANTS:
            draw.is_small = variant.is_small
            sizes, build = kind(draw)
            yield f"sweep/every-{name}/{sizes}{variant}", partial(in_variant, build, variant)


def _in_series(build: Callable[[Make], Work], series: Series) -> Contest:
    work = build(make := Make())
    timed = partial(prepared, make.leaves, series.passes)
    flop = work.flop * {"forward": 1, "backward": work.backward_factor, "both": 1 + work.backward_factor}[series.passes]
    chip: dict[str, Any] = {"chip": "8.0", "backend": "ampere"} if series.as_a100 else {}
    return Contest(flop, timed(work.ours), {name: timed(x) for name, x in work.plain.items()}, rounds=6, **chip)


def in_variant(build: Callable[[Make], Work], variant: Variant, device: str = "cuda") -> Contest:
    """PyTorch's way runs both as it is and compiled, whichever ours does."""
    work = build(make := Make(variant.dtype, device))
    timed = partial(prepared, make.leaves, "both" if make.leaves else "forward")
    compiled = partial(torch.compile, dynamic=False)
    peers = {**work.plain, **{f"{name}, compiled": compiled(x) for name, x in work.plain.items()}, **work.libraries}
    return Contest(
        work.flop * (1 + work.backward_factor * bool(make.leaves)),
        timed(compiled(work.ours, fullgraph=True) if variant.is_compiled else work.ours),
        {name: timed(x) for name, x in peers.items()},
        "wall" if variant.is_small else "gpu",
        checked=work.checked and timed(work.checked),
        rounds=6,
    )


def prepared(leaves: list[Tensor], passes: Passes, call: Call) -> Prepare:
    """The backward pass finds the gradients of those `leaves` that the call uses."""

    def prepare() -> Call:
        if passes == "forward":
            return torch.no_grad()(call)
        results = call()
        outs = results if isinstance(results, tuple) else [results]
        grads = [torch.empty_like(x).copy_(torch.randn(x.shape, device=x.device)) for x in outs]  # In any layout alike.
        found = torch.autograd.grad(results, leaves, grads, retain_graph=passes == "backward", allow_unused=True)
        used = [x for x, grad in zip(leaves, found, strict=True) if grad is not None]
        if passes == "backward":
            return partial(torch.autograd.grad, results, used, grads, retain_graph=True)
        return lambda: torch.autograd.grad(call(), used, grads)

    return prepare
