"""The kernel for gpt-oss's gate, on either kernel backend. Its halves are interleaved, which rules out an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.elements import widened
from tilewright.ops.moe.problem import Gate, Gated
from tilewright.runtime.arguments import Size, scalar
from tilewright.runtime.integers import cdiv
from tilewright.runtime.plan import Plan

PAIRS = tl.constexpr(1024)


def clamped_gate(plan: Plan, t: Gated, gate: Gate) -> Tensor:
    rows, width = t.preact.shape
    out = plan.empty((rows, width // 2 if t.grad is None else width), t.preact.dtype)
    sizes = (Size(rows * width // 2), Size(rows * width))
    numbers = (scalar(x, out.dtype) for x in (gate.alpha, gate.limit))
    plan.launch(gate_kernel, cdiv(sizes[0], PAIRS.value), t.preact, t.grad, out, *sizes, *numbers)
    return out


@triton.jit
def gate_kernel(
    preact: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    size: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
) -> None:
    """Writes the gate's value, or with `grad` the gradient of `preact`. The comparisons let NaN through."""
    first = tl.program_id(0).to(tl.int64) * PAIRS
    single, double = first + tl.arange(0, PAIRS), 2 * first + tl.arange(0, 2 * PAIRS)
    x, y = widened(tl.load(preact + double, double < size, other=0.0)).reshape([PAIRS, 2]).split()
    limit += tl.zeros_like(x)
    gate, linear = tl.where(x > limit, limit, x), tl.where(y > limit, limit, tl.where(y < -limit, -limit, y)) + 1
    opening = 1 / (1 + tl.exp(-alpha * gate))
    if grad is None:
        tl.store(out + single, (linear * gate * opening).to(out.dtype.element_ty), single < pairs)
    else:
        incoming = tl.load(grad + single, single < pairs, other=0.0).to(x.dtype) * opening
        if preact.dtype.element_ty.primitive_bitwidth == 16:
            closing = 1 - opening
        else:  # near 1, subtracting keeps too few digits
            closing = 1 / (1 + tl.exp(alpha * gate))
        x_grad = tl.where(x > limit, 0.0, incoming * linear * (1 + alpha * gate * closing))
        y_grad = tl.where(tl.abs(y) > limit, 0.0, incoming * gate)
        both = tl.join(x_grad, y_grad).reshape([2 * PAIRS])
        tl.store(out + double, both.to(out.dtype.element_ty), double < size)
