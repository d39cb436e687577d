"""A block's linear layers and norms by name, each beside its backward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.ops.block.problem import Inputs, Norm, Options, grad_of
from tilewright.ops.gemm.adapters import Adapter, Adapters
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.formats import Forms, Tokens
from tilewright.ops.gemm.lora import LoRA
from tilewright.ops.gemm.planning.main_loop import MainLoop, Multiplier
from tilewright.ops.gemm.planning.thin import Thin
from tilewright.ops.gemm.storage import Decoder
from tilewright.ops.gemm.weight import Weight, empty_gradient, format_for
from tilewright.ops.rowwise import problem as row_problem
from tilewright.ops.rowwise.kernels.launch import BLOCK, Join, Rows
from tilewright.runtime.plan import Plan
from tilewright.runtime.stand_in import can_flatten

BRANCHES = 2  # The branches have the first streams of dropout, and the adapters those that follow.

Tables = tuple[Tensor, Tensor] | tuple[None, None]


class Parts:
    """The weights, kernels and kept tensors that one plan of a block is made from.

    Tokens are `[B, S, width]`, or by head `[B, S, H, D]`.
    """

    def __init__(self, loop: MainLoop, plan: Plan, t: Inputs, options: Options, is_backward: bool) -> None:
        self.plan, self.t, self.options, plan.pools = plan, t, options, True
        self.given = dict(zip(options.names, t.extras, strict=True))
        self.kept: dict[str, Tensor] = {}  # What a later pass needs of this one.
        self.found: dict[str, Tensor] = {}  # The gradients so far.
        self._needed = {name for name, needed in zip(options.names, options.needs_grad, strict=False) if needed}
        self.is_backward = is_backward
        self._cast: dict[str, Tensor] = {}
        self._narrowed: dict[Tensor, Tensor] = {}  # Copies of a wider stream's gradients, for the products.
        self.adds = any(grad_of(name) in self.given for name in self._needed)
        self.multiply, self.rows = Multiplier(loop, plan, options.tf32), Rows(plan, self.adds)
        self.thin = Thin(plan, options.dtype, options.tf32, self.adds)
        self._adapters: dict[str, tuple[Adapters, int]] = {}  # By layer, with its index among those of one input.
        self.format = format_for(options.fp8)(plan, options.dtype, math.prod(t.x.shape[:2]))

    def empty(self, *width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.plan.empty((*self.t.x.shape[:2], *width), dtype or self.options.dtype)

    def keep(self, name: str, x: Tensor) -> Tensor:
        self.kept[name] = x
        return x

    def recalled(self, name: str) -> Tensor:
        return self.kept[name] if name in self.kept else self.given[name]

    def has_kept(self, name: str) -> bool:
        return name in self.kept or name in self.given

    def needs(self, *names: str) -> bool:
        return not self._needed.isdisjoint(names)

    def trains(self, *layers: str) -> bool:
        return self.needs(*(f"{layer}.weight" for layer in layers))

    def destination(self, name: str) -> Tensor | None:
        """Where this tensor's gradient goes, if it needs one."""
        if not self.needs(name):
            return None
        if self.adds:
            return self.given[grad_of(name)]
        self.found[name] = empty_gradient(self.plan, self.given[name])
        return self.found[name]

    def cast(self, *layers: str) -> None:
        """Gives these layers' weights the products' type, in one launch. The copies last only as long as the pass."""
        self._decode(layers)
        with self.rows.together():
            for layer in () if self.options.fp8 else layers:
                weight = self.given[f"{layer}.weight"]
                if weight.dtype == self.options.dtype or layer in self._cast or not can_flatten(weight, 0, 1):
                    continue
                if (width := BLOCK if weight.numel() % BLOCK == 0 else weight.shape[1]) > row_problem.WIDEST:
                    continue
                self._cast[layer] = self.plan.empty(weight.shape, self.options.dtype)
                x, out = (
                    y.flatten(0, 1).unflatten(0, (y.numel() // width, width)) for y in (weight, self._cast[layer])
                )
                self.rowwise(x, out)

    def _decode(self, layers: Sequence[str]) -> None:
        with (decoder := Decoder(self.plan)).together():
            for layer, storage in self.options.design.stored:
                if layer in layers and layer not in self._cast:
                    own = {name.removeprefix(f"{layer}."): x for name, x in self.given.items()}
                    self._cast[layer] = decoder(storage, own, self.options.dtype)

    def forget_decoded(self) -> None:
        """Decoding those weights again costs a recomputation little, and lowers its peak of memory."""
        for layer, _ in self.options.design.stored:
            self._cast.pop(layer, None)

    def adapt(self, *inputs: Sequence[str]) -> None:
        """Readies the adapters of the layers that read each of these inputs, in one launch."""
        design = self.options.design
        known = {x.layer: x for x in self.options.design.adapters}

        def adapter(layer: str) -> Adapter | None:
            if (x := known.get(layer)) is None:
                return None
            names = [f"{layer}.lora_{part}" for part in "ab"]
            stream = BRANCHES + design.layers.index(layer)
            a_grad, b_grad = (self.destination(name) if self.is_backward else None for name in names)
            given = LoRA(self.given[names[0]], self.given[names[1]], x.scale, x.dropout)
            return Adapter.of(given, self.t.seed, stream, a_grad, b_grad)

        with self.thin.together():
            for layers in inputs:
                if known.keys() & layers and layers[0] not in self._adapters:
                    is_gate = len(layers) == 2 and tuple(layers) == design.up
                    adapters = Adapters(self.thin, self.format, list(map(adapter, layers)), is_gate)
                    self._adapters |= {layer: (adapters, index) for index, layer in enumerate(layers)}

    def project(self, layers: Sequence[str], x: Tokens) -> None:
        """Multiplies `x` by the adapters' `a`. This precedes the forward GEMMs of the layers that read it."""
        if layers[0] in self._adapters:
            self.keep(_low_rank_of(layers), self._adapters[layers[0]][0].project(x))

    def project_backward(self, layers: Sequence[str], grads: Sequence[Tokens]) -> None:
        """Multiplies these layers' gradients by their adapters' `b`. This precedes their dgrad."""
        if layers[0] in self._adapters:
            adapters = self._adapters[layers[0]][0]
            adapters.low = self.recalled(_low_rank_of(layers))
            adapters.backward(grads)

    def adapter_grads(self, layers: Sequence[str], x: Tokens) -> None:
        if layers[0] in self._adapters:
            self._adapters[layers[0]][0].finish(x)

    def has_adapters(self, *layers: str) -> bool:
        return layers[0] in self._adapters

    def trains_adapters(self, *layers: str) -> bool:
        return self.needs(*(f"{layer}.lora_a" for layer in layers))

    def weight(self, *layers: str, activation: str = "") -> Weight:
        """These layers' weights as one. Of several, only dgrad may be taken, or a gate's halves without a bias."""
        self._decode(layers)
        parts = [self._cast.get(layer, self.given[f"{layer}.weight"]) for layer in layers]
        adapters, first = self._adapters.get(layers[0], (None, 0))
        return Weight(
            self.multiply, self.format, parts, self.given.get(f"{layers[0]}.bias"), activation, adapters, first
        )

    def tokens(self, x: Tensor, forms: Forms) -> Tokens:
        if self._is_wider(x):
            x = self._narrowed.get(x) or self.rowwise(x, self.empty(x.shape[2]))
        return self.format.tokens(x, forms)

    def _is_wider(self, x: Tensor) -> bool:
        return x.dtype != self.options.dtype and not self.options.fp8

    def forms_of_gradient(self, *layers: str) -> Forms:
        has_readers = self.has_adapters(*layers) or self.needs(*(f"{layer}.bias" for layer in layers))
        return Forms(True, self.trains(*layers), has_readers)

    def wgrad(self, layer: str, grad: Tokens, x: Tokens) -> None:
        if (out := self.destination(f"{layer}.weight")) is not None:
            self.weight(layer).wgrad_into(grad, x, out, Chain(adds=self.adds))

    def bias_grads(self, layers: Sequence[str], grads: Sequence[Tokens]) -> None:
        with self.rows.together():
            for layer, grad in zip(layers, grads, strict=True):
                if (out := self.destination(f"{layer}.bias")) is not None:
                    assert grad.unquantized is not None
                    sums = row_problem.Backward(grad.unquantized, row_problem.Tensors(grad.unquantized))
                    self.rows.backward(sums, self.row_options(None), None, None, out)

    def rowwise(
        self,
        x: Tensor,
        out: Tensor,
        norm: Norm | None = None,
        tables: Tables = (None, None),
        residual: Tensor | None = None,
        total: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """Plans one pass over the rows. Each of its steps is optional, and without any it is a copy."""
        t = self._row_tensors(x, norm, tables, residual)
        return self.rows.forward(t, self.row_options(norm, tables), out, total, join)

    def rowwise_backward(
        self,
        grad: Tensor,
        x: Tensor,
        out: Tensor,
        norm: Norm | None,
        tables: Tables = (None, None),
        residual_grad: Tensor | None = None,
        for_products: bool = False,
    ) -> Tensor:
        if for_products and self._is_wider(out):
            self._narrowed[out] = self.empty(out.shape[2])
        weight, bias = (norm and self.destination(f"{norm.name}.{name}") for name in ("weight", "bias"))
        b = row_problem.Backward(grad, self._row_tensors(x if norm else grad, norm, tables, residual_grad))
        self.rows.backward(b, self.row_options(norm, tables), out, weight, bias, self._narrowed.get(out))
        return out

    def row_options(self, norm: Norm | None, tables: Tables = (None, None)) -> row_problem.Options:
        o = self.options
        rotation = {"pairs": 0 if tables[0] is None else o.pairs, "interleaved": o.design.interleaved}
        options = row_problem.Options(o.backend, o.dtype, norm is not None, **rotation)  # type: ignore[arg-type]
        return options._replace(eps=norm.eps, offset=norm.offset, centred=norm.centred) if norm else options

    def _row_tensors(
        self, x: Tensor, norm: Norm | None, tables: Tables, residual: Tensor | None
    ) -> row_problem.Tensors:
        weight, bias = (self.given.get(f"{norm.name}.{name}") if norm else None for name in ("weight", "bias"))
        return row_problem.Tensors(x, weight, residual, tables[0], tables[1], bias)


def _low_rank_of(layers: Sequence[str]) -> str:
    return f"the low-rank input of {layers[0]}"
