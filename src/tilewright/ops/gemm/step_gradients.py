"""The gradients of the steps that follow the activation, in every operation and number format that has them.

They come from each step's definition in plain PyTorch, so a new step needs no gradient of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.gemm import lora, reference

ADDENDS = {"residual"}  # These steps only add their argument, so their gradients need no values.


def need_values(options: Any) -> bool:
    """Whether the backward pass must be able to compute the product again."""
    return not all(name in ADDENDS or lora.is_adapters(name) for name in options.extra_names.split())


def through_steps(
    forward: Callable[[Any, Any], Tensor], t: Any, options: Any, grad: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Goes back from the result's gradient to that of the activation's result, and those of the steps' tensors."""
    if not options.extra_names:
        return grad, ()
    (adapted, bare), (t, options) = lora.apart(t, options)
    if not need_values(options):
        return grad, (grad,) * len(options.extra_names.split())
    bare = bare._replace(out_dtype=sum_type(options.out_dtype), keep_preact=False)
    before, *tensors = (x.detach().requires_grad_() for x in (forward(adapted, bare), *(t.extras or ())))
    with torch.enable_grad():
        after = reference.take_steps(before, t._replace(extras=tuple(tensors)), options)
    grad, *of_tensors = torch.autograd.grad(after, (before, *tensors), grad.to(after.dtype))
    return grad, tuple(of_tensors)
