"""Benchmark rows for attention.

A causal pass counts half of the square, other masks what they keep, and a backward pass 2.5 times its forward.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import Contest, Prepare, backward, both_passes, forward, peak_bytes, random
from tilewright.cli.bench.peers import SDPA, flash_attention, flex, sdpa, varlen

Attend = Callable[..., Any]
DOCUMENTS = (37, 4096, 512, 1300, 2900, 128, 777, 3000, 1634, 2000)


class Shape(NamedTuple):
    batch: int = 4
    heads: int = 16
    key_heads: int = 16
    length: int = 4096
    d: int = 128
    dv: int = 128

    def inputs(self, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        sizes = ((self.heads, self.d), (self.key_heads, self.d), (self.key_heads, self.dv))
        return [random(self.batch, heads, self.length, width, dtype=dtype) for heads, width in sizes]

    def flop(self, kept: float = 1.0) -> float:
        return 2 * self.batch * self.heads * self.length**2 * (self.d + self.dv) * kept


def contest(which: str, flop: float, inputs: list[Tensor], ours: Attend, peers: dict[str, Attend]) -> Contest:
    if which == "forward":
        return Contest(flop, forward(ours, *inputs), {name: forward(peer, *inputs) for name, peer in peers.items()})
    grad = random(*inputs[0].shape[:-1], inputs[2].shape[-1], dtype=inputs[0].dtype)
    return Contest(
        2.5 * flop, backward(ours, inputs, grad), {name: backward(peer, inputs, grad) for name, peer in peers.items()}
    )


def plain(shape: Shape, causal: bool, which: str) -> Contest:
    peers = sdpa("cuDNN", "FA2", is_causal=causal) | flash_attention(causal=causal)
    return contest(which, shape.flop(1 / (1 + causal)), shape.inputs(), partial(tw.attention, causal=causal), peers)


def real_shape(shape: Shape, causal: bool, which: str) -> Contest:
    """Times attention on a real model's shape, beside whichever kernel PyTorch chooses."""
    peer = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=shape.heads != shape.key_heads)
    ours = partial(tw.attention, causal=causal)
    return contest(which, shape.flop(1 / (1 + causal)), shape.inputs(), ours, {"SDPA": peer})


def head_64(causal: bool, deterministic: bool | None) -> Contest:
    shape = Shape(4, 32, 32, d=64, dv=64)
    ours = partial(tw.attention, causal=causal, deterministic=deterministic)
    peers = sdpa("cuDNN", is_causal=causal) | flash_attention(causal=causal)
    return contest("backward", shape.flop(1 / (1 + causal)), shape.inputs(), ours, peers)


def _document_offsets() -> Tensor:
    return torch.tensor([0, *DOCUMENTS], device="cuda").cumsum(0).int()


DOCUMENT_FLOP = sum(Shape(1, length=length).flop(0.5) for length in DOCUMENTS)


def packed(which: str, **options: Any) -> Contest:
    offsets = _document_offsets()
    longest = max(DOCUMENTS)
    inputs = [random(sum(DOCUMENTS), 16, 128) for _ in range(3)]
    return contest(
        which,
        DOCUMENT_FLOP,
        inputs,
        partial(tw.attention_varlen, cu_seqlens_q=offsets, causal=True, **options),
        varlen(offsets, longest) | flash_attention(offsets=offsets, longest=longest, causal=True),
    )


def documents(which: str) -> Contest:
    offsets = _document_offsets()
    length = sum(DOCUMENTS)
    start, end = (bounds.repeat_interleave(offsets.diff()) for bounds in (offsets[:-1], offsets[1:]))
    ours = partial(tw.attention, causal=True, key_range=(start, end))
    peers = flex(length, lambda b, h, i, j: (j <= i) & (j >= start[i]))
    return contest(which, DOCUMENT_FLOP, Shape(1, length=length).inputs(), ours, peers)


def window(which: str) -> Contest:
    shape, width = Shape(1, length=16384), 1024
    kept = width / shape.length * (1 - (width - 1) / (2 * shape.length))
    peers = flex(shape.length, lambda b, h, i, j: (j <= i) & (i - j < width)) | flash_attention(width - 1, causal=True)
    return contest(
        which, shape.flop(kept), shape.inputs(), partial(tw.attention, causal=True, window=(width - 1, 0)), peers
    )


def softcap(which: str) -> Contest:
    peers = flex(4096, None, score_mod=lambda score, b, h, i, j: 30 * torch.tanh(score / 30)) | flash_attention(
        softcap=30.0
    )
    return contest(which, Shape().flop(), Shape().inputs(), partial(tw.attention, softcap=30.0), peers)


def bias(which: str) -> Contest:
    inputs = [*Shape().inputs(), random(1, 16, 4096, 4096)]
    return contest(
        which,
        Shape().flop(),
        inputs,
        lambda q, k, v, bias: tw.attention(q, k, v, bias=bias),
        sdpa("efficient", "cuDNN") | flex(4096, None),
    )


def key_padding(which: str) -> Contest:
    lengths = torch.tensor([4096, 3900, 3500, 3000], device="cuda")
    mask = torch.arange(4096, device="cuda") < lengths.view(4, 1, 1, 1)
    flop = Shape().flop(mask.float().mean().item())
    peers = sdpa(*SDPA, attn_mask=mask) | flex(4096, lambda b, h, i, j: j < lengths[b], batch=4)
    return contest(which, flop, Shape().inputs(), partial(tw.attention, mask=mask), peers)


def dropout(which: str) -> Contest:
    return contest(
        which, Shape().flop(), Shape().inputs(), partial(tw.attention, dropout=0.1), sdpa(*SDPA, dropout_p=0.1)
    )


def float32(tile: torch.dtype | None, which: str) -> Contest:
    ours = partial(tw.attention, causal=True, precision=tw.Precision(tile=tile))
    return contest(which, Shape().flop(0.5), Shape().inputs(torch.float32), ours, sdpa("efficient", is_causal=True))


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def deterministic(shape: Shape, causal: bool) -> Contest:
    """Times our repeatable backward pass beside cuDNN's ordinary one, and the others' repeatable ones."""
    ours = partial(tw.attention, causal=causal, deterministic=True)
    peers = sdpa("cuDNN", "FA2", is_causal=causal) | flash_attention(causal=causal, deterministic=True)
    row = contest("backward", shape.flop(1 / (1 + causal)), shape.inputs(), ours, peers)

    def repeatably(prepare: Prepare) -> Prepare:
        return lambda: deterministic_algorithms()(deterministic_algorithms()(prepare)())

    row.peers["deterministic FA2"] = repeatably(row.peers.pop("FA2"))
    return row


def generation() -> Contest:
    inputs = [random(32, 32, 1, 128), random(32, 8, 8192, 128), random(32, 8, 8192, 128)]
    return contest(
        "forward", 0, inputs, tw.attention, {"SDPA": partial(F.scaled_dot_product_attention, enable_gqa=True)}
    )


def against_sdpa(
    clock: Literal["host", "wall"], q: tuple[int, ...], k: tuple[int, ...], causal: bool = False
) -> Contest:
    """Times both passes beside whichever kernel PyTorch chooses. The sizes are `[B, S, H, D]`, as a model has them."""
    inputs = [random(*shape).transpose(1, 2) for shape in (q, k, k)]
    grad = random(*q).transpose(1, 2)
    peer = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=q[2] != k[2])
    ours = both_passes(partial(tw.attention, causal=causal), inputs, grad)
    return Contest(0, ours, {"SDPA": both_passes(peer, inputs, grad)}, clock)


def new_length() -> Contest:
    """Times the host for one query on a new number of keys, as in generation.

    The peer is our own call on a length that has been seen.
    """
    q, cache = random(1, 32, 1, 128), random(1, 8, 2**15, 128)

    def on(lengths: Iterable[int]) -> Prepare:
        def prepare() -> Callable[[], Any]:
            caches = itertools.cycle([cache[:, :, :n] for n in lengths])
            return lambda: tw.attention(q, (k := next(caches)), k, causal=True)

        return prepare

    return Contest(0, on(range(256, 2**15)), {"a seen length": on([256])}, "host")


def peak_memory() -> Contest:
    def run(length: int) -> tuple[Tensor, ...]:
        inputs = [x.requires_grad_() for x in Shape(1, length=length).inputs()]
        out = tw.attention(inputs[0], inputs[1], inputs[2], causal=True)
        return torch.autograd.grad(out, inputs, torch.randn_like(out))

    peaks = {f"{n} tokens": partial(peak_bytes, partial(run, n)) for n in (16384, 131072)}
    return Contest(0, forward(run, 16384), {}, memory=dict(peaks))


COLD_START = """
import time, torch, tilewright as tw
q, k, v = (torch.randn(4, 16, 4096, 128, device="cuda").bfloat16().requires_grad_() for _ in range(3))
torch.cuda.synchronize()
start = time.perf_counter()
tw.attention(q, k, v, causal=True).backward(q.detach())
torch.cuda.synchronize()
print(f"the first call takes {time.perf_counter() - start:.1f} s with an empty compile cache")
"""


def cold_start() -> Contest:
    def first_call() -> str:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache}
            return subprocess.check_output([sys.executable, "-c", COLD_START], env=environment, text=True).strip()

    attend = partial(tw.attention, causal=True)
    return Contest(0, both_passes(attend, Shape().inputs(), Shape().inputs()[0]), {}, remark=first_call)


EIGHT = {
    f"{length}{'-causal' * causal}": (Shape(16384 // length, length=length), causal)
    for causal in (False, True)
    for length in (512, 2048, 8192, 16384)
}
REAL = {
    "28:4-heads": (Shape(3, 28, 4, 3000), True),
    "32:8-heads": (Shape(1, 32, 8, 2048), True),
    "12:2-heads": (Shape(4, 12, 2, 2048), True),
    "vit-b": (Shape(256, 12, 12, 197, 64, 64), False),
    "whisper": (Shape(16, 20, 20, 1500, 64, 64), False),
    "gpt-2": (Shape(16, 12, 12, 1024, 64, 64), True),
}
BOTH_PASSES: dict[str, Callable[[str], Contest]] = {
    **{f"plain-{name}": partial(plain, *arguments) for name, arguments in EIGHT.items()},
    "groups-512-causal": partial(plain, Shape(32, 32, 8, 512), True),
    "groups-8192-causal": partial(plain, Shape(2, 32, 8, 8192), True),
    "head-64": partial(plain, Shape(4, 32, 32, d=64, dv=64), True),
    "head-256": partial(plain, Shape(4, 8, 8, d=256, dv=256), True),
    "head-192-128": partial(plain, Shape(d=192), True),
    "packed": packed,
    "documents": documents,
    "window": window,
    "softcap": softcap,
    "bias": bias,
    "key-padding": key_padding,
    "dropout": dropout,
    "float32": partial(float32, None),
    "float32-float16-tiles": partial(float32, torch.float16),
}
ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"attention/{which}/{name}": partial(row, which)
        for which in ("forward", "backward")
        for name, row in BOTH_PASSES.items()
    },
    "attention/deterministic/4096-causal": partial(deterministic, Shape(), True),
    **{f"attention/deterministic/{name}": partial(deterministic, *arguments) for name, arguments in EIGHT.items()},
    **{
        f"attention/real/{which}/{name}": partial(real_shape, *arguments, which)
        for which in ("forward", "backward")
        for name, arguments in REAL.items()
    },
    **{
        f"attention/head-64/{order}{'-causal' * causal}": partial(head_64, causal, deterministic)
        for order, deterministic in (("any-order", False), ("repeatable", None))
        for causal in (False, True)
    },
    "attention/host-time": partial(against_sdpa, "host", (4, 2048, 12, 128), (4, 2048, 2, 128), True),
    "attention/new-length": new_length,
    "attention/wall/vit-b": partial(against_sdpa, "wall", (128, 197, 12, 64), (128, 197, 12, 64)),
    "attention/wall/dit-xl": partial(against_sdpa, "wall", (16, 1024, 16, 72), (16, 1024, 16, 72)),
    "attention/wall/cross": partial(against_sdpa, "wall", (8, 4096, 8, 40), (8, 77, 8, 40)),
    "attention/cold-start": cold_start,
    "attention/generation": generation,
    "attention/peak-memory": peak_memory,
}
