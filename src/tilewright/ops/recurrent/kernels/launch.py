"""The two passes as launches. The forward pass keeps nothing, so the backward pass starts by repeating most of it.

No choice here depends on a length or on the batch, and so no bit does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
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
FINISHED_ROWS = 16


def why_not(t: Tensors, options: Options) -> str | None:
    return None


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    out = plan.empty(t.v.shape, t.v.dtype)
    final = plan.empty(state_shape(t), sum_type(t.v.dtype)) if options.return_state else None
    if not t.v.shape[2] * t.v.shape[3]:
        return out, final
    call = _Call(plan, t, options)
    ends = Scan(None, optional(t.initial_state), optional(final), strided(out), None, None)
    if t.v.shape[1] != 1 or t.offsets is not None:
        call.scan(scan.scan_kernel, call.prepare(), ends)
    if t.v.shape[1] == 1 or t.offsets is not None:
        plan.launch(step.step_kernel, call.serial_programs, call.inputs, ends, call.config, enable_fp_fusion=False)
    return out, final


def backward(plan: Plan, b: Backward, options: Options, into: Sequence[Tensor] = ()) -> Gradients[Tensor | None]:
    """`into` may hold the tensors for the first few gradients."""
    t = b.inputs
    is_empty = not b.inputs.v.shape[2] * b.inputs.v.shape[3]
    found: Gradients[Tensor | None] = Gradients(
        *into, *[x and (plan.zeros if is_empty else plan.empty)(x.shape, x.dtype) for x in t[len(into) : 6]]
    )
    if is_empty:
        return found
    assert found.v is not None
    call = _Call(plan, t, options)
    config = call.config
    prepared = call.prepare()
    grad = strided(b.grad)
    states, state_grads = (call.workspace(config.value_blocks, config.value_block, config.key_span) for _ in range(2))
    errors = None if t.beta is None else strided(plan.empty(t.v.shape, t.v.dtype))
    call.scan(scan.scan_kernel, prepared, Scan(None, optional(t.initial_state), None, None, errors, states))
    back = Scan(None, optional(found.initial_state), optional(b.state_grad), grad, strided(found.v), state_grads)
    call.scan(scan.scan_back_kernel, prepared, back)
    call.gradients(prepared, Scanned(errors or call.inputs.v, (grad, strided(found.v)), states, state_grads), found)
    return found


class _Call:
    def __init__(self, plan: Plan, t: Tensors, options: Options) -> None:
        self.plan = plan
        self.t = t
        self.config = _config(plan, t, options)
        self.sequences = sequences.cut(plan, t.v, t.offsets, self.config.chunk)
        self.order = sequences.longest_first(plan, self.sequences)
        self.serial_programs = self.sequences.count * self.config.heads * self.config.value_blocks
        heads = map(strided, (t.q, t.k, t.v))
        scale = scalar(options.scale, t.v.dtype)
        self.inputs = Inputs(self.sequences, *heads, self._gate(t.log_decay), self._gate(t.beta), scale)  # type: ignore[call-arg]

    def workspace(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.plan.empty((self.sequences.chunks, self.config.heads, *shape), dtype or self.t.v.dtype)

    def prepare(self) -> Prepared:
        c = self.config
        wide = sum_type(self.t.v.dtype)
        prepared = Prepared(
            self.workspace(c.readers, c.chunk, c.chunk),
            self.workspace(FACTORS.value, c.chunk, dtype=wide),
            self.workspace(NORMS.value, c.chunk, c.key_span) if c.by_channel else None,
            self.workspace(c.key_span if c.by_channel else 1, dtype=wide),
        )
        self._for_each_chunk(prepare.prepare_kernel, c.heads, prepared)
        return prepared

    def scan(self, kernel: object, prepared: Prepared, tensors: Scan) -> None:
        c = self.config
        tensors = tensors._replace(order=self.order)
        loaded = c.chunk * ((3 if c.by_channel else 2) * c.key_span + c.value_block + 2 * c.chunk)
        stages = 2 if 2.5 * loaded * self.t.v.dtype.itemsize <= self.plan.target.shared_memory else 1
        self._launch(kernel, self.serial_programs, prepared, tensors, stages=stages)

    def gradients(self, prepared: Prepared, scanned: Scanned, found: Gradients[Tensor | None]) -> None:
        c = self.config

        def shares_of(grad: Tensor | None, heads: int, columns: int) -> Tensor | None:
            return grad and self.plan.empty((*grad.shape[:2], heads, columns), sum_type(self.t.v.dtype))

        q, k = (x if c.run == c.group else shares_of(x, c.heads // c.run, c.key_size) for x in (found.q, found.k))
        log_decay = found.log_decay if c.by_channel else shares_of(found.log_decay, c.heads, c.key_blocks + 1)
        shares = self._found(q, k, log_decay, shares_of(found.beta, c.heads, c.key_blocks))
        self._for_each_chunk(gradients.pairs_kernel, c.heads, prepared, scanned, shares)
        self._for_each_chunk(gradients.shares_kernel, c.heads // c.run * c.key_blocks, prepared, scanned, shares)
        finished = self._found(found.q, found.k, found.log_decay, found.beta)
        parts = c.chunk // FINISHED_ROWS
        self._for_each_chunk(
            gradients.finish_kernel, c.heads // c.group * parts, shares, finished, Constant(FINISHED_ROWS)
        )

    def _for_each_chunk(self, kernel: object, programs: int, *arguments: object) -> None:
        self._launch(kernel, self.sequences.chunks * programs, *arguments)

    def _launch(self, kernel: object, programs: int, *arguments: object, stages: int = 1) -> None:
        """Without `maxnreg`, ptxas sometimes spills most of a kernel in order to fit more programs on an SM."""
        options = {"num_stages": stages} | ({} if torch.version.hip else {"maxnreg": 255})
        self.plan.launch(kernel, programs, self.inputs, *arguments, self.config, **options)

    def _found(self, q: Tensor | None, k: Tensor | None, log_decay: Tensor | None, beta: Tensor | None) -> Found:
        assert q is not None and k is not None
        return Found(strided(q), strided(k), self._gate(log_decay), self._gate(beta))

    def _gate(self, x: Tensor | None) -> Strided | None:
        """The alignment of a narrow one follows the length, and so is not compiled in."""
        return None if x is None else strided(x) if x.shape[3] % 8 == 0 else table(x)


def _tiles(plan: Plan, itemsize: int, key_span: int, by_channel: bool) -> tuple[int, int, int]:
    """The chunk, and the blocks of the keys' and the values' channels: the largest that nearly fit the registers."""
    if itemsize > 2:
        return NARROWEST, 128 // itemsize, NARROWEST
    if key_span > 128:
        return 32, 32, NARROWEST
    if by_channel:
        return 32, NARROWEST, 32
    return {90: (64, 32, 64), 100: (64, NARROWEST, 32)}.get(plan.target.arch, (64, 32, 32))


def _config(plan: Plan, t: Tensors, options: Options) -> Config:
    heads, group, key_size, value_size = map(
        int, (t.v.shape[2], t.v.shape[2] // t.k.shape[2], t.k.shape[3], t.v.shape[3])
    )
    itemsize = t.v.dtype.itemsize
    by_channel = t.log_decay is not None and t.log_decay.shape[3] > 1
    key_span = max(next_power_of_two(key_size), NARROWEST)
    chunk, key_block, value_block = _tiles(plan, itemsize, key_span, by_channel)
    key_block, value_block = min(key_block, key_span), min(value_block, max(next_power_of_two(value_size), NARROWEST))
    return Config(
        chunk,
        chunk.bit_length() - 1,
        heads,
        group,
        max(run for run in range(1, LONGEST_RUN + 1) if group % run == 0),
        key_size,
        value_size,
        key_span,
        key_block,
        value_block,
        max(cdiv(key_size, key_block), 1),
        cdiv(value_size, value_block),
        readers=1 if t.beta is None else 2,
        by_channel=by_channel,
        normalize=options.normalize,
        precision="bf16x6" if itemsize == 2 and not plan.target.interpreted else "ieee",
    )
