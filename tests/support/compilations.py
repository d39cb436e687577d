"""What is compiled for each chip, on a machine that need not have it.

python -m tests.support.compilations 90 hopper [PATTERN]
"""

import gc
import json
import re
import sys
from functools import partial

import torch

import tilewright as tw
from tests.support.absent_gpu import absent_gpu, report
from tilewright.ops.block.api import block
from tilewright.ops.block.problem import Adapter, Attending, Branch, Design, Heads, Interleaved, Layer, Norm, Recurrence
from tilewright.ops.gemm import candidates
from tilewright.ops.gemm.problem import Storage
from tilewright.runtime import target


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def both_passes(out):
    out.backward(torch.empty_like(out))


def attention(d=128, dv=None, heads=(2, 2), length=2048, queries=None, dtype=torch.bfloat16, **options):
    shapes = (heads[0], queries or length, d), (heads[1], length, d), (heads[1], length, dv or d)
    both_passes(tw.attention(*(empty(1, *shape, dtype=dtype) for shape in shapes), **options))


def packed():
    both_passes(
        tw.attention_varlen(*(empty(4096, 2, 128) for _ in range(3)), torch.tensor([0, 100, 4096]), causal=True)
    )


def paged():
    pages, table = empty(4, 16, 2, 128), torch.zeros(2, 100, dtype=torch.int32)
    tw.attention_paged(empty(9, 8, 128), pages, pages, table, torch.tensor([1, 8]), torch.tensor([0, 1, 9]))


def functions(_):
    table = empty(2, 129)
    attention(
        score_mod=lambda s, b, h, i, j: s.tanh() + table[h, (i - j).clamp(-64, 64)], mask_mod=lambda b, h, i, j: j <= i
    )


def indexed(heads, d, dv, block):
    k = empty(1, 1, 512, d)
    v = k[..., :dv] if dv < d else empty(1, 1, 512, dv)
    both_passes(tw.attention_indexed(empty(1, heads, 64, d), k, v, torch.arange(8).expand(1, 64, 8), block=block))


def whole_block(backend, fp8=False):
    """Qwen3-0.6B's, on a short batch."""
    layer = tw.nn.TransformerBlock(1024, 16, 3072, key_heads=8, head_size=128, head_norms=True, fp8=fp8)
    both_passes(layer.bfloat16()(empty(1, 1700, 1024), *empty(2, 1700, 64).detach()))


def encoder_block(backend):
    """With float32 weights, LayerNorms, biases and dropout."""
    layer = tw.nn.TransformerBlock(768, 12, 3072, activation="gelu", norm="layer", bias=True, causal=False, dropout=0.1)
    both_passes(layer(empty(8, 512, 768)))


def adapted_block(backend, dropout=0.0, fp8=False, stored=False):
    """Llama-3.2-1B's with LoRA, in two ranks, and perhaps with each kind of stored weight."""
    layer = (
        tw.nn.TransformerBlock(2048, 32, 8192, key_heads=8)
        .bfloat16()
        .requires_grad_(False)
        ._layer(x := empty(2, 4096, 2048))
    )
    tensors = dict(zip(layer.names, layer.tensors, strict=True))
    for name, rank in (("qkv", 64), ("project", 16), ("mlp.up", 16), ("mlp.down", 16)):
        rows, columns = tensors[f"{name}.weight"].shape
        tensors |= {f"{name}.lora_a": torch.empty(rank, columns), f"{name}.lora_b": torch.empty(rows, rank)}
    design = layer.design._replace(adapters=tuple(Adapter(name, 0.5, dropout) for name in layer.design.layers))
    if stored:
        tensors |= {"qkv.weight": torch.empty(3072, 2048, dtype=torch.uint8), "qkv.scales": torch.empty(24, 16)}
        tensors |= {f"project.{name}": torch.empty(2**16, dtype=torch.uint8) for name in ("weight", "scales")}
        tensors |= {
            f"project.{name}": torch.empty(256) for name in ("table", "scale_table", "scale_scales", "scale_offset")
        }
        four_bit = Storage("four_bit", (2048, 2048), (64, 256), torch.bfloat16)
        design = design._replace(
            stored=(("qkv", Storage("scaled_fp8", (3072, 2048), (128, 128))), ("project", four_bit))
        )
    trained = tuple(y.requires_grad_("lora" in name) for name, y in tensors.items())
    both_passes(block(x, Layer(design, tuple(tensors), trained, x.dtype, fp8), None, Attending()))


def recurrent_block(backend, interleaved=False):
    """Qwen3.5-0.8B's first half, with LoRA, and perhaps with its projections laid out as Qwen3-Next's."""
    rows = {"qkvz": 8192, "ba": 32} if interleaved else {"qkv": 6144, "gate": 2048, "a": 16, "b": 16}
    rows["out"] = 1024
    tensors = {f"{name}.weight": empty(n, 2048 if name == "out" else 1024).detach() for name, n in rows.items()}
    for name, n in rows.items():
        tensors |= {f"{name}.lora_a": empty(16, tensors[f"{name}.weight"].shape[1]), f"{name}.lora_b": empty(n, 16)}
    own = Recurrence("conv", "a", "b", "log_rate", "rate_bias", 1.0, Norm("norm", 1e-6), "silu")
    tensors |= dict(zip(own.tensors, (empty(6144, 1, 4), empty(16), empty(16), empty(128)), strict=True))
    q, k, v, gate = (
        Heads(name, 16, start, 128) for name, start in (("qkv", 0), ("qkv", 2048), ("qkv", 4096), ("gate", 0))
    )
    if interleaved:
        wholes = Interleaved("qkvz", (128,) * 4), Interleaved("ba", (1, 1))
        own = own._replace(beta="ba[0]", forgetting="ba[1]", interleaved=wholes)
        q, k, v, gate = (Heads(name, 16, 0, 128) for name in wholes[0].names)
    adapters, branch = tuple(Adapter(name, 0.5) for name in rows), Branch("out", Norm("before", 1e-6))
    design = Design(128, q, k, v, branch, gate=gate, adapters=adapters, recurrence=own)
    both_passes(
        block(
            empty(2, 4096, 1024),
            Layer(design, tuple(tensors), tuple(tensors.values()), torch.bfloat16),
            None,
            Attending(),
        )
    )


def adapted_experts(backend, dropout=0.0, fp8=False):
    weights = empty(8, 1536, 1024).detach(), empty(8, 1024, 768).detach()
    lora = [tw.LoRA(empty(8, 16, x.shape[2]), empty(8, x.shape[1], 16), 0.5, dropout) for x in weights]
    both_passes(tw.moe(empty(8192, 1024), torch.randint(8, (8192, 4)), empty(8192, 4), *weights, fp8=fp8, lora=lora))


def every_tile_shape(backend, dtype):
    a = torch.empty(512, 512, dtype=dtype)
    loop = candidates.main_loop(backend)
    for tiling in candidates.legal(loop, target.target_of(a.device), dtype):
        candidates.bind(loop, tiling, a, a.T)()


def linear(_):
    both_passes(tw.linear(empty(16384, 768), empty(3072, 768, dtype=torch.float32), empty(3072), activation="swiglu"))


def moe(_):
    ids = torch.randint(8, (8192, 4))
    both_passes(
        tw.moe(
            empty(8192, 1024), ids, empty(8192, 4), empty(8, 1536, 1024), empty(8, 1024, 768), down_bias=empty(8, 1024)
        )
    )


def steps(_):
    x, out = empty(256, 8192), torch.empty(256, 256)
    both_passes(tw.linear(empty(4096, 1024), empty(4096, 1024), residual=empty(4096, 4096)))
    with torch.no_grad():
        tw.matmul(x, x.T, out=out, accumulate=True)


def mlp(_):
    both_passes(tw.gated_mlp(empty(16384, 1024), empty(3072, 1024), empty(3072, 1024), empty(1024, 3072)))
    both_passes(tw.gated(empty(4096, 3072), empty(4096, 3072)))


def fp8(_):
    both_passes(tw.linear(empty(16384, 1024), empty(4096, 1024, dtype=torch.float32), fp8=True))
    both_passes(tw.gated_mlp(empty(16384, 1024), empty(3072, 1024), empty(3072, 1024), empty(1024, 3072), fp8=True))
    routing = torch.randint(8, (8192, 4)), empty(8192, 4)
    both_passes(tw.moe(empty(8192, 1024), *routing, empty(8, 1536, 1024), empty(8, 1024, 768), fp8=True))


def rows(_):
    both_passes(sum(tw.rms_norm(empty(4096, 4096), empty(4096), residual=empty(4096, 4096))))
    q, angles = empty(2, 512, 8, 128).transpose(1, 2), empty(512, 64)
    both_passes(sum(tw.rope(q, q, angles, angles, q_norm=empty(128))))
    both_passes(tw.cross_entropy(empty(64, 32000), torch.zeros(64, dtype=torch.int64)))


def loss(function, **options):
    found = function(empty(8192, 1024), empty(50257, 1024), torch.zeros(8192, dtype=torch.int64), **options)
    both_passes(sum(found[:3]) if isinstance(found, tuple) else found)


def distillation(_):
    both_passes(
        tw.linear_distillation(empty(1024, 1024), empty(50257, 1024), empty(1024, 2048), empty(50257, 2048), beta=0.5)
    )


def recurrence(key=128, value=128, heads=(2, 4), kda=False, delta=True, packed=False, dtype=torch.bfloat16):
    q, v = empty(1, 2048, heads[0], key, dtype=dtype), empty(1, 2048, heads[1], value, dtype=dtype)
    log_decay = empty(1, 2048, heads[1], *[key] * kda, dtype=torch.float32)
    more = {"cu_seqlens": torch.tensor([0, 100, 2048])} if packed else {}
    if delta:
        return both_passes(tw.delta_rule(q, q, v, log_decay, empty(1, 2048, heads[1]), normalize=True, **more))
    both_passes(tw.linear_attention(q, q, v, log_decay, **more))


def around_a_recurrence(_):
    both_passes(tw.rms_norm(empty(65536, 128), empty(128), gate=empty(65536, 128)))
    both_passes(tw.causal_conv(empty(2, 2048, 6144), empty(6144, 4), activation="silu"))
    more = {"cu_seqlens": torch.tensor([0, 100, 2048]), "initial_state": empty(2, 7, 512), "return_state": True}
    both_passes(sum(x.sum() for x in tw.causal_conv(empty(1, 2048, 512), empty(512, 8), empty(512), **more)))


def sparse(block):
    layout = tw.sparse.patterns.bigbird(32 * block, block, random=0)
    q = empty(1, 1, 32 * block, 128)
    both_passes(tw.sparse.dsd(tw.sparse.softmax(tw.sparse.sdd(q, q.mT, layout), layout, causal=True), layout, q))
    both_passes(tw.attention(q, q, q, layout=layout))


BOUNDS = torch.zeros(2048, dtype=torch.int32)
WORK = {
    "tile-shapes": partial(every_tile_shape, dtype=torch.bfloat16),
    "linear": linear,
    "steps": steps,
    "moe": moe,
    "mlp": mlp,
    "rows": rows,
    "block": whole_block,
    "encoder-block": encoder_block,
    "lora-block": partial(adapted_block, stored=True),
    "lora-moe": adapted_experts,
    "loss": lambda _: loss(tw.linear_cross_entropy),
    "log-probs": lambda _: loss(tw.linear_log_probs),
    "attention-64": lambda _: attention(64, causal=True),
    "attention-128": lambda _: attention(causal=True),
    "attention-256": lambda _: attention(256, causal=True),
    "attention-functions": functions,
    "indexed-blocks": lambda _: indexed(16, 128, 128, 64),
    "attention-options": lambda _: attention(
        length=1024,
        softcap=5.0,
        dropout=0.1,
        bias=empty(1, 2, 1024, 1024),
        mask=torch.ones(1, 1, 1, 1024, dtype=torch.bool),
    ),
}
ONLY = {
    "hopper": {
        "indexed-latent": lambda _: indexed(64, 576, 512, 1),
        "fp8": fp8,
        "lora-dropout-block": partial(adapted_block, dropout=0.1),
        "fp8-lora-block": partial(adapted_block, fp8=True),
        "fp8-lora-moe": partial(adapted_experts, dropout=0.1, fp8=True),
        "fp8-block": partial(whole_block, fp8=True),
        "attention-80": lambda _: attention(80, causal=True),
        "attention-192": lambda _: attention(192, 128, causal=True),
        "attention-short-groups": lambda _: attention(heads=(4, 1), length=512, causal=True),
        "attention-generation": lambda _: attention(heads=(4, 1), queries=1, deterministic=True),
        "attention-ranges": lambda _: attention(key_range=(BOUNDS, BOUNDS), sinks=empty(2), window=(900, 0)),
        "attention-ordered": lambda _: attention(causal=True, deterministic=True),
        "attention-64-any-order": lambda _: attention(64, causal=True, deterministic=False),
        "attention-brief": lambda _: attention(64, length=197),
        "attention-bias": lambda _: attention(bias=empty(1, 2, 2048, 2048)),
        "attention-paged": lambda _: paged(),
        "attention-mask-bits": lambda _: attention(mask_mod=lambda b, h, i, j: BOUNDS[i] == BOUNDS[j]),
        "attention-self-bias": lambda _: attention(self_bias=1.0, causal=True),
        "loss-options": lambda _: loss(tw.linear_cross_entropy, bias=empty(50257), softcap=30.0, scale=0.5),
        "log-probs-scales": lambda _: loss(tw.linear_log_probs, scale=empty(8192)),
        "distillation": distillation,
        "recurrence": lambda _: recurrence(packed=True),
        "recurrence-mamba": lambda _: recurrence(128, 64, (1, 128), delta=False),
        "recurrence-narrow": lambda _: recurrence(64, 192, (3, 3), dtype=torch.float16),
        "recurrent-block": recurrent_block,
        "recurrent-block-interleaved": lambda backend: recurrent_block(backend, interleaved=True),
        "sparse-64": lambda _: sparse(64),
        "attention-packed": lambda _: packed(),
    },
    "ampere": {
        "sparse-64": lambda _: sparse(64),
        "attention-any-order": lambda _: attention(causal=True, deterministic=False),
        "attention-groups": lambda _: attention(heads=(64, 16), causal=True),
        "attention-generation": lambda _: attention(heads=(4, 1), queries=1),
        "attention-bias": lambda _: attention(bias=empty(1, 2, 2048, 2048), deterministic=False),
        "attention-packed": lambda _: packed(),
        "attention-paged": lambda _: paged(),
        "attention-layout": lambda _: attention(layout=tw.sparse.patterns.bigbird(2048, 16, random=0)),
    },
    "portable": {
        "fp8": fp8,
        "fp8-lora-moe": partial(adapted_experts, fp8=True),
        "tile-shapes-float32": partial(every_tile_shape, dtype=torch.float32),
        "tile-shapes-float64": partial(every_tile_shape, dtype=torch.float64),
        "recurrence": lambda _: recurrence(packed=True),
        "recurrence-kda": lambda _: recurrence(kda=True),
        "recurrence-mamba": lambda _: recurrence(128, 64, (1, 128), delta=False),
        "recurrence-widest": lambda _: recurrence(256, 256),
        "recurrence-float32": lambda _: recurrence(dtype=torch.float32),
        "around-a-recurrence": around_a_recurrence,
        "sparse-16": lambda _: sparse(16),
        "attention-512": lambda _: attention(512),
        "attention-float32": lambda _: attention(dtype=torch.float32, causal=True),
        "attention-float64": lambda _: attention(64, dtype=torch.float64),
    },
}

if __name__ == "__main__":
    arch, backend, pattern = int(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])
    reports = {}
    gc.freeze()
    for name, work in (WORK | ONLY[backend]).items():
        if not re.match(pattern, name) or (name.startswith("fp8") and arch < 89):
            continue
        with absent_gpu(arch) as kernels, tw.backend(backend):
            work(backend)
        reports[name] = [report(kernel)._asdict() for kernel in kernels]
    print(json.dumps(reports))
    gc.unfreeze()
