"""From the projections' results through the convolution, the delta rule and the gated norm, and back.

Only those results and what the delta rule gives are kept. The convolution and the gates are worked out again.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.ops.block.kernels.heads import result_of
from tilewright.ops.block.kernels.parts import Parts
from tilewright.ops.block.problem import Heads, Recurrence
from tilewright.ops.conv import kernels as conv
from tilewright.ops.conv import problem as conv_problem
from tilewright.ops.gemm.formats import Tokens
from tilewright.ops.recurrent import problem as recurrent_problem
from tilewright.ops.recurrent.kernels import gates
from tilewright.ops.recurrent.operation import family
from tilewright.ops.rowwise import problem as row_problem

MIXED, PREPARED = "the delta rule's result", "the delta rule's chunks"


@dataclass(frozen=True)
class Mixer:
    p: Parts
    own: Recurrence
    backend: str

    def forward(self) -> None:
        self._zero_padding([self.p.recalled(result_of(layer)) for layer in self.p.options.design.projections])
        self._take_apart()
        inputs, settings = self._recurrence()
        keeps = self.p.options.keeps or self.p.is_backward
        mixed, _, prepared = self._kernels(inputs, settings).forward(
            self.p.plan, inputs, settings._replace(keeps=keeps)
        )
        self.p.kept |= {MIXED: mixed} | ({} if prepared is None else {PREPARED: prepared})

    def gated(self) -> Tensor:
        """The recurrence's result after its gated norm, as the output layer takes it."""
        t, options = self._norm()
        return self.p.rows.forward(t, options, self.p.empty(*t.x.shape[2:])).flatten(2, 3)

    def backward(self, grad: Tensor) -> list[Tokens]:
        """Goes back from the gradient of `gated()` to that of each projection's result."""
        p, own, design = self.p, self.own, self.p.options.design
        results = {name: self._empty_gradient(name) for name in design.projected if name not in design.convolved}
        t, options = self._norm()
        mixed_grad = p.empty(*t.x.shape[2:])
        gate_grad = results[design.heads["gate"].layer].unflatten(2, t.x.shape[2:])
        given = row_problem.Backward(grad.unflatten(2, t.x.shape[2:]), t)
        p.rows.backward(given, options, mixed_grad, p.destination(f"{own.norm.name}.weight"), None, gate_grad=gate_grad)

        convolved_grads = {name: self._empty_gradient(name) for name in design.convolved}
        inputs, settings = self._recurrence()
        into = [_heads_in(convolved_grads, design.heads[role]) for role in "qkv"]
        incoming_grad = recurrent_problem.Backward(
            mixed_grad, None, p.recalled(PREPARED) if p.has_kept(PREPARED) else None, inputs
        )
        found = self._kernels(inputs, settings).backward(p.plan, incoming_grad, settings, into)

        assert found.log_decay is not None and found.beta is not None
        incoming = (found.log_decay[:, :, :, 0], found.beta[:, :, :, 0])
        out = (results[own.forgetting], results[own.beta])
        shares = gates.backward(p.plan, self._gates(), incoming, out)
        for index, name in enumerate((own.log_rate, own.rate_bias)):
            if (destination := p.destination(name)) is not None:
                p.plan.call(_add_up, shares[:, index], destination, p.adds)
        results |= self._through_convolution(convolved_grads)
        results |= self._put_together(results)
        self._zero_padding([results[layer] for layer in design.projections])
        return [p.tokens(results[layer], p.forms_of_gradient(layer)) for layer in design.projections]

    def _kernels(self, t: recurrent_problem.Tensors, options: recurrent_problem.Options) -> Any:
        own = family.backends[self.backend]()
        return own if (other := own.why_not(t, options)) is None else family.backends[other.backend]()

    def _empty_gradient(self, name: str) -> Tensor:
        return self.p.empty(self.p.recalled(result_of(name)).shape[2])

    def _take_apart(self) -> None:
        """Interleaved results are kept apart, since the convolution reads each token's channels side by side."""
        p = self.p
        with p.rows.together():
            for whole in self.own.interleaved:
                for name, view in whole.views(p.kept.pop(result_of(whole.layer))).items():
                    p.keep(result_of(name), p.rowwise(view, p.empty(*view.shape[2:])).flatten(2, 3))

    def _put_together(self, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        """Interleaves the gradients of a layer's results again, into the one gradient of that layer."""
        p = self.p
        found = {whole.layer: p.empty(p.weight(whole.layer).width) for whole in self.own.interleaved}
        with p.rows.together():
            for whole in self.own.interleaved:
                for name, view in whole.views(found[whole.layer]).items():
                    p.rowwise(grads[name].unflatten(2, view.shape[2:]), view)
        return found

    def _through_convolution(self, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        p = self.p
        taps_grad = self.p.destination(f"{self.own.conv}.weight")
        found = {}
        needs = conv_problem.Gradients(True, taps_grad is not None, False, False)
        for layer, start, t, options in self._convolutions():
            own = conv.backward(
                p.plan, conv_problem.Backward(grads[layer], None, t), options._replace(needs_grad=needs)
            )
            assert own.x is not None
            found[layer] = own.x
            if taps_grad is not None:
                part = taps_grad[:, 0].narrow(0, start, t.weight.shape[0])
                p.plan.call(Tensor.add_ if p.adds else Tensor.copy_, part, own.weight)
        return found

    def _zero_padding(self, tensors: list[Tensor]) -> None:
        """The models multiply the projections' input by the mask, and those have no bias."""
        if (mask := self.p.t.mask) is not None:
            for x in tensors:
                self.p.plan.call(Tensor.mul_, x, mask[:, 0].mT)

    def _convolutions(self) -> list[tuple[str, int, conv_problem.Tensors, conv_problem.Options]]:
        """Lists the convolution of each layer's result, with the first of its channels."""
        p, start, found = self.p, 0, []
        for layer in p.options.design.convolved:
            x = p.recalled(result_of(layer))
            taps = p.given[f"{self.own.conv}.weight"][:, 0].narrow(0, start, x.shape[2])
            options = conv_problem.Options(p.options.backend, silu=True, return_state=False)
            found.append((layer, start, conv_problem.Tensors(x, taps, offsets=p.t.offsets), options))
            start += x.shape[2]
        return found

    def _gates(self) -> gates.Gates:
        forgetting, strength = (self.p.recalled(result_of(layer)) for layer in (self.own.forgetting, self.own.beta))
        log_rate, bias = self.p.given[self.own.log_rate], self.p.given[self.own.rate_bias]
        return gates.Gates(forgetting, strength, log_rate, bias, self.own.beta_scale)

    def _recurrence(self) -> tuple[recurrent_problem.Tensors, recurrent_problem.Options]:
        p, design = self.p, self.p.options.design
        convolved = {layer: conv.forward(p.plan, t, options)[0] for layer, _, t, options in self._convolutions()}
        q, k, v = (_heads_in(convolved, design.heads[role]) for role in "qkv")
        log_decay, beta = (x[:, :, :, None] for x in gates.forward(p.plan, self._gates()))
        options = recurrent_problem.Options(
            p.options.backend, design.head_size**-0.5, normalize=True, return_state=False
        )
        return recurrent_problem.Tensors(q, k, v, log_decay, beta, offsets=p.t.offsets), options

    def _norm(self) -> tuple[row_problem.Tensors, row_problem.Options]:
        p, mixed = self.p, self.p.recalled(MIXED)
        gate = p.recalled(result_of(p.options.design.heads["gate"].layer)).unflatten(2, mixed.shape[2:])
        t = row_problem.Tensors(mixed, p.given[f"{self.own.norm.name}.weight"], gate=gate)
        return t, p.row_options(self.own.norm)._replace(gate_activation=self.own.gate_activation)


def _heads_in(results: dict[str, Tensor], heads: Heads) -> Tensor:
    return (
        results[heads.layer].narrow(2, heads.start, heads.number * heads.step).unflatten(2, (heads.number, heads.step))
    )


def _add_up(shares: Tensor, out: Tensor, adds: bool) -> None:
    (out.add_ if adds else out.copy_)(shares.sum(0).to(out.dtype))
