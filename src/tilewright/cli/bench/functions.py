"""Benchmark rows for attention that users write, keys chosen for each query, and `SparseLinear`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import Contest, backward, forward, random
from tilewright.cli.bench.peers import flex

B, H, S, D = 4, 16, 4096, 128
Function = Callable[..., Any]


def variant(name: str) -> tuple[Function | None, Function | None, dict[str, Any] | None]:
    """Returns this variant's `score_mod` and `mask_mod`, and our built-in option if there is one."""
    slopes = torch.exp2(-8 * torch.arange(1, H + 1, device="cuda") / H)
    ids = torch.bucketize(torch.arange(S, device="cuda"), torch.tensor([300, 1500, 1700, 3000], device="cuda"))
    variants: dict[str, Any] = {
        "softcap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), None, {"softcap": 30.0}),
        "alibi": (lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(), None, {"alibi_slopes": slopes}),
        "causal": (None, lambda b, h, i, j: j <= i, {"causal": True}),
        "window": (None, lambda b, h, i, j: (j <= i) & (i - j <= 1024), {"window": (1024, 0)}),
        "prefix-lm": (None, lambda b, h, i, j: (j <= i) | (j < 1000), None),
        "document-ids": (None, lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), None),
        "neighbourhood": (
            None,
            lambda b, h, i, j: ((i // 64 - j // 64).abs() <= 6) & ((i % 64 - j % 64).abs() <= 6),
            None,
        ),
    }
    return variants[name]


def _pass(which: str, flop: float, layers: dict[str, Function], inputs: list[Tensor], grad: Tensor) -> Contest:
    ours, *peers = (forward(f, *inputs) if which == "forward" else backward(f, inputs, grad) for f in layers.values())
    return Contest(flop, ours, dict(zip(list(layers)[1:], peers, strict=True)))


def written(name: str, which: str) -> Contest:
    score_mod, mask_mod, built_in = variant(name)
    layout = None if mask_mod is None else tw.BlockLayout.from_mask_mod(mask_mod, S, S, device="cuda")
    layers: dict[str, Function] = {"ours": partial(tw.attention, score_mod=score_mod, mask_mod=mask_mod, layout=layout)}
    layers |= flex(S, mask_mod, score_mod=score_mod) | (
        {"built-in": partial(tw.attention, **built_in)} if built_in else {}
    )
    return _pass(which, 0, layers, list(random(3, B, H, S, D)), random(B, H, S, D))


def host_time(name: str) -> Contest:
    score_mod = variant(name)[0]
    inputs = random(3, 1, H, 256, D)
    peers = {who: forward(function, *inputs) for who, function in flex(256, None, score_mod=score_mod).items()}
    return Contest(0, forward(partial(tw.attention, score_mod=score_mod), *inputs), peers, "host")


def learned_table() -> Contest:
    """T5's: 32 buckets, which grow with the distance up to 128."""
    from torch.nn.attention.flex_attention import flex_attention

    distances = torch.arange(-128, 129, device="cuda")
    far = (8 + 2 * (distances.abs().clamp(min=8) / 8).log2()).long().clamp(max=15)
    buckets = torch.where(distances.abs() < 8, distances.abs(), far) + 16 * (distances > 0)

    def attend(function: Function, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Any:
        by_distance = table[:, buckets]
        return function(q, k, v, score_mod=lambda s, b, h, i, j: s + by_distance[h, (j - i).clamp(-128, 128) + 128])

    fitting: Any = {"num_stages": 2}  # with its default, the backward kernel exceeds the shared memory
    layers = {
        "ours": partial(attend, tw.attention),
        "Flex": partial(attend, partial(torch.compile(flex_attention, dynamic=False), kernel_options=fitting)),
    }
    return _pass(
        "backward", 0, dict(layers), [*random(3, B, H, S, D), random(H, 32, dtype=torch.float32)], random(B, H, S, D)
    )


def chosen(*lanes: int, queries: int, block: int, count: int) -> Tensor:
    """Picks blocks for each query at random, among those up to its own, or among the first `count`."""
    scores = torch.rand(*lanes, queries, queries // block, device="cuda")
    last = (torch.arange(queries, device="cuda")[:, None] // block).clamp(min=count - 1)
    return scores.masked_fill_(torch.arange(queries // block, device="cuda") > last, -1).topk(count).indices.int()


def latent(which: str) -> Contest:
    indices = chosen(1, queries=8192, block=1, count=2048)
    q = random(1, 8192, 64, 576).transpose(1, 2)
    flop = 2 * 8192 * 64 * 2048 * (576 + 512 if which == "forward" else 3 * 576 + 2 * 512)
    layers = {"ours": lambda q, k: tw.attention_indexed(q, k, k[..., :512], indices)}
    return _pass(which, flop, layers, [q, random(1, 1, 8192, 576)], random(1, 8192, 64, 512).transpose(1, 2))


def blocks(which: str) -> Contest:
    indices = chosen(1, 4, queries=32768, block=64, count=16)
    q, grad = random(2, 1, 32768, 64, D).transpose(2, 3)
    layers: dict[str, Function] = {"ours": partial(tw.attention_indexed, indices=indices, block=64, causal=True)}
    return _pass(
        which, 0, layers | {"dense": partial(tw.attention, causal=True)}, [q, *random(2, 1, 4, 32768, D)], grad
    )


def sparse_linear(which: str) -> Contest:
    dense = torch.nn.Linear(4096, 14336, bias=False, device="cuda", dtype=torch.bfloat16)
    x = random(16384, 4096).requires_grad_()
    grad = random(16384, 14336)

    def prepared(layer: torch.nn.Module) -> Callable[[], Any]:
        if which == "forward":
            return partial(layer, x)
        return partial(torch.autograd.grad, layer(x), [x, *layer.parameters()], grad, retain_graph=True)

    return Contest(
        0, partial(prepared, tw.nn.SparseLinear.from_dense(dense, 128, 0.2)), {"cuBLAS": partial(prepared, dense)}
    )


NAMES = ("softcap", "alibi", "causal", "window", "prefix-lm", "document-ids", "neighbourhood")
PASSES = ("forward", "backward")
ROWS: dict[str, Callable[[], Contest]] = {
    **{f"functions/{which}/{name}": partial(written, name, which) for which in PASSES for name in NAMES},
    **{f"functions/host-time/{name}": partial(host_time, name) for name in ("softcap", "alibi")},
    "functions/backward/t5": learned_table,
    **{f"indexed/{which}/{row.__name__}": partial(row, which) for row in (latent, blocks) for which in PASSES},
    **{f"sparse-linear/{which}": partial(sparse_linear, which) for which in PASSES},
}
