"""Lets a block recompute for itself, where Transformers would checkpoint its layer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from tilewright.hf.switch import is_wrapped, part_of, why_declined
from tilewright.runtime.torch_compat import hooks_of

CHECKPOINT = "_gradient_checkpointing_func"


class Recomputing:
    """Takes the place of a layer's checkpointing function."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, call: Any, *args: Any) -> Any:
        if not torch.compiler.is_compiling() and isinstance(call, functools.partial):
            layer: Any = call.args[0] if call.args else getattr(call.func, "__self__", None)
            if (
                _is_only_its_block(layer)
                and (out := part_of(layer).recomputing(layer, args, call.keywords)) is not None
            ):
                return out
        return self.stock(call, *args)


def checkpoints_call(layer: Module) -> bool:
    """Older releases of Transformers checkpoint a layer's call, with its hooks. Newer ones do so in its `forward`."""
    return type(layer).__call__ is not Module.__call__


def _is_only_its_block(layer: Any) -> bool:
    if not isinstance(layer, Module) or not hasattr(part_of(layer), "recomputing") or why_declined(layer):
        return False
    return not (checkpoints_call(layer) and (hooks_of(layer) or is_wrapped(layer) or layer._compiled_call_impl))


def take_over(layer: Module) -> None:
    """Lets the layer's block recompute for itself, in the place of PyTorch's plain checkpoint.

    Checkpointing may be turned on at any time, so each call asks.
    """
    if torch.compiler.is_compiling() or type(found := layer.__dict__.get(CHECKPOINT)) is not functools.partial:
        return
    is_plain = found.func is torch.utils.checkpoint.checkpoint and found.keywords.keys() <= {"use_reentrant"}
    if is_plain and hasattr(part_of(layer), "recomputing"):
        layer.__dict__[CHECKPOINT] = Recomputing(found)


def give_back(layer: Module) -> None:
    if isinstance(found := vars(layer).get(CHECKPOINT), Recomputing):
        vars(layer)[CHECKPOINT] = found.stock
