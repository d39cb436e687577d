"""Benchmark rows for generation: one query on many keys, products of a few rows, and `generate`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench import models
from tilewright.cli.bench.contest import Contest, Prepare, forward, random
from tilewright.cli.bench.peers import flash_attention, sdpa
from tilewright.cli.bench.training import Job, Shape, Training, built

NEW_TOKENS = 64


def one_query(batch: int, keys: int, page: int = 0) -> Contest:
    """The peers always have the whole cache. Ours is in shuffled pages, if they have a size."""
    q, k, v = random(batch, 32, 1, 128), random(batch, 8, keys, 128), random(batch, 8, keys, 128)
    peers = {name: forward(peer, q, k, v) for name, peer in (sdpa("cuDNN", "FA2") | flash_attention()).items()}
    if not page:
        return Contest(0, forward(tw.attention, q, k, v), peers)
    count = batch * keys // page
    table = torch.randperm(count, device="cuda").view(batch, -1)
    lengths = torch.full((batch,), keys, device="cuda")
    return Contest(0, forward(tw.attention_paged, q[:, :, 0], *random(2, count, page, 8, 128), table, lengths), peers)


def few_rows(rows: int) -> Contest:
    """Two weights take turns, so that neither stays in L2."""
    x = random(rows, 14336)
    weights = random(2, 4096, 14336).unbind()

    def alternating(linear: Callable[[Tensor, Tensor], Tensor]) -> Prepare:
        return lambda: partial(lambda turns: linear(x, next(turns)), itertools.cycle(weights))

    return Contest(0, alternating(tw.linear), {"cuBLAS": alternating(F.linear)})


def generate(shape: Shape, layers: int, prompt: int) -> Contest:
    """Times `generate` on 8 prompts. The time is that of the whole call."""
    setup = Training(job := Job(shape, 1, (prompt,)), built(job, layers))
    tokens = setup.tokens.expand(8, -1)
    given = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "use_cache": True, "pad_token_id": 0}

    def by(model: Any) -> Prepare:
        return forward(model.eval().generate, tokens, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **given)

    peers = {"sdpa": by(setup.twin())}
    return Contest(0, by(tw.hf.enable(setup.twin())), peers, "wall", checked=lambda: setup.first_layer, rounds=4)


CACHES = ((1, 32768), (4, 32768), (32, 8192))
ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"decode/{f'pages-of-{page}' if page else 'whole'}/{batch}x{keys}": partial(one_query, batch, keys, page)
        for page in (0, 16, 256)
        for batch, keys in CACHES
    },
    **{f"decode/linear/{rows}": partial(few_rows, rows) for rows in (1, 16)},
    **{f"generate/{prompt}": partial(generate, models.LLAMA_3_8B, 8, prompt) for prompt in (512, 16384)},
    "generate/qwen3-0.6b": partial(generate, models.QWEN3_SMALL, 28, 512),
}
