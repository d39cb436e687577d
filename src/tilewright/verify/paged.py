"""Cases for attention on a paged cache."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker
from tilewright.verify.attention import plain_varlen


def ours(queries: Tensor, fixed_sinks: Tensor | None = None, **rest: Any) -> Any:
    return tw.attention_paged(queries, sinks=fixed_sinks, return_lse=True, **rest)


def plain(
    queries: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    fixed_sinks: Tensor | None = None,
    **options: Any,
) -> Any:
    rows = list(zip(page_table.clamp(min=0), key_lengths.tolist(), strict=True))
    k, v = (torch.cat([x[pages].flatten(0, 1)[:length] for pages, length in rows]) for x in (k_pages, v_pages))
    cu_q = torch.arange(len(queries) + 1) if cu_seqlens_q is None else cu_seqlens_q
    options = {"causal": True, "return_lse": True} | options | ({} if fixed_sinks is None else {"sinks": fixed_sinks})
    return plain_varlen(queries, k, v, cu_q, torch.nn.functional.pad(key_lengths.cumsum(0), (1, 0)), **options)


def cache(make: Maker, lengths: tuple[int, ...], page: int, heads: int, d: int, spare: int = 1) -> Inputs:
    """The pages are shuffled. Whatever lies past a length is -1 or NaN."""
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 1, generator=make.generator)[:-1].split(counts)
    k, v = make(2, sum(counts) + 1, page, heads, d)
    table = torch.full((len(lengths), max(counts) + spare), -1)
    used = torch.zeros(k.shape[:2], dtype=torch.bool)
    for row, pages, length in zip(table, order, lengths, strict=True):
        row[: len(pages)], used[pages] = pages, (torch.arange(len(pages) * page) < length).view(-1, page)
    k, v = (x.masked_fill(~used.to(x.device)[..., None, None], torch.nan) for x in (k, v))
    return {"k_pages": k, "v_pages": v, "page_table": table.to(k.device), "key_lengths": make.offsets(*lengths).diff()}


def paged(
    name: str,
    lengths: tuple[int, ...],
    page: int,
    queries: tuple[int, ...] | None = None,
    heads: tuple[int, int] = (4, 2),
    d: int = 64,
    terms: bool = False,
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        made = cache(make, lengths, page, heads[1], d)
        made["queries"] = make(sum(queries) + 3 if queries else len(lengths), heads[0], d)
        if queries:
            made["cu_seqlens_q"] = make.offsets(*queries)
        if terms:
            made |= {"fixed_sinks": make(heads[0]), "alibi_slopes": make(len(lengths), heads[0]).abs() / 16}
            made |= {"softcap": 3.0, "window": (90, 0)}
        return made

    return Case(f"paged/{name}", ours, plain, inputs, **rest)


CASES = [
    paged("tokens", (300, 0, 1, 1100), 16, d=128, essential=True),
    paged("mixed", (200, 1030, 40, 0, 7), 256, (150, 1, 0, 1, 7), essential=True),
    paged("pages-of-one", (70, 200), 1, (70, 1), dtype=torch.float16),
    paged("every-option", (200, 1030, 40), 300, (30, 1, 1), terms=True),
    paged("not-causal", (50, 90), 7, (20, 3), d=20, options={"causal": False}),
    paged("float32", (50, 1100), 24, (20, 1), dtype=torch.float32),
    paged("long", (300, 40000), 256, heads=(32, 8), d=128, large=True),
    paged("long-prompts", (3000, 9000, 700), 16, (2500, 1, 700), heads=(8, 1), d=256, large=True),
]
