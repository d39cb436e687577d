"""Registers functions with PyTorch's dispatcher, and goes around it when nobody is watching.

The dispatcher's path through Python costs more than a small kernel takes. It is needed only while something traces or
intercepts operations: `torch.compile`, a dispatch mode such as selective checkpointing, or a tensor subclass.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("tilewright", "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)


class Operation:
    """`torch.ops.tilewright.<name>`, with a schema read from the function's annotations. Call it positionally.

    Its tensors come first, either as separate arguments or all in one list.
    """

    def __init__(self, function: Callable[..., Any], name: str = "", mutates: tuple[str, ...] = ()) -> None:
        self.function, self.name = function, name or function.__name__.lstrip("_")
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        _library.define(self.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(self.name, function, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.tilewright, self.name).default
        is_tensor = [p.annotation in (Tensor, Tensor | None) for p in inspect.signature(function).parameters.values()]
        count = sum(is_tensor)
        if not all(is_tensor[:count]):
            raise TypeError(f"the tensors of {self.name} must be its first arguments")
        self._tensors = operator.itemgetter(slice(count) if count else 0)
        self._differentiable: Callable[..., Any] = function

    def fake(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates the function that gives the results' shapes, strides and types."""
        torch.library.register_fake(self.registered, function, lib=_library)
        return function

    def differentiate(self, remember: Callable[..., None], backward: Callable[..., Any]) -> None:
        """`remember(ctx, inputs, output)` and `backward(ctx, *grads)`, as for an `autograd.Function`."""
        torch.library.register_autograd(self.registered, backward, setup_context=remember, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self.function(*inputs)
            remember(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._differentiable = node.apply

    def refuse_gradients(self) -> None:
        """For the steps of a backward pass: differentiating them raises."""
        self._differentiable = self._refusing

    def _refusing(self, *inputs: Any) -> Any:
        with torch.no_grad():
            results = self(*inputs)
        sources = [x for x in self._tensors(inputs) if x is not None and x.requires_grad]
        if isinstance(results, Tensor):
            return _Refusal.apply(results, *sources)
        return type(results)(_Refusal.apply(result, *sources) for result in results)

    def _refuse_tangents(self, inputs: tuple[Any, ...]) -> None:
        """PyTorch would drop them without a word, which reads as a derivative of 0."""
        for x in self._tensors(inputs):
            if x is not None and forward_ad.unpack_dual(x).tangent is not None:
                raise RuntimeError("tilewright's operations have no forward-mode derivative: use backward passes")

    def __call__(self, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0:
            self._refuse_tangents(inputs)
        if torch.compiler.is_compiling():
            return self.registered(*inputs)
        watched = (
            torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
        )
        recorded = False
        for x in self._tensors(inputs):
            if x is not None:
                watched = watched or type(x) not in _ORDINARY or x.is_meta
                recorded = recorded or x.requires_grad
        if recorded and torch.is_grad_enabled() and (not watched or self._differentiable == self._refusing):
            return self._differentiable(*inputs)
        return (self.registered if watched else self.function)(*inputs)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("tilewright's operations are differentiable only once: they have no second derivative")


def nothing(like: Tensor) -> Tensor:
    """What an operation returns in place of a result that was not asked for; a schema cannot return `None`."""
    return torch.empty(0, dtype=like.dtype, device=like.device)
