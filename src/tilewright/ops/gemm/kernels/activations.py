"""The activations and their derivatives, for every kernel."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tilewright.ops.common.elements import complement, sigmoid
from tilewright.ops.gemm.problem import GATES


@dataclass(frozen=True)
class Activation:
    function: str
    halves: int  # This is 2 for a gate, and otherwise 1.
    half_precision: bool  # allows shortcuts whose error is far below that of a half-precision result

    @staticmethod
    def named(name: str, result: torch.dtype) -> "Activation":
        return Activation(GATES.get(name, name), 1 + (name in GATES), result.itemsize <= 2)


@triton.jit
def normal(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The normal distribution's function and its density.

    In half precision the first is the sigmoid of an odd polynomial, fitted to err by at most 4e-6. With `erf`,
    a backward epilogue overflows the instruction cache and takes three times as long.
    """
    if ACTIVATION.half_precision:
        square = x * x
        series = -3.29904e-4 + square * (-9.21380e-5 + square * 3.38557e-6)
        root = tl.rsqrt(1 + tl.exp2(x * (-2.30211432 + square * (-0.10514166 - square * series))))
        return root * root, tl.exp2(square * -0.7213475204444817 - 1.3257480647361592)
    else:
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476), 0.3989422804014327 * tl.exp(-0.5 * x * x)


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Comparisons are written so that NaN passes through. The compiler drops the derivative where it is not used."""
    HALF: tl.constexpr = ACTIVATION.half_precision
    if ACTIVATION.function == "relu":
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0).to(x.dtype)
    elif ACTIVATION.function == "leaky_relu":
        derivative = tl.where(x > 0, 1.0, (x <= 0).to(x.dtype) * 0.01)
        return tl.where(x > 0, x, x * 0.01), derivative
    elif ACTIVATION.function == "relu2":
        positive = tl.where(x <= 0, 0.0, x)
        return positive * positive, 2 * positive
    elif ACTIVATION.function == "sigmoid":
        s = sigmoid(x, HALF)
        return s, s * complement(s, x, HALF)
    elif ACTIVATION.function == "silu":
        s = sigmoid(x, HALF)
        return x * s, s * (1 + x * complement(s, x, HALF))
    elif ACTIVATION.function == "gelu":
        cdf, density = normal(x, ACTIVATION)
        return x * cdf, cdf + x * density
    else:
        tl.static_assert(ACTIVATION.function == "gelu_tanh")
        inner = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
        s = sigmoid(inner, HALF)  # (1 + tanh(u)) / 2 = sigmoid(2 u)
        return x * s, s + x * s * complement(s, inner, HALF) * 1.5957691216057308 * (1 + 0.134145 * x * x)


@triton.jit
def activate(preact: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.function == "":
        return preact[0]
    else:
        value, _ = value_and_slope(preact[0], ACTIVATION)
        if ACTIVATION.halves == 2:
            value *= preact[1]
        return value


@triton.jit
def differentiate(preact: tl.tuple, grad: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """The activation's value, and the gradient of each half of `preact`."""
    if ACTIVATION.function == "":
        return preact[0], (grad,)
    else:
        value, derivative = value_and_slope(preact[0], ACTIVATION)
        if ACTIVATION.halves == 2:
            return value * preact[1], (grad * preact[1] * derivative, grad * value)
        else:
            return value, (grad * derivative,)
