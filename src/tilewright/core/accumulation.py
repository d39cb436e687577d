"""When a backward pass may add a weight's gradient to `.grad` itself, and so save autograd a pass over both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.torch_compat import accumulates_every_leaf, is_hooked, memory_is_value


def grads_to_add_to(edges: Sequence[tuple[Any, int]]) -> tuple[Tensor, ...]:
    """Returns the `.grad` behind each of a node's `next_functions`, or none at all if adding to them could be seen.

    The node then returns `None` for them. Autograd still visits each weight, so DDP learns that it is ready.
    """
    if not accumulates_every_leaf():
        return ()
    grads = []
    for node, _ in edges:
        if node is None:
            continue
        if (weight := getattr(node, "variable", None)) is None or (grad := weight.grad) is None:
            return ()
        is_plain = memory_is_value(grad) and not grad.requires_grad and grad.is_contiguous()
        if not is_plain or grad.dtype != weight.dtype or grad.shape != weight.shape or is_hooked(node):
            return ()
        grads.append(grad)
    if len({grad.data_ptr() for grad in grads}) < len(grads):
        return ()
    torch.autograd.graph.increment_version(grads)
    return tuple(grads)
