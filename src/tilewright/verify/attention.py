"""Cases for attention."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker

Shape = tuple[int, int, int, int, int]  # B, H, Hk, Sq, Sk
Extra = Callable[[Maker, Shape], Inputs]


def dropout_mask(attend: Callable[..., Tensor], q: Tensor, k: Tensor, key_axis: int, dropout: float) -> Tensor:
    """What the next call's dropout will multiply by, read off the reference with equal scores and `v` the identity."""
    keys = k.shape[key_axis]
    identity = torch.eye(keys, dtype=torch.float64, device=q.device).unsqueeze(1 if key_axis == 0 else 0)
    q, k = (x.new_zeros(*x.shape[:-1], 1, dtype=torch.float64) for x in (q, k))
    columns = []
    for part in identity.expand(*k.shape[:-1], keys).split(512, -1):
        with tw.backend("reference"), torch.random.fork_rng([q.device.index] if q.is_cuda else []):
            columns.append(attend(q, k, part, dropout=dropout))
    return (torch.cat(columns, -1) > 0).double() / (1 - dropout)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, kept: Tensor | None = None, **options: Any) -> Any:
    """The written definition, on the whole matrix of scores."""
    get = options.get
    if get("dropout") and kept is None:
        kept = dropout_mask(tw.attention, q, k, 2, options["dropout"])
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    offset = torch.as_tensor(get("q_offset", k.shape[2] - q.shape[2]), device=q.device).view(-1, 1, 1, 1)
    p = torch.arange(q.shape[2], device=q.device)[:, None] + offset
    j = torch.arange(k.shape[2], device=q.device)
    scores = q @ k.mT * get("scale", q.shape[3] ** -0.5)
    if get("softcap"):
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "bias" in options:
        scores = scores + options["bias"]
    if "alibi_slopes" in options:
        scores = scores - options["alibi_slopes"][..., None, None] * (p - j).abs()
    if "self_bias" in options:
        scores = torch.where(p == j, scores + options["self_bias"], scores)
    left, right = (math.inf if side is None else side for side in get("window", (None, None)))
    allowed = (p - left <= j) & (j <= p + (0 if get("causal") else right)) & (get("mask", True) != 0)
    axes = [torch.arange(size, device=q.device).view(-1, *[1] * (3 - i)) for i, size in enumerate(scores.shape)]
    if "score_mod" in options:
        scores = options["score_mod"](scores, *axes).to(q.dtype)
    if "mask_mod" in options:
        allowed = allowed & options["mask_mod"](*axes)
    if "layout" in options:
        keep, block = options["layout"].keep, options["layout"].block
        allowed = (
            allowed & keep.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., : q.shape[2], : k.shape[2]]
        )
    if "key_range" in options:
        start, end = (x.expand(q.shape[0], q.shape[2])[:, None, :, None] for x in options["key_range"])
        allowed = allowed & (start <= j) & (j < end)
    sinks = get("sinks", q.new_full((1,), -math.inf)).view(-1, 1, 1).expand(*q.shape[:3], 1)
    scores = torch.cat([scores.masked_fill(~allowed, -math.inf), sinks], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    probabilities = scores.softmax(3).masked_fill(empty, 0)[..., :-1]
    out = (probabilities if kept is None else (probabilities * kept).to(v.dtype)) @ v
    return (out, scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)) if get("return_lse") else out


def plain_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None, **options: Any
) -> Any:
    cu_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    kept = None
    if options.get("dropout"):
        kept = dropout_mask(
            partial(tw.attention_varlen, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_k), q, k, 0, options["dropout"]
        )
    outs, lses = [], []
    for b, (rows, keys) in enumerate(zip(*(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_k)), strict=True)):
        own: dict[str, Any] = options | {"return_lse": True}
        if "alibi_slopes" in own and own["alibi_slopes"].ndim == 2:
            own["alibi_slopes"] = own["alibi_slopes"][b]
        parts = [x[slice(*span)].transpose(0, 1)[None] for x, span in ((q, rows), (k, keys), (v, keys))]
        out, lse = plain_attention(
            parts[0],
            parts[1],
            parts[2],
            kept=None if kept is None else kept[slice(*rows), :, slice(*keys)].transpose(0, 1),
            **own,
        )
        outs.append(out[0].transpose(0, 1))
        lses.append(lse[0])
    rest = q.shape[0] - int(cu_seqlens_q[-1])
    out = F.pad(torch.cat(outs), (0, 0, 0, 0, 0, rest))
    return (out, F.pad(torch.cat(lses, 1), (0, rest), value=-math.inf)) if options.get("return_lse") else out


def fixed(**options: Any) -> Extra:
    return lambda make, shape: options


def bias(axes: str, dtype: torch.dtype | None = None) -> Extra:
    """`axes` names those of "bhqk" that are not broadcast."""

    def extra(make: Maker, shape: Shape) -> Inputs:
        sizes = [size if name in axes else 1 for name, size in zip("bhqk", (*shape[:2], *shape[3:]), strict=True)]
        return {"bias": make(*sizes, dtype=dtype)}

    return extra


def patchy_mask(make: Maker, shape: Shape) -> Inputs:
    """Blocks that are empty, full and random, and a row that sees nothing."""
    b, h, _, sq, sk = shape
    kinds = make.integers(0, 3, b, h, sq // 128 + 1, sk // 128 + 1)
    kinds = kinds.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :sq, :sk]
    mask = (kinds == 2) | ((kinds == 1) & (make.integers(0, 2, b, h, sq, sk) == 1))
    mask[0, 0, sq // 2] = False
    return {"mask": mask}


def key_padding(make: Maker, shape: Shape) -> Inputs:
    lengths = make.integers(shape[4] // 4, shape[4], shape[0], 1, 1, 1)
    return {"mask": torch.arange(shape[4], device=make.device) < lengths}


def documents(make: Maker, shape: Shape) -> Inputs:
    start = (torch.arange(shape[3], device=make.device) // 140 * 140).int()
    return {"key_range": (start - 3, start + make.integers(100, 200, shape[0], 1))}


def large_means(made: Inputs) -> Inputs:
    """Shifts K and V, which biases dQ if the backward pass has only the rounded result."""
    return {"k": made["k"] + 16, "v": made["v"] + 8}


OPTIONS: dict[str, Extra] = {
    "causal": fixed(causal=True),
    "window": fixed(window=(70, 20)),
    "offset": lambda make, shape: {"q_offset": make.integers(-40, 60, shape[0]), "causal": True},
    "softcap": fixed(softcap=1.5),
    "alibi": lambda make, shape: {"alibi_slopes": make(*shape[:2], dtype=torch.float32).abs() / 16},
    "self-bias": fixed(self_bias=2.0),
    "bias": bias("hqk"),
    "sinks": lambda make, shape: {"sinks": make(shape[1], dtype=torch.float32) + 3},
    "mask": patchy_mask,
    "ranges": documents,
    "dropout": fixed(dropout=0.2),
    "lse": fixed(return_lse=True),
}
PACKED_OPTIONS = ("causal", "window", "softcap", "alibi", "self-bias", "sinks", "dropout", "lse")


def dense(
    name: str,
    shape: Shape,
    *extras: str | Extra,
    d: int = 64,
    dv: int | None = None,
    edit: Callable[[Inputs], Inputs] = dict,
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        b, h, hk, sq, sk = shape
        made = {"q": make(b, sq, h, d).transpose(1, 2), "k": make(b, hk, sk, d), "v": make(b, hk, sk, dv or d)}
        for extra in extras:
            made |= (OPTIONS[extra] if isinstance(extra, str) else extra)(make, shape)
        return made | edit(made)

    return Case(f"attention/{name}", tw.attention, plain_attention, inputs, **rest)


def packed(
    name: str,
    q_sizes: tuple[int, ...],
    k_sizes: tuple[int, ...] | None,
    *extras: str,
    d: int = 64,
    heads: tuple[int, int] = (2, 1),
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        tq, tk = sum(q_sizes) + 9, sum(k_sizes or q_sizes) + 9
        made = {"q": make(tq, heads[0], d), "k": make(tk, heads[1], d), "v": make(tk, heads[1], d)}
        made["cu_seqlens_q"] = make.offsets(*q_sizes)
        if k_sizes:
            made["cu_seqlens_k"] = make.offsets(*k_sizes, dtype=torch.int64)
        for extra in extras:
            made |= OPTIONS[extra](make, (len(q_sizes), *heads, tq, tk))
        return made

    return Case(f"varlen/{name}", tw.attention_varlen, plain_varlen, inputs, **rest)


def typed(name: str, dtype: torch.dtype, narrowest: torch.dtype, *extras: str, **fields: torch.dtype) -> Case:
    options = {"precision": tw.Precision(**fields)}
    backends = ("portable", "reference") if fields.get("accumulator") == torch.float16 else Case.backends
    return dense(name, SMALL, "causal", *extras, dtype=dtype, narrowest=narrowest, options=options, backends=backends)


SMALL: Shape = (2, 2, 1, 150, 200)
LONG: Shape = (2, 4, 2, 2100, 2200)  # long enough for the backward pass that adds up dQ
UNGROUPED: Shape = (2, 4, 4, 2100, 2200)  # This is as long, and its dQ is summed in order if it must be repeatable.
REPEATABLE, ANY_ORDER = {"deterministic": True}, {"deterministic": False}
DOCUMENTS = (37, 0, 200, 1, 129)
NOT_IN_GLUON = ("portable", "reference")

CASES = [
    dense("plain-64", SMALL, essential=True),
    dense("causal-128", (2, 4, 2, 200, 200), "causal", d=128, essential=True),
    dense("float16", SMALL, "causal", d=128, dtype=torch.float16),
    dense("more-queries-than-keys", (1, 2, 2, 300, 70), "causal", "lse", d=128),
    dense("top-left", SMALL, fixed(causal=True, q_offset=0)),
    dense("look-ahead", SMALL, fixed(window=(None, 5))),
    dense("negative-scale", SMALL, fixed(scale=-0.1), "causal"),
    dense("zero-scale", SMALL, fixed(scale=0.0), "causal"),
    dense("two-keys", (2, 2, 2, 1, 2)),
    dense("no-keys", (2, 2, 1, 5, 0), "lse"),
    dense("no-keys-but-sinks", (2, 2, 1, 5, 0), "lse", "sinks", "bias"),
    dense("no-queries", (2, 2, 1, 0, 5), "lse"),
    dense("no-sequences", (0, 2, 1, 5, 5)),
    dense("generation", (2, 6, 2, 1, 300), "causal", d=128, essential=True),
    dense("generation-with-options", (2, 6, 2, 3, 300), "offset", "alibi", "sinks", "bias", "dropout", key_padding),
    dense("split-keys", (2, 6, 2, 1, 2100), "lse", d=128, essential=True),
    dense("split-keys-with-options", (2, 2, 1, 3, 1100), "alibi", "sinks", "dropout", "softcap", "lse", key_padding),
    dense("split-keys-window", (1, 2, 2, 16, 2100), fixed(window=(600, 0)), "bias", "lse", dtype=torch.float16),
    dense("split-keys-unseen", (2, 2, 1, 2, 1100), "offset", "lse", d=20, dtype=torch.float32),
    dense("split-keys-long", (3, 32, 8, 1, 40000), "causal", "lse", d=128, large=True),
    *(
        dense(f"head-{d}-{dv}", (1, 2, 1, 140, 140), "causal", d=d, dv=dv)
        for d, dv in ((1, 1), (20, 36), (72, 72), (80, 96), (96, 96), (64, 128))
    ),
    dense("head-192-128", (1, 2, 1, 140, 140), "causal", d=192, dv=128, essential=True),
    dense("head-256", (1, 2, 1, 140, 140), "causal", d=256, essential=True),
    dense("head-256-with-options", (1, 2, 1, 140, 140), *OPTIONS, d=256),
    dense("head-512", (1, 1, 1, 40, 50), "causal", d=512, dv=300, backends=NOT_IN_GLUON),
    *(
        dense(name, SMALL, name, d=128, essential=name in ("bias", "mask", "ranges"))
        for name in OPTIONS
        if name != "causal"
    ),
    dense("every-option", SMALL, *OPTIONS, essential=True),
    dense("key-padding", SMALL, key_padding),
    dense("query-padding", SMALL, lambda make, shape: {"mask": make.integers(0, 2, 1, 2, 150, 1).to(torch.uint8)}),
    *(
        dense(f"bias-{axes or 'scalar'}", (2, 2, 1, 70, 75), bias(axes), "causal")
        for axes in ("bhqk", "qk", "bk", "hq", "h", "")
    ),
    dense("bias-float32", SMALL, bias("bqk", torch.float32), d=128),
    dense("float32", SMALL, "causal", dtype=torch.float32, essential=True),
    dense("float32-every-option", (2, 2, 1, 70, 75), *OPTIONS, d=128, dtype=torch.float32),
    dense("float32-head-256", (1, 1, 1, 20, 40), d=256, dv=200, dtype=torch.float32),
    dense("float32-head-512", (1, 1, 1, 20, 40), d=512, dtype=torch.float32),
    dense("float64-every-option", (2, 2, 1, 70, 75), *OPTIONS, d=24, dtype=torch.float64),
    typed("float16-tiles", torch.float32, torch.float16, "lse", "sinks", "bias", tile=torch.float16),
    typed("bfloat16-tiles", torch.float32, torch.bfloat16, tile=torch.bfloat16),
    typed("float32-tiles", torch.float64, torch.float32, tile=torch.float32, accumulator=torch.float32),
    typed("float16-sums", torch.float16, torch.float16, accumulator=torch.float16),
    typed("float32-result", torch.bfloat16, torch.bfloat16, out=torch.float32),
    dense(
        "mixed-storage",
        SMALL,
        edit=lambda x: {"q": x["q"].float(), "k": x["k"].half()},
        options={"precision": tw.Precision(tile=torch.bfloat16)},
    ),
    dense("large-means", (1, 1, 1, 256, 256), "causal", edit=large_means, essential=True),
    dense("large-means-float16", (1, 2, 1, 256, 256), "causal", edit=large_means, d=128, dtype=torch.float16),
    dense("large-means-split-keys", (2, 2, 1, 9, 1100), edit=large_means, d=20),
    dense(
        "large-means-saved", SMALL, edit=large_means, options={"precision": tw.Precision(saved_output=torch.float32)}
    ),
    dense("long-large-means", (2, 8, 8, 1024, 1024), "causal", edit=large_means, large=True),
    dense("long-large-means-128", LONG, "causal", edit=large_means, d=128, large=True),
    dense("long-large-means-256", (1, 2, 2, 600, 600), "causal", edit=large_means, d=256, large=True),
    dense("long-128", LONG, "causal", d=128, large=True, essential=True),
    dense("long-64", LONG, "causal", large=True, essential=True),
    dense("long-full", (3, 16, 16, 2100, 2200), d=128, dtype=torch.float16, large=True),
    dense("long-groups", (2, 32, 8, 2100, 2100), "causal", d=128, large=True),
    dense("long-many-tiles", (40, 8, 2, 300, 300), "causal", d=128, large=True),
    dense("long-short-sequences", (40, 8, 2, 500, 500), "causal", d=128, large=True),
    dense("long-one-key-head", (1, 8, 1, 2100, 2100), "causal", d=96, large=True),
    dense("long-192-128", LONG, "causal", d=192, dv=128, large=True),
    dense("long-256", LONG, "causal", d=256, large=True),
    dense("long-256-window", (3, 8, 4, 900, 1500), fixed(window=(300, 70)), "softcap", d=256, dv=128, large=True),
    dense("long-192-256-mask", (3, 8, 8, 700, 900), "mask", "ranges", "dropout", d=192, dv=256, large=True),
    *(
        dense(f"long-bias-{axes}", (3, 6, 2, 1500, 1608), bias(axes, dtype), *extras, d=d, large=True)
        for axes, dtype, d, *extras in (
            ("hqk", None, 128),
            ("qk", None, 72, "causal"),
            ("bqk", torch.float32, 128, "offset", "mask"),
            ("bhqk", None, 40, "window", "alibi", "lse"),
        )
    ),
    dense("brief-many-tiles", (40, 12, 12, 197, 197), "lse", "sinks", large=True),
    dense("long-deterministic", LONG, fixed(causal=True, deterministic=True), d=128, large=True),
    dense("long-in-turns", UNGROUPED, "causal", d=128, options=REPEATABLE, large=True, essential=True),
    dense("long-in-turns-full", (5, 8, 8, 700, 1100), "lse", d=96, options=REPEATABLE, large=True),
    dense("long-in-turns-window", UNGROUPED, fixed(window=(600, 70)), d=128, options=REPEATABLE, large=True),
    dense(
        "long-in-turns-unseen",
        (2, 2, 2, 2500, 1100),
        fixed(window=(600, 0), q_offset=-300),
        d=128,
        options=REPEATABLE,
        large=True,
    ),
    dense("long-in-turns-scores", UNGROUPED, "offset", "bias", "dropout", d=128, options=REPEATABLE, large=True),
    dense("long-in-turns-64", (2, 12, 12, 2100, 2200), "causal", large=True),
    dense("long-in-turns-64-window", (2, 12, 12, 2500, 2100), fixed(window=(1200, 70), q_offset=-900), large=True),
    dense("long-any-order-64-ranges", (2, 24, 12, 2100, 2200), "ranges", d=48, options=ANY_ORDER, large=True),
    dense("long-any-order", LONG, "causal", d=128, options=ANY_ORDER, large=True),
    dense("long-any-order-64", (2, 24, 12, 2100, 2200), options=ANY_ORDER, large=True),
    dense("long-any-order-mask", LONG, "mask", "ranges", d=96, options=ANY_ORDER, large=True),
    dense("long-window", LONG, fixed(window=(600, 70)), d=128, large=True),
    dense("long-ranges", LONG, "ranges", "causal", d=128, large=True),
    dense("long-mask", LONG, "mask", "lse", "sinks", d=128, large=True),
    dense("long-scores", LONG, "bias", "softcap", "dropout", d=128, large=True),
    packed("causal", DOCUMENTS, None, "causal", "lse", d=128, essential=True),
    packed("cross", (0, 0, 130, 20), (0, 1, 250, 0), "causal", "lse"),
    packed("every-option", DOCUMENTS, (50, 3, 150, 1, 129), *PACKED_OPTIONS),
    packed("unaligned", (30, 50), None, d=20),
    packed("float32", (30, 0, 70), None, "window", dtype=torch.float32),
    packed("long", (37, 4096, 512, 0, 2900, 3000), None, "causal", d=128, heads=(4, 2), large=True),
    packed("long-64", (37, 4096, 130, 0, 5900), None, "causal", heads=(4, 4), large=True),
    packed("head-256", DOCUMENTS, (50, 3, 150, 1, 129), "causal", d=256),
    packed(
        "long-in-turns",
        (37, 4096, 512, 0, 2900),
        (0, 3000, 600, 5, 2900),
        "causal",
        d=128,
        heads=(3, 3),
        options=REPEATABLE,
        large=True,
    ),
]
