"""The row kernel of distillation: from a student's and a teacher's logits to their divergence, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.elements import at
from tilewright.ops.loss.kernels.logits import Head, capped, exp, targets, through_softcap
from tilewright.ops.loss.kernels.statistics import NOTHING
from tilewright.ops.loss.problem import gain
from tilewright.runtime.arguments import Size, Strided, scalar, strided
from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import given
from tilewright.runtime.types import Float, Int, Pointer

BLOCK = tl.constexpr(2048)


class Model(NamedTuple):
    head: Head
    sums: Strided  # Its logits, before their scale and cap.


class Divergence(NamedTuple):
    student: Model
    teacher: Model
    size: Int
    beta: Float | None  # This is `None` at either end, where the mixture is one of the two models.
    is_reverse: bool
    unit: Float  # The gradient of a token's loss.
    losses: Pointer
    entropy: Pointer
    grad: Strided
    keeps_grad: Int  # This is not compiled in, or the sums would be added in another order without a gradient.


def run(
    plan: Plan,
    heads: tuple[Head, Head],
    sums: tuple[Tensor, Tensor],
    beta: float,
    out: tuple[Tensor, Tensor],
    grad: Tensor,
    keeps_grad: bool,
) -> None:
    """The student comes first in each pair, and `out` is for the losses and the student's entropy."""
    (rows, size), dtype = sums[0].shape, sums[0].dtype
    student, teacher = (Model(head, strided(x)) for head, x in zip(heads, sums, strict=True))
    weight = scalar(beta, dtype) if 0 < beta < 1 else None
    unit = scalar(gain(grad), dtype)
    problem = Divergence(
        student, teacher, Size(size), weight, bool(beta == 1), unit, *out, strided(grad), int(keeps_grad)
    )
    plan.launch(divergence_kernel, rows, problem, num_warps=8)


@triton.jit
def load_logits(model: Model, start: tl.tensor, p: Divergence) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)
    sums = tl.load(at(model.sums, tl.program_id(0), columns), columns < p.size, other=0.0)
    return tl.where(columns < p.size, capped(model.head, sums, model.head.scale), -float("inf")).to(p.unit.dtype)


@triton.jit
def normalizer(model: Model, p: Divergence) -> tuple[tl.tensor, tl.tensor]:
    """The LSE in two parts that keep more digits: the largest logit, and the logarithm of a sum."""
    tops, totals = tl.full([BLOCK], NOTHING, p.unit.dtype), tl.zeros([BLOCK], p.unit.dtype)
    for start in range(0, p.size, BLOCK):
        logits = load_logits(model, start, p)
        ratio, is_top = exp(-tl.abs(logits - tops)), logits > tops
        totals, tops = tl.where(is_top, totals * ratio + 1, totals + ratio), tl.where(is_top, logits, tops)
    top = tl.max(tops, 0)
    return top, tl.log(tl.sum(totals * exp(tops - top), 0))


@triton.jit
def weighted(probs: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """A class that cannot occur adds nothing."""
    return tl.where(probs == 0, 0.0, probs * logs)


@triton.jit
def compare(p: Divergence, start: tl.tensor, of_student: tl.tuple, of_teacher: tl.tuple) -> tl.tuple:
    """The student's logits and log-probabilities, the teacher's, and those of the distribution they are held to."""
    logits = load_logits(p.student, start, p)
    student = logits - of_student[0] - of_student[1]
    teacher = load_logits(p.teacher, start, p) - of_teacher[0] - of_teacher[1]
    if given(p.beta):
        top = tl.maximum(tl.maximum(student, teacher), NOTHING)
        mixture = top + tl.log(p.beta * exp(teacher - top) + (1 - p.beta) * exp(student - top))
    else:
        mixture = teacher if p.is_reverse else student
    return logits, student, teacher, mixture


@triton.jit
def store_gradient(p: Divergence, start: tl.tensor, grad: tl.tensor, logits: tl.tensor, live: tl.tensor) -> None:
    columns, grad = start + tl.arange(0, BLOCK), through_softcap(p.student.head, grad * p.unit, logits)
    is_kept = (columns < p.size) & (p.keeps_grad != 0)
    tl.store(at(p.grad, tl.program_id(0), columns), tl.where(live, grad, 0.0), is_kept)


@triton.jit
def divergence_kernel(p: Divergence) -> None:
    """KL(teacher, student) has its gradient at once. The others' needs the row's sum, and so one more pass."""
    IS_FORWARD: tl.constexpr = not given(p.beta) and not p.is_reverse
    row = tl.program_id(0)
    _, live = targets(p.student.head, row, row >= 0)
    of_student, of_teacher = normalizer(p.student, p), normalizer(p.teacher, p)
    from_student = tl.zeros([BLOCK], p.unit.dtype)
    from_teacher, entropy = from_student, from_student
    for start in range(0, p.size, BLOCK):
        logits, student, teacher, mixture = compare(p, start, of_student, of_teacher)
        from_student += weighted(exp(student), student - mixture)
        from_teacher += weighted(exp(teacher), teacher - mixture)
        entropy -= weighted(exp(student), student)
        if IS_FORWARD:
            store_gradient(p, start, exp(student) - exp(teacher), logits, live)
    own = tl.sum(from_student, 0)
    if given(p.beta):
        loss = p.beta * tl.sum(from_teacher, 0) + (1 - p.beta) * own
    else:
        loss = own if p.is_reverse else tl.sum(from_teacher, 0)
    tl.store(p.losses + row, tl.where(live, loss, 0.0))
    tl.store(p.entropy + row, tl.where(live, tl.sum(entropy, 0), 0.0))
    if not IS_FORWARD:
        for again in range(0, p.size * p.keeps_grad, BLOCK):
            found = compare(p, again, of_student, of_teacher)
            grad = weighted(exp(found[1]), found[1] - found[3] - own)
            store_gradient(p, again, grad * (1 - p.beta) if given(p.beta) else grad, found[0], live)
