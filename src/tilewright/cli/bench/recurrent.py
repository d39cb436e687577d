"""Benchmark rows for the recurrences beside FLA and FlashQLA, and for the convolution and the gated norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.attention import DOCUMENTS
from tilewright.cli.bench.contest import OURS, Contest, both_passes, forward, random
from tilewright.cli.bench.layer import TOKENS, beside_a_copy
from tilewright.cli.bench.peers import Peer, imported

CHECKED = 1024  # The reference takes a token at a time, so only this many are compared with it.


def _peer(module: str, name: str, **options: Any) -> Peer:
    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *beta: Tensor) -> Tensor:
        if not beta:  # Its plain linear attention shares no key heads.
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        more = {"beta": beta[0], "use_qk_l2norm_in_kernel": True} if beta else {}
        return imported(module, name)(q, k, v, g=g, **more, **options)[0]

    return call


def recurrences(kind: str, sizes: tuple[int, int], **options: Any) -> tuple[Peer, dict[str, Peer]]:
    """Our function, and each library's that takes heads of these sizes."""
    ours: Peer = tw.linear_attention if kind == "mamba-2" else partial(tw.delta_rule, normalize=True)
    module = {"delta-rule": "gated_delta_rule", "kda": "kda", "mamba-2": "simple_gla"}[kind]
    peers = {"FLA": _peer(f"fla.ops.{module}", f"chunk_{module}", **options)}
    if kind == "delta-rule" and sizes == (128, 128):
        peers["FlashQLA"] = _peer("flash_qla", "chunk_gated_delta_rule", **options)
    return partial(ours, **options), peers


def recurrence(
    kind: str,
    rows: int,
    documents: tuple[int, ...],
    heads: tuple[int, int] = (16, 32),
    sizes: tuple[int, int] = (128, 128),
    only_forward: bool = False,
    chip: str | None = None,
) -> Contest:
    """The gates forget slowly, so that no contender can drop the old state."""
    tokens = rows, sum(documents)
    q, k = random(2, *tokens, heads[0], sizes[0])
    v, grad = random(2, *tokens, heads[1], sizes[1])
    log_decay = F.logsigmoid(random(*tokens, heads[1], *[sizes[0]] * (kind == "kda"), dtype=torch.float32)) / 16
    inputs = [q, k, v, log_decay, *[random(*tokens, heads[1]).sigmoid()] * (kind != "mamba-2")]
    packed: dict[str, Any] = (
        {"cu_seqlens": torch.tensor([0, *documents]).cumsum(0).int().cuda()} if len(documents) > 1 else {}
    )
    ours, peers = recurrences(kind, sizes, **packed)
    functions = {OURS: ours} | ({"FLA": peers["FLA"]} if chip else peers)  # FlashQLA has no code for older chips.
    passes = {
        who: forward(f, *inputs) if only_forward else both_passes(f, inputs, grad) for who, f in functions.items()
    }
    checked = both_passes(recurrences(kind, sizes)[0], [x[:1, :CHECKED] for x in inputs], grad[:1, :CHECKED])
    return Contest(0, passes.pop(OURS), passes, checked=checked, chip=chip, rounds=6)


def convolution(which: str) -> Contest:
    return beside_a_copy(
        partial(tw.causal_conv, activation="silu"), [random(4, TOKENS // 4, 8192), random(8192, 4)], which
    )


def gated_norm(which: str) -> Contest:
    inputs = [*random(2, 32 * TOKENS, 128), random(128)]
    return beside_a_copy(lambda x, gate, weight: tw.rms_norm(x, weight, gate=gate), inputs, which)


SHAPES = {"8x4096": (8, (4096,)), "1x32768": (1, (32768,)), "1x8192": (1, (8192,)), "packed": (1, DOCUMENTS)}
ROWS: dict[str, Callable[[], Contest]] = {
    **{f"recurrent/delta-rule/{name}": partial(recurrence, "delta-rule", *x) for name, x in SHAPES.items()},
    "recurrent/delta-rule/forward": partial(recurrence, "delta-rule", 8, (4096,), only_forward=True),
    "recurrent/delta-rule/96x192": partial(recurrence, "delta-rule", 8, (4096,), (30, 30), (96, 192)),
    "recurrent/delta-rule/a100": partial(recurrence, "delta-rule", 8, (4096,), chip="8.0"),
    "recurrent/kda/8x4096": partial(recurrence, "kda", 8, (4096,), (32, 32)),
    "recurrent/mamba-2/8x4096": partial(recurrence, "mamba-2", 8, (4096,), (8, 128), (128, 64)),
    **{f"stream/convolution/{x}": partial(convolution, x) for x in ("forward", "backward")},
    **{f"stream/gated-norm/{x}": partial(gated_norm, x) for x in ("forward", "backward")},
}
