"""A chain of steps on each chunk of the sums, and then its store. A step is the file here that bears its name."""

import importlib
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import triton
import triton.language as tl

from tilewright.ops.gemm.kernels.epilogues import (
    Epilogue,
    Memory,
    Output,
    Place,
    absolute,
    chunk_place,
)
from tilewright.ops.gemm.kernels.product import Config, Product
from tilewright.ops.gemm.problem import GATES
from tilewright.runtime.arguments import Constant
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of, given
from tilewright.runtime.types import Function, Int, State


class Step(NamedTuple):
    """`apply(state, values, place, context, NTH, CONFIG)` gives the new `values`: a tuple, of two before a gate.

    It is unrolled for each chunk of a tile, so keep it short: a long one overflows the instruction cache.
    """

    state: State
    apply: Function
    keeps_zeros: bool = False
    stores: Int = Constant(0)  # that it makes for each chunk
    first_store: Int = Constant(0)


class StepModule(Protocol):
    def step(self, argument: Any, product: Product, memory: Memory, /) -> Step: ...


class Chain(NamedTuple):
    steps: tuple[Step, ...] | None
    stores: Int  # for each chunk


@dataclass(frozen=True)
class Elementwise:
    steps: dict[str, Any] = field(default_factory=dict)  # each one's argument, in order; None leaves it out

    heavy: ClassVar[bool] = False

    @property
    def halves(self) -> int:
        return 1 + (self.steps.get("activation") in GATES)

    def epilogue(self, plan: Plan, product: Product, config: Config, memory: Memory) -> Epilogue:
        steps = [_step(name, x, product, memory) for name, x in self.steps.items() if x is not None]
        if config.ragged == "m" and not all(step.keeps_zeros for step in steps):
            steps.append(_step("padding", None, product, memory))
        stores = 0
        for i, step in enumerate(steps):
            steps[i], stores = step._replace(first_store=Constant(stores)), stores + step.stores.value
        return Epilogue(memory.output(product.out), Chain(tuple(steps) or None, Constant(stores + 1)), finish)


def _step(name: str, argument: Any, product: Product, memory: Memory) -> Step:
    module: StepModule = importlib.import_module(f"{__package__}.{name}")
    return module.step(argument, product, memory)


@triton.jit
def finish(
    epilogue: Epilogue, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> None:
    HALVES: tl.constexpr = CONFIG.columns // CONFIG.width
    COUNT: tl.constexpr = len(chunks) // HALVES
    first = absolute(within)
    for i in tl.static_range(COUNT):
        values = (chunks[i], chunks[COUNT + i]) if HALVES == 2 else (chunks[i],)
        finish_chunk(epilogue.out, epilogue.state, values, chunk_place(first, i), context, i, CONFIG)


@triton.jit
def finish_chunk(
    out: Output,
    chain: Chain,
    values: tl.tuple,
    place: Place,
    context: tl.tuple,
    CHUNK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if given(chain.steps):
        for i in tl.static_range(count_of(chain.steps)):
            values = take(chain.steps[i], values, place, context, CHUNK * chain.stores, CONFIG)
    out.store(out, place, values[0], context, (CHUNK + 1) * chain.stores - 1, CONFIG)


@triton.jit
def take(
    step: Step, values: tl.tuple, place: Place, context: tl.tuple, EARLIER: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    return step.apply(step.state, values, place, context, EARLIER + step.first_store, CONFIG)
