"""A small call of every operation, for the tests that apply to them all."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tests.support import DEVICE, gradients, offsets_of, randn
from tilewright.core.backends import forced_backend
from tilewright.runtime.target import target_of

LAYOUT = tw.BlockLayout(torch.ones(2, 2).tril(), 64).to(DEVICE)
assert LAYOUT.nnz == 3

# name: (function, its inputs for a length n, with the floating-point ones first)
CALLS = {
    "attention": (
        lambda q, k, v: tw.attention(q, k, v.transpose(1, 2), causal=True),
        lambda n, make: (make(2, 4, n, 64), make(2, 2, n, 64), make(2, n, 2, 64)),
    ),
    "attention-options": (
        lambda q, k, bias, sinks, mask: tw.attention(
            q, k, k, bias=bias, sinks=sinks, mask=mask, window=(9, 3), softcap=5.0
        ),
        lambda n, make: (make(2, 2, n, 64), make(2, 2, n, 64), make(1, 2, n, n), make(2), randn(2, 1, 1, n) > -1),
    ),
    "varlen": (
        lambda q, k, v, offsets: tw.attention_varlen(q, k, v, offsets, causal=True),
        lambda n, make: (make(n, 2, 64), make(n, 2, 64), make(n, 2, 64), offsets_of(5, 0, n - 7)),
    ),
    "attention-functions": (
        lambda q, k, table: tw.attention(
            q, k, k, score_mod=lambda s, b, h, i, j: s * table[h, j % 4], mask_mod=lambda b, h, i, j: j <= i
        ),
        lambda n, make: (make(2, 2, n, 64), make(2, 2, n, 64), make(2, 4).detach()),
    ),
    "indexed": (
        partial(tw.attention_indexed, deterministic=True),
        lambda n, make: (
            make(2, 16, n, 64),
            make(2, 1, n, 64),
            make(2, 1, n, 64),
            torch.rand(2, n, n, device=DEVICE).topk(5).indices,
        ),
    ),
    "delta-rule": (
        lambda q, k, v, gates: tw.delta_rule(q, k, v, -gates[0].sigmoid(), gates[1].sigmoid(), normalize=True),
        lambda n, make: (make(2, n, 1, 16), make(2, n, 1, 16), make(2, n, 2, 8), make(2, 2, n, 2)),
    ),
    "conv": (
        lambda x, weight, bias, offsets: tw.causal_conv(x, weight, bias, activation="silu", cu_seqlens=offsets),
        lambda n, make: (make(1, n, 8), make(8, 2), make(8), offsets_of(5, 0, n - 7)),
    ),
    "gated-norm": (
        lambda x, weight, gate: tw.rms_norm(x, weight, gate=gate),
        lambda n, make: (make(2, n, 24), make(24), make(2, n, 24)),
    ),
    "matmul": (tw.matmul, lambda n, make: (make(3, n, 16), make(1, 16, 24))),
    "linear": (partial(tw.linear, activation="swiglu"), lambda n, make: (make(2, n, 16), make(48, 16), make(48))),
    "grouped": (
        lambda x, weight, bias, offsets, **more: tw.grouped_linear(x, weight, offsets, bias, activation="gelu", **more),
        lambda n, make: (make(n, 16), make(3, 24, 16), make(3, 24), offsets_of(5, 0, n - 7)),
    ),
    "weight-grad": (
        partial(tw.grouped_weight_grad, out_dtype=torch.bfloat16),
        lambda n, make: (make(n, 16), make(n, 24), offsets_of(5, 0, n - 7)),
    ),
    "moe": (
        lambda x, weights, up, down, ids, **more: tw.moe(x, ids, weights, up, down, **more),
        lambda n, make: (
            make(n, 16),
            make(n, 2),
            make(3, 48, 16),
            make(3, 16, 24),
            torch.randint(3, (n, 2), device=DEVICE),
        ),
    ),
    "moe-callable": (
        lambda x, weights, up, down, ids: tw.moe(x, ids, weights, up, down, activation=torch.relu),
        lambda n, make: (
            make(n, 16),
            make(n, 2),
            make(3, 24, 16),
            make(3, 16, 24),
            torch.randint(3, (n, 2), device=DEVICE),
        ),
    ),
    "gated": (tw.gated, lambda n, make: (make(2, n, 24), make(2, n, 24))),
    "lora": (
        lambda x, weight, a, b: tw.linear(x, weight, activation="silu", lora=tw.LoRA(a, b, 0.5)),
        lambda n, make: (make(2, n, 16), make(24, 16), make(4, 16), make(24, 4)),
    ),
    "gated-mlp": (tw.gated_mlp, lambda n, make: (make(2, n, 16), make(24, 16), make(24, 16), make(16, 24))),
    "rms-norm": (tw.rms_norm, lambda n, make: (make(2, n, 24), make(24))),
    "rms-norm-residual": (
        lambda x, weight, residual: torch.stack(tw.rms_norm(x, weight, residual=residual, offset=1.0)),
        lambda n, make: (make(n, 24), make(24), make(n, 24)),
    ),
    "layer-norm": (tw.layer_norm, lambda n, make: (make(2, n, 24), make(24), make(24))),
    "rope": (
        lambda q, k, norm, cos, sin: torch.cat(tw.rope(q.transpose(1, 2), k, cos, sin, q_norm=norm), 1),
        lambda n, make: (make(2, n, 3, 24), make(2, 2, n, 24), make(24), *make(2, n, 8).detach()),
    ),
    "cross-entropy": (
        partial(tw.cross_entropy, reduction="none", label_smoothing=0.1),
        lambda n, make: (make(2, n, 24), torch.randint(24, (2, n), device=DEVICE)),
    ),
    "linear-cross-entropy": (
        lambda x, weight, bias, target: tw.linear_cross_entropy(x, weight, target, bias=bias)[None],
        lambda n, make: (make(2, n, 16), make(24, 16), make(24), torch.randint(24, (2, n), device=DEVICE)),
    ),
    "log-probs": (
        lambda x, weight, target: torch.stack(tw.linear_log_probs(x, weight, target, scale=0.25)[:3]),
        lambda n, make: (make(n, 16), make(24, 16), torch.randint(24, (n,), device=DEVICE)),
    ),
    "distillation": (
        lambda x, weight, *teacher: tw.linear_distillation(x, weight, *teacher, beta=0.5)[None],
        lambda n, make: (make(n // 4, 16), make(24, 16), make(n // 4, 8).detach(), make(24, 8).detach()),
    ),
    "sdd": (lambda a, b: tw.sparse.sdd(a, b, LAYOUT), lambda n, make: (make(2, 1, 128, n), make(2, 1, n, 128))),
    "softmax-dsd": (
        lambda values, b, bias: tw.sparse.dsd(
            tw.sparse.softmax(values, LAYOUT, scale=0.5, bias=bias, causal=True), LAYOUT, b
        ),
        lambda n, make: (make(2, 3, 64, 64), make(2, 1, 128, n), make(128, 128)),
    ),
    "attention-layout": (
        lambda q, k, v: tw.attention(q, k, v, layout=LAYOUT),
        lambda n, make: (make(1, 2, 128, n), make(1, 2, 128, n), make(1, 2, 128, n)),
    ),
}
QUANTIZED = {
    f"fp8-{name}": (partial(CALLS[name][0], fp8=True), CALLS[name][1])
    for name in ("linear", "grouped", "moe", "gated-mlp")
}
CALLS |= QUANTIZED
LOSSES = ("cross-entropy", "linear-cross-entropy", "log-probs", "distillation")  # their results are float32
WITHOUT_PRODUCTS = (
    "gated",
    "rms-norm",
    "rms-norm-residual",
    "layer-norm",
    "rope",
    "conv",
    "gated-norm",
)  # autocast leaves them alone
every_operation = pytest.mark.parametrize("name", CALLS)


def call_of(name, n=24, dtype=torch.bfloat16):
    if name in QUANTIZED and (forced_backend() == "ampere" or (DEVICE.type == "cuda" and target_of(DEVICE).arch < 89)):
        pytest.skip("no FP8 here")
    function, inputs = CALLS[name]
    return function, inputs(n, partial(randn, dtype=dtype, grad=True))


def both_passes(function, inputs):
    out = function(*inputs)
    return out.detach(), *gradients(out, *[x for x in inputs if x.requires_grad])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "tilewright":
            self.calls.append((operation, args))
        return operation(*args, **kwargs or {})


def assert_fakes_are_true(calls):
    for operation, args in calls:
        on_meta = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), args
        )
        with torch.no_grad():
            real, fake = (torch.utils._pytree.tree_leaves(operation(*given)) for given in (args, on_meta))
        assert [(x.shape, x.stride(), x.dtype) for x in real] == [(x.shape, x.stride(), x.dtype) for x in fake], (
            operation
        )
