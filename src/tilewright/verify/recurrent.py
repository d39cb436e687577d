"""Cases for the delta rule, linear attention and the short convolution."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.core.checks import sum_type
from tilewright.verify.accuracy import Case, Inputs, Maker

Results = dict[str, Tensor]


def plain_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    normalize: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The state is carried in float32, and the operands of each product are in the inputs' type."""
    wide = sum_type(v.dtype)
    group = v.shape[2] // k.shape[2]
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() if normalize else x for x in (q, k))
    q = q.repeat_interleave(group, 2) * (scale or q.shape[3] ** -0.5)
    k = k.repeat_interleave(group, 2)
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
    state, results = state.to(wide), [v[:, :0]]
    decays = v.new_ones(*v.shape[:3], 1) if log_decay is None else log_decay.to(wide).exp()
    gates = decays if decays.ndim == 4 else decays[..., None], (v[..., 0] if beta is None else beta).to(v.dtype)
    for query, key, added, decay, rate in zip(*(x.unbind(1) for x in (q, k, v, *gates)), strict=True):
        state = state * decay[..., None]
        if beta is not None:
            added = rate[..., None] * (added - (key[..., None] * state.to(v.dtype)).sum(2))
        state = state + key[..., None] * added[:, :, None]
        results.append((query[..., None] * state.to(v.dtype)).sum(2)[:, None])
    return torch.cat(results, 1), state


def plain_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, initial_state: Tensor | None = None, activation: str = ""
) -> tuple[Tensor, Tensor]:
    before = x.new_zeros(len(x), weight.shape[1] - 1, x.shape[2]) if initial_state is None else initial_state
    inputs = torch.cat([before, x], 1)
    out = F.conv1d(F.pad(inputs.mT, (0, 1)), weight[:, None], bias, groups=x.shape[2]).mT[:, :-1]
    return F.silu(out) if activation else out, inputs[:, x.shape[1] :]


def one_by_one(plain: Callable[..., tuple[Tensor, Tensor]], cu_seqlens: Tensor | None = None, **given: Any) -> Results:
    """Runs each packed sequence in a call of its own."""
    if cu_seqlens is None:
        return dict(zip(("out", "state"), plain(**given), strict=True))
    bounds = cu_seqlens.tolist()
    found = []
    states = given.pop("initial_state", None)
    by_token = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim > 2}
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        own = {name: x[:, start:end] for name, x in by_token.items()}
        found.append(plain(**given | own, initial_state=None if states is None else states[number, None]))
    results, finals = zip(*found, strict=True)
    rest = torch.zeros_like(given["v" if "v" in given else "x"][:, bounds[-1] :])
    return {"out": torch.cat([*results, rest], 1), "state": torch.cat(finals)}


def with_state(function: Callable[..., Any], **given: Any) -> Results:
    return dict(zip(("out", "state"), function(**given, return_state=True), strict=True))


def _packing(make: Maker, lengths: Sequence[int], shape: Sequence[int]) -> tuple[Inputs, int]:
    return ({"cu_seqlens": make.offsets(*lengths)}, len(lengths)) if lengths else ({}, shape[0])


def recurrence(
    name: str,
    shape: tuple[int, int],
    heads: tuple[int, int],
    sizes: tuple[int, int],
    forgetting: float | None = 0.05,
    beta: float | None = 1.0,
    lengths: Sequence[int] = (),
    state: bool = False,
    normalize: bool = True,
    **rest: Any,
) -> Case:
    """`forgetting` and `beta` are the gates' largest sizes. Each channel of a "kda" case has its own decay."""

    def inputs(make: Maker) -> Inputs:
        widths = [heads[0] * sizes[0], heads[0] * sizes[0], heads[1] * sizes[1]]
        q, k, v = (
            x.unflatten(2, (-1, n))
            for x, n in zip(make(*shape, sum(widths)).split(widths, 2), (sizes[0], *sizes), strict=True)
        )
        gates = (*shape, heads[1], *[sizes[0]] * name.startswith("kda"))
        log_decay = None if forgetting is None else -forgetting * make(*gates).sigmoid().to(sum_type(make.dtype))
        found, count = _packing(make, lengths, shape)
        found |= {
            "q": q,
            "k": k if normalize or beta is None else F.normalize(k, dim=3),
            "v": v,
            "log_decay": log_decay,
        }
        if beta is not None:
            found |= {"beta": beta * make(*gates[:3]).sigmoid(), "normalize": normalize}
        return found | ({"initial_state": make(count, heads[1], *sizes).to(sum_type(make.dtype))} if state else {})

    function = tw.linear_attention if beta is None else tw.delta_rule
    ours, plain = functools.partial(with_state, function), functools.partial(one_by_one, plain_recurrence)
    return Case(f"{function.__name__}/{name}", ours, plain, inputs, **rest)


def conv(
    name: str,
    shape: tuple[int, int, int],
    taps: int,
    bias: bool = False,
    lengths: Sequence[int] = (),
    state: bool = False,
    weight: torch.dtype | None = None,
    **rest: Any,
) -> Case:
    def inputs(make: Maker) -> Inputs:
        found, count = _packing(make, lengths, shape)
        found |= {"x": make(*shape), "weight": make(shape[2], taps, dtype=weight)}
        found |= {"bias": make(shape[2])} if bias else {}
        return found | ({"initial_state": make(count, taps - 1, shape[2])} if state else {})

    ours, plain = functools.partial(with_state, tw.causal_conv), functools.partial(one_by_one, plain_conv)
    return Case(f"causal_conv/{name}", ours, plain, inputs, **rest)


PACKED = (0, 1, 63, 65, 0, 2, 64)
SILU = {"activation": "silu"}
CASES = [
    recurrence("plain", (1, 150), (1, 2), (128, 128), essential=True),
    recurrence("packed", (1, 200), (1, 1), (32, 32), lengths=PACKED, state=True, essential=True),
    recurrence("odd-heads", (2, 70), (1, 3), (96, 192), beta=2.0, dtype=torch.float16),
    recurrence("unit-keys", (1, 100), (2, 2), (24, 40), None, normalize=False, options={"scale": 0.5}),
    recurrence("fast-forgetting", (1, 100), (1, 1), (32, 32), 30.0, state=True),
    recurrence("one-token", (3, 1), (1, 2), (64, 80), state=True, essential=True),
    recurrence("widest", (1, 70), (1, 1), (256, 256), state=True),
    recurrence("float32", (1, 70), (1, 2), (40, 24), state=True, dtype=torch.float32),
    recurrence("float64", (1, 40), (1, 2), (20, 18), lengths=(1, 35), state=True, dtype=torch.float64),
    recurrence("no-tokens", (2, 0), (1, 1), (16, 16), state=True),
    recurrence("large", (2, 1100), (4, 8), (128, 128), large=True),
    recurrence("large-packed", (1, 3200), (2, 6), (128, 128), lengths=(0, 1, 63, 64, 65, 3000), state=True, large=True),
    recurrence("kda", (1, 100), (1, 1), (64, 64), 1.0, state=True, essential=True),
    recurrence("kda-fast-forgetting", (1, 70), (1, 2), (40, 32), 30.0, lengths=(1, 66), dtype=torch.float16),
    recurrence("kda-float64", (2, 20), (1, 1), (20, 18), 1.0, state=True, dtype=torch.float64),
    recurrence("kda-large", (1, 1100), (4, 4), (128, 128), 0.5, large=True),
    recurrence("plain", (1, 150), (1, 2), (128, 64), beta=None, state=True, essential=True),
    recurrence("large-group", (1, 80), (2, 20), (16, 16), beta=None, lengths=(70, 1, 5)),
    recurrence("float32", (2, 50), (1, 1), (24, 40), None, beta=None, dtype=torch.float32),
    recurrence("large", (2, 1100), (1, 32), (128, 64), beta=None, large=True),
    conv("plain", (2, 150, 264), 4, options=SILU, essential=True),
    conv("packed", (1, 200, 40), 4, True, PACKED, state=True, options=SILU, essential=True),
    conv("eight-taps", (2, 5, 37), 8, True, state=True, weight=torch.float32, dtype=torch.float16),
    conv("one-tap", (1, 40, 16), 1, state=True, dtype=torch.float32),
    conv("one-token", (3, 1, 64), 3, state=True, options=SILU),
    conv("float64", (1, 70, 20), 2, True, (66, 1), options=SILU, dtype=torch.float64),
    conv("no-tokens", (2, 0, 8), 4, state=True),
    conv("large", (2, 4100, 6144), 4, options=SILU, large=True),
]
