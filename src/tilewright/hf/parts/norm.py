"""RMS norms."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import HALVES, autocast_type, is_dtensor
from tilewright.hf.fp8 import FLAG, NormedInput
from tilewright.hf.parts import Stock, is_ordinary, only_input, probe, stock_forward
from tilewright.hf.parts.deferred import Normed, is_asked
from tilewright.ops.rowwise.api import rms_norm
from tilewright.runtime.torch_compat import bare_copy

NAME = "norm"


@dataclass(frozen=True)
class Norm:
    eps: str  # the attribute that holds it
    offset: float
    widens: bool  # a float32 weight makes a half-precision input's result float32
    narrows: bool  # a half-precision weight gives a float32 input's result its type

    def run(self, module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        x, weight = only_input(args, kwargs), module.weight
        if x is None or not is_ordinary(weight) or x.shape[-1:] != weight.shape or x.device != weight.device:
            return stock(*args, **kwargs)
        as_weight = self.widens if x.dtype in HALVES else self.narrows and weight.dtype in HALVES
        dtype = weight.dtype if as_weight else x.dtype
        eps = getattr(module, self.eps)
        compute = functools.partial(rms_norm, x, weight, eps=eps, offset=self.offset, out_dtype=dtype)
        if is_asked(module) and FLAG in module.__dict__:
            return NormedInput(compute, x, (weight, eps, self.offset), dtype)
        # Under autocast, attention would round a wider result anyway.
        if is_asked(module) and x.ndim == 4 and (dtype == x.dtype or autocast_type(x) == x.dtype):
            return Normed(compute, x, (weight, eps, self.offset))
        return compute()

    def why_not(self, module: Any, /) -> str | None:
        return None if is_ordinary(module.weight) or is_dtensor(module.weight) else "its weight is quantized"


def is_candidate(module: Module) -> bool:
    shapes = [x.ndim for x in module.parameters()]
    return not list(module.children()) and (shapes in ([1], [1, 1]) or "Norm" in type(module).__name__)


def recognise(module: Any) -> Norm | str:
    if [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
        return "it does not have just one weight"
    twin, weight = bare_copy(module), probe.random(*module.weight.shape)

    def theirs(x: Tensor, weight: Tensor) -> Any:
        twin._parameters["weight"] = weight  # type: ignore[assignment]
        return stock_forward(module)(twin, x)

    numbers = {name: x for name, x in vars(module).items() if isinstance(x, float) and 0 < x < 1}
    for (name, eps), offset in itertools.product(numbers.items(), (0.0, 1.0)):
        sizes = torch.tensor([eps**0.5, 1.0, 1e4], dtype=torch.float32)[:, None]
        inputs = [(probe.random(*axes, 3, len(weight)) + 0.5) * sizes for axes in ((2,), (2, 5))]
        ours = functools.partial(rms_norm, eps=eps, offset=offset)
        if all(probe.agree(probe.outcome(theirs, x, weight), probe.outcome(ours, x, weight)) for x in inputs):
            x, half = inputs[0], torch.bfloat16
            mixed = [probe.outcome(theirs, *pair) for pair in ((x.to(half), weight), (x, weight.to(half)))]
            widens, narrows = (y is not None and y[0].dtype == of for y, of in zip(mixed, (x.dtype, half), strict=True))
            return Norm(name, offset, widens, narrows)
    return "it is not an RMS norm of the last axis"
