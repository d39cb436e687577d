"""Cases for `score_mod` and `mask_mod`, and for keys chosen for each query."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker
from tilewright.verify.attention import Shape, plain_attention


def operands(make: Maker, shape: Shape, d: int, dv: int) -> Inputs:
    b, h, hk, sq, sk = shape
    return {"q": make(b, h, sq, d), "k": make(b, hk, sk, d), "v": make(b, hk, sk, dv)}


def written(
    name: str, shape: Shape, d: int, functions: Callable[..., Inputs], captured: dict[str, tuple[int, ...]], **rest: Any
) -> Case:
    """`functions` makes the options from the `captured` tensors, which have these shapes."""

    def run(attend: Callable[..., Any], **given: Any) -> Any:
        options = functions(given["q"].device, *[given.pop(name) for name in captured])
        return attend(**given, **options)

    def inputs(make: Maker) -> Inputs:
        return operands(make, shape, d, d) | {name: make(*size) for name, size in captured.items()}

    return Case(f"functions/{name}", partial(run, tw.attention), partial(run, plain_attention), inputs, **rest)


def relative(device: torch.device, table: Tensor) -> Inputs:
    return {"score_mod": lambda s, b, h, i, j: s + table[h, (i - j).clamp(-20, 20) + 20], "causal": True}


def capped(device: torch.device) -> Inputs:
    return {"score_mod": lambda s, b, h, i, j: 2 * torch.tanh(s / 2), "mask_mod": lambda b, h, i, j: j <= i}


def every_axis(device: torch.device, heat: Tensor, gain: Tensor, keys: Tensor, pairs: Tensor) -> Inputs:
    def score_mod(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return s * heat.sigmoid() + torch.sin(s + gain[h]) + keys[b, j % 7] * pairs[i // 16, (j - i) // 16] - gain[-1]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: (i - j) % (h + 2) != 1}


def documents(device: torch.device) -> Inputs:
    ids = (torch.arange(2200, device=device) + 50 * torch.arange(2, device=device)[:, None]) // 300
    return {"mask_mod": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((j <= i) | (j % 300 < 20))}


def neighbourhood(device: torch.device, side: int = 20) -> Inputs:
    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        return ((i // side - j // side).abs() <= 2) & ((i % side - j % side).abs() <= 3)

    return {"mask_mod": near, "layout": tw.BlockLayout.from_mask_mod(near, side**2, side**2, 64, device=device)}


def plain_indexed(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, block: int = 1, **options: Any) -> Any:
    lists = indices if indices.ndim == 4 else indices[:, None]
    mask = (lists[..., None] == torch.arange(k.shape[2], device=q.device) // block).any(3)
    return plain_attention(q, k, v, mask=mask.repeat_interleave(q.shape[1] // mask.shape[1], 1), **options)


def indexed(
    name: str, shape: Shape, d: int, dv: int, n: int, shared: bool = False, sinks: bool = False, **rest: Any
) -> Case:
    """A case of `attention_indexed`.

    Some entries are padding, one query has none, and with blocks each key head has its own.
    """
    block = rest.get("options", {}).get("block", 1)

    def inputs(make: Maker) -> Inputs:
        lanes = (shape[0], shape[2]) if block > 1 else (shape[0],)
        indices = make(*lanes, shape[3], -(-shape[4] // block) + 3, dtype=torch.float32).argsort()[..., :n] - 3
        indices[..., :1, :] = -1
        found = operands(make, shape, d, dv) | {"indices": indices.int() if block > 1 else indices}
        return {name: x for name, x in found.items() if name != "v" or not shared} | (
            {"sinks": make(shape[1])} if sinks else {}
        )

    def run(attend: Callable[..., Any], **given: Any) -> Any:
        return attend(**({"v": given["k"][..., :dv]} | given))

    return Case(f"indexed/{name}", partial(run, tw.attention_indexed), partial(run, plain_indexed), inputs, **rest)


AXES = {"heat": (), "gain": (4,), "keys": (2, 7), "pairs": (10, 20)}
CASES = [
    written("relative", (2, 2, 2, 200, 200), 64, relative, {"table": (2, 41)}, essential=True),
    written("capped", (1, 4, 2, 150, 280), 128, capped, {}),
    written("every-axis", (2, 4, 2, 150, 140), 32, every_axis, AXES, options={"softcap": 9.0}),
    written("float32", (2, 4, 2, 40, 70), 16, every_axis, AXES, dtype=torch.float32),
    written("one-query", (2, 4, 2, 1, 1100), 64, relative, {"table": (4, 41)}),
    written("documents", (2, 1, 1, 400, 400), 64, documents, {}, essential=True),
    written("neighbourhood", (1, 2, 1, 400, 400), 64, neighbourhood, {}),
    written("long-relative", (2, 4, 4, 2200, 2200), 128, relative, {"table": (4, 41)}, large=True),
    written("long-documents", (2, 4, 2, 2200, 2200), 128, documents, {}, large=True),
    indexed("latent", (1, 64, 1, 5, 300), 576, 512, 150, shared=True, essential=True),
    indexed("blocks", (2, 32, 2, 7, 200), 128, 128, 5, options={"block": 16, "causal": True}, essential=True),
    indexed("wide-group", (1, 160, 2, 4, 200), 192, 128, 5, sinks=True, options={"block": 24, "return_lse": True}),
    indexed("full-group", (2, 64, 1, 6, 300), 80, 48, 70, dtype=torch.float16, options={"return_lse": True}),
    indexed("in-order", (2, 20, 1, 9, 100), 40, 24, 30, options={"deterministic": True, "return_lse": True}),
    indexed("as-a-mask", (2, 4, 2, 70, 100), 64, 64, 4, sinks=True, options={"block": 8, "causal": True}),
    indexed("one-head", (1, 2, 2, 6, 1000), 32, 32, 4, dtype=torch.float32),
    indexed("no-entries", (1, 16, 1, 3, 20), 16, 16, 0),
    indexed("long-latent", (1, 64, 1, 600, 600), 576, 512, 400, shared=True, options={"causal": True}, large=True),
]
