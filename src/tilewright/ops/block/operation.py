"""The one autograd node, which runs one plan in each pass."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.core import dispatch
from tilewright.core.accumulation import grads_to_add_to
from tilewright.core.rehearsal import Rehearsed
from tilewright.ops.block import checks
from tilewright.ops.block.problem import Backward, Inputs, Options, grad_of
from tilewright.runtime.torch_compat import direct_apply

OTHERS = len(Inputs._fields) - 1  # This many of the inputs come before the layer's tensors.


def _passes(backend: str) -> Any:
    from tilewright.ops.block.kernels.passes import Passes

    return Passes(backend)


def _no_kernels(tensors: object, options: object) -> NoReturn:
    raise RuntimeError("no kernel backend can serve this block")


def _going_on(entry: Callable[[Any, Options], Any]) -> Callable[[Any, Options], Any]:
    """A rehearsal goes on to the backward pass, with results that have no memory."""

    def run(tensors: Any, options: Options) -> Any:
        try:
            return entry(tensors, options)
        except Rehearsed as rehearsed:
            return rehearsed.results

    return run


family = dispatch.Family("block", **{x: functools.partial(_passes, x) for x in ("hopper", "ampere", "portable")})
forward = _going_on(family.entry(_no_kernels, lambda backend: backend.forward, checks.inputs))
before_attention = _going_on(family.entry(_no_kernels, lambda backend: backend.before_attention, checks.inputs))
after_attention = _going_on(family.entry(_no_kernels, lambda backend: backend.after_attention, checks.attended))
_backward = _going_on(family.entry(_no_kernels, lambda backend: backend.backward, checks.backward))


class DecoderBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Inputs, Options], x: Tensor, *tensors: Tensor) -> Any:
        t, options = call
        out, kept, keys = forward(t, options)
        ctx.options, ctx.kept = options, kept.names
        # A first micro-batch has no `.grad` to add to, and need not look for any.
        trained = next(itertools.compress(tensors, ctx.needs_input_grad[2:]), None)
        ctx.may_add = trained is not None and trained.is_leaf and trained.grad is not None
        ctx.save_for_backward(*t[:OTHERS], *tensors, *kept.tensors)
        ctx.set_materialize_grads(False)
        return (out, *keys) if keys else out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, k_grad: Any = None, v_grad: Any = None) -> tuple[Tensor | None, ...]:
        saved, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[2:]
        names = ctx.options.names + ctx.kept
        extras = saved[OTHERS:]
        if ctx.may_add and (grads := grads_to_add_to(ctx.next_functions[1:])):
            names += tuple([grad_of(name) for name, needed in zip(names, needs_grad, strict=False) if needed])
            extras += grads
        grad = torch.zeros_like(saved[0]) if grad is None else grad.resolve_neg()
        b = Backward(grad, k_grad, v_grad, Inputs._make((*saved[:OTHERS], extras)))
        return None, *_backward(b, ctx.options._replace(names=names, needs_grad=needs_grad))


_apply = direct_apply(DecoderBlock)


def block(t: Inputs, options: Options) -> Any:
    return _apply((t, options), t.x, *t.extras)
