"""The accuracy rule. The truth is the reference in float64, and the yardstick plain PyTorch in the narrowest type."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TRUTH_ERROR = 64 * torch.finfo(torch.float64).eps  # The truth is computed in float64, and has its own error.
WIDE_STEP = 2.0**-13  # This stands in for a rounding step, for what is never rounded to 16 bits.
SUM_ROUNDINGS = 16  # how many of float32's may all lean one way; the tensor cores truncate
SIGMAS = 6


class Outcome(NamedTuple):
    truth: Tensor
    yardstick: Tensor
    result: Tensor


class Error(NamedTuple):
    measure: str
    size: float
    limit: float

    @property
    def allowed(self) -> bool:
        return self.size <= self.limit < math.inf

    def __str__(self) -> str:
        return f"is off by {self.size:.3g} {self.measure}, where {self.limit:.3g} is allowed"


def is_never_rounded(name: str, narrowest: torch.dtype) -> bool:
    """Whether this result is float32 even beside half-precision inputs. Its yardstick is then computed in float32."""
    return name in ("lse", "loss", "log_prob", "entropy") and narrowest.itemsize == 2


def errors(name: str, outcomes: Sequence[Outcome], narrowest: torch.dtype) -> Iterator[Error]:
    """Yields the errors of one result or gradient, over several draws of the inputs."""
    if odd := next((x for x in outcomes if x.result.shape != x.truth.shape), None):
        yield Error(f"in its shape, {list(odd.result.shape)} for {list(odd.truth.shape)}", math.inf, 0)
        return
    truth, yardstick, result = (torch.cat([x.flatten() for x in parts]) for parts in zip(*outcomes, strict=True))
    if not truth.numel():
        return
    factor = 3 if name.startswith("gradient") else 2
    finite = truth.nan_to_num(0, 0, 0)
    coarsest = max(torch.float32 if is_never_rounded(name, narrowest) else narrowest, result.dtype, key=_eps)
    rounding = WIDE_STEP if is_never_rounded(name, narrowest) else max(_eps(coarsest), TRUTH_ERROR)
    ours = _difference(result, truth)
    theirs = _difference(yardstick, truth)
    step = rounding * finite.abs().max().item()
    yield Error("at most", ours.abs().max().item(), factor * theirs.abs().max().item() + step)
    if is_never_rounded(name, narrowest):
        return

    # PyTorch's own error may be small by luck.
    theirs = torch.maximum(theirs.abs(), _difference(truth.to(coarsest), truth).abs())
    shape = outcomes[0].truth.shape
    row = shape[-1] if shape and all(x.truth.shape[-1:] == shape[-1:] for x in outcomes) else 1
    for measure, count in (("in root mean square", truth.numel()), ("in its worst row", row)):
        size, usual = (x.view(-1, count).square().mean(1).sqrt().max().item() for x in (ours, theirs))
        yield Error(measure, size, factor * usual + step / math.sqrt(count) + TRUTH_ERROR / rounding * step)

    if energy := finite.square().sum().item():
        slope, usual = (abs((_difference(x, truth) * finite).sum().item()) / energy for x in (result, yardstick))
        by_chance = SIGMAS * (theirs * finite).norm().item() / energy
        leaning = rounding / 2 + SUM_ROUNDINGS * _eps(torch.promote_types(coarsest, torch.float32)) / 2
        yield Error("in its slope on the truth", slope, factor * usual + by_chance + leaning)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _difference(result: Tensor, truth: Tensor) -> Tensor:
    """Equal infinities agree; NaN agrees with nothing."""
    return torch.where(result == truth, 0.0, result.double() - truth).nan_to_num(torch.inf, torch.inf, -torch.inf)
