"""Compares a part of a model with our form of it, on small tensors on the CPU."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.backends import backend
from tilewright.hf.functions import shadowed
from tilewright.hf.origin import code_of, why_not_stock
from tilewright.runtime.torch_compat import unobserved

TOLERANCE = 2e-5  # This is relative to a row's size. GELU and its tanh form differ by ten times as much.

THRESHOLDS = {"clamp", "clamp_", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "where", "nan_to_num"}


def why_not(module: Module) -> str | None:
    """Why no probe could show what the module computes. A threshold may lie beyond any input that is tried."""
    if found := THRESHOLDS & code_of(type(module), "forward").names:
        return why_not_stock(module) or f"it uses {min(found)}"
    return why_not_stock(module)


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Sets the caller's device, autocast, gradient mode, checkpointing, ZeRO-3 and random generator aside."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
        stack.enter_context(unobserved())
        stack.enter_context(backend("reference"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if deepspeed := sys.modules.get("transformers.integrations.deepspeed"):  # Else TRL would gather the weights.
            stack.enter_context(shadowed(deepspeed, "_hf_deepspeed_config_weak_ref", None))
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def outcome(function: Callable[..., Any], *inputs: Tensor) -> list[Tensor] | None:
    """The function's results and its inputs' gradients, or `None` if it does not take such inputs."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    try:
        returned = function(*leaves)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        incoming = [torch.arange(1, x.numel() + 1).view(x.shape).cos().to(x.dtype) for x in results]
        return [*results, *torch.autograd.grad(results, leaves, incoming)]
    except Exception:  # a module that is something else may fail in any way
        return None


def agree(theirs: Sequence[Tensor] | None, ours: Sequence[Tensor] | None) -> bool:
    """Results that are empty or all 0 would agree with anything, and so never do."""
    if theirs is None or ours is None or [x.shape for x in theirs] != [x.shape for x in ours] or not theirs[0].any():
        return False
    pairs = zip(torch.atleast_1d(theirs), torch.atleast_1d(ours), strict=True)
    return all(((x - y).norm(dim=-1) <= TOLERANCE * y.norm(dim=-1)).all() for x, y in pairs)
