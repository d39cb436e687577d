"""The epilogue of most products: a chain of `steps`, which each chunk of the sums passes through."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams, Memory, Place, absolute, chunk_place, links
from tilewright.ops.gemm.epilogues.steps import Step, activation, bias, padding, residual, row_sum_span
from tilewright.ops.gemm.kernels.activations import Activation
from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.runtime.arguments import Constant, as_4d
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given


@dataclass(frozen=True)
class Chain(Epilogue):
    steps: Sequence[Step] = ()
    preact: Tensor | None = None  # The backward pass keeps the values here, as they are after
    before_preact: int = 0  # this many of the steps.
    accumulates: bool = False  # whether to add the result to what `out` holds
    ragged: bool = False  # whether there may be rows past the last offset, which must stay 0
    # Whether to round the result first and then add it, as autograd would. Unless it is `None`, the kernel is told that
    # at run time, so that one serves both the first micro-batch and the later ones.
    adds: bool | None = None

    @staticmethod
    def of_layer(
        biases: Tensor | None,
        name: str,
        dtype: torch.dtype,
        after: Sequence[Step],
        preact: Tensor | None,
        **settings: Any,
    ) -> "Chain":
        """A bias, an activation whose result is of this type, and then the other steps."""
        function = Activation.named(name, dtype)
        steps = []
        if biases is not None:
            steps.append(
                bias.step(as_4d(biases[None] if biases.ndim == 1 else biases[:, None]).chunk(function.halves, 3))
            )
        activating = [activation.step(function)] if name or preact is not None else []
        return Chain([*steps, *activating, *after], preact, len(steps), **settings)

    @property
    def heavy(self) -> bool:
        return any(step.heavy for step in self.steps)

    @property
    def light(self) -> bool:
        moved = (x for step in self.steps for x in (step.row_load, *step.loads, *step.stores, step.row_sums))
        return not self.accumulates and all(x is None for x in moved)

    def row_sum_span(self, out: Tensor) -> int:
        return row_sum_span(out.dtype) if any(step.row_sums is not None for step in self.steps) else 0

    def params(self, plan: Plan, matrices: Matrices, config: Config, memory: Memory) -> EpilogueParams:
        out = memory.reduce_add(matrices.out) if self.accumulates else memory.output(matrices.out)
        if out is None:
            adding = dataclasses.replace(self, steps=[*self.steps, residual.step(matrices.out)], accumulates=False)
            return adding.params(plan, matrices, config, memory)
        out = out if self.adds is None else out._replace(adds=int(self.adds))
        early, later = self.linked(matrices, memory)
        if self.heavy:  # It has no registers to keep anything for later.
            loads = next(step.loads for step in self.steps if step.heavy)
            return EpilogueParams(out, (None, early), finish, memory.prefetched(tuple(map(as_4d, loads))))
        late = (out,) if self.preact is None else tuple(map(memory.output, as_4d(self.preact).chunk(config.halves, 3)))
        stores = sum(len(step.stores) for step in self.steps) + (later is not None)
        return EpilogueParams(out, (early, later), finish, late=late, early_stores=Constant(max(stores, 1)))

    def linked(self, matrices: Matrices, memory: Memory) -> tuple[links.Links | None, links.Links | None]:
        """The steps before the pre-activation, and those after it. If none is kept, all come before."""
        steps = list(self.steps)
        if self.ragged and not all(step.keeps_zeros for step in steps):
            steps.append(padding.step())
        cut = len(steps) if self.preact is None else self.before_preact
        found = links.link(steps, matrices, memory)
        return links.joined(found[:cut]), links.joined(found[cut:])


@triton.jit
def finish(
    epilogue: EpilogueParams, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """The first links lead to the late outputs. If there are more, they lead on to `out`, which is stored at once."""
    COUNT: tl.constexpr = len(chunks) // CONFIG.halves
    EARLY: tl.constexpr = links.store_count(epilogue.state[0])
    STORES: tl.constexpr = EARLY + (links.store_count(epilogue.state[1]) + 1 if given(epilogue.state[1]) else 0)
    first, late = absolute(within), ()
    for i in tl.static_range(COUNT):
        values = (chunks[i], chunks[COUNT + i]) if CONFIG.halves == 2 else (chunks[i],)
        place = chunk_place(first, i)
        if given(epilogue.state[0]):
            values = links.follow(epilogue.state[0], values, place, epilogue.prefetched, context, i, i * STORES, CONFIG)
        if given(epilogue.state[1]):
            results = links.follow(
                epilogue.state[1], values, place, epilogue.prefetched, context, i, i * STORES + EARLY, CONFIG
            )
            epilogue.out.store(epilogue.out, place, results[0], context, (i + 1) * STORES - 1, CONFIG)
        late += values
    return late
