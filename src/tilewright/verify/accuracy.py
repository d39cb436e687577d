"""Runs a case on a backend, beside the truth and the yardstick that `rule` compares it with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.core.backends import BACKENDS
from tilewright.ops.gemm.checks import why_no_fp8
from tilewright.verify import rule
from tilewright.verify.rule import Outcome

Inputs = dict[str, Any]
TYPE_OPTIONS = ("precision", "out_dtype")
CONSTANTS: tuple[str, ...] = ("alibi_slopes", "cos", "sin", "queries", "k_pages", "v_pages", "fixed_sinks")
CONSTANTS += ("class_weight", "scale", "teacher_x", "teacher_weight")
# What is rounded to the narrowest type on the way to an LSE or a loss.
OPERANDS = ("q", "k", "v", "x", "weight", "queries", "k_pages", "v_pages", "teacher_x", "teacher_weight")


class Maker:
    """Seeded inputs, of order 1: small values would hide wrong ones."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.dtype = dtype
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def offsets(self, *sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor([0, *sizes]).cumsum(0).to(self.device, dtype)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]  # the same in stock PyTorch, without the options that choose types
    inputs: Callable[[Maker], Inputs]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    narrowest: torch.dtype | None = None  # The narrowest type that the case computes in, if that is not `dtype`.
    backends: tuple[str, ...] = BACKENDS
    large: bool = False  # too slow for Triton's interpreter
    essential: bool = False  # part of `tilewright check`

    def serves(self, backend: str, device: torch.device | str = "cpu") -> bool:
        if self.options.get("fp8") and backend != "reference" and why_no_fp8(torch.device(device)):
            return False
        half = (self.narrowest or self.dtype) in (torch.bfloat16, torch.float16)
        return backend in self.backends and (half or backend not in ("hopper", "ampere"))


def differentiated(function: Callable[..., Any], inputs: Inputs, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """The results, and each float input's gradient, with the float inputs first converted to `dtype`.

    `function` may name its results, in a dictionary.
    """
    leaves = {
        name: x.detach().to(dtype or x.dtype).requires_grad_(name not in CONSTANTS)
        for name, x in inputs.items()
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    with torch.random.fork_rng([x.device.index for x in leaves.values() if x.is_cuda][:1]):
        torch.manual_seed(1)
        returned = function(**(inputs | leaves))
    results = returned
    if not isinstance(returned, dict):
        results = dict(zip(("out", "lse"), returned if isinstance(returned, tuple) else (returned,), strict=False))
    make = Maker(torch.bfloat16, next(iter(results.values())).device)
    make.generator.manual_seed(2)
    incoming = [make(*result.shape).to(result.dtype) for result in results.values()]  # exact in every type
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    if wanted:
        grads = torch.autograd.grad(list(results.values()), list(wanted.values()), incoming, materialize_grads=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(wanted, grads, strict=True)}
    return {name: result.detach() for name, result in results.items()}


def failures(case: Case, backend: str, device: torch.device | str, draws: int = 1) -> list[str]:
    """What breaks the rule, if anything. Several draws of the inputs count as one batch."""
    return [f"{name} {error}" for name, error in errors(case, backend, device, draws) if not error.allowed]


def errors(case: Case, backend: str, device: torch.device | str, draws: int = 1) -> Iterator[tuple[str, rule.Error]]:
    drawn = [_outcomes(case, backend, Maker(case.dtype, device, 10 * i)) for i in range(draws)]
    for name in drawn[0]:
        for error in rule.errors(name, [draw[name] for draw in drawn], case.narrowest or case.dtype):
            yield name, error


def _outcomes(case: Case, backend: str, make: Maker) -> dict[str, Outcome]:
    inputs = case.inputs(make)
    narrowest = case.narrowest or case.dtype
    untyped = inputs | {name: value for name, value in case.options.items() if name not in TYPE_OPTIONS}
    with tw.backend("reference"):
        truths = differentiated(case.ours, untyped, torch.float64)
    yardsticks = differentiated(case.plain, untyped, narrowest)
    if never_rounded := [name for name in truths if rule.is_never_rounded(name, narrowest)]:
        rounded = {name: untyped[name].to(narrowest) for name in OPERANDS if name in untyped}
        wide = differentiated(case.plain, untyped | rounded, torch.float32)
        yardsticks |= {name: wide[name] for name in never_rounded}
    poison_allocator(make.device)
    with tw.backend(backend):
        results = differentiated(case.ours, inputs | case.options)
    return {name: Outcome(truth, yardsticks[name], results[name]) for name, truth in truths.items()}


def poison_allocator(device: torch.device | str) -> None:
    """Leave NaN in the memory that the next tensors will get, so that an unwritten element shows."""
    if torch.device(device).type == "cuda":
        sizes = [2**25] * 2 + [2**17] * 32  # for both of the allocator's pools
        held = [torch.full((size,), torch.nan, dtype=torch.bfloat16, device=device) for size in sizes]
        del held
