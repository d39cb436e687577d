"""The two passes as launches. The forward pass keeps no state, so the backward pass starts by repeating its loop.

No choice here depends on a length or on the batch, and so no bit does.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.core.dispatch import ServedBy
from tilewright.ops.common import sequences
from tilewright.ops.recurrent.kernels import gradients, prepare, scan, step
from tilewright.ops.recurrent.kernels.chunks import FACTORS, NORMS, Config, Inputs, Prepared
from tilewright.ops.recurrent.kernels.gradients import Found, Scanned
from tilewright.ops.recurrent.kernels.scan import Scan
from tilewright.ops.recurrent.problem import Backward, Gradients, Options, Tensors, state_shape
from tilewright.runtime.arguments import Constant, Strided, optional, scalar, strided, table
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.plan import Plan

NARROWEST = 16  # No side of a product is shorter.
LONGEST_RUN = 8  # A larger group of value heads is shared among programs.
FINISHED_ROWS, PREPARED_KEYS = 16, 32
TILES = {80: (32, 64, 64), 90: (64, 32, 64), 100: (64, NARROWEST, 32)}


class Tiles(NamedTuple):
    chunk: int
    key_span: int
    key_block: int
    value_block: int


class Loop(NamedTuple):
    """The tensors of a `Scan`."""

    initial: Tensor | None
    final: Tensor | None
    out: Tensor | None
    errors: Tensor | None
    states: Tensor | None


class Passes:
    """The launches of one call.

    A backend with kernels of its own replaces `tiles`, `prepare`, `scan` and `gradients`.
    """

    @staticmethod
    def why_not(t: Tensors, options: Options) -> ServedBy | None:
        return None

    @classmethod
    def forward(cls, plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out = plan.empty(t.v.shape, t.v.dtype)
        final = plan.empty(state_shape(t), sum_type(t.v.dtype)) if options.return_state else None
        if not t.v.shape[2] * t.v.shape[3]:
            return out, final, None
        call = cls(plan, t, options)
        loop = Loop(t.initial_state, final, out, None, None)
        kept = None
        if t.v.shape[1] != 1 or t.offsets is not None:
            kept, prepared = call.prepared(None)
            call.scan(prepared, loop)
        if t.v.shape[1] == 1 or t.offsets is not None:
            arguments = call.inputs, _addressed(loop, None), call.config
            plan.launch(step.step_kernel, call.serial_programs, *arguments, enable_fp_fusion=False)
        return out, final, kept if options.keeps else None

    @classmethod
    def backward(
        cls, plan: Plan, b: Backward, options: Options, into: Sequence[Tensor] = ()
    ) -> Gradients[Tensor | None]:
        """`into` may hold the tensors for the first few gradients."""
        t = b.inputs
        is_empty = not t.v.shape[2] * t.v.shape[3]
        found: Gradients[Tensor | None] = Gradients(
            *into, *[x and (plan.zeros if is_empty else plan.empty)(x.shape, x.dtype) for x in t[len(into) : 6]]
        )
        if is_empty:
            return found
        call = cls(plan, t, options)
        c = call.config
        _, prepared = call.prepared(b.prepared)
        states, state_grads = (call.workspace(c.value_blocks, c.value_block, c.key_span) for _ in range(2))
        errors = None if t.beta is None else plan.empty(t.v.shape, t.v.dtype)
        again = Loop(t.initial_state, None, None, errors, states)
        back = Loop(found.initial_state, b.state_grad, b.grad, found.v, state_grads)
        call.scan(prepared, again, back)
        call.gradients(prepared, again, back, found)
        return found

    def __init__(self, plan: Plan, t: Tensors, options: Options) -> None:
        self.plan = plan
        self.t = t
        self.config = self._config(options)
        self.sequences = sequences.cut(plan, t.v, t.offsets, self.config.chunk)
        self.order = sequences.longest_first(plan, self.sequences)
        self.serial_programs = self.sequences.count * self.config.heads * self.config.value_blocks
        heads = map(strided, (t.q, t.k, t.v))
        scale = scalar(options.scale, t.v.dtype)
        self.inputs = Inputs(self.sequences, *heads, as_gate(t.log_decay), as_gate(t.beta), scale)  # type: ignore[call-arg]

    def tiles(self, key_span: int, value_span: int, by_channel: bool) -> Tiles:
        """The largest that nearly fit the registers."""
        itemsize = self.t.v.dtype.itemsize
        if itemsize > 2:
            chunk, keys, values = NARROWEST, 128 // itemsize, NARROWEST
        elif key_span > 128:
            chunk, keys, values = 32, 32, NARROWEST
        elif by_channel:
            chunk, keys, values = NARROWEST, 64, 64  # Each halving of the chunk costs several products.
        else:
            chunk, keys, values = TILES.get(self.plan.target.arch, (64, 32, 32))
        return Tiles(chunk, key_span, min(keys, key_span), min(values, value_span))

    def workspace(self, *shape: int) -> Tensor:
        return self.plan.empty((self.sequences.chunks, self.config.heads, *shape), self.t.v.dtype)

    def prepared(self, kept: Tensor | None) -> tuple[Tensor, Prepared]:
        """The chunks' prepared matrices, both as bytes and as the kernels take it.

        Bytes that were `kept` serve if they are laid out for these tiles.
        """
        c, own, wide = self.config, self.t.v.dtype, sum_type(self.t.v.dtype)
        parts = [
            ((c.readers, c.chunk, c.chunk), own),
            ((FACTORS.value, c.chunk), wide),
            ((NORMS.value * c.by_channel, c.chunk, c.key_span), own),
            ((c.key_span if c.by_channel else 1,), wide),
        ]
        entries = self.sequences.chunks * c.heads
        sizes = [entries * math.prod(shape) * dtype.itemsize for shape, dtype in parts]
        is_kept = kept is not None and kept.shape[0] == sum(sizes)
        whole = kept if kept is not None and is_kept else self.plan.empty([sum(sizes)], torch.uint8)
        views = [
            whole.narrow(0, start, size).view(dtype).unflatten(0, (self.sequences.chunks, c.heads, *shape))
            for (shape, dtype), start, size in zip(parts, itertools.accumulate(sizes, initial=0), sizes, strict=False)
        ]
        prepared = Prepared(views[0], views[1], views[2] if c.by_channel else None, views[3])
        if not is_kept:
            self.prepare(prepared)
        return whole, prepared

    def prepare(self, prepared: Prepared) -> None:
        """Launches the kernel that prepares the chunks.

        With a decay for each channel, they are too short for four warps.
        """
        c, warps = self.config, 4
        if c.by_channel and c.key_block > PREPARED_KEYS:
            c, warps = replace(c, key_block=PREPARED_KEYS, key_blocks=cdiv(c.key_size, PREPARED_KEYS)), 2
        self._launch(prepare.prepare_kernel, self.sequences.chunks * c.heads, prepared, config=c, warps=warps)

    def scan(self, prepared: Prepared, forth: Loop, back: Loop | None = None) -> None:
        c = self.config
        loaded = c.chunk * ((3 if c.by_channel else 2) * c.key_span + c.value_block + 2 * c.chunk)
        stages = 2 if 2.5 * loaded * self.t.v.dtype.itemsize <= self.plan.target.shared_memory else 1
        for kernel, loop in ((scan.scan_kernel, forth), (scan.scan_back_kernel, back)):
            if loop is not None:
                self._launch(kernel, self.serial_programs, prepared, _addressed(loop, self.order), stages=stages)

    def gradients(self, prepared: Prepared, forth: Loop, back: Loop, found: Gradients[Tensor | None]) -> None:
        c = self.config

        def shares_of(grad: Tensor | None, heads: int, columns: int) -> Tensor | None:
            return grad and self.plan.empty((*grad.shape[:2], heads, columns), sum_type(self.t.v.dtype))

        read_grads = tuple(strided(x) for x in (back.out, back.errors) if x is not None)
        scanned = Scanned(strided(forth.errors or self.t.v), read_grads, forth.states, back.states)
        q, k = (x if c.run == c.group else shares_of(x, c.heads // c.run, c.key_size) for x in (found.q, found.k))
        log_decay = found.log_decay if c.by_channel else shares_of(found.log_decay, c.heads, c.key_blocks + 1)
        shares = _found(q, k, log_decay, shares_of(found.beta, c.heads, c.key_blocks))
        # The pairs' gradients take the place of P and T, which another backward pass may still need.
        prepared = prepared._replace(matrices=self.workspace(c.readers, c.chunk, c.chunk))
        self._for_each_chunk(gradients.pairs_kernel, c.heads, prepared, scanned, shares)
        self._for_each_chunk(gradients.shares_kernel, c.heads // c.run * c.key_blocks, prepared, scanned, shares)
        finished = _found(found.q, found.k, found.log_decay, found.beta)
        parts = c.chunk // FINISHED_ROWS
        self._for_each_chunk(
            gradients.finish_kernel, c.heads // c.group * parts, shares, finished, Constant(FINISHED_ROWS)
        )

    def _for_each_chunk(self, kernel: object, programs: int, *arguments: object) -> None:
        self._launch(kernel, self.sequences.chunks * programs, *arguments)

    def _launch(
        self,
        kernel: object,
        programs: int,
        *arguments: object,
        config: Config | None = None,
        stages: int = 1,
        warps: int = 4,
    ) -> None:
        """Launches one of the recurrence's kernels.

        Without `maxnreg`, ptxas sometimes spills most of a kernel in order to fit more programs on an SM.
        """
        options = {"num_stages": stages, "num_warps": warps} | ({} if torch.version.hip else {"maxnreg": 255})
        self.plan.launch(kernel, programs, self.inputs, *arguments, config or self.config, **options)

    def _config(self, options: Options) -> Config:
        t = self.t
        heads, key_heads, key_size, value_size = map(int, (t.v.shape[2], *t.k.shape[2:], t.v.shape[3]))
        group, by_channel = heads // key_heads, decays_by_channel(t)
        key_span, value_span = (max(next_power_of_two(size), NARROWEST) for size in (key_size, value_size))
        tiles = self.tiles(key_span, value_span, by_channel)
        return Config(
            **tiles._asdict(),
            levels=tiles.chunk.bit_length() - 1,
            heads=heads,
            group=group,
            run=max(run for run in range(1, LONGEST_RUN + 1) if group % run == 0),
            key_size=key_size,
            value_size=value_size,
            key_blocks=max(cdiv(key_size, tiles.key_block), 1),
            value_blocks=cdiv(value_size, tiles.value_block),
            readers=1 if t.beta is None else 2,
            by_channel=by_channel,
            normalize=options.normalize,
            precision="bf16x6" if t.v.dtype.itemsize == 2 and not self.plan.target.interpreted else "ieee",
        )


def decays_by_channel(t: Tensors) -> bool:
    return t.log_decay is not None and t.log_decay.shape[3] > 1


def as_gate(x: Tensor | None) -> Strided | None:
    """The alignment of a narrow one follows the length, and so is not compiled in."""
    return None if x is None else strided(x) if x.shape[3] % 8 == 0 else table(x)


def _addressed(loop: Loop, order: Tensor | None) -> Scan:
    initial, final, out, errors = map(optional, loop[:4])
    return Scan(order, initial, final, out, errors, loop.states)


def _found(q: Tensor | None, k: Tensor | None, log_decay: Tensor | None, beta: Tensor | None) -> Found:
    assert q is not None and k is not None
    return Found(strided(q), strided(k), as_gate(log_decay), as_gate(beta))
