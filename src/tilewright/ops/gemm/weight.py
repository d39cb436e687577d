"""A layer's weight as one value, which gives the layer's three GEMMs. Linear, MLP, MoE and loss are written over it.

forward: out = x @ weight.T          dgrad: x_grad = grad @ weight          wgrad: weight_grad = grad.T @ x
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.gemm.adapters import Adapters
from tilewright.ops.gemm.epilogues import Epilogue, EpilogueParams
from tilewright.ops.gemm.epilogues.chain import Chain
from tilewright.ops.gemm.epilogues.steps import Step, residual
from tilewright.ops.gemm.formats import Backwards, Dgrad, Format, Forms, Preact, Tokens
from tilewright.ops.gemm.formats.fp8 import Fp8
from tilewright.ops.gemm.formats.plain import Plain
from tilewright.ops.gemm.kernels import rowwise
from tilewright.ops.gemm.matrices import Operand, Segment
from tilewright.ops.gemm.planning.main_loop import Multiplier
from tilewright.ops.gemm.problem import column_major, halves_of, width_after
from tilewright.ops.gemm.schedulers.dense import Dense
from tilewright.ops.gemm.schedulers.ragged_rows import RaggedRows
from tilewright.runtime.arguments import as_4d
from tilewright.runtime.plan import Plan


def format_for(fp8: bool) -> type[Format]:
    return Fp8 if fp8 else Plain


@dataclass(frozen=True)
class Weight:
    multiply: Multiplier
    format: Format
    parts: Sequence[Tensor]  # Each is `[N, K]`, or `[E, N, K]` for experts. Several are a gate's halves, or Q, K and V.
    bias: Tensor | None = None
    activation: str = ""
    adapters: Adapters | None = None
    first: int = 0  # The index of its first part among the weights that those `adapters` serve.

    @property
    def width(self) -> int:
        """The product's number of columns, before any gate halves it."""
        return len(self.parts) * self.parts[0].shape[-2]

    def empty_preact(self) -> Tensor:
        return self.format.empty_preact(self.width, self.activation)

    def kept(self, preact: Tensor) -> Preact:
        return Preact(preact, self.activation, width_after(self.activation, self.width), len(self.parts))

    def project(self, x: Tokens) -> Tokens:
        """What its adapters do before a forward GEMM on `x`."""
        if self.adapters:
            self.adapters.project(x)
        return x

    def project_backward(self, grad: Sequence[Tokens]) -> None:
        """What they do before a dgrad."""
        if self.adapters:
            self.adapters.backward(grad)

    def adapter_grads(self, x: Tokens) -> None:
        if self.adapters:
            self.adapters.finish(x)

    @property
    def adapters_read_input(self) -> bool:
        return self.adapters is not None and self.adapters.read_input

    def forward(
        self, x: Tokens, out: Tensor, preact: Tensor | None = None, steps: Sequence[Step] = (), adds: bool | None = None
    ) -> Tensor:
        """`out` gets the product after the bias, the activation and the `steps`. `Chain` explains `adds`."""
        self._forward(x, Operand(as_4d(self.format.plan.as_rows(out))), preact, steps, adds)
        return out

    def forward_to_next(self, x: Tokens, preact: Tensor | None = None, steps: Sequence[Step] = ()) -> Tokens:
        """Plans the forward product for a result that only the next weight reads."""
        self._forward(x, out := self.format.empty_result(width_after(self.activation, self.width)), preact, steps)
        return Tokens(out)

    def forward_into(self, x: Tokens, out: Tensor, epilogue: Epilogue) -> EpilogueParams | None:
        """The bare product, for an epilogue of the caller's own. `out` may have more columns than it fills."""
        halves = (half for part in self.parts for half in self.format.forward_operands(part, self._halves_in_part))
        padding = out.shape[-1] - width_after(self.activation, self.width)
        low_rank = self.adapters.forward_segments(self.first, self._halves_in_part) if self.adapters else []
        return self._by_rows([Segment(_made(x.rowwise), tuple(halves)), *low_rank], out, epilogue, 1, padding)

    def dgrad(self, grad: Sequence[Tokens], out: Tensor, chain: Chain | None = None, split_k: int = 0) -> Tensor:
        """Plans the input's gradient. Each part of the weight, with its own `grad`, is a segment along K."""
        segments = [
            Segment(_made(x.rowwise), (self.format.dgrad_operand(part, self._halves_in_part),))
            for x, part in zip(grad, self.parts, strict=True)
        ]
        rows = self.format.plan.as_rows(out)
        chain = chain or Chain()
        low_rank = self.adapters.dgrad_segments(rows) if self.adapters else []
        if self.adapters and not low_rank:
            is_bare = not chain.steps and split_k == 1
            chain = Chain(adds=True) if is_bare else replace(chain, steps=[residual.step(rows), *chain.steps])
        self._by_rows(segments + low_rank, rows, chain, split_k)
        return out

    def dgrad_through(
        self, grad: Tokens, preact: Preact, forms: Forms, result_forms: Forms, row_weights: Tensor | None = None
    ) -> Backwards:
        """`dgrad`, and on through the activation that this weight's input came from."""

        def dgrad(out: Tensor, chain: Chain) -> None:
            self.dgrad([grad], out, chain, split_k=1)

        product = Dgrad(dgrad, self.adapters is not None and self.adapters.drop)
        return self.format.through_activation(product, preact, forms, result_forms, row_weights)

    def wgrad(self, grad: Tokens, x: Tokens, part: int = 0) -> Tensor:
        return self.wgrad_into(grad, x, empty_gradient(self.format.plan, self.parts[part]))

    def wgrad_into(self, grad: Tokens, x: Tokens, out: Tensor, chain: Chain | None = None) -> Tensor:
        left, right, matrix = (x, grad, out.mT) if column_major(out) else (grad, x, out)
        segment = Segment(_made(left.columnwise).mT, (_made(right.columnwise),))
        self.multiply([segment], matrix, self.format.wgrad_schedule(), chain or Chain())
        return out

    def bias_grad(self, grad: Tokens, gather: Tensor | None = None, row_weights: Tensor | None = None) -> Tensor:
        """Plans the bias's gradient, which is not rounded. An expert's rows may be gathered and weighted."""
        plan, offsets = (self.format.plan, self.format.offsets)
        rows = grad.unquantized
        assert rows is not None
        if offsets is not None:
            return rowwise.group_sum(plan, rows, offsets, sum_type(self.format.dtype), gather, row_weights)
        plan.call(_column_sums, rows, out := plan.empty([rows.shape[1]], sum_type(self.format.dtype)))
        return out

    @property
    def _halves_in_part(self) -> int:
        return halves_of(self.activation) if len(self.parts) == 1 else 1

    def _forward(
        self, x: Tokens, out: Operand, preact: Tensor | None, steps: Sequence[Step], adds: bool | None = None
    ) -> None:
        ragged = self.format.offsets is not None
        chain = Chain.of_layer(self.bias, self.activation, out.matrix.dtype, steps, preact, ragged=ragged, adds=adds)
        self.forward_into(x, out.matrix, self.format.epilogue(chain, self.width, self.activation, out))

    def _by_rows(
        self, segments: Sequence[Segment], out: Tensor, epilogue: Epilogue, split_k: int, padding: int = 0
    ) -> EpilogueParams | None:
        offsets = self.format.offsets
        if offsets is not None and offsets.shape[0] == 1:  # There are no experts.
            self.format.plan.call(Tensor.zero_, out)
            return None
        schedule = Dense(split_k=split_k) if offsets is None else RaggedRows(offsets)
        return self.multiply(segments, out, schedule, epilogue, padding)


def empty_gradient(plan: Plan, weight: Tensor) -> Tensor:
    """Allocates a gradient with the weight's type and layout, so that it needs no copy to become `.grad`."""
    if weight.ndim > 1 and column_major(weight):
        return plan.empty(weight.mT.shape, weight.dtype).mT
    return plan.empty(weight.shape, weight.dtype)


def _made(form: Operand | None) -> Operand:
    assert form is not None, "the `Forms` that were asked for lack this one"
    return form


def _column_sums(rows: Tensor, out: Tensor) -> None:
    torch.sum(rows, 0, dtype=out.dtype, out=out)
