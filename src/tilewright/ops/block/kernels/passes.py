"""The functions of a block's backend. Each is one plan."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.core.backends import BACKENDS
from tilewright.ops.attention import problem as attention
from tilewright.ops.block.kernels import shared_keys
from tilewright.ops.block.kernels.branch import Residual
from tilewright.ops.block.kernels.heads import Projections, result_of
from tilewright.ops.block.kernels.parts import Parts
from tilewright.ops.block.kernels.recurrence import Mixer
from tilewright.ops.block.problem import Attended, Backward, Inputs, Kept, Options
from tilewright.ops.common.copies import Copies
from tilewright.ops.gemm.formats import Forms, Tokens
from tilewright.ops.gemm.planning.main_loop import MainLoop
from tilewright.ops.gemm.problem import FP8
from tilewright.ops.rowwise.kernels.launch import swapped
from tilewright.runtime.plan import Plan


@dataclass(frozen=True)
class Passes:
    backend: str

    @property
    def loop(self) -> MainLoop:
        return importlib.import_module(f"tilewright.ops.gemm.{self.backend}.launch")

    def why_not(self, tensors: object, options: Options) -> str | None:
        return self.loop.why_not(FP8 if options.fp8 else options.dtype)

    def forward(self, plan: Plan, t: Inputs, options: Options) -> tuple[Tensor | None, Kept, tuple[Tensor, ...]]:
        """The result, what is kept, and the keys and the values if they are asked for."""
        out = (block := _kind_of(options)(self, plan, t, options)).forward()
        keys = block.for_attention()[1:] if options.returns_keys else ()
        return out, block.kept() if options.keeps else Kept((), ()), keys

    def backward(self, plan: Plan, b: Backward, options: Options) -> tuple[Tensor | None, ...]:
        """The gradient of `x`, and that of each of the layer's tensors, unless it was added to its `.grad`."""
        block = _kind_of(options)(self, plan, b.inputs, options, is_backward=True)
        if not options.keeps:
            block.forward(is_needed=False)
        x_grad = block.backward(b)
        return x_grad, *map(block.p.found.get, options.names[: len(options.needs_grad)])

    def before_attention(self, plan: Plan, t: Inputs, options: Options) -> tuple[tuple[Tensor, ...], Kept]:
        """Plans the first half for a caller that mixes tokens itself, without gradients.

        It returns that caller's inputs, and what `after_attention` needs.
        """
        (block := _kind_of(options)(self, plan, t, options)).before_attention()
        return block.handed_over(), block.kept()

    def after_attention(self, plan: Plan, t: Attended, options: Options) -> Tensor | None:
        return _kind_of(options)(self, plan, t.inputs, options).after_attention(t.attended)


class _Block:
    def __init__(self, passes: Passes, plan: Plan, t: Inputs, options: Options, is_backward: bool = False) -> None:
        self.backend, self.design = passes.backend, options.design
        self.p = Parts(passes.loop, plan, t, options, is_backward)
        self.copies = None if t.sources is None else Copies._make((t.sources, t.by_source, t.firsts))
        self.projections = Projections(self.p)
        self.attention = Residual(self.p, self.design.attention, self.design.projections, t.x)
        self.inputs = [self.design.projections, [self.design.attention.last]]  # The layers that read each input.
        self.inputs += [] if self.design.mlp is None else [list(self.design.up), [self.design.mlp.last]]

    def kept(self) -> Kept:
        return Kept(tuple(self.p.kept), tuple(self.p.kept.values()))

    def for_attention(self) -> tuple[Tensor, ...]:
        return tuple(swapped(self.projections[role]) for role in "qkv")

    def handed_over(self) -> tuple[Tensor, ...]:
        heads = self.for_attention()
        self.projections.forget()
        return heads

    def forward(self, is_needed: bool = True) -> Tensor | None:
        self.before_attention(is_needed or self.design.mlp is not None)
        backend, t, options = self._attending()
        attended, _, stats, remainder = backend.forward(self.p.plan, t, options)
        self.p.kept |= {"attended": attended, "stats": stats} | ({} if remainder is None else {"remainder": remainder})
        return self.after_attention(attended, is_needed)

    def before_attention(self, will_join: bool = True) -> None:
        self.p.cast(*self.design.projections, *[self.design.attention.last] * bool(self.p.options.attention))
        self.p.adapt(*self.inputs if self.p.options.attention else self.inputs[:1])
        self.projections.forward(self.attention.entered(will_join))

    def after_attention(self, attended: Tensor, is_needed: bool = True) -> Tensor | None:
        self.p.adapt(*self.inputs[1:])
        return self.after_mixing(self.projections.gated(swapped(attended)), is_needed)

    def after_mixing(self, mixed: Tensor, is_needed: bool) -> Tensor | None:
        p = self.p
        design = self.design
        tokens = self.p.tokens(mixed, Forms(rowwise=True))
        middle = self.attention.joined(tokens, is_needed or design.mlp is not None)
        if design.mlp is None or middle is None:
            return middle
        p.forget_decoded()
        p.cast(*design.up, design.mlp.last)
        mlp = Residual(p, design.mlp, design.up, p.keep("middle", middle))
        up = self._up()
        preact = p.keep("preact", up.empty_preact()) if p.options.keeps or not is_needed else None
        p.project(design.up, x := mlp.entered(is_needed))
        return mlp.joined(up.forward_to_next(x, preact), is_needed)

    def backward(self, b: Backward) -> Tensor:
        self.p.adapt(*self.inputs)
        x_grad = self._attention_backward(b, b.grad if self.design.mlp is None else self._mlp_backward(b.grad))
        self.p.rows.add_up()
        self.p.thin.add_up()
        return x_grad

    def _mlp_backward(self, grad: Tensor) -> Tensor:
        """The activation's result was not kept. The down projection's dgrad rebuilds it, on its way back."""
        p, design = self.p, self.design
        assert design.mlp is not None
        p.cast(*design.up, down := design.mlp.last)
        mlp = Residual(p, design.mlp, design.up, p.recalled("middle"))
        result_grad, residual_grad = mlp.joined_backward(grad)
        forms = p.forms_of_gradient(*design.up), Forms(p.trains_adapters(down), p.trains(down))
        preact = self._up().kept(p.recalled("preact"))._replace(is_spare=not p.options.keeps)
        grads, activated, _ = p.weight(down).dgrad_through(result_grad, preact, *forms)
        p.adapter_grads([down], activated)
        return mlp.entered_backward(grads, residual_grad, (down, result_grad, activated))

    def _attention_backward(self, b: Backward, grad: Tensor) -> Tensor:
        attended = swapped(self.p.recalled("attended"))
        grad, residual_grad = self._last_backward(grad, lambda: self.projections.gated(attended), attended.shape[2:])
        results = self.projections.empty_gradients()
        grads = self._through_attention(b, self.projections.gated_backward(grad, attended, results))
        return self.attention.entered_backward(self.projections.backward(grads, results), residual_grad)

    def _last_backward(
        self, grad: Tensor, mixed: Callable[[], Tensor], heads: Sequence[int]
    ) -> tuple[Tensor, Tensor | None]:
        """Goes back through the layer that ends the first branch, whose input is `mixed()`.

        It returns that input's gradient, and the residual's.
        """
        p, last = self.p, self.design.attention.last
        p.cast(*self.design.projections, last)
        result_grad, residual_grad = self.attention.joined_backward(grad)
        needs_input = p.trains(last) or p.trains_adapters(last)
        x = p.tokens(mixed(), Forms(columnwise=p.trains(last))) if needs_input else Tokens()
        with p.multiply.together():
            p.weight(last).dgrad([result_grad], self.projections.merged(grad := p.empty(*heads)))
            p.wgrad(last, result_grad, x)
        p.adapter_grads([last], x)
        return grad, residual_grad

    def _through_attention(self, b: Backward, grad: Tensor) -> dict[str, Tensor]:
        p = self.p
        backend, t, options = self._attending()
        remainder = p.recalled("remainder") if p.has_kept("remainder") else None
        given = attention.Backward(swapped(grad), None, p.recalled("attended"), remainder, p.recalled("stats"), t)
        needs = attention.Gradients(True, True, True, False, p.needs(self.design.sinks))
        found = backend.backward(p.plan, given, options._replace(needs_grad=needs))
        if needs.sinks:
            p.plan.call(Tensor.add_ if p.adds else Tensor.copy_, p.destination(self.design.sinks), found.sinks)
        grads = {"q": swapped(found.q), "k": self._added_up(swapped(found.k)), "v": self._added_up(swapped(found.v))}
        for role, from_elsewhere in (("k", b.k_grad), ("v", b.v_grad)):
            if from_elsewhere is not None:
                p.plan.call(Tensor.add_, swapped(grads[role]), from_elsewhere)
        return grads

    def _copied(self, heads: Tensor) -> Tensor:
        """Keys or values as attention reads them. Copies are not kept, so each pass makes its own."""
        return heads if self.copies is None else swapped(shared_keys.copied(self.p.plan, swapped(heads), self.copies))

    def _added_up(self, grad: Tensor) -> Tensor:
        return grad if self.copies is None else shared_keys.added_up(self.p.plan, grad, self.copies)

    def _up(self) -> Any:
        return self.p.weight(*self.design.up, activation=self.design.activation)

    def _attending(self) -> tuple[Any, attention.Tensors, attention.Options]:
        """Returns attention's backend and arguments. Where this backend's attention declines, a later one's serves."""
        given, options = self.p.t, self.p.options.attention
        assert options is not None
        q, k, v = self.for_attention()
        t = attention.Tensors(q, self._copied(k), self._copied(v), sinks=self.p.given.get(self.design.sinks))
        t = t._replace(mask=given.mask, cu_q=given.offsets, cu_k=given.key_offsets)
        t = t._replace(key_start=given.key_start, key_end=given.key_end, seed=given.seed if options.dropout else None)
        for name in BACKENDS[BACKENDS.index(self.backend) :]:
            backend = importlib.import_module(f"tilewright.ops.attention.{name}")
            if (reason := backend.why_not(t, options)) is None:
                break
            if options.backend:
                raise ValueError(f"the {name} backend cannot serve this call: {reason}")
        return backend, t, options


class _RecurrentBlock(_Block):
    @property
    def mixer(self) -> Mixer:
        assert self.design.recurrence is not None
        return Mixer(self.p, self.design.recurrence, self.backend)

    def forward(self, is_needed: bool = True) -> Tensor | None:
        self.before_attention(is_needed or self.design.mlp is not None)
        self.mixer.forward()
        return self.after_mixing(self.mixer.gated(), is_needed)

    def handed_over(self) -> tuple[Tensor, ...]:
        return tuple(self.p.kept.pop(result_of(layer)) for layer in self.design.projections)

    def after_attention(self, attended: Tensor, is_needed: bool = True) -> Tensor | None:
        self.p.adapt(*self.inputs[1:])
        return self.after_mixing(self.projections.merged(swapped(attended)), is_needed)

    def _attention_backward(self, b: Backward, grad: Tensor) -> Tensor:
        grad, residual_grad = self._last_backward(grad, self.mixer.gated, (self.design.v.number, self.design.v.step))
        return self.attention.entered_backward(self.mixer.backward(grad.flatten(2, 3)), residual_grad)


def _kind_of(options: Options) -> type[_Block]:
    return _Block if options.design.recurrence is None else _RecurrentBlock
