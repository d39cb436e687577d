"""From the projections' results to attention's Q, K and V, through their norms and the rotation, and back.

A linear layer may hold the heads of several of them, which are then views of its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tilewright.ops.block.kernels.parts import Parts, Tables
from tilewright.ops.block.problem import Heads
from tilewright.ops.gemm.formats import Tokens
from tilewright.ops.gemm.kernels.rowwise import activate
from tilewright.runtime.stand_in import can_flatten


@dataclass(frozen=True)
class Projections:
    p: Parts

    def forward(self, x: Tokens) -> None:
        """The layers share a launch, and so do the rotations."""
        p, design = self.p, self.p.options.design
        p.project(design.projections, x)
        with p.multiply.together():
            for layer in design.projections:
                p.weight(layer).forward(x, p.keep(result_of(layer), p.empty(p.weight(layer).width)))
        normed = {role: heads for role, heads in design.heads.items() if heads.norm}
        for role, heads in normed.items():
            p.keep(_normed(role), p.empty(heads.number, design.head_size))
        with p.rows.together():
            for role, heads in normed.items():
                if heads.norm_spans_heads:
                    p.rowwise(self.merged(self._projected(heads)), self.merged(self[role]), heads.norm)
        with p.rows.together():
            for role, heads in design.heads.items():
                if heads.norm and not heads.norm_spans_heads:
                    p.rowwise(self._projected(heads), self[role], heads.norm, self._tables(role))
                elif self._tables(role)[0] is not None:
                    p.rowwise(heads_itself := self[role], heads_itself, None, self._tables(role))

    def __getitem__(self, role: str) -> Tensor:
        """The heads of "q", "k", "v" or "gate", as attention takes them, but with the tokens before the heads."""
        heads = self.p.options.design.heads[role]
        return self.p.recalled(_normed(role)) if heads.norm else self._projected(heads)

    def forget(self) -> None:
        """Frees the heads after attention, where no backward pass follows. Only an output gate is still needed."""
        design = self.p.options.design
        others = [layer for layer in design.projections if design.gate is None or layer != design.gate.layer]
        for name in (*map(result_of, others), *map(_normed, "qkv")):
            self.p.kept.pop(name, None)

    def empty_gradients(self) -> dict[str, Tensor]:
        """Allocates a gradient for each layer's result, unless attention's own gradient can serve as that."""
        design = self.p.options.design
        roles = {layer: [r for r, x in design.heads.items() if x.layer == layer] for layer in design.projections}
        return {
            layer: self.p.empty(self.p.weight(layer).width)
            for layer, (role, *others) in roles.items()
            if others or role == "gate" or design.heads[role].norm or self._tables(role)[0] is not None
        }

    def backward(self, grads: dict[str, Tensor], results: dict[str, Tensor]) -> list[Tokens]:
        """Takes the gradients of Q, K and V and fills in the `empty_gradients`. Gives one for each layer."""
        p, design = self.p, self.p.options.design
        with p.rows.together():
            for role, grad in grads.items():
                if design.heads[role].norm_spans_heads and self._tables(role)[0] is not None:
                    grads[role] = p.rowwise_backward(grad, grad, p.empty(*grad.shape[2:]), None, self._tables(role))
        is_shared = design.k[:4] == design.v[:4]  # K and V then differ only in their norms and the rotation.
        with p.rows.together():
            for role in ("q", "k") if is_shared else grads:
                self._through_norm(role, grads[role], results)
        if is_shared:
            self._through_norm("v", grads["v"], results, adds=True)
        return [p.tokens(results[layer], p.forms_of_gradient(layer)) for layer in design.projections]

    def _through_norm(self, role: str, grad: Tensor, results: dict[str, Tensor], adds: bool = False) -> None:
        heads = self.p.options.design.heads[role]
        if heads.layer not in results:
            results[heads.layer] = self.merged(grad)
            return
        x = self._projected(heads)
        out = self.heads_in(results[heads.layer], heads)
        if heads.norm_spans_heads:
            self.p.rowwise_backward(self.merged(grad), self.merged(x), self.merged(out), heads.norm)
        else:
            self.p.rowwise_backward(grad, x, out, heads.norm, self._tables(role), out if adds else None)

    def gated(self, attended: Tensor) -> Tensor:
        """Attention's result as the output layer takes it."""
        if self.p.options.design.gate is None:
            return self.merged(attended)
        *preact, out = _as_matrices(self["gate"], self._dense(attended), result := self.p.empty(*attended.shape[2:]))
        activate(self.p.plan, preact, [out], "sigmoid")
        return self.merged(result)

    def gated_backward(self, grad: Tensor, attended: Tensor, results: dict[str, Tensor]) -> Tensor:
        if (gate := self.p.options.design.gate) is None:
            return grad
        gate_grad = self.heads_in(results[gate.layer], gate)
        out = self.p.empty(*grad.shape[2:])
        *matrices, incoming = _as_matrices(self["gate"], self._dense(attended), gate_grad, out, grad)
        activate(self.p.plan, matrices[:2], matrices[2:], "sigmoid", incoming)
        return out

    def heads_in(self, x: Tensor, heads: Heads) -> Tensor:
        shape = *x.shape[:2], heads.number, self.p.options.design.head_size
        return x.narrow(2, heads.start, 0).as_strided(shape, (*x.stride()[:2], heads.step * x.stride(2), x.stride(2)))

    def merged(self, heads: Tensor) -> Tensor:
        return (heads if can_flatten(heads, 2, 3) else self._dense(heads)).flatten(2, 3)

    def _dense(self, heads: Tensor) -> Tensor:
        return heads if can_flatten(heads, 0, 3) else self.p.rowwise(heads, self.p.empty(*heads.shape[2:]))

    def _projected(self, heads: Heads) -> Tensor:
        return self.heads_in(self.p.recalled(result_of(heads.layer)), heads)

    def _tables(self, role: str) -> Tables:
        cos, sin = self.p.t.cos, self.p.t.sin
        return (None, None) if cos is None or sin is None or role not in "qk" else (cos[:, :, None], sin[:, :, None])


def result_of(layer: str) -> str:
    return f"the result of {layer}"


def _normed(role: str) -> str:
    return f"the normed {role}"


def _as_matrices(*heads: Tensor) -> Sequence[Tensor]:
    """Views them with a row for each token, or where a gate's heads alternate with Q's, for each head."""
    if all(can_flatten(x, 2, 3) for x in heads):
        return [x.flatten(2, 3).flatten(0, 1) for x in heads]
    return [x.flatten(0, 2) for x in heads]
