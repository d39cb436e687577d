"""RMS norms and LayerNorms."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.backends import forced_backend
from tilewright.core.checks import HALVES, autocast_type, is_dtensor
from tilewright.hf.origin import code_of
from tilewright.hf.parts import is_ordinary, only_input, probe, shape_of, tensors_of
from tilewright.hf.switch import note, stock, trains
from tilewright.ops.rowwise.api import layer_norm, rms_norm
from tilewright.runtime.torch_compat import bare_copy

NAME = "norm"
FEWEST_ELEMENTS = 2**22  # On fewer, PyTorch's own LayerNorm kernel is done before the host has launched ours.


@dataclass(frozen=True)
class Norm:
    eps: str  # The name of the attribute that holds epsilon.
    offset: float
    widens: bool = False  # Whether a float32 weight makes a half-precision input's result float32.
    narrows: bool = False  # Whether a half-precision weight gives a float32 input's result its type.
    centred: bool = False  # Whether it is a LayerNorm.
    is_one_kernel: bool = False  # Whether its own code is PyTorch's `layer_norm`.

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        weight = getattr(module, "weight", None)
        bias = getattr(module, "bias", None)
        reason = "it was not given one plain tensor" if x is None else self._why_stock(module, x, weight, bias)
        note(module, reason)
        if x is None or reason:
            return stock(module, *args, **kwargs)
        return self.compute(x, weight, bias, getattr(module, self.eps), self._result_type(x, weight))

    def compute(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        if self.centred:
            return layer_norm(x, weight, bias, eps=eps, offset=self.offset, out_dtype=dtype)
        return rms_norm(x, weight, eps=eps, offset=self.offset, out_dtype=dtype)

    def _why_stock(self, module: Any, x: Tensor, weight: Any, bias: Any) -> str | None:
        for vector in (weight, bias):
            if vector is not None and not (
                is_ordinary(vector) and x.shape[-1:] == vector.shape and x.device == vector.device
            ):
                return "it was not given one tensor of its weight's width"
        if not self.is_one_kernel:
            return None
        if not forced_backend() and not (trains(module) and x.is_cuda and x.numel() >= FEWEST_ELEMENTS):
            return "PyTorch's own kernel is as fast outside a block, except in large training steps"
        if autocast_type(x) is None:
            return None if weight is None or weight.dtype == x.dtype else "its weight differs from its input in type"
        return None if type(module) is torch.nn.LayerNorm and x.is_cuda else "autocast decides its result's type"

    def _result_type(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        if self.is_one_kernel:
            return x.dtype if autocast_type(x) is None else torch.float32
        if weight is None:
            return x.dtype
        return (
            weight.dtype if (self.widens if x.dtype in HALVES else self.narrows and weight.dtype in HALVES) else x.dtype
        )

    def renewed(self, module: Any, /) -> "Norm | str":
        with probe.probing():
            return recognise(module)

    def why_not(self, module: Any, /) -> str | None:
        return None if all(is_ordinary(x) or is_dtensor(x) for x in module.parameters()) else "its weight is quantized"


def is_candidate(module: Module) -> bool:
    shapes = [len(shape_of(x)) for x in module.parameters()]
    return not list(module.children()) and (shapes in ([1], [1, 1]) or "Norm" in type(module).__name__)


def recognise(module: Any) -> Norm | str:
    shapes = {name: shape_of(x) for name, x in sorted(tensors_of(module).items(), reverse=True)}
    shape: Any = shapes.get("weight") or getattr(module, "normalized_shape", (24,))
    if list(shapes) not in ([], ["weight"], ["weight", "bias"]) or len(shape) != 1 or len(set(shapes.values())) > 1:
        return "it has other parameters than a weight and a bias along one axis"
    if reason := probe.why_not(module):
        return reason
    code = code_of(type(module), "forward")
    if not shapes and any(type(x) is int for name, x in vars(module).items() if name in code.names):
        return "it may work on groups of channels"
    twin = bare_copy(module)
    vectors = [probe.random(*shape) for _ in shapes]

    def theirs(x: Tensor, *vectors: Tensor) -> Any:
        vars(twin).update(zip(shapes, vectors, strict=True))
        return stock(twin, x)

    def ours(part: Norm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return part.compute(x, weight, bias, getattr(module, part.eps), x.dtype)

    numbers = [name for name, x in vars(module).items() if isinstance(x, float) and 0 < x < 1]
    for name, centred, offset in itertools.product(numbers, (False, True), (0.0, 1.0)):
        sizes = torch.tensor([getattr(module, name) ** 0.5, 1.0, 1e4], dtype=torch.float32)[:, None]
        inputs = [(probe.random(*axes, 3, *shape) + 0.5) * sizes for axes in ((2,), (2, 5))]
        part = Norm(name, offset, centred=centred, is_one_kernel="layer_norm" in code.names)
        mine = functools.partial(ours, part)
        if all(probe.agree(probe.outcome(theirs, x, *vectors), probe.outcome(mine, x, *vectors)) for x in inputs):
            x, half = inputs[0], torch.bfloat16
            mixed = (
                probe.outcome(theirs, x.to(half), *vectors),
                probe.outcome(theirs, x, *(y.to(half) for y in vectors)),
            )
            widens, narrows = (y is not None and y[0].dtype == of for y, of in zip(mixed, (x.dtype, half), strict=True))
            if widens and not shapes:
                break
            return replace(part, widens=widens, narrows=narrows)
    return "it is neither an RMS norm nor a LayerNorm of the last axis"
