"""Registers functions with PyTorch's dispatcher, and goes around it when nobody is watching.

The dispatcher's path through Python costs more than a small kernel takes. It is needed only while something traces,
intercepts or profiles operations, and for tensors whose memory is not simply their value.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core.backends import state
from tilewright.core.extras import O, T, by_name, from_leaves, leaves, names_of
from tilewright.core.rehearsal import Rehearsed, on_meta
from tilewright.core.schema import Schema
from tilewright.runtime import sources, torch_compat
from tilewright.runtime.torch_compat import in_forward_mode, is_watched, memory_is_value

_library = torch.library.Library("tilewright", "DEF")
sources.tag_compiled_graphs()

# What the backward pass gets: the inputs that it needs, and whatever else was kept.
Saved = tuple[T, Sequence[Tensor | None]]


def only_inputs(tensors: T, options: object, results: object) -> Saved[T]:
    return tensors, ()


class Operation(Generic[T, O]):
    """`torch.ops.tilewright.<name>`. It is called, like each function given here, with its tensors and its options.

    Args:
        name: Its name there.
        run: Computes the results, and gives `None` for one that was not asked for. Its annotations give the `Schema`.
        fake: Gives their shapes, strides and types.
        flop: Counts two for each multiplication of its matrix products, as PyTorch does.
        rehearses: Whether `run` may be tried on meta tensors, up to its first kernels. One that communicates may not.
    """

    def __init__(
        self,
        name: str,
        run: Callable[[T, O], Any],
        fake: Callable[[T, O], Any],
        flop: Callable[[T, O], int] | None = None,
        rehearses: bool = True,
    ) -> None:
        self.name = name
        self.run = run
        self.schema = Schema(name, run)
        self._outputs = 0  # how many of the results a call returns, if not all
        self._apply: Callable[..., Any] | None = None
        grouped = self.schema.grouped

        def flattened(function: Callable[[T, O], Any]) -> Callable[..., Any]:
            def call(*values: Any) -> Any:
                tensors, options = grouped(values)
                return self.schema.flat_results(function(tensors, options), options)

            return call

        def without_memory(tensors: T, options: O) -> Any:
            if state.rehearsal is not None and rehearses:
                self._rehearse(tensors, options)
            return fake(tensors, options)

        _library.define(f"{name}{self.schema}", tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, flattened(self._run_any), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Negative")  # PyTorch's own misses lists and `out`.
        packet = getattr(torch.ops.tilewright, name)
        self.registered = packet.default
        torch.library.register_fake(self.registered, flattened(without_memory), lib=_library)
        if flop is not None:
            torch_compat.register_flop_formula(packet, lambda *values, out_val=None: flop(*grouped(values)))

    def __call__(self, tensors: T, options: O) -> Any:
        if in_forward_mode():
            _refuse_tangents(tensors)
        if torch.compiler.is_compiling():
            return self._dispatch(tensors, options)
        direct, recorded = not is_watched(), False
        for x in leaves(tensors):
            if x is not None:
                direct, recorded = direct and memory_is_value(x), recorded or x.requires_grad
        if recorded and torch.is_grad_enabled():
            if self._apply is None:
                return self._refusing(tensors, options)
            if direct:
                return self._apply(tensors, options)
        if direct:
            return self._returned(self.run(tensors, options))
        _refuse_transforms(tensors)
        return self._dispatch(tensors, options)

    def differentiate(
        self,
        of: Any,
        backward: Callable[[T, O, Sequence[Any], Sequence[Any], Any], tuple[Any, ...]],
        save: Callable[[T, O, Any], Saved[T]] = only_inputs,
        outputs: int = 1,
    ) -> None:
        """Gives the operation a backward pass.

        Without one, asking for a gradient raises, which is what the steps of a backward pass need.

        Args:
            of: A named tuple whose fields are the tensors that get gradients, with `extras` last if they do.
            backward: Takes the saved inputs, the options, what else was kept, the outputs' gradients, and an `of` that
                tells which gradients are needed. Returns an `of` with those.
            save: Takes the tensors, the options and the results.
            outputs: How many of the results are for the caller. The others are only for `save`.
        """
        self._outputs, schema, names = outputs, self.schema, [name for name in of._fields if name != "extras"]
        places = [schema.tensors._fields.index(name) for name in names]

        def remember(ctx: Any, tensors: T, options: O, results: Any) -> None:
            inputs, kept = save(tensors, options, results)
            ctx.options, ctx.inputs = options, len(row := leaves(inputs))
            ctx.save_for_backward(*row, *kept)
            ctx.set_materialize_grads(False)

        def gradients(ctx: Any, grads: Sequence[Any], needs_grad: tuple[bool, ...]) -> Sequence[Tensor | None]:
            if all(grad is None for grad in grads):
                return [None] * len(needs_grad)
            saved = ctx.saved_tensors
            inputs = from_leaves(schema.tensors, saved[: ctx.inputs])
            kept = saved[ctx.inputs :]
            return leaves(backward(inputs, ctx.options, kept, grads, by_name(of, needs_grad)))

        def forward(ctx: Any, call: tuple[T, O], *_: Tensor | None) -> Any:
            results = self.run(*call)
            remember(ctx, *call, results)
            return self._returned(results)

        def set_up(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            remember(ctx, *schema.grouped(inputs), output)
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[outputs:])

        def in_schema_order(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            needs = dict(zip(schema.names, ctx.needs_input_grad, strict=False))
            found = gradients(
                ctx, grads[:outputs], (*[needs.get(name, False) for name in names], *(needs.get("extras") or ()))
            )
            by_name = dict(zip(names, found, strict=False)) | {"extras": list(found[len(names) :]) or None}
            return tuple(by_name.get(name, [] if need == [] else None) for name, need in needs.items())

        def in_call_order(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *gradients(ctx, grads, ctx.needs_input_grad[1:])

        torch.library.register_autograd(self.registered, in_schema_order, setup_context=set_up, lib=_library)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(in_call_order)}
        apply = torch_compat.direct_apply(type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods))
        self._apply = lambda t, options: apply((t, options), *[t[i] for i in places], *getattr(t, "extras", None) or ())

    def _returned(self, results: Any) -> Any:
        if not self._outputs or isinstance(results, Tensor):
            return results
        return results[0] if self._outputs == 1 else results[: self._outputs]

    def _dispatch(self, tensors: T, options: O) -> Any:
        results = self.registered(*self.schema.flat(tensors, options))
        return self._returned(self.schema.grouped_results(results, options))

    def _run_any(self, tensors: T, options: O) -> Any:
        names = [*names_of(self.schema.tensors), *["extras"] * len(leaves(tensors))]
        plain = from_leaves(type(tensors), list(map(_in_memory, names, leaves(tensors))))
        results = self.run(plain, options)
        if results is None and (out := tensors.out) is not (written := plain.out):  # type: ignore[attr-defined]
            out.copy_(written)
        return results

    def _rehearse(self, tensors: T, options: O) -> None:
        """An error is left for the real call to raise."""
        with torch_compat.unobserved(), torch.no_grad(), contextlib.suppress(Rehearsed, Exception):
            self.run(on_meta(tensors), options)

    def _refusing(self, tensors: T, options: O) -> Any:
        with torch.no_grad():
            results = self(tensors, options)
        sources = [x for x in leaves(tensors) if x is not None and x.requires_grad]
        return torch_compat.tree_map_only(Tensor, lambda x: _Refusal.apply(x, *sources), results)


def _in_memory(name: str, x: Tensor | None) -> Tensor | None:
    if x is None or not x.numel() or memory_is_value(x):
        return x
    if torch_compat.is_known_zero(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if not x.untyped_storage().nbytes():
        raise ValueError(
            f"the tensor {name}, of shape {list(x.shape)}, has no memory: its storage was resized to 0, as FSDP "
            "leaves a weight outside its own module's forward pass"
        )
    return x.resolve_neg()


def _refuse_tangents(tensors: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word, which reads as a derivative of 0."""
    for x in leaves(tensors):
        if x is not None and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError("tilewright's operations have no forward-mode derivative: use backward passes")


def _refuse_transforms(tensors: tuple[Any, ...]) -> None:
    """PyTorch would refuse them too, but in words that name neither the library nor the way out."""
    for x in leaves(tensors):
        if x is not None and torch_compat.is_batched_gradient(x):
            raise RuntimeError("tilewright's operations cannot take is_grads_batched=True: loop over the gradients")
        if x is not None and torch_compat.is_tracked_by_func_grad(x):
            raise RuntimeError("torch.func cannot differentiate tilewright's operations: use torch.autograd.grad")


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("tilewright's operations are differentiable only once: they have no second derivative")
