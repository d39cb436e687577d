"""The sweep's kinds of attention."""

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.peers import flash_attention, varlen
from tilewright.cli.bench.peers import sdpa as forced_sdpa
from tilewright.cli.bench.sweep.products import kept_blocks
from tilewright.cli.bench.sweep.work import Draw, Drawn, Make, Work

HEADS = [(8, 8), (12, 12), (16, 16), (20, 20), (24, 24), (32, 32), (40, 40), (9, 3), (12, 2), (14, 2), (16, 8)]
HEADS += [(24, 8), (28, 4), (32, 8), (32, 4), (40, 8), (64, 8), (8, 1), (8, 4)]
HEAD_SIZES = (32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 128, 256)
BACKWARD = 2.5


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def attention(draw: Draw) -> Drawn:
    heads, key_heads = draw.choice(HEADS)
    d = draw.size(HEAD_SIZES)
    kind = draw.choice(["causal"] * 5 + ["full"] * 3 + ["window", "cross"])
    queries = draw.tokens(128, 8192)
    batch = max(draw.tokens() // queries, 1)
    keys = draw.between(64, 1500) if kind == "cross" else queries
    width = min(draw.size((128, 512, 1024, 4096)), keys) if kind == "window" else keys

    def build(make: Make) -> Work:
        q = make.heads(batch, queries, heads, d)
        k, v = (make.heads(batch, keys, key_heads, d) for _ in range(2))
        ours: dict[str, Any] = {"causal": kind in ("causal", "window")}
        theirs: dict[str, Any] = {"is_causal": ours["causal"]}
        if width < keys:
            ours["window"] = (width - 1, 0)
            theirs = {"attn_mask": q.new_ones(keys, keys).bool().tril().triu(1 - width)}
        pairs = queries * keys if not ours["causal"] else width * (keys - width / 2)
        peers = {"SDPA": lambda: sdpa(q, k, v, **theirs)}
        return Work(lambda: tw.attention(q, k, v, **ours), peers, {}, 4 * batch * heads * pairs * d, BACKWARD)

    return f"b{batch}-{heads}:{key_heads}-{queries}x{keys}-d{d}-{kind}{f'-{width}' * (width < keys)}", build


def as_flash_attention_2(draw: Draw) -> Drawn:
    """Shapes that it takes, with odd lengths and numbers of heads among them."""
    heads, key_heads = draw.choice(HEADS)
    d = draw.size(HEAD_SIZES)
    length = draw.tokens(256, 8192)
    batch = max(draw.tokens() // length, 1)
    causal = draw.random() < 0.7

    def build(make: Make) -> Work:
        q, k, v = (make.heads(batch, length, x, d) for x in (heads, key_heads, key_heads))
        peers = {name: partial(x, q, k, v) for name, x in forced_sdpa("FA2", is_causal=causal).items()}
        flop = 4 * batch * heads * length**2 * d / (1 + causal)
        return Work(lambda: tw.attention(q, k, v, causal=causal), peers, {}, flop, BACKWARD)

    return f"b{batch}-{heads}:{key_heads}-{length}-d{d}{'-causal' * causal}", build


def attention_varlen(draw: Draw) -> Drawn:
    heads, key_heads = draw.choice(HEADS)
    d = draw.size(HEAD_SIZES)
    tokens = draw.tokens()
    cuts = [0, *sorted(draw.sample(range(1, tokens), draw.randint(1, 15))), tokens]
    lengths = [end - start for start, end in itertools.pairwise(cuts)]

    def build(make: Make) -> Work:
        inputs = [make.input(tokens, count, d) for count in (heads, key_heads, key_heads)]
        offsets = torch.tensor(cuts, dtype=torch.int32, device=make.device)

        def one_by_one() -> Tensor:
            documents = zip(*[x.transpose(0, 1)[None].split(lengths, 2) for x in inputs], strict=True)
            return torch.cat([sdpa(*x, is_causal=True) for x in documents], 2)[0].transpose(0, 1)

        peers = varlen(offsets, max(lengths)) | flash_attention(offsets=offsets, longest=max(lengths), causal=True)
        return Work(
            lambda: tw.attention_varlen(inputs[0], inputs[1], inputs[2], offsets, causal=True),
            {"SDPA": one_by_one},
            {name: partial(peer, *inputs) for name, peer in peers.items()},
            2 * heads * d * sum(x * x for x in lengths),
            BACKWARD,
        )

    return f"{len(lengths)}-documents-{heads}:{key_heads}-{tokens}-d{d}", build


def attention_paged(draw: Draw) -> Drawn:
    """The peer's cache is in one piece."""
    heads, key_heads = draw.choice(HEADS)
    d = draw.size(HEAD_SIZES)
    page = draw.size((16, 32, 64, 256))
    batch = draw.choice((1, 2, 8, 24))
    pages = max(draw.tokens() // page, 1)

    def build(make: Make) -> Work:
        q, pool = make.constant(batch, heads, d), make.constant(2, batch * pages, page, key_heads, d)
        table = torch.randperm(batch * pages, device=make.device).view(batch, pages)
        lengths = torch.full_like(table[:, 0], pages * page)
        k, v = pool[:, table].flatten(2, 3).transpose(2, 3)
        k_pages, v_pages = pool
        peers = {"SDPA": lambda: sdpa(q[:, :, None], k, v)[:, :, 0]}
        return Work(lambda: tw.attention_paged(q, k_pages, v_pages, table, lengths), peers)

    return f"b{batch}-{heads}:{key_heads}-{pages}-pages-of-{page}-d{d}", build


def attention_indexed(draw: Draw) -> Drawn:
    heads = draw.choice((4, 16, 32, 64))
    d = draw.size((64, 128))
    block = draw.choice((1, 16, 64))
    blocks = max(draw.tokens(2048, 16384) // block, 2)
    length = blocks * block
    count = max(round(blocks * draw.uniform(0.03, 0.25)), 1)

    def build(make: Make) -> Work:
        q, k, v = (make.heads(1, length, x, d) for x in (heads, 1, 1))
        indices = torch.rand(1, length, blocks, device=make.device).topk(count).indices
        mask = torch.zeros(1, length, blocks, dtype=torch.bool, device=make.device).scatter(2, indices, True)
        mask = mask.repeat_interleave(block, 2)[:, None]
        flop = 4 * heads * length * count * block * d
        peers = {"SDPA": lambda: sdpa(q, k, v, attn_mask=mask)}
        return Work(lambda: tw.attention_indexed(q, k, v, indices, block=block), peers, {}, flop, BACKWARD)

    return f"{heads}:1-{length}-d{d}-{count}-blocks-of-{block}", build


def sparse_attention(draw: Draw) -> Drawn:
    heads = draw.choice((8, 12, 16))
    d = draw.size((64, 128))
    block = draw.choice((16, 32, 64, 128))
    blocks = max(draw.tokens(2048, 16384) // block, 1)
    density = draw.choice((0.05, 0.1, 0.25, 0.5))

    def build(make: Make) -> Work:
        from torch.nn.attention.flex_attention import BlockMask, flex_attention

        q, k, v = (make.heads(1, blocks * block, heads, d) for _ in range(3))
        keep = kept_blocks(make, blocks, blocks, density).fill_diagonal_(True)
        layout = tw.BlockLayout(keep, block)
        mask = keep.repeat_interleave(block, 0).repeat_interleave(block, 1)
        counts, indices = keep[None, None].sum(3).int(), (~keep)[None, None].argsort(dim=3, stable=True).int()
        kept = BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, block)
        tiles: Any = {"BLOCK_M": block, "BLOCK_N": block} if block < 128 else None
        flex = partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=kept, kernel_options=tiles)
        peers = {"SDPA": lambda: sdpa(q, k, v, attn_mask=mask)}
        flop = 4 * heads * layout.nnz * block**2 * d
        return Work(lambda: tw.attention(q, k, v, layout=layout), peers, {"Flex": flex}, flop, BACKWARD)

    return f"{heads}-{blocks}-blocks-of-{block}-d{d}-{density:.0%}", build
