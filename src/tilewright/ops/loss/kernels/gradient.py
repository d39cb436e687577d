"""The epilogue that turns a tile of logits, computed again, into their gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams, Memory, Place, absolute, row_vector
from tilewright.ops.gemm.matrices import Config, Matrices
from tilewright.ops.loss.kernels.logits import (
    Head,
    exp,
    logits,
    of_classes,
    own_scales,
    relative,
    targets,
    through_softcap,
)
from tilewright.ops.loss.kernels.statistics import NOTHING
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Pointer


class Incoming(NamedTuple):
    """Two of each token's statistics, and the gradients of those that have one."""

    shift: Pointer
    log_total: Pointer
    entropy: Pointer
    log_prob_grad: Pointer
    lse_grad: Pointer
    mean_grad: Pointer
    entropy_grad: Pointer


@dataclass(frozen=True)
class Differentiate(Epilogue):
    head: Head
    incoming: Incoming

    def params(self, plan: Plan, matrices: Matrices, config: Config, memory: Memory) -> EpilogueParams:
        out = memory.output(matrices.out)
        return EpilogueParams(out, (self.head, self.incoming), finish, late=(out,))


@triton.jit
def finish(
    epilogue: EpilogueParams, chunks: tl.tuple, item: tl.tensor, within: Place, context: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    return differentiate(epilogue.state[0], epilogue.state[1], chunks, within)


@triton.jit
def differentiate(head: Head, incoming: Incoming, chunks: tl.tuple, within: Place) -> tl.tuple:
    """`p * (base + slope * log p) + at_target + everywhere`."""
    rows, grads = row_vector(absolute(within)), ()
    target, live = targets(head, rows, rows < within.tile.row_end)
    shift, log_total = of_rows(incoming.shift, rows, live), of_rows(incoming.log_total, rows, live)
    at_target, spread = of_rows(incoming.log_prob_grad, rows, live), of_rows(incoming.mean_grad, rows, live)
    derivative = -of_rows(incoming.entropy_grad, rows, live)
    base = (
        of_rows(incoming.lse_grad, rows, live) - at_target - spread + derivative * of_rows(incoming.entropy, rows, live)
    )
    base = tl.where(target[:, None] < 0, float("nan"), base)  # a target outside the vocabulary must not go unnoticed
    for i in tl.static_range(len(chunks)):
        values = logits(head, chunks[i], within, i)
        log_probs = values - shift - log_total
        probs = exp(log_probs)
        grad = probs * base + tl.where(within.columns == relative(target, within, i)[:, None], at_target, 0.0)
        if given(incoming.entropy_grad):
            grad += probs * tl.maximum(log_probs, NOTHING) * derivative
        if given(incoming.mean_grad) and given(head.smoothing_weights):
            grad += spread / head.size * of_classes(head.smoothing_weights, head, within, i)
        elif given(incoming.mean_grad):
            grad += spread / head.size
        if given(head.scales):
            grad *= own_scales(head, within)
        if given(head.scale):
            grad *= head.scale
        grads += (tl.where(live[:, None], through_softcap(head, grad, values), 0.0),)
    return grads


@triton.jit
def of_rows(vector: tl.tensor | None, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    if given(vector):
        return tl.load(vector + rows, live, other=0.0)[:, None]
    else:
        return rows[:, None] * 0
