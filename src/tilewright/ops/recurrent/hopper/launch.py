"""Describes a call's tensors to TMA, and launches the three kernels."""

import math

from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.core.dispatch import ServedBy
from tilewright.gluon.sm90 import descriptors
from tilewright.gluon.sm90.roles import LAUNCH
from tilewright.ops.recurrent.hopper import gradients, prepare, scan, tiles
from tilewright.ops.recurrent.kernels import launch
from tilewright.ops.recurrent.kernels.chunks import FACTORS, Prepared
from tilewright.ops.recurrent.kernels.launch import Loop, Tiles, as_gate
from tilewright.ops.recurrent.problem import Gradients, Options, Tensors
from tilewright.runtime.arguments import Constant, Descriptor, optional
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan
from tilewright.runtime.stand_in import can_flatten

SIDE = tiles.SIDE.value
WIDEST_KEYS = 128
SHARING_AN_SM = LAUNCH | {"maxnreg": 128}


class Passes(launch.Passes):
    @staticmethod
    def why_not(t: Tensors, options: Options) -> ServedBy | None:
        key_size, value_size = t.k.shape[3], t.v.shape[3]
        if t.v.dtype not in HALVES or launch.decays_by_channel(t):
            return ServedBy("portable", "its kernels are for half precision and a decay for each head")
        if not 0 < key_size <= WIDEST_KEYS or key_size % 8 or value_size % 8:
            return ServedBy("portable", f"its kernels are for head sizes that 8 divides, and keys up to {WIDEST_KEYS}")
        sequences = t.v.shape[0] if t.offsets is None else t.offsets.shape[0]
        if not 0 < t.v.numel() or (math.prod(t.v.shape[:2]) + SIDE * sequences) * t.v.shape[2] * FACTORS.value >= 2**31:
            return ServedBy("portable", "there are no tokens, or more than TMA can count the factors of")
        return None

    def tiles(self, key_span: int, value_span: int, by_channel: bool) -> Tiles:
        key_span = max(key_span, SIDE)
        return Tiles(SIDE, key_span, key_span // 2, SIDE)

    def prepare(self, prepared: Prepared) -> None:
        """Keys that may be longer than 1 need an inverse in float32, which the Triton kernel has."""
        c, t = self.config, self.t
        if c.readers == 2 and not c.normalize:
            return super().prepare(prepared)
        q, k = (self._by_head(x, c.key_span) for x in (t.q, t.k))
        described = prepare.Described(q, k, _matrices(prepared.matrices, SIDE))
        run = 1 if c.readers == 2 else c.run  # The inverse leaves no registers to keep the products for another head.
        arguments = self.inputs, prepared, described, Constant(run), c
        self.plan.launch(prepare.prepare_kernel, self.sequences.chunks * (c.heads // run), *arguments, **SHARING_AN_SM)

    def scan(self, prepared: Prepared, forth: Loop, back: Loop | None = None) -> None:
        c, t = self.config, self.t
        q, k = (self._by_head(x, c.key_span) for x in (t.q, t.k))
        tables = _matrices(prepared.matrices, SIDE), _vectors(prepared.factors)

        def targets(loop: Loop, outgoing: Tensor | None, first: Tensor | None, last: Tensor | None) -> scan.Targets:
            states = None if loop.states is None else _matrices(loop.states, c.key_span)
            return scan.Targets(outgoing and self._by_head(outgoing), states, optional(first), optional(last))

        sources = scan.Sources(q if back is None else None, k, self._by_head(t.v), *tables)
        loops = [(sources, targets(forth, forth.out or forth.errors, forth.initial, forth.final))]
        if back is not None and back.out is not None:  # Any copy is made now, since the second loop waits for nothing.
            sources = scan.Sources(q, k, self._by_head(back.out), *tables)
            loops.append((sources, targets(back, back.errors, back.final, back.initial)))
        for number, (sources, written) in enumerate(loops):
            arguments = self.sequences, self.order, sources, prepared.through, written, bool(number), c
            self.plan.launch(scan.scan_kernel, self.serial_programs, *arguments, **SHARING_AN_SM)

    def gradients(self, prepared: Prepared, forth: Loop, back: Loop, found: Gradients[Tensor | None]) -> None:
        c, t = self.config, self.t
        blocks = [forth.errors or t.v, back.out, back.errors][: 1 + c.readers]
        sources = gradients.Sources(
            tuple(self._by_head(x, c.key_block) for x in (t.q, t.k)),
            _vectors(prepared.factors),
            tuple(self._by_head(x) for x in blocks if x is not None),
            tuple(_matrices(x, c.key_block) for x in (forth.states, back.states) if x is not None),
        )
        readers = tuple(self._by_head(x, c.key_block) for x in (found.q, found.k) if x is not None)
        targets = gradients.Targets(readers, as_gate(found.log_decay), as_gate(found.beta))
        programs = smaller(self.sequences.chunks * (c.heads // c.group), self.plan.target.sms)
        arguments = self.sequences, sources, prepared.through, targets, c
        self.plan.launch(gradients.gradients_kernel, programs, *arguments, **LAUNCH)

    def _by_head(self, x: Tensor, columns: int = SIDE) -> Descriptor:
        return descriptors.describe_bounded(self.plan.once(_as_heads, x), (SIDE, columns))


def _as_heads(plan: Plan, x: Tensor) -> Tensor:
    """Views `[B, T, H, D]` as `[H, B * T, D]`. Results are whole heads in dense rows, so only an input is copied."""
    rows = (x if can_flatten(x, 0, 1) and descriptors.describable(x) else plan.copy(x)).flatten(0, 1)
    return rows.as_strided([rows.shape[i] for i in (1, 0, 2)], [rows.stride(i) for i in (1, 0, 2)])


def _matrices(workspace: Tensor, columns: int) -> Descriptor:
    return descriptors.describe(workspace.flatten(0, 2), (SIDE, columns))


def _vectors(workspace: Tensor) -> Descriptor:
    return descriptors.describe(workspace.flatten(0, 3), (SIDE,))
